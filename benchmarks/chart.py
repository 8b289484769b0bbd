"""Draws the README's chart from reports of `umbel bench --json`. Needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"umbel": "#2e8b57", "transformers": "#8a97a5", "llama.cpp": "#d2a24c"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, default=Path("docs/speed.svg"))
    options = parser.parse_args()
    reports = [json.loads(path.read_text()) for path in options.reports]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, panels = plt.subplots(1, len(reports[0]["workloads"]), figsize=(9, 2.3), sharey=True, layout="constrained")
    for panel, (name, workload) in zip(panels, reports[0]["workloads"].items(), strict=True):
        best: dict[str, float] = {}
        for report in reports:
            for way, result in report["workloads"][name]["ways"].items():
                label = f"transformers {result['precision']}, best way" if way.startswith("transformers") else way
                best[label] = min(best.get(label, float("inf")), result["cold_seconds"])
        bars = panel.barh(list(best), list(best.values()), color=[COLOURS[label.split()[0]] for label in best])
        panel.bar_label(bars, fmt="%.2f s", padding=3)
        panel.set(title=f"{workload['prefix']:,} tokens + {workload['branches']} questions", xticks=[])
        panel.margins(x=0.3)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(options.out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
