"""One appended token at depth 2,000 beside the peers' cached steps, and many samples beside one."""

import argparse
import json
import random
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median

import umbel
from measuring import packed_bytes, seconds
from umbel.checks import llama_cpp
from umbel.checks.oracle import Oracle
from umbel.engine.prefix import snapshot_of
from umbel.model import runtime_of
from umbel.ops.native import NativeOps
from umbel.runtime.defaults import SMALL_MODEL

DEPTH = 2000
STEPS = 16  # in a turn
TURNS = 4
MANY_SAMPLES = 16
PROMPT = "Here is a very long story about a lighthouse keeper.\n\nOnce upon a time,"


def appenders(model: umbel.Model, ids: list[int]) -> dict[str, Callable[[list[int]], object]]:
    """For Umbel and each peer that can run the model, a function that goes on from `ids`."""
    runtime = runtime_of(model)
    threads = runtime.decoder.ops.threads
    session = model.session()
    session.update(ids)
    ways: dict[str, Callable[[list[int]], object]] = {"umbel": session.append}
    if model.precision == "fp32":
        oracle = Oracle(runtime.source.path, threads=threads)
        ways["transformers"] = partial(oracle.append, oracle.read(ids))
    if not llama_cpp.obstacle(runtime.source):
        max_tokens = len(ids) + STEPS * TURNS
        peer = llama_cpp.LlamaCpp(
            runtime.source, model.precision, threads=threads, max_tokens=max_tokens, max_branches=0
        )
        peer.read(ids)
        ways["llama.cpp"] = peer.append
    return ways


def bytes_read_by_a_step(model: umbel.Model, ids: list[int]) -> int:
    """The size of the packed matrices, and of the path's keys and values."""
    runtime = runtime_of(model)
    storage = snapshot_of(model.read(ids), runtime.engine).storage()
    return packed_bytes(runtime) + sum(storage.values())


def appended_token(model: umbel.Model) -> dict[str, float]:
    """Each way's milliseconds for one more token, and the share of the memory's bandwidth that Umbel reaches."""
    ops = runtime_of(model).decoder.ops
    if not isinstance(ops, NativeOps):
        raise SystemExit("only the native back end measures its bandwidth")
    ids = random.Random(0).choices(range(model.vocab_size), k=DEPTH)
    ways = appenders(model, ids)
    step_bytes = bytes_read_by_a_step(model, ids)
    times: dict[str, list[float]] = defaultdict(list)
    bandwidth = 0.0
    for _ in range(TURNS):
        for name, append in ways.items():
            times[name] += [seconds(partial(append, [token])) for token in ids[:STEPS]]
            time.sleep(0.1)  # lets its threads stop spinning
        bandwidth = max(bandwidth, ops.bandwidth(step_bytes))
    report = {f"{name}_ms": 1e3 * median(times[name]) for name in ways}
    report["bandwidth_gb"] = bandwidth / 1e9
    report["share_of_bandwidth"] = step_bytes / median(times["umbel"]) / bandwidth
    return report


def tokens_per_second(model: umbel.Model, samples: int, seed: int) -> float:
    model.clear_cache()
    start = time.perf_counter()
    completions = model.generate(PROMPT, max_tokens=64, samples=samples, temperature=0.8, top_p=0.95, seed=seed)
    return sum(len(completion.ids) for completion in completions) / (time.perf_counter() - start)


def many_samples(model: umbel.Model) -> dict[str, float]:
    rates = defaultdict(list)
    for turn in range(TURNS):
        for samples in (1, MANY_SAMPLES):
            rates[samples].append(tokens_per_second(model, samples, seed=turn * MANY_SAMPLES))
    one = median(rates[1])
    many = median(rates[MANY_SAMPLES])
    return {"tokens_per_second_1": one, f"tokens_per_second_{MANY_SAMPLES}": many, "ratio": many / one}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--precision", default="fp32")
    options = parser.parse_args()
    model = umbel.load(options.model, precision=options.precision)
    print(json.dumps(many_samples(model)))
    print(json.dumps(appended_token(model)))


if __name__ == "__main__":
    main()
