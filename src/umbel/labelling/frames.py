"""`Model.label`: answers the rows of a data frame, or of any iterable."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, tee
from typing import Any

from umbel.decisions.answers import Answers
from umbel.decisions.decider import Decider
from umbel.decisions.questions import Questions, read_questions
from umbel.errors import InputError, UmbelWarning
from umbel.io.tables.table import TEXT_COLUMNS, Row, Table, TableOptions
from umbel.labelling.answering import Answerer, item_of
from umbel.labelling.column_choice import SAMPLE_ROWS, choose_states, is_document
from umbel.labelling.task import answer_columns
from umbel.support.notices import warn


class Labeller:
    """Asks the same questions about every row of tables in memory."""

    def __init__(
        self, decider: Decider, questions: Questions, options: TableOptions, probabilities: bool, evidence: int
    ) -> None:
        self._decider = decider
        self._questions = read_questions(questions)
        self._options = options
        self._probabilities = probabilities
        self._evidence = evidence

    def label_frame(self, native: Any) -> Any:
        """The data frame with the answers' columns added."""
        from umbel.io.tables.data_frames import DataFrame

        frame = DataFrame(native)
        column_types, answers = self._answer(frame.table, frame.table.rows())
        return frame.with_columns(column_types, list(answers))

    def label_records(self, items: Iterable[Any]) -> Iterator[dict[str, Any]]:
        """Each item as a dict with its answers, lazily. The first items decide the columns."""
        records = map(as_record, items)
        first_records = list(islice(records, SAMPLE_ROWS))
        if not first_records:
            return iter(())
        to_return, to_answer = tee(chain(first_records, records))
        rows = _rows_of(to_answer, _keys_of(first_records))
        column_types, answers = self._answer(table_of_records(first_records), rows)
        added = (dict(zip(column_types, cells, strict=True)) for cells in answers)
        return map(_merged, to_return, added)

    def _answer(self, table: Table, rows: Iterable[Row]) -> tuple[dict[str, type], Iterator[list[Any]]]:
        """The added columns' types, and each row's added cells. `table` need only have the first rows."""
        states = choose_states(table, self._options, self._questions)
        first_rows = islice(table.rows(), SAMPLE_ROWS)
        has_documents = any(is_document(row.cells[column]) for row in first_rows for column in states.texts)
        columns = answer_columns(
            self._decider,
            self._questions,
            table.header,
            self._probabilities,
            notes=has_documents,
            evidence=self._evidence,
        )

        def cells(answers: Answers | str, note: str) -> list[Any]:
            if note and not has_documents:  # there is no column for it
                warn(UmbelWarning(f"a document among the rows was not read in full: {note}"))
            return columns.cells(answers, note)

        answerer = Answerer(self._decider, self._questions, cells, len(columns.kinds), self._evidence)
        return columns.kinds, chain.from_iterable(answerer.answer(item_of(states, row) for row in rows))


def as_record(item: Any) -> Mapping[Any, Any]:
    """An item of a caller's list as a row: a dict is one already, and anything else is its text."""
    return item if isinstance(item, Mapping) else {TEXT_COLUMNS[0]: item}


def table_of_records(records: Sequence[Mapping[Any, Any]]) -> Table:
    """A table with a column for each key that any of the records has."""
    keys = _keys_of(records)
    return Table("the rows", "memory", list(map(str, keys)), lambda: _rows_of(records, keys))


def _keys_of(records: Iterable[Mapping[Any, Any]]) -> list[Any]:
    return list(dict.fromkeys(key for record in records for key in record))


def _rows_of(records: Iterable[Mapping[Any, Any]], keys: Sequence[Any]) -> Iterator[Row]:
    return (Row(number, list(map(record.get, keys))) for number, record in enumerate(records, 1))


def _merged(record: Mapping[Any, Any], added: dict[str, Any]) -> dict[str, Any]:
    if clash := added.keys() & record.keys():
        raise InputError(f"a row has the key {min(clash)!r}, which the first rows lacked and an answer would replace")
    return {**record, **added}


def options_for(text_column: str | Sequence[str] | None, image_column: str | None) -> TableOptions:
    """The options that the library's arguments of those names stand for."""
    text_columns = (text_column,) if isinstance(text_column, str) else tuple(map(str, text_column or ()))
    return TableOptions(text_columns, image_column)


def label_rows(
    decider: Decider,
    rows: Any,
    questions: Questions,
    text: str | Sequence[str] | None,
    image: str | None,
    probabilities: bool,
    evidence: int,
) -> Any:
    """The rows with their answers: a data frame for a data frame, a list for a list, and else an iterator."""
    from umbel.io.tables.data_frames import is_data_frame  # its library is slow to import

    labeller = Labeller(decider, questions, options_for(text, image), probabilities, evidence)
    if is_data_frame(rows):
        return labeller.label_frame(rows)
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
        raise InputError(
            f"label takes a pandas, Polars or Arrow table, or an iterable of rows, not {type(rows).__name__}"
        )
    records = labeller.label_records(rows)
    return list(records) if isinstance(rows, Sequence) else records
