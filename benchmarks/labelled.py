"""Labelled rows, and how well probabilities fit them."""

import csv
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np

Row = tuple[Any, dict[str, dict[str, Any]]]  # a state, and wire-format questions that each have a label
Result = tuple[str, dict[str, Any], Sequence[float]]  # a question's id, itself, and its options' probabilities


def read_rows(task: Path, split: str, count: int) -> list[Row]:
    """From `SPLIT.jsonl` (labelled requests), or `SPLIT.csv` (text and labels) with `questions.json`."""
    return list(islice(_rows(task, split), count))


def _rows(task: Path, split: str) -> Iterator[Row]:
    if (task / f"{split}.jsonl").exists():
        for line in (task / f"{split}.jsonl").read_text("utf-8").splitlines():
            request = json.loads(line)
            yield request["state"], request["questions"]
        return
    questions = json.loads((task / "questions.json").read_text("utf-8"))
    parse: dict[str, Any] = {"noul": json.loads, "choice": str, "score": int}
    with (task / f"{split}.csv").open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            yield row["text"], {k: q | {"label": parse[q["type"]](row[k])} for k, q in questions.items()}


def option_probabilities(answer: Any) -> list[float]:
    """In the order of no and yes, of sorted option names, or of levels."""
    if answer.type == "noul":
        return [1 - answer.noul, answer.noul]
    names = sorted(answer.probabilities) if answer.type == "choice" else answer.probabilities
    return [answer.probabilities[name] for name in names]


def figures(results: Sequence[Result]) -> dict[str, float]:
    """Accuracy; for nouls also the mean AUROC, and for scores the correlation of score and label."""
    labels = [sorted(q["criteria"]).index(q["label"]) if q["type"] == "choice" else q["label"] for _, q, _ in results]
    found = {"accuracy": mean(float(np.argmax(p) == label) for (_, _, p), label in zip(results, labels, strict=True))}
    if results[0][1]["type"] == "score":
        found["correlation"] = float(np.corrcoef([np.dot(range(len(p)), p) for _, _, p in results], labels)[0, 1])
    if results[0][1]["type"] == "noul":
        sides: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
        for name, question, p in results:
            sides[name][question["label"]].append(p[1])
        found["auroc"] = mean(float(np.greater.outer(yes, no).mean()) for no, yes in sides.values() if yes and no)
    return found
