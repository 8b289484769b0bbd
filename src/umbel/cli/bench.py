"""`umbel bench`: times the standard workloads."""

import argparse
import json
import sys
from typing import Any

from umbel.checks.bench import WORKLOADS, benchmark
from umbel.cli.model_options import add_command, load_runtime, progress
from umbel.errors import InputError
from umbel.runtime.defaults import SMALL_MODEL
from umbel.support.arguments import whole_number

NOTES = "workloads (prefix tokens + branches x tokens):\n" + "".join(
    f"  {name:<10}{size.prefix} + {size.branches} x {size.length}\n" for name, size in WORKLOADS.items()
)
ROW = "{workload:<10}{way:<34}{cold:>8}{warm:>9}{share:>9}{ratio:>14}"
HEADER = ROW.format(
    workload="workload", way="run by", cold="cold s", warm="warm s", share="of peak", ratio="cold / Umbel"
)
FOOTNOTE = "* the prompts are equally long, so the first batch was timed and scaled up"


def register(commands: Any) -> None:
    parser = add_command(commands, "bench", run, epilog=NOTES, model=SMALL_MODEL)
    parser.set_defaults(needs_tokenizer=False, asks_questions=False)
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="repeatable (default: all that fit)")
    parser.add_argument("--repeats", type=int, default=3, help="the best time counts (default: %(default)s)")
    parser.add_argument("--also", metavar="PRECISION", help="time Umbel at a second precision in the same run")
    parser.add_argument("--no-peers", action="store_true", help="time Umbel alone")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(options: argparse.Namespace) -> int:
    repeats = whole_number("--repeats", options.repeats, 1)
    runtimes = [load_runtime(options, cache_bytes=sys.maxsize)]  # a warm run needs its prefix, however long
    if options.also:
        runtimes.append(load_runtime(options, precision=options.also, cache_bytes=sys.maxsize))
    report = benchmark(
        runtimes,
        _workloads(options.workload, runtimes[0].decoder.context),
        device=options.device,
        repeats=repeats,
        with_peers=not options.no_peers,
        say=progress,
    )
    print(json.dumps(report) if options.json else _table(report))
    return 0


def _workloads(named: list[str] | None, context: int) -> list[str]:
    """The workloads that the user named, or else all that the model's context holds."""
    fitting = []
    for name in named or WORKLOADS:
        if WORKLOADS[name].depth <= context:
            fitting.append(name)
            continue
        problem = f"{name} has paths of {WORKLOADS[name].depth:,} tokens, but the model's context is {context:,}"
        if named or not fitting:
            raise InputError(problem)
        progress(f"{problem}, so it is left out")
    return fitting


def _table(report: dict[str, Any]) -> str:
    peaks = ", ".join(f"{precision} {rate:.0f} GFLOP/s" for precision, rate in report["peak_gflops"].items())
    lines = [
        f"{report['model']} on {report['device_name']}, {report['back_end']}, {report['threads']} threads",
        f"peak: {peaks or 'not measured on this back end'}",
        f"cache: {_cache_sizes(report)}",
        "",
        HEADER,
    ]
    needs_footnote = False
    for name, workload in report["workloads"].items():
        for way, result in workload["ways"].items():
            lines.append(_row(name, way, result))
            needs_footnote |= result["extrapolated"]
    if needs_footnote:
        lines += ["", FOOTNOTE]
    return "\n".join(lines)


def _cache_sizes(report: dict[str, Any]) -> str:
    """Reads them off the longest prefix, where what a state holds besides keys and values counts least."""
    longest = max(report["workloads"].values(), key=lambda workload: workload["prefix"])
    sizes = longest["cache_bytes_per_token"]
    return ", ".join(f"{precision} {size:,.0f} bytes a token" for precision, size in sizes.items())


def _row(workload: str, way: str, result: dict[str, Any]) -> str:
    return ROW.format(
        workload=workload,
        way=f"{way} *" if result["extrapolated"] else way,
        cold=f"{result['cold_seconds']:.3f}",
        warm="-" if result["warm_seconds"] is None else f"{result['warm_seconds']:.3f}",
        share="-" if result["share_of_peak"] is None else f"{result['share_of_peak']:.0%}",
        ratio=f"{result['cold_ratio']:.2f}x",
    )
