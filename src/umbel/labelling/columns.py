"""The columns that answers add to a table."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from umbel.decisions.answers import Answer, Answers
from umbel.decisions.kinds import kind_of
from umbel.decisions.kinds.base import Column
from umbel.decisions.passage import NO_PASSAGE
from umbel.decisions.questions import Question
from umbel.io.tables.table import loosely

ERROR = "umbel_error"
NOTE = "umbel_note"
LINE = "umbel_line"  # in a review: the row's line in its table
FILE = "umbel_file"  # in a folder's review: the row's file
CONFIDENCE = "_confidence"  # after a question's id
SURE = "_sure"  # after the id of a question that is certified
PROBABILITY = "_p_"  # before an option
WINDOW = "_window"
EVIDENCE = "_evidence"
PAGE = "_page"
RENAMED = "_umbel"  # after a name that is taken


class Columns:
    """The added columns: some for each question, then one for notes if they are wanted, and last one for errors.

    A question whose columns would clash with the table's, or with an earlier question's, gets a longer name.
    """

    def __init__(
        self,
        questions: Mapping[str, Question],
        header: Sequence[str],
        probabilities: bool,
        windows: bool,
        notes: bool,
        certified: Collection[str] = (),
        evidence: int = 0,
    ) -> None:
        """`certified` are the ids of the questions whose answers say whether they are sure.

        `evidence` is the number of passages that each answer is to have.
        """
        self.kinds: dict[str, type] = {}  # the type of each column's values, by its name
        self.renamed: dict[str, str] = {}  # the name that was given, by the one that was taken
        self.has_notes = notes
        self.evidence = evidence
        self._taken = set(map(loosely, header))
        self._answer_columns: list[tuple[str, Column]] = []  # each with its question's id
        for name, question in questions.items():
            columns = list(_columns_of(question, probabilities, windows, name in certified))
            if evidence:
                columns += [Column(EVIDENCE, str, _passages), Column(PAGE, str, _pages)]
            self._add(name, {column.ending: column.value_type for column in columns})
            self._answer_columns += [(name, column) for column in columns]
        if notes:
            self._add(NOTE, {"": str})
        self._add(ERROR, {"": str})

    def cells(self, answers: Answers | str, note: str = "") -> list[Any]:
        """A row's added cells, from its answers or from the error that says why it has none."""
        notes = [note or None] if self.has_notes else []
        if isinstance(answers, str):
            blanks = [None] * len(self._answer_columns)
            return [*blanks, *notes, answers]
        values = [column.value(answers[name]) for name, column in self._answer_columns]
        return [*values, *notes, None]

    def error_in(self, cells: Sequence[Any]) -> Any:
        """The error among a row's added cells, or None."""
        return cells[-1]

    def note_in(self, cells: Sequence[Any]) -> Any:
        """The note among a row's added cells, or None."""
        return cells[-2] if self.has_notes else None

    def _add(self, name: str, types_by_ending: Mapping[str, type]) -> None:
        """Adds a column for each ending, under a name with which none of them clashes."""
        stem = name
        while any(loosely(stem + ending) in self._taken for ending in types_by_ending):
            stem += RENAMED
        if stem != name:
            self.renamed[name] = stem
        for ending, value_type in types_by_ending.items():
            self.kinds[stem + ending] = value_type
            self._taken.add(loosely(stem + ending))


def _columns_of(question: Question, probabilities: bool, windows: bool, is_certified: bool) -> Iterator[Column]:
    kind = kind_of(question)
    yield from kind.columns()
    yield Column(CONFIDENCE, float, kind.confidence)
    if is_certified:
        yield Column(SURE, bool, lambda answer: answer.sure)
    if probabilities:
        for index, key in enumerate(kind.option_keys(question)):
            yield Column(f"{PROBABILITY}{key}", float, partial(_probability, index))
    if windows and not kind.points_into_image:
        yield Column(WINDOW, str, _window)


def _probability(index: int, answer: Answer) -> float:
    return kind_of(answer).probabilities(answer)[index]


def _passages(answer: Answer) -> str:
    """A line for each passage, the best first."""
    lines = [
        (f"[{passage.field}] " if passage.field else "") + " ".join(passage.text.split())
        for passage in answer.evidence or ()
    ]
    return "\n".join(lines) or f"({NO_PASSAGE})"


def _pages(answer: Answer) -> str | None:
    """Each passage's page, in the same order. None if none has one."""
    pages = [passage.page for passage in answer.evidence or ()]
    return ", ".join(str(page or "none") for page in pages) if any(pages) else None


def _window(answer: Any) -> str | None:
    """Which window of a long state decided, or None if the whole state was read."""
    window = answer.window
    return f"{window.number} of {window.count}: {window.begins}" if window else None
