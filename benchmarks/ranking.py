"""How well and how fast passages are ranked: by Umbel, by BM25 and by a cross-encoder.

    pip install rank-bm25
    python benchmarks/ranking.py BOOLQ_FOLDER [--split dev] [--model NAME] [--precision P]

Each question of boolq is a query, and its own passage is the right one among those of all the questions taken.
"""

import argparse
import json
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from rank_bm25 import BM25Okapi
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import umbel
from labelled import read_rows
from umbel.runtime.defaults import SMALL_MODEL

CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CROSS_ENCODER_BATCH = 8
Scorer = Callable[[str, Sequence[str]], Sequence[float]]  # of a query and the passages


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def bm25(query: str, passages: Sequence[str]) -> Sequence[float]:
    return BM25Okapi(list(map(words, passages))).get_scores(words(query))


def cross_encoder() -> Scorer:
    tokenizer = AutoTokenizer.from_pretrained(CROSS_ENCODER)
    model = AutoModelForSequenceClassification.from_pretrained(CROSS_ENCODER)

    @torch.inference_mode()
    def score(query: str, passages: Sequence[str]) -> Sequence[float]:
        scores = []
        for first in range(0, len(passages), CROSS_ENCODER_BATCH):
            batch = passages[first : first + CROSS_ENCODER_BATCH]
            inputs = tokenizer([query] * len(batch), batch, padding=True, truncation=True, return_tensors="pt")
            scores += model(**inputs).logits[:, 0].tolist()
        return scores

    return score


def umbel_scorer(model: umbel.Model) -> Scorer:
    return lambda query, passages: [score for _, score in sorted(model.rank(query, passages))]


def read_pairs(task: Path, split: str, count: int, topic: str) -> dict[str, str]:
    """The first passages that mention the topic, each with one question. Short ones come first, to pad little."""
    pairs: dict[str, str] = {}
    for state, questions in read_rows(task, split, 100_000):
        if len(pairs) < count and topic in state["passage"].lower():
            pairs.setdefault(state["passage"], questions["answer"]["instructions"])
    return dict(sorted(pairs.items(), key=lambda pair: len(pair[0])))


def measure(score: Scorer, pairs: dict[str, str]) -> dict[str, float]:
    passages = list(pairs)
    ranks = []
    seconds = []
    for right, query in enumerate(pairs.values()):
        start = time.perf_counter()
        scores = np.array(score(query, passages))
        seconds.append(time.perf_counter() - start)
        ranks.append(np.sum(scores >= scores[right]))  # a tie counts against it
    return {
        "queries": len(ranks),
        "first": np.mean(np.equal(ranks, 1)),
        "mean_reciprocal_rank": np.mean(1 / np.array(ranks)),
        "first_query_seconds": seconds[0],
        "later_query_seconds": np.median(seconds[1:]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", type=Path)
    parser.add_argument("--split", default="dev")
    parser.add_argument("--passages", type=int, default=50)
    parser.add_argument("--topic", default="", help="only passages with this word, which are harder to tell apart")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--precision", default="int8")
    options = parser.parse_args()
    pairs = read_pairs(options.task, options.split, options.passages, options.topic)
    model = umbel.load(options.model, precision=options.precision)
    for name, score in {"BM25": bm25, "cross-encoder": cross_encoder(), "umbel": umbel_scorer(model)}.items():
        print(json.dumps({"by": name, **measure(score, pairs)}), flush=True)


if __name__ == "__main__":
    main()
