"""Draws the README's chart from reports in the form of `umbel bench --json`. Needs matplotlib."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from matplotlib import pyplot

OURS = "#2e8b57"
THEIRS = "#8a97a5"


def best_cold_seconds(workload: dict[str, Any]) -> dict[str, float]:
    """The shortest time of each program. What follows a comma in a way's name is only one of its settings."""
    best: dict[str, float] = {}
    for way, result in workload["ways"].items():
        program = way.partition(",")[0]
        best[program] = min(best.get(program, math.inf), result["cold_seconds"])
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", type=Path, nargs="+", help="each with other workloads")
    parser.add_argument("--out", type=Path, default=Path("docs/speed.svg"))
    options = parser.parse_args()
    reports = [json.loads(path.read_text()) for path in options.reports]
    workloads = [workload for report in reports for workload in report["workloads"].values()]

    # With a fixed salt and no date, the same reports give the same file.
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 8})
    figure, grid = pyplot.subplots(
        1, len(workloads), figsize=(10, 1.6), sharey=True, squeeze=False, layout="constrained"
    )
    panels = grid[0]
    for panel, workload in zip(panels, workloads, strict=True):
        best = best_cold_seconds(workload)
        colours = [OURS if program.startswith("umbel") else THEIRS for program in best]
        bars = panel.barh(list(best), list(best.values()), color=colours)
        panel.bar_label(bars, fmt="%.3g s", padding=3)
        panel.set(title=f"{workload['prefix']:,} tokens + {workload['branches']} questions", xticks=[])
        panel.margins(x=0.35)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(options.out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
