"""CSV and its relatives, as spreadsheets and people write them."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from umbel.errors import InputError

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # rows; a title or notes may stand above it

Row = tuple[int, list[str]]  # its first line, and its cells


def loosely(name: str) -> str:
    """What is left of a name without its case, and with spaces, hyphens and underscores alike."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).strip().casefold())


@dataclass(frozen=True)
class Table:
    source: str
    header_line: int
    header: list[str]
    rows: list[Row]  # each as wide as the header

    def find(self, name: str) -> int | None:
        exact = [column for column, title in enumerate(self.header) if title == name]
        found = exact or [column for column, title in enumerate(self.header) if loosely(title) == loosely(name)]
        if len(found) > 1:
            raise InputError(f"{self.source}, line {self.header_line}: {len(found)} columns are named {name!r}")
        return found[0] if found else None

    def column(self, name: str) -> int:
        if (found := self.find(name)) is None:
            raise InputError(
                f"{self.source}, line {self.header_line}: there is no column {name!r}, only {self.titles()}"
            )
        return found

    def titles(self) -> str:
        return ", ".join(repr(title[:40]) for title in self.header[:20] if title) + ", …" * (len(self.header) > 20)


def _rows(text: str, separator: str, source: str) -> Iterator[Row]:
    reader, line = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'{source}, line {line}: a quote is misplaced or not closed; write " as "" ({error})'
        ) from None


def read_table(text: str, source: str, expected: Collection[str]) -> Table:
    """The header and the separator are those that show most of the `expected` names."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    names, candidates = set(map(loosely, expected)), []
    for separator in SEPARATORS:
        with suppress(InputError):  # another separator's quotes
            for line, cells in islice(_rows(text, separator, source), HEADER_WITHIN):
                hits = len(names & set(map(loosely, cells)))
                candidates.append(((hits, sum(map(bool, cells)) > 1, -line, len(cells)), separator))
    (_, _, line, _), separator = max(candidates, default=((0, False, -1, 0), ","))
    rows = [row for row in _rows(text, separator, source) if row[0] >= -line]
    if not rows:
        raise InputError(f"{source} is empty")
    header = [title.strip() for title in rows[0][1]]
    for number, cells in rows[1:]:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{source}, line {number}: {len(cells)} cells under {len(header)} columns; "
                f"quote a text that holds {separator!r}"
            )
        cells[:] = [*cells, *[""] * len(header)][: len(header)]
    return Table(source, -line, header, rows[1:])
