"""One appended token at depth 2,000 beside transformers' cached step, and many samples beside one."""

import argparse
import json
import random
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import umbel
from umbel.checks.oracle import Oracle

DEPTH, STEPS, ROUNDS = 2000, 16, 4
PROMPT = "Here is a very long story about a lighthouse keeper.\n\nOnce upon a time,"


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def appended_token(model: umbel.Model) -> dict[str, float]:
    ids = random.Random(0).choices(range(model.vocab_size), k=DEPTH)
    peer, session = Oracle(model._folder.path, threads=model._engine.decoder.ops.threads), model.session()
    cache = peer.read(ids)
    session.update(ids)
    ours, theirs = [], []
    for _ in range(ROUNDS):
        ours += [seconds(partial(session.append, [token])) for token in ids[:STEPS]]
        theirs += [seconds(partial(peer._run, [[token]], cache=cache, use_cache=True)) for token in ids[:STEPS]]
        time.sleep(0.1)  # lets torch's threads stop spinning
    return {
        "umbel_ms": 1e3 * median(ours),
        "transformers_ms": 1e3 * median(theirs),
        "ratio": median(theirs) / median(ours),
    }


def tokens_per_second(model: umbel.Model, samples: int, seed: int) -> float:
    model.clear_cache()
    start = time.perf_counter()
    found = model.generate(PROMPT, max_tokens=64, samples=samples, temperature=0.8, top_p=0.95, seed=seed)
    return sum(len(sample.ids) for sample in found) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = umbel.load(parser.parse_args().model)
    rates = [[tokens_per_second(model, samples, 16 * seed) for samples in (1, 16)] for seed in range(ROUNDS)]
    one, many = map(median, zip(*rates, strict=True))
    print(json.dumps({"tokens_per_second_1": one, "tokens_per_second_16": many, "ratio": many / one}))
    print(json.dumps(appended_token(model)))


if __name__ == "__main__":
    main()
