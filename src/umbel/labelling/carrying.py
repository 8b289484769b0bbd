"""Carries the columns that a person added to an earlier output over to the new one."""

from collections import UserString, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from umbel.decisions.kinds import KINDS
from umbel.errors import InputError
from umbel.io.tables.cells import as_cell_text, filled
from umbel.io.tables.parquet import common_type
from umbel.io.tables.reading import open_table
from umbel.io.tables.table import Row, Table, TableOptions, distinct_titles, loosely
from umbel.io.text import plain_lines
from umbel.labelling.columns import CONFIDENCE, ERROR, EVIDENCE, NOTE, PAGE, PROBABILITY, RENAMED, SURE, WINDOW
from umbel.labelling.state_columns import StateColumns
from umbel.support.plurals import counted
from umbel.support.progress import Say

EARLIER = "_earlier"  # after the name of a carried column, if the new output has one like it
OTHER_ENDINGS = (CONFIDENCE, SURE, EVIDENCE, WINDOW)  # of a question's columns, besides those of its kind


class EarlierRow(NamedTuple):
    """A row of the earlier output."""

    all_cells_key: bytes  # of all the input's columns that it has
    state_key: bytes  # of those that say what the model read
    own: Row | None  # with only the person's cells; None if they are all blank


class CarriedColumns:
    """The person's own columns in an earlier output: those that are neither the input's nor Umbel's."""

    def __init__(self, path: Path, states: StateColumns) -> None:
        self._path = path
        earlier = open_table(str(path), TableOptions(header_line=1))
        if earlier.kind == "folder":
            raise InputError(f"--carry takes an earlier output, and {path} is a folder")
        places = _places_of_input_columns(states.table, earlier)
        self._shared_columns = list(places)
        self._state_columns = _state_columns(states)
        for column in self._state_columns or [0]:
            if column not in places:
                raise InputError(
                    f"{path} has no column {states.table.header[column]!r} in its first row, "
                    "so its rows cannot be matched with those of the input"
                )

        not_own = {*places.values(), *_umbel_columns(earlier.header)}
        own_columns = [column for column in range(len(earlier.header)) if column not in not_own]
        self._titles = [earlier.header[column].strip() or f"column {column + 1}" for column in own_columns]
        self._rows = [
            EarlierRow(
                _key(row, places.values()),
                _key(row, (places[column] for column in self._state_columns)),
                _own_part(row, own_columns),
            )
            for row in earlier.rows()
        ]

    def kinds(self, other_titles: Iterable[str]) -> dict[str, type]:
        """The type of each carried column's values, by a name that none of the output's `other_titles` has."""
        taken = set(map(loosely, other_titles))
        kinds = {}
        for column, title in enumerate(self._titles):
            while loosely(title) in taken:
                title += EARLIER
            taken.add(loosely(title))
            kinds[title] = _type_of([row.own.cells[column] for row in self._rows if row.own])
        return kinds

    def match(self, rows: Iterable[Row], say: Say) -> dict[int, Row]:
        """The person's cells for each of the input's rows that has any, by its index.

        A row takes those of the earlier row with the same cells; equal rows pair up in order. One that is left takes
        those of the earlier row with the same text, if there is no doubt which that is.
        """
        unmatched: defaultdict[bytes, deque[EarlierRow]] = defaultdict(deque)
        for earlier in self._rows:
            unmatched[earlier.all_cells_key].append(earlier)
        pairs = {}
        new_by_state = defaultdict(list)
        for index, row in enumerate(rows):
            if equals := unmatched.get(_key(row, self._shared_columns)):
                pairs[index] = equals.popleft()
            elif self._state_columns:
                new_by_state[_key(row, self._state_columns)].append(index)

        earlier_by_state = defaultdict(list)
        for equals in unmatched.values():
            for earlier in equals:
                earlier_by_state[earlier.state_key].append(earlier)
        for key, indexes in new_by_state.items():
            if len(indexes) == len(earlier_by_state[key]) == 1:
                pairs[indexes[0]] = earlier_by_state[key][0]

        matched = {index: earlier.own for index, earlier in pairs.items() if earlier.own}
        self._report(len(matched), say)
        return matched

    def added_to(self, row: Row, own: Row | None) -> Row:
        """The row with the person's cells after its last."""
        if own is None:
            return row._replace(cells=[*row.cells, *[None] * len(self._titles)])
        formats = {len(row.cells) + column: number_format for column, number_format in own.number_formats.items()}
        # The writers put a quote before an added `str` that looks like a formula, but these must stay as they were.
        cells = [UserString(cell) if isinstance(cell, str) else cell for cell in own.cells]
        return row._replace(cells=[*row.cells, *cells], number_formats={**row.number_formats, **formats})

    def _report(self, matched_rows: int, say: Say) -> None:
        if not self._titles:
            say(f"{self._path} has no columns of your own to carry along")
            return
        say(f"carried {', '.join(map(repr, self._titles))} along from {self._path}, for {counted(matched_rows, 'row')}")
        if lost := sum(row.own is not None for row in self._rows) - matched_rows:
            say(f"your cells in {counted(lost, 'row')} of it match no row now, so only the earlier file has them")


def _state_columns(states: StateColumns) -> list[int]:
    """The input's columns that say what the model reads."""
    if states.table.kind == "folder":
        return [0]
    return [*states.texts, *([] if states.image is None else [states.image])]


def _places_of_input_columns(table: Table, earlier: Table) -> dict[int, int]:
    """The earlier output's column for each of the input's that it has."""
    places = {title: column for column, title in enumerate(_comparable(earlier.header))}
    return {column: places[title] for column, title in enumerate(_comparable(table.header)) if title in places}


def _comparable(header: Sequence[str]) -> list[str]:
    """Distinct titles, which are the same whether or not an output's format has numbered the repeated ones."""
    return list(map(loosely, distinct_titles(list(map(loosely, header)))))


def _umbel_columns(header: Sequence[str]) -> Iterator[int]:
    """The columns that Umbel added, for any question that was asked then. Each question has one for its confidence."""
    ends = [column for column, title in enumerate(header) if title.startswith(ERROR)]
    titles = header[: ends[-1] + 1] if ends else header  # Umbel writes nothing after the errors
    names = [title.removesuffix(CONFIDENCE) for title in titles if title.endswith(CONFIDENCE)]
    endings = {*OTHER_ENDINGS, *(column.ending for kind in KINDS.values() for column in kind.columns())}
    known = {name + ending for name in names for ending in endings} | {NOTE, ERROR}
    known |= {name + PAGE for name in names if name + EVIDENCE in titles}  # a person may note pages too
    starts = (*(name + PROBABILITY for name in names), NOTE + RENAMED, ERROR + RENAMED)
    return (column for column, title in enumerate(titles) if title in known or title.startswith(starts))


def _key(row: Row, columns: Iterable[int]) -> bytes:
    """Equal for two rows whose cells are the same, but for what writing them and saving them again may change."""
    texts = [plain_lines(as_cell_text(row.cells[column])).strip().lstrip("'") for column in columns]
    return xxhash.xxh3_128_digest(ascii(texts).encode())


def _own_part(row: Row, columns: Sequence[int]) -> Row | None:
    cells = [None if row.cells[column] == "" else row.cells[column] for column in columns]
    formats = {
        place: row.number_formats[column] for place, column in enumerate(columns) if column in row.number_formats
    }
    return Row(row.line, cells, formats) if filled(cells) else None


def _type_of(cells: Sequence[Any]) -> type:
    """The type under which Parquet can hold all of the cells."""
    values = [cell for cell in cells if cell is not None]
    largest_int = max((abs(value) for value in values if type(value) is int), default=0)
    return common_type(set(map(type, values)), largest_int)
