"""Measures the time around the arithmetic, and prints it as JSON.

start    `umbel ask` from the shell, with one short question: a first run, and then several more
python   the share of a cold *ticket* that passes outside the kernels
kernels  each kernel's share of a cold *contract*
mapped   *page* on weights that are mapped from the cache on disk, against weights that this process has packed
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

from footprint import QUESTION, STATE
from measuring import seconds
from umbel.checks.bench import WORKLOADS
from umbel.checks.ways import Way, umbel_way
from umbel.ops import _native
from umbel.runtime.defaults import FORMER_DEFAULT_MODEL, SMALL_MODEL
from umbel.runtime.loader import Loader, LoadSettings
from umbel.weights.cache_folder import FOLDER_VARIABLE, OFF


class KernelClock:
    """Adds up the time inside each kernel. Its own cost counts against Python."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        for name, kernel in list(vars(_native.Cpu).items()):
            if callable(kernel) and not name.startswith("_"):
                setattr(_native.Cpu, name, self._timed(name, kernel))

    def _timed(self, name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **named: Any) -> Any:
            start = time.perf_counter()
            result = kernel(*arguments, **named)
            self.seconds[name] += time.perf_counter() - start
            return result

        return run


def load_way(model: str, workload: str, threads: int | None) -> Way:
    runtime = Loader(LoadSettings(precision="int8", threads=threads)).load(model)
    return umbel_way(runtime, WORKLOADS[workload].tokens(runtime.decoder.vocabulary))


def measure_start(model: str | None, threads: int | None, repeats: int) -> dict[str, Any]:
    command = [sys.executable, "-m", "umbel", "ask", "--state", STATE, "--noul", QUESTION]
    if model:
        command += ["--model", model, "--precision", "int8"]
    if threads:
        command += ["--threads", str(threads)]
    ask = partial(subprocess.run, command, check=True, stdout=sys.stderr)
    return {"first_seconds": seconds(ask), "later_seconds": [seconds(ask) for _ in range(repeats)]}


def measure_python(model: str | None, threads: int | None, repeats: int) -> dict[str, Any]:
    way = load_way(model or SMALL_MODEL, "ticket", threads)
    way.cold()
    clock = KernelClock()
    totals = []
    outside = []
    for _ in range(repeats):
        clock.seconds.clear()
        totals.append(seconds(way.cold))
        outside.append(totals[-1] - sum(clock.seconds.values()))
    total_seconds = statistics.median(totals)
    python_seconds = statistics.median(outside)
    return {"seconds": total_seconds, "python_seconds": python_seconds, "share": python_seconds / total_seconds}


def measure_kernels(model: str | None, threads: int | None, repeats: int) -> dict[str, Any]:
    way = load_way(model or SMALL_MODEL, "contract", threads)
    clock = KernelClock()
    total_seconds = sum(seconds(way.cold) for _ in range(repeats))
    shares = {name: kernel_seconds / total_seconds for name, kernel_seconds in clock.seconds.items()}
    return {"seconds": total_seconds / repeats, "shares": shares}


def measure_mapped(model: str | None, threads: int | None, repeats: int) -> dict[str, Any]:
    load = partial(load_way, model or FORMER_DEFAULT_MODEL, "page", threads)  # smaller ones are not kept on disk
    with patch.dict(os.environ, {FOLDER_VARIABLE: OFF}):
        packed = load()
    load()  # fills the cache, if it lacks this model
    mapped = load()
    turns = [(seconds(packed.cold), seconds(mapped.cold)) for _ in range(repeats)]
    packed_seconds, mapped_seconds = map(min, zip(*turns, strict=True))
    return {"packed_seconds": packed_seconds, "mapped_seconds": mapped_seconds}


MEASURES = {"start": measure_start, "python": measure_python, "kernels": measure_kernels, "mapped": measure_mapped}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=MEASURES)
    parser.add_argument("--model", help="run in int8")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print(json.dumps(MEASURES[options.measure](options.model, options.threads, options.repeats)))


if __name__ == "__main__":
    main()
