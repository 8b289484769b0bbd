"""Writes some rows of a table for a person to label. `worksheet_format` has the columns, and reads them back."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from umbel.decisions.content import as_text
from umbel.errors import InputError
from umbel.io.tables.table import IMAGE_COLUMN, Row, Table, loosely
from umbel.io.tables.writing import format_of
from umbel.labelling.columns import FILE, LINE
from umbel.labelling.outputs import check_header_fits, publish
from umbel.labelling.state_columns import IMAGE_ENDINGS, StateColumns, path_in
from umbel.labelling.worksheet_format import CHECKED, FORMAT, FORMATS, TEXT, Origin, is_formula, protected
from umbel.support.progress import Say

ORIGINAL = "_original"  # after a user's column whose name the worksheet needs
NEGATIVE_NUMBER = re.compile(r"-(0|[1-9][0-9]*)(\.[0-9]+)?")


class WorksheetRow(NamedTuple):
    """A row of the user's table, and its cells under the columns that a person works in."""

    row: Row
    work: Sequence[Any]


class Worksheet:
    """A review or an audit of one table, before it is written.

    First come each row's place and what the model read, then the `work_titles`, and then the user's other columns.
    """

    def __init__(self, path: Path, origin: Origin, states: StateColumns, work_titles: Sequence[str]) -> None:
        if states.are_requests and states.has_images():
            raise InputError(f"the {origin} cannot hold the images of requests; use a table with --image-column")
        self.path = path
        self._origin = origin
        self._states = states
        self._state_titles = [LINE, FILE, TEXT] if states.table.kind == "folder" else [LINE, TEXT]
        if states.has_images():
            self._state_titles.append(IMAGE_COLUMN)
        reserved = [LINE, FILE, TEXT, IMAGE_COLUMN, FORMAT]
        _check_distinct([*reserved, *work_titles], origin)
        self._kept_titles = _kept_titles(states, taken=[*reserved, CHECKED, *work_titles])
        self._header = [*self._state_titles, *work_titles, *self._kept_titles.values(), FORMAT]
        check_header_fits(path, self._header)

    def write(self, rows: Sequence[WorksheetRow], say: Say) -> None:
        written = [self._written(row, work) for row, work in rows]
        table = Table(
            source=f"the {self._origin}",
            kind="memory",
            header=self._header,
            rows=lambda: iter(written),
            wants_bom=self._states.table.wants_bom,
        )
        publish(self.path, table, {}, written, say, neutralise_formulas=True)

    def _written(self, row: Row, work: Sequence[Any]) -> Row:
        text, image = self._text_and_image(row)
        state_cells = {
            LINE: row.line,
            FILE: row.cells[0],  # a folder's only column
            TEXT: protected(text),
            IMAGE_COLUMN: image,
        }
        cells = [*(state_cells[title] for title in self._state_titles), *work]
        number_formats = {}
        for column in self._kept_titles:
            if column in row.number_formats:
                number_formats[len(cells)] = row.number_formats[column]
            cells.append(self._kept_cell(row.cells[column]))
        return Row(row.line, [*cells, FORMATS[self._origin]], number_formats)

    def _kept_cell(self, cell: Any) -> Any:
        """A CSV's -5 is a number and not a formula, so it needs no quote."""
        is_negative = isinstance(cell, str) and NEGATIVE_NUMBER.fullmatch(cell)
        return Decimal(cell) if is_negative and format_of(self.path) in ("csv", "tsv") else cell

    def _text_and_image(self, row: Row) -> tuple[str, Any]:
        """The row's text as the model read it, and its image or None."""
        states = self._states
        file = states.file_of(row)
        if states.image is None:
            if file and file.suffix.lower() in IMAGE_ENDINGS:
                return "", self._name_of(file)
            state, _ = states.of(row)
            return as_text(state), None
        state, _ = replace(states, image=None).of(row)
        image = row.cells[states.image]
        if isinstance(image, dict):  # as data sets on the hub have it
            image = image.get("bytes") or image.get("path")
            file = path_in(image, states.table.folder)
        return as_text(state), self._name_of(file) if file else image

    def _name_of(self, file: Path) -> str:
        """The file's path from the worksheet's folder, spelt so that no spreadsheet takes it for a formula."""
        name = os.path.relpath(file, self.path.parent)
        return os.path.join(os.curdir, name) if is_formula(name) else name


def _check_distinct(titles: Sequence[str], origin: Origin) -> None:
    """Refuses a question that is named like one of the worksheet's other columns."""
    taken = set()
    for title in titles:
        if loosely(title) in taken:
            raise InputError(f"the {origin} has a column {title!r} of its own; give that question another id")
        taken.add(loosely(title))


def _kept_titles(states: StateColumns, taken: Sequence[str]) -> Mapping[int, str]:
    """The title of each of the user's columns, by its index. Those that the worksheet shows anyway are left out."""
    table = states.table
    if table.kind == "folder":
        return {}
    own_titles = set(map(loosely, taken))
    all_titles = own_titles | set(map(loosely, table.header))
    titles = {}
    for column, title in enumerate(table.header):
        is_the_text = states.texts == (column,) and loosely(title) == TEXT
        is_the_image = states.image == column and loosely(title) == IMAGE_COLUMN
        if is_the_text or is_the_image:
            continue
        titles[column] = title
        if loosely(title) in own_titles:
            while loosely(titles[column]) in all_titles:
                titles[column] += ORIGINAL
            all_titles.add(loosely(titles[column]))
    return titles
