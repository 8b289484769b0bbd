"""What a job asks of each row, in a form that can be sent to other machines."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from umbel.decisions.answers import Answer, Answers
from umbel.decisions.decider import Decider
from umbel.decisions.kinds import kind_of
from umbel.decisions.questions import Question
from umbel.io.tables.reading import open_table
from umbel.io.tables.table import TableOptions
from umbel.labelling.answering import Answerer, RowState, item_of
from umbel.labelling.column_choice import choose_states
from umbel.labelling.columns import Columns
from umbel.labelling.state_columns import StateColumns
from umbel.runtime import Runtime


class Entry(NamedTuple):
    """One row's result, as the journal holds it."""

    cells: list[Any]  # of the added columns
    least_confidence: float | None  # None if it has no answers
    review_cells: list[Any]  # each question's label, and then its confidence
    runners_up: Sequence[str | None] = ()  # each question's second likeliest option; journals before format 3 lack them

    @property
    def labels(self) -> list[Any]:
        return self.review_cells[0::2]

    @property
    def confidences(self) -> list[float]:
        return self.review_cells[1::2]


@dataclass(frozen=True)
class Task:
    """A table, and the questions for each of its rows."""

    path: str
    reading: TableOptions
    questions: Mapping[str, Question]
    probabilities: bool
    evidence: int = 0  # passages for each answer

    @property
    def cell_options(self) -> tuple[object, ...]:
        """All of it that decides a question's cells, besides the question and the row."""
        return self.probabilities, self.evidence

    def states(self) -> StateColumns:
        """Opens the table, and chooses the columns that the model reads."""
        table = open_table(self.path, self.reading, self.questions)
        return choose_states(table, self.reading, self.questions)

    def row_states(self, states: StateColumns, first: int, end: int) -> Iterator[RowState]:
        """The states of the rows from `first` up to `end`, counted from 0."""
        return (item_of(states, row) for row in islice(states.table.rows(), first, end))

    def columns(self, model: Runtime, header: list[str], *, notes: bool) -> Columns:
        """The columns that the model's answers add to a table with that header."""
        return answer_columns(
            model.decider, self.questions, header, self.probabilities, notes=notes, evidence=self.evidence
        )

    def answerer(self, model: Runtime, columns: Columns) -> Answerer[Entry]:
        return _entry_answerer(model, self.questions, columns)


def answer_columns(
    decider: Decider,
    questions: Mapping[str, Question],
    header: list[str],
    probabilities: bool,
    *,
    notes: bool,
    evidence: int = 0,
) -> Columns:
    """The columns that a decider's answers add to a table with that header."""
    certified = [name for name, question in questions.items() if decider.assurance.guarantee_of(name, question)]
    return Columns(questions, header, probabilities, decider.has_windows, notes, certified, evidence)


def _entry_answerer(model: Runtime, questions: Mapping[str, Question], columns: Columns) -> Answerer[Entry]:
    """An `Answerer` that gives an `Entry` for each row."""
    option_names = {
        name: kind_of(question).option_names(question)
        for name, question in questions.items()
        if has_runner_up(question)
    }

    def entry_of(answers: Answers | str, note: str) -> Entry:
        cells = columns.cells(answers, note)
        if isinstance(answers, str):
            return Entry(cells, None, [])
        confidences = []
        review_cells = []
        for answer in answers.values():
            kind = kind_of(answer)
            confidence = kind.confidence(answer)
            confidences.append(confidence)
            review_cells += [kind.label(answer), confidence]
        runners_up = [_runner_up(option_names.get(name), answer) for name, answer in answers.items()]
        return Entry(cells, min(confidences), review_cells, runners_up)

    cell_count = len(columns.kinds) + 3 * len(questions)
    return Answerer(model.decider, questions, entry_of, cell_count, columns.evidence)


def has_runner_up(question: Question) -> bool:
    """Whether it tells a person anything which option came second."""
    kind = kind_of(question)
    return not kind.is_binary and len(kind.options(question)) > 1


def _runner_up(option_names: Sequence[str] | None, answer: Answer) -> str | None:
    if option_names is None:
        return None
    probabilities = kind_of(answer).probabilities(answer)
    _, second = heapq.nlargest(2, range(len(probabilities)), key=probabilities.__getitem__)
    return option_names[second]
