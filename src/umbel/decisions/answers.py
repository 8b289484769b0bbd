"""Answers, with the wire format's fields and formulas. Nothing is rounded."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from umbel.decisions.content import as_text, as_written
from umbel.decisions.questions import Choice, Noul, Score
from umbel.decisions.windows import Window


@dataclass(frozen=True)
class NoulAnswer:
    type: str = field(default="noul", init=False, repr=False)
    noul: float  # the probability of yes
    readout: str = "base"  # or the trained read-out that gave it
    loops: int | None = None  # that a looped model took
    window: Window | None = None  # that decided, if the state was read in windows


@dataclass(frozen=True)
class ChoiceAnswer:
    type: str = field(default="choice", init=False, repr=False)
    choice: str
    confidence: float
    probabilities: dict[str, float]
    readout: str = "base"
    loops: int | None = None
    window: Window | None = None


@dataclass(frozen=True)
class ScoreAnswer:
    type: str = field(default="score", init=False, repr=False)
    score: float  # the expected level, counted from 0
    confidence: float
    probabilities: dict[str, float]
    legend: dict[str, Any]
    readout: str = "base"
    loops: int | None = None
    window: Window | None = None


@dataclass(frozen=True)
class BoxAnswer:
    type: str = field(default="box", init=False, repr=False)
    box: dict[str, float]  # left, top, right and bottom, as fractions of the image
    confidence: float  # the probability that both corners lie within one cell of where they are put
    heat: dict[str, list[list[float]]] = field(repr=False)  # each cell's probability of holding each corner
    readout: str = "base"


Answer: TypeAlias = NoulAnswer | ChoiceAnswer | ScoreAnswer | BoxAnswer


class Answers(dict[str, Any]):
    """Each question's answer by its id. `input_tokens` counts the state once, and each question's prompt."""

    def __init__(self, answers: Mapping[str, Answer] | None = None, input_tokens: int = 0) -> None:
        super().__init__(answers or {})
        self.input_tokens = input_tokens


def answer(
    question: Noul | Choice | Score, probabilities: Sequence[float], readout: str = "base", loops: int | None = None
) -> NoulAnswer | ChoiceAnswer | ScoreAnswer:
    """`probabilities` are of no and yes, of a choice's options sorted by name, or of a score's levels."""
    if isinstance(question, Noul):
        return NoulAnswer(probabilities[1], readout, loops)
    count, top = len(probabilities), max(probabilities)
    best = probabilities.index(top)
    if isinstance(question, Choice):
        names = sorted(question.criteria)
        by_name = dict(zip(names, probabilities, strict=True))
        confidence = (top - 1 / count) / (1 - 1 / count) if count > 1 else 1.0
        return ChoiceAnswer(
            names[best], _clamped(confidence), {name: by_name[name] for name in question.criteria}, readout, loops
        )
    spread = math.fsum(p * abs(level - best) for level, p in enumerate(probabilities))
    even_spread = math.fsum(abs(level - (count - 1) / 2) for level in range(count)) / count
    return ScoreAnswer(
        min(count - 1.0, math.fsum(level * p for level, p in enumerate(probabilities))),
        _clamped(1 - spread / even_spread) if count > 1 else 1.0,
        {str(level): p for level, p in enumerate(probabilities)},
        {
            str(i): as_text(level) if isinstance(level, int | float) else as_written(level)
            for i, level in enumerate(question.criteria)
        },
        readout,
        loops,
    )


def probabilities_of(found: NoulAnswer | ChoiceAnswer | ScoreAnswer) -> list[float]:
    """In the order that `answer` takes them."""
    if isinstance(found, NoulAnswer):
        return [1 - found.noul, found.noul]
    return [p for _, p in (sorted if isinstance(found, ChoiceAnswer) else list)(found.probabilities.items())]


def _clamped(x: float) -> float:
    return min(1.0, max(0.0, x))
