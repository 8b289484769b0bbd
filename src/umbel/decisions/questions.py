"""The three kinds of question, and their wire format."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from umbel.decisions.content import Content, as_text
from umbel.errors import InputError

MOST_OPTIONS = 255


@dataclass(frozen=True)
class Noul:
    """A yes-or-no question. `criteria` may describe what `"true"` and `"false"` mean."""

    instructions: Content = None
    criteria: Mapping[str, Content] | None = None

    def __post_init__(self) -> None:
        sides = {} if self.criteria is None else self.criteria
        if not isinstance(sides, Mapping) or not set(sides) <= {"true", "false"}:
            raise InputError('a noul\'s criteria must be an object with the keys "true" and "false" only')
        if not any(as_text(part).strip() for part in (self.instructions, *sides.values())):
            raise InputError("a noul needs instructions, or a description of true or false")
        object.__setattr__(self, "criteria", dict(sides))


@dataclass(frozen=True, init=False)
class Choice:
    """Picks one option. `criteria` maps each name to a description or None; a list of names will do too."""

    instructions: Content
    criteria: Mapping[str, Content]

    def __init__(self, instructions: Content = None, criteria: Mapping[str, Content] | Sequence[str] = ()) -> None:
        if not isinstance(criteria, Mapping | list | tuple) or not all(isinstance(name, str) for name in criteria):
            raise InputError("a choice's criteria must map option names (text) to descriptions")
        _check_count("a choice", "options", len(criteria))
        name, uses = Counter(iter(criteria)).most_common(1)[0]
        if uses > 1:
            raise InputError(f"duplicate option name {name!r}")
        object.__setattr__(self, "instructions", instructions)
        object.__setattr__(
            self, "criteria", dict(criteria) if isinstance(criteria, Mapping) else dict.fromkeys(criteria)
        )


@dataclass(frozen=True)
class Score:
    """Places the state on a scale. `criteria` lists the levels, lowest first."""

    instructions: Content = None
    criteria: Sequence[Content] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.criteria, list | tuple):
            raise InputError("a score's criteria must be an array of levels, lowest first")
        _check_count("a score", "levels", len(self.criteria))
        if any(level is None for level in self.criteria):
            raise InputError("a score's level cannot be null")
        object.__setattr__(self, "criteria", tuple(self.criteria))


Question: TypeAlias = Noul | Choice | Score
Questions: TypeAlias = Mapping[str, Question | Mapping[str, Any]]

KINDS: dict[str, type[Question]] = {"noul": Noul, "choice": Choice, "score": Score}


def _check_count(kind: str, things: str, count: int) -> None:
    if not 1 <= count <= MOST_OPTIONS:
        raise InputError(f"{kind} needs 1 to {MOST_OPTIONS} {things} in its criteria, not {count}")


def read_question(question: object) -> Question:
    if isinstance(question, Noul | Choice | Score):
        return question
    if not isinstance(question, Mapping):
        raise InputError(f"expected a Noul, Choice, Score or an object with a type, not {type(question).__name__}")
    kind = question.get("type")
    if kind == "box":
        raise InputError("a 'box' question needs an image, and images are not supported")
    if not isinstance(kind, str) or kind not in KINDS:
        raise InputError(f"type must be one of {', '.join(KINDS)}, not {kind!r}")
    criteria: Any = question.get("criteria")
    return KINDS[kind](question.get("instructions"), criteria)


def read_questions(questions: object) -> dict[str, Question]:
    if not isinstance(questions, Mapping) or not questions:
        raise InputError("questions must be a non-empty object that maps ids to questions")
    checked = {}
    for name, question in questions.items():
        if not isinstance(name, str) or not name:
            raise InputError(f"a question id must be non-empty text, not {name!r}")
        try:
            checked[name] = read_question(question)
        except InputError as error:
            raise InputError(f"question {name!r}: {error}") from None
    return checked


def kind_of(question: Question) -> str:
    return type(question).__name__.lower()


def option_keys(question: Question) -> list[str]:
    """In the order that all probabilities follow. A choice's are sorted, so the caller's order changes no bit."""
    if isinstance(question, Noul):
        return ["false", "true"]
    return sorted(question.criteria) if isinstance(question, Choice) else [*map(str, range(len(question.criteria)))]


def wording(question: Question) -> str:
    """Equal for two questions exactly when they read the same. Ids, and the order of options, play no part."""
    criteria = question.criteria or {}
    parts = [criteria.get(key) for key in option_keys(question)] if isinstance(criteria, Mapping) else criteria
    texts = [as_text(part).strip() for part in (question.instructions, *parts)]
    return json.dumps([kind_of(question), option_keys(question), texts])


def as_wire(question: Question) -> dict[str, Any]:
    return {"type": kind_of(question), "instructions": question.instructions, "criteria": question.criteria}
