"""Times the standard workloads. All ways take turns within each repeat, so a noisy machine treats them alike."""

import platform
import random
import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from umbel.checks import llama_cpp, oracle
from umbel.checks.ways import Way, WorkloadTokens, attention_layers, llama_cpp_way, transformers_ways, umbel_way
from umbel.models.block_decoder import BlockDecoder
from umbel.models.interface import WholeDecoder
from umbel.ops.interface import Floats
from umbel.runtime import Runtime
from umbel.support.progress import Say

HOST_DEVICES = ("cpu", "torch")  # the values of `device` that compute on the CPU
PEAK_TRIALS = 5  # before each timing
SETTLING_SECONDS = 0.05  # lets the previous way's threads stop spinning


@dataclass(frozen=True)
class Workload:
    """The size of a job: a prefix of `prefix` tokens, and `branches` branches of `length` tokens each."""

    prefix: int
    branches: int
    length: int

    @property
    def depth(self) -> int:
        """The tokens on each path, which a model's context must hold."""
        return self.prefix + self.length

    def tokens(self, vocabulary: int) -> WorkloadTokens:
        """Draws random ids. The branches start differently, so they share the prefix and nothing else."""
        draw = random.Random(0)
        ids = range(vocabulary)
        prefix = draw.choices(ids, k=self.prefix)
        first_tokens = draw.sample(ids, self.branches)
        return WorkloadTokens(prefix, [[first, *draw.choices(ids, k=self.length - 1)] for first in first_tokens])

    def flops(self, decoder: WholeDecoder) -> int:
        """Counts a cold run's operations: the blocks' matrices, attention over visible keys, and the head."""
        branch_depths = np.arange(self.prefix, self.depth)
        depths = np.concatenate([np.arange(self.prefix), np.tile(branch_depths, self.branches)])
        products = decoder.block_weights * len(depths)
        products += decoder.vocabulary * decoder.width * self.branches  # only each branch's end reaches the head
        for layer in attention_layers(decoder):
            visible_keys = int(np.minimum(depths + 1, layer.window or decoder.context).sum())
            products += 2 * layer.heads * layer.head_dim * visible_keys  # once for scores, once for values
        return 2 * products

    def skipped_flops(self, decoder: WholeDecoder) -> int:
        """Counts what Umbel saves by running the last feed-forward on the ends of the prefix and the branches alone."""
        if not isinstance(decoder, BlockDecoder):
            return 0
        last_feed_forward = re.compile(rf"\.layers\.{decoder.layer_count - 1}\.\w*(mlp|feed_forward|moe)\.")
        weights = sum(count for name, count in decoder.weight_counts.items() if last_feed_forward.search(name))
        unread_rows = self.prefix - 1 + self.branches * (self.length - 1)
        return 2 * unread_rows * round(weights)


WORKLOADS = {
    "ticket": Workload(prefix=128, branches=4, length=24),
    "page": Workload(prefix=512, branches=8, length=32),
    "contract": Workload(prefix=2048, branches=64, length=32),
    "report": Workload(prefix=7680, branches=16, length=32),
}
PeerWays = Callable[[WorkloadTokens], dict[str, Way]]  # other programs' ways to run a workload, by their names


class Peers:
    """The other programs that can run a model at its precision and on its device. It says why the rest cannot."""

    def __init__(self, runtime: Runtime, device: str, say: Say) -> None:
        self._runtime = runtime
        ops = runtime.decoder.ops
        is_on_host = device in HOST_DEVICES
        is_mamba3 = "ssm_cfg" in runtime.source.json("config.json")
        obstacles = {
            "transformers": "is not made for Mamba-3, which it lacks" if is_mamba3 else oracle.obstacle(ops.precision),
            "llama.cpp": llama_cpp.obstacle(runtime.source) if is_on_host else "is made on the CPU only",
        }
        for name, obstacle in obstacles.items():
            if obstacle:
                say(f"the comparison with {name} {obstacle}")
        self._has_llama_cpp = not obstacles["llama.cpp"]
        self._transformers = None
        if not obstacles["transformers"]:
            torch_device = "cpu" if is_on_host else device
            self._transformers = oracle.Oracle(runtime.source.path, ops.precision, ops.threads, torch_device)

    def ways(self, tokens: WorkloadTokens) -> dict[str, Way]:
        decoder = self._runtime.decoder
        ways = {}
        if self._has_llama_cpp:
            ways[f"llama.cpp {llama_cpp.FORMATS[decoder.ops.precision]}"] = llama_cpp_way(self._runtime, tokens)
        if self._transformers:
            ways |= transformers_ways(self._transformers, decoder, tokens)
        return ways


def benchmark(
    runtimes: Sequence[Runtime],
    names: Sequence[str],
    *,
    device: str,
    repeats: int,
    with_peers: bool,
    say: Say,
    more_peers: Sequence[PeerWays] = (),
    cold_only: bool = False,
) -> dict[str, Any]:
    """Times the named workloads, and returns the report that `umbel bench --json` prints.

    `runtimes` are one model at one or more precisions, loaded on `device`. The peers that are installed run at the
    first precision, and `more_peers` take their turns with them.
    """
    decoder = runtimes[0].decoder
    peers = [Peers(runtimes[0], device, say).ways, *more_peers] if with_peers else more_peers
    peak_gflops: dict[str, float] = {}  # the best so far, by precision
    workloads: dict[str, Any] = {}
    for name in names:
        say(f"timing {name} ...")
        workload = WORKLOADS[name]
        tokens = workload.tokens(decoder.vocabulary)
        ways = {f"umbel {runtime.decoder.ops.precision}": umbel_way(runtime, tokens) for runtime in runtimes}
        for ways_of_peer in peers:
            ways |= ways_of_peer(tokens)
        if cold_only:
            ways = {label: replace(way, warm=None) for label, way in ways.items()}
        results = _time_ways(ways, repeats, before_each=lambda: _update_peaks(peak_gflops, runtimes))
        gflop = (workload.flops(decoder) - workload.skipped_flops(decoder)) / 1e9
        # Each cache now holds the prefix and nothing else.
        sizes = {runtime.decoder.ops.precision: runtime.stats.cache_bytes / workload.prefix for runtime in runtimes}
        workloads[name] = asdict(workload) | {"gflop": gflop, "cache_bytes_per_token": sizes, "ways": results}

    _add_shares_of_peak(list(workloads.values()), peak_gflops)
    return {
        "model": runtimes[0].name,
        "device": device,
        "device_name": _device_name(device),
        "cpu": _cpu_name(),
        "back_end": decoder.ops.name,
        "threads": decoder.ops.threads,
        "repeats": repeats,
        "peak_gflops": peak_gflops,
        "workloads": workloads,
    }


def _add_shares_of_peak(workloads: list[dict[str, Any]], peak_gflops: dict[str, float]) -> None:
    """Sets each way's rate against the peak of its precision, at which attention's products count too.

    A rate that some way has reached raises a peak that was measured too low, as it may be on a busy machine.
    """
    rates = [
        (result, workload["gflop"] / result["cold_seconds"])
        for workload in workloads
        for result in workload["ways"].values()
    ]
    for result, rate in rates:
        if result["precision"] in peak_gflops:
            peak_gflops[result["precision"]] = max(peak_gflops[result["precision"]], rate)
    for result, rate in rates:
        peak = peak_gflops.get(result["precision"])
        result["share_of_peak"] = rate / peak if peak else None


def _update_peaks(peak_gflops: dict[str, float], runtimes: Sequence[Runtime]) -> None:
    for runtime in runtimes:
        ops = runtime.decoder.ops
        for _ in range(PEAK_TRIALS):
            flops = ops.peak_flops()
            if flops is not None:
                peak_gflops[ops.precision] = max(peak_gflops.get(ops.precision, 0), flops / 1e9)


def _time_ways(ways: dict[str, Way], repeats: int, before_each: Callable[[], None]) -> dict[str, dict[str, Any]]:
    """Each way's best times, and how its time and logits compare with those of the first way."""
    cold_seconds = defaultdict(list)
    warm_seconds = defaultdict(list)
    logits = {}
    for _ in range(repeats):
        for name, way in ways.items():
            before_each()
            seconds, logits[name] = _timed(way.cold)
            cold_seconds[name].append(seconds * way.scale)
            if way.warm:
                seconds, _warm_logits = _timed(way.warm)
                warm_seconds[name].append(seconds)

    baseline = next(iter(ways))
    results = {}
    for name, way in ways.items():
        expected = logits[baseline][: len(logits[name])]  # a way that is scaled up ran only the first branches
        results[name] = {
            "cold_seconds": min(cold_seconds[name]),
            "warm_seconds": min(warm_seconds[name], default=None),
            "cold_ratio": min(cold_seconds[name]) / min(cold_seconds[baseline]),
            "extrapolated": way.scale != 1,
            "precision": way.precision,
            "max_logit_difference": float(np.abs(logits[name] - expected).max()),
            "logit_correlation": float(np.corrcoef(_centred(logits[name]), _centred(expected))[0, 1]),
        }
    return results


def _centred(logits: Floats) -> Floats:
    """Flattens rows of logits, each less its mean, which a softmax ignores."""
    centred: Floats = logits - logits.mean(axis=1, keepdims=True)
    return centred.ravel()


def _timed(run: Callable[[], Floats]) -> tuple[float, Floats]:
    time.sleep(SETTLING_SECONDS)
    start = time.perf_counter()
    logits = run()
    return time.perf_counter() - start, logits


def _device_name(device: str) -> str:
    if device in HOST_DEVICES:
        return _cpu_name()
    return oracle.accelerator_name(device) or device


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return match[1] if match else platform.machine()
