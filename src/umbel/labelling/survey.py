"""A pass over a whole table before the work, which finds its faults and tells it from any other."""

import random
from pathlib import Path
from typing import NamedTuple

import xxhash

from umbel.errors import InputError
from umbel.io.tables.table import Row, TableOptions, loosely
from umbel.labelling.state_columns import StateColumns
from umbel.support.progress import Say

SAMPLE_ROWS = 64


class Findings(NamedTuple):
    total: int
    digest: str
    sample: list[Row]


class Survey:
    """Knows the `count` of rows to answer. Of all rows, it knows the `total`, a `digest` and a random `sample`.

    A file that a row names counts by its size and time. With `must_fit_sheet`, rows that xlsx cannot hold are refused.
    """

    def __init__(self, path: Path, states: StateColumns, limit: int | None, *, must_fit_sheet: bool) -> None:
        self._path = path
        self._states = states
        self._limit = limit
        self._stamp = _size_and_time(path)
        self.total, self.digest, self.sample = self._read(must_fit_sheet)
        self.count = self.total if limit is None else min(limit, self.total)

    def check_unchanged(self) -> None:
        """Refuses a table whose rows are no longer those that were surveyed."""
        table = self._states.table
        may_have_changed = table.kind == "folder" or _size_and_time(self._path) != self._stamp
        if may_have_changed and self._read(must_fit_sheet=False).digest != self.digest:
            raise InputError(f"{table.source} changed during the run; put it back as it was, or give --restart")

    def _read(self, must_fit_sheet: bool) -> Findings:
        if must_fit_sheet:
            from umbel.io.tables.xlsx_writing import check_fit  # its library is slow to import
        table = self._states.table
        total = 0
        sample: list[Row] = []
        draw = random.Random(0)
        digest = xxhash.xxh3_128(ascii(table.header).encode())  # stored journals hold it, so its recipe must stay
        for total, row in enumerate(table.rows(), 1):
            file = self._states.file_of(row)
            stamp = _size_and_time(file) if file else None
            digest.update(ascii((row.cells, stamp)).encode())
            if must_fit_sheet and (self._limit is None or total <= self._limit):
                check_fit(row, total, table.source)
            if total <= SAMPLE_ROWS:
                sample.append(row)
            elif (place := draw.randrange(total)) < SAMPLE_ROWS:
                sample[place] = row
        return Findings(total, digest.hexdigest(), sample)


def say_how_it_is_read(states: StateColumns, reading: TableOptions, say: Say) -> None:
    """Says what was left out of the table, and which column is its text if that was a guess."""
    table = states.table
    for note in table.notes:
        say(f"{table.source}: {note}")
    for flag in _idle_flags(reading, table.kind):
        say(f"{flag} has no effect on {table.source}")
    if states.texts and not reading.text_columns and "questions" not in table.header:
        title = table.header[states.texts[0]]
        if loosely(title) != "text":
            say(f"reading the column {title!r}")


def _idle_flags(reading: TableOptions, kind: str) -> list[str]:
    """The flags that were given, but that a table of this kind has no use for."""
    is_idle = {
        "--sheet": reading.sheet is not None and kind != "workbook",
        "--separator": reading.separator is not None and kind != "csv",
        "--quotes": reading.quotes is not None and kind != "csv",
        "--header-line": reading.header_line is not None and kind in ("parquet", "folder"),
        "--encoding": reading.encoding is not None and kind in ("parquet", "workbook"),
        "--text-column": bool(reading.text_columns) and kind == "folder",
        "--image-column": reading.image_column is not None and kind == "folder",
    }
    return [flag for flag in is_idle if is_idle[flag]]


def _size_and_time(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):  # there is no such file, or a cell holds no possible name
        return None
    return status.st_size, status.st_mtime_ns
