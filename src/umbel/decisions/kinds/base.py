"""What every kind of question provides. The rest of Umbel asks a `Kind`, and never tests a question's type."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from umbel.decisions.content import Content, as_text, render
from umbel.decisions.kinds.label_cells import LabelCell, LabelColumn, find_name, means_no_label
from umbel.decisions.passage import Passage
from umbel.decisions.probability import softmax
from umbel.decisions.rich_text import RichText
from umbel.decisions.style import Style
from umbel.errors import InputError
from umbel.images.image import Edges
from umbel.support.plurals import first_few

MAX_OPTIONS = 255
PROBABILITY = {"ge": 0, "le": 1}  # a field's bounds, for the wire schema
CHOOSE_ONE = "Answer with one option."
NAMES_IN_A_MESSAGE = 12
MAX_SHARE = 1e300  # of a soft label, so that the shares' sum is finite


class Question:
    """The base of `Noul`, `Choice`, `Score` and `Box`."""

    instructions: Content
    criteria: Any


class Answer:
    """The base of their answers. Each is a dataclass, whose fields and their metadata also describe it on the wire."""

    type: str
    readout: str
    sure: bool | None  # whether a certificate covers it; None if its question is not certified
    evidence: tuple[Passage, ...] | None  # best first, and empty if no passage stands out; None unless asked for


@dataclass(frozen=True, eq=False)
class Label:
    """The right answer to a question, for training and evaluation."""

    question: Question
    target: tuple[float, ...]  # a share for each option, in the order of `option_keys`; or a box's edges
    best: int  # the index of the right option in `option_names`


class Scores(NamedTuple):
    """What a read-out found for one question."""

    logits: list[float]  # in the order of `option_keys`; for a place in an image, of its cells, corner after corner
    loops: int | None = None  # the most that a looped model took
    grid_columns: int = 0  # of that image
    familiarity: float | None = None  # the cosine to the nearest training text, if a sentence encoder read the state


class Option(NamedTuple):
    """One of the things that a question lets the model choose among."""

    key: str  # in an answer's probabilities
    name: str | None  # None if its description is all that there is to it
    description: Content


class Wording(NamedTuple):
    """A question as the user's message to a model that will reply in words."""

    message: RichText
    instruction: str  # how to answer
    reply_start: str  # words that are put in the model's mouth
    replies: tuple[str, ...]  # in the order of `option_keys`
    has_prior: bool  # an untrained model's liking for some of these replies should be offset


class Column(NamedTuple):
    """A column that an answer adds to a table."""

    ending: str  # of its name, after the question's id
    value_type: type
    value: Callable[[Any], Any]  # takes the answer


class Display(NamedTuple):
    """An answer as a terminal shows it."""

    verdict: str
    bars: list[tuple[str, float]]
    is_ranked: bool = False  # the likeliest come first, so the last may be left out


class WireCriteria(NamedTuple):
    """The `criteria` of a question on the wire."""

    annotation: Any
    constraints: Mapping[str, Any]  # as pydantic's `Field` takes them; without a default, criteria are required


Q = TypeVar("Q", bound=Question)
A = TypeVar("A", bound=Answer)


class Kind(ABC, Generic[Q, A]):
    """All that depends on which kind a question is."""

    name: ClassVar[str]  # its `type` on the wire
    question_type: Any  # the class: it takes instructions and criteria, and checks them
    answer_type: type[A]
    wire_criteria: ClassVar[WireCriteria | None] = None

    is_binary: ClassVar[bool] = False  # its options are always no and yes, so one head can answer any question of it
    is_ordinal: ClassVar[bool] = False  # its options have an order, so a near miss is better than a far one
    points_into_image: ClassVar[bool] = False  # it is answered with a place in the state's image, not an option

    @abstractmethod
    def options(self, question: Q) -> list[Option]:
        """The options, in the order in which they were written."""

    def option_keys(self, question: Q) -> list[str]:
        """The options' keys, in the order that all logits and probabilities follow."""
        return [option.key for option in self.options(question)]

    def ordered_options(self, question: Q) -> list[Option]:
        """The options in the order of `option_keys`."""
        by_key = {option.key: option for option in self.options(question)}
        return [by_key[key] for key in self.option_keys(question)]

    def option_names(self, question: Q) -> list[str]:
        """What people call each option, in the order of `option_keys`."""
        return [
            as_text(option.description) if option.name is None else option.name
            for option in self.ordered_options(question)
        ]

    def option_lines(self, question: Q) -> list[RichText]:
        """Each option as an item of a list in a prompt."""
        return [list_item(option.name, option.description) for option in self.ordered_options(question)]

    def reply_names(self, question: Q) -> list[str]:
        """What the model would write to pick each option."""
        return self.option_names(question)

    def wording(self, question: Q, style: Style) -> Wording:
        return self.wording_of_list(question, self.option_lines(question), self.reply_names(question), style)

    def wording_of_list(
        self, question: Q, lines: Sequence[RichText], reply_names: Sequence[str], style: Style
    ) -> Wording:
        """The question above a list of its options."""
        message = RichText.of(heading(question), RichText.of_lines(lines), "\n")
        replies = tuple(f" {name}" for name in reply_names)
        return Wording(message, CHOOSE_ONE, style.option_start, replies, has_prior=True)

    def text_for_heads(self, question: Q) -> str:
        """What a head reads of the question. It knows the options already."""
        return as_text(question.instructions).strip()

    @abstractmethod
    def answer(self, question: Q, scores: Scores, readout: str) -> A: ...

    @abstractmethod
    def probabilities(self, answer: A) -> list[float]:
        """The answer's probabilities, in the order of `option_names`."""

    @abstractmethod
    def confidence(self, answer: A) -> float:
        """0 for an even spread, and 1 for certainty."""

    def window_rank(self, answer: A) -> float:
        """Among the windows of a long state, the one whose answer ranks highest decides."""
        return self.confidence(answer)

    @abstractmethod
    def label(self, answer: A) -> Any:
        """The likeliest option, as a table holds it and `umbel train` reads it."""

    def place(self, answer: A) -> Edges | None:
        """Where the answer points, if this kind `points_into_image`."""
        return None

    def settle_column(self, question: Q, cells: Sequence[LabelCell]) -> LabelColumn:
        """Decides what only a whole column of labels can tell, such as its scale. Blank cells are not among these."""
        return LabelColumn(cells)

    @abstractmethod
    def read_label(self, question: Q, value: object, target: object = None) -> Label | None:
        """Reads one cell of a settled column, and its soft `target` if it has one. None if it holds no label."""

    def columns(self) -> list[Column]:
        """The columns that hold the answer itself."""
        return [Column("", str, self.label)]

    @abstractmethod
    def display(self, answer: A) -> Display: ...


class OptionKind(Kind[Q, A]):
    """A kind whose answer follows from one probability for each option."""

    @abstractmethod
    def from_probabilities(self, question: Q, probabilities: Sequence[float]) -> A:
        """Takes them in the order of `option_keys`."""

    def answer(self, question: Q, scores: Scores, readout: str) -> A:
        answer: Any = self.from_probabilities(question, softmax(scores.logits))
        finished: A = replace(answer, readout=readout, loops=scores.loops)
        return finished

    def find_option(self, question: Q, value: object) -> int | None:
        """The index of the option that a label stands for, if any."""
        return find_name(self.option_names(question), value)

    def known_labels(self, question: Q) -> str:
        """The labels that `find_option` takes, for a message."""
        return first_few(list(map(repr, self.option_names(question))), NAMES_IN_A_MESSAGE)

    def read_label(self, question: Q, value: object, target: object = None) -> Label | None:
        # An option may be named "N/A", so options come before the words for a missing label.
        best = None if value is None or value == "" else self.find_option(question, value)
        if best is None and not means_no_label(value):
            raise self._unknown_label(question, value)
        if target is not None:
            shares = self._read_shares(question, target)
            return Label(question, shares, shares.index(max(shares)) if best is None else best)
        if best is None:
            return None
        option_count = len(self.option_keys(question))
        return Label(question, tuple(float(option == best) for option in range(option_count)), best)

    def _read_shares(self, question: Q, target: object) -> tuple[float, ...]:
        """A soft label as shares that add up to 1."""
        if not isinstance(target, Mapping):
            raise InputError("a target must map options to their shares")
        keys = self.option_keys(question)
        shares = [0.0] * len(keys)
        for key, share in target.items():
            option = keys.index(key) if key in keys else self.find_option(question, key)
            if option is None:
                raise self._unknown_label(question, key)
            if isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share < MAX_SHARE:
                raise InputError(f"a target's share must be a number of at least 0, not {share!r}")
            shares[option] += share
        total = math.fsum(shares)
        if not total:
            raise InputError("a target needs a share above 0")
        return tuple(share / total for share in shares)

    def _unknown_label(self, question: Q, value: object) -> InputError:
        return InputError(f"unknown label {str(value)[:60]!r}; use {self.known_labels(question)}")


def heading(question: Question) -> RichText:
    """What stands above a list of options."""
    return RichText.of("Question: ", render(question.instructions).strip() or "Which option fits best?", "\nOptions:\n")


def list_item(name: str | None, description: Content) -> RichText:
    text = render(description)
    if name is not None:
        text = RichText.of(name, ": ", text) if text else RichText.of(name)
    return RichText.of("- ", text.indented("  "))


def check_option_count(kind: str, things: str, count: int) -> None:
    if not 1 <= count <= MAX_OPTIONS:
        raise InputError(f"{kind} needs 1 to {MAX_OPTIONS} {things} in its criteria, not {count}")


def clamped(share: float) -> float:
    return min(1.0, max(0.0, share))
