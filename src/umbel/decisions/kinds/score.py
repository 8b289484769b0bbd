"""Scores: questions whose answer is a place on a scale of levels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from umbel.decisions.content import Content, as_text, as_written, images_in
from umbel.decisions.kinds.base import (
    MAX_OPTIONS,
    PROBABILITY,
    Answer,
    Column,
    Display,
    Option,
    OptionKind,
    Question,
    WireCriteria,
    check_option_count,
    clamped,
    list_item,
)
from umbel.decisions.kinds.label_cells import LabelCell, LabelColumn, as_number, find_name, listed_lines
from umbel.decisions.passage import Passage
from umbel.decisions.rich_text import RichText
from umbel.decisions.windows import Window
from umbel.errors import InputError


@dataclass(frozen=True)
class Score(Question):
    """Places the state on a scale. `criteria` lists the levels, lowest first."""

    instructions: Content = None
    criteria: Sequence[Content] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.criteria, list | tuple):
            raise InputError("a score's criteria must be an array of levels, lowest first")
        check_option_count("a score", "levels", len(self.criteria))
        if any(level is None for level in self.criteria):
            raise InputError("a score's level cannot be null")
        object.__setattr__(self, "criteria", tuple(self.criteria))


@dataclass(frozen=True)
class ScoreAnswer(Answer):
    """The answer to a `Score`. `probabilities` and `legend` are by the level's index, as text."""

    type: str = field(default="score", init=False, repr=False)
    score: float = field(metadata={"description": "The expected level, counted from 0."})
    confidence: float = field(metadata=PROBABILITY)
    probabilities: dict[str, float]
    legend: dict[str, Any]
    readout: str = "base"
    loops: int | None = None
    window: Window | None = None
    sure: bool | None = None
    evidence: tuple[Passage, ...] | None = None


class ScoreKind(OptionKind[Score, ScoreAnswer]):
    name = "score"
    question_type = Score
    answer_type = ScoreAnswer
    wire_criteria = WireCriteria(
        list[Any],
        {
            "min_length": 1,
            "max_length": MAX_OPTIONS,
            "description": "Lowest level first.",
            "json_schema_extra": {"items": {"type": ["string", "object", "array", "number", "boolean"]}},
        },
    )
    is_ordinal = True

    def options(self, question: Score) -> list[Option]:
        return [Option(str(index), None, level) for index, level in enumerate(question.criteria)]

    def option_lines(self, question: Score) -> list[RichText]:
        if self._goes_by_number(question):
            return [list_item(option.key, option.description) for option in self.options(question)]
        return super().option_lines(question)

    def reply_names(self, question: Score) -> list[str]:
        return self.option_keys(question) if self._goes_by_number(question) else self.option_names(question)

    def _goes_by_number(self, question: Score) -> bool:
        """A reply cannot show an image, so levels with images are numbered."""
        return bool(images_in(question.criteria))

    def from_probabilities(self, question: Score, probabilities: Sequence[float]) -> ScoreAnswer:
        count = len(probabilities)
        best = probabilities.index(max(probabilities))
        expected = math.fsum(level * p for level, p in enumerate(probabilities))
        spread = math.fsum(p * abs(level - best) for level, p in enumerate(probabilities))
        even_spread = math.fsum(abs(level - (count - 1) / 2) for level in range(count)) / count
        return ScoreAnswer(
            score=min(count - 1.0, expected),
            confidence=clamped(1 - spread / even_spread) if count > 1 else 1.0,
            probabilities=dict(zip(self.option_keys(question), probabilities, strict=True)),
            legend={option.key: _legend_entry(option.description) for option in self.options(question)},
        )

    def probabilities(self, answer: ScoreAnswer) -> list[float]:
        return list(answer.probabilities.values())

    def confidence(self, answer: ScoreAnswer) -> float:
        return answer.confidence

    def label(self, answer: ScoreAnswer) -> str:
        return as_text(answer.legend[max(answer.probabilities, key=answer.probabilities.__getitem__)])

    def settle_column(self, question: Score, cells: Sequence[LabelCell]) -> LabelColumn:
        """Where levels are named 1 to 5, a 4 may be a name or an index. All of a column must be on one scale."""
        names = self.option_names(question)
        if not _has_two_scales(names):
            return LabelColumn(cells)
        values = [(cell.line, cell.value) for cell in cells if cell.value is not None]
        keys = [(cell.line, _as_key(key)) for cell in cells for key in _soft_label(cell)]
        label_scale = _choose_scale(names, values, "labels")
        target_scale = _choose_scale(names, keys, "targets' keys")

        settled = []
        for cell in cells:
            shares = {target_scale.index_of(_as_key(key)): share for key, share in _soft_label(cell).items()}
            settled.append(LabelCell(cell.line, label_scale.index_of(cell.value), shares or cell.target))
        return LabelColumn(settled, notes=label_scale.notes + target_scale.notes)

    def find_option(self, question: Score, value: object) -> int | None:
        """A number is an index, as in a settled column. Text is a name, or else an index if that is not in doubt."""
        names = self.option_names(question)
        index = _as_index(names, value)
        if index is not None and not isinstance(value, str):
            return index
        named = find_name(names, value)
        return index if named is None and not _has_two_scales(names) else named

    def known_labels(self, question: Score) -> str:
        return f"{super().known_labels(question)}, or their indexes, 0 to {len(question.criteria) - 1}"

    def columns(self) -> list[Column]:
        return [Column("", float, lambda answer: answer.score), Column("_level", str, self.label)]

    def display(self, answer: ScoreAnswer) -> Display:
        bars = [(as_text(answer.legend[level]), p) for level, p in answer.probabilities.items()]
        names = [name for name, _ in bars]
        numbers = [number for number in map(as_number, names) if number is not None]
        if len(numbers) == len(names):  # beside such names, a count from 0 would mislead
            mean = math.fsum(number * p for number, p in zip(numbers, self.probabilities(answer), strict=True))
            return Display(f"{self.label(answer)} (mean {mean:.2f})", bars)
        return Display(f"{self.label(answer)} (score {answer.score:.2f}, counting the first level as 0)", bars)


class Scale(NamedTuple):
    """How one column names a score's levels."""

    names: Sequence[str]
    is_by_name: bool
    notes: tuple[str, ...] = ()

    def index_of(self, value: object) -> object:
        """The level's index. A value that is not on the scale stays, to be refused or passed over when it is read."""
        index = find_name(self.names, value) if self.is_by_name else _as_index(self.names, value)
        return value if index is None else index


def _has_two_scales(names: Sequence[str]) -> bool:
    """Whether some level's name is a number other than its index."""
    return any(as_number(name) not in (None, index) for index, name in enumerate(names))


def _as_index(names: Sequence[str], value: object) -> int | None:
    number = as_number(value)
    return int(number) if number is not None and number in range(len(names)) else None


def _soft_label(cell: LabelCell) -> Mapping[Any, Any]:
    return cell.target if isinstance(cell.target, Mapping) else {}


def _as_key(key: object) -> object:
    """JSON's keys are always text, so a key of digits counts as a number."""
    return int(key) if isinstance(key, str) and key.isdecimal() and as_number(key) is not None else key


def _choose_scale(names: Sequence[str], values: Sequence[tuple[int, object]], what: str) -> Scale:
    """The scale that fits all the values, which come with their lines. If both do, their type decides."""
    only_names, only_indexes, texts, numbers = [], [], [], []  # the lines of such values
    for line, value in values:
        is_name = find_name(names, value) is not None
        is_index = _as_index(names, value) is not None
        if is_name and is_index and isinstance(value, str):
            texts.append(line)
        elif is_name and is_index:
            numbers.append(line)
        elif is_name:
            only_names.append(line)
        elif is_index:
            only_indexes.append(line)

    if only_names and only_indexes:
        raise InputError(
            f"the {what} mix levels' names ({listed_lines(only_names)}) "
            f"with indexes from 0 ({listed_lines(only_indexes)}); use one or the other"
        )
    if only_names:
        return Scale(names, is_by_name=True)
    as_indexes = (
        f"read as indexes from 0, so 0 is {names[0]!r} and 1 is {names[1]!r}" if names[1:] else "read as indexes"
    )
    if only_indexes:
        note = f"{listed_lines(only_indexes[:1])} names no level, so the {what} are {as_indexes}"
        return Scale(names, is_by_name=False, notes=(note,))
    if texts and numbers:
        raise InputError(
            f"the {what} mix text, which is a level's name ({listed_lines(texts)}), "
            f"with numbers, which are indexes from 0 ({listed_lines(numbers)}); use one or the other"
        )
    in_doubt = f"the {what} may be levels' names or indexes"
    if numbers:
        return Scale(names, is_by_name=False, notes=(f"{in_doubt}; as numbers they are {as_indexes}",))
    return Scale(names, is_by_name=True, notes=(f"{in_doubt}; as text they are read as names",) if texts else ())


def _legend_entry(level: Content) -> Any:
    """The protocol's legend holds no bare numbers."""
    if isinstance(level, int | float):
        return as_text(level)
    return as_written(level) if images_in(level) else level
