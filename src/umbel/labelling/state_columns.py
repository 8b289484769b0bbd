"""Makes a row's state from its cells, and from the files that they name."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from umbel.decisions.assets import IMAGE_STARTS, beside, decoded, with_images
from umbel.decisions.content import MAX_NESTING
from umbel.errors import InputError
from umbel.images.image import Image
from umbel.io.documents import Document, read_document
from umbel.io.strict_json import parse_json
from umbel.io.tables.cells import as_cell_text, as_json, is_blank
from umbel.io.tables.table import Row, Table, distinct_titles
from umbel.io.text import plain_lines

IMAGE_ENDINGS = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".heic", ".avif")
REQUEST_IMAGES = ("assets", "images")  # the fields of a request that hold its images


@dataclass(frozen=True)
class StateColumns:
    """The columns of a table that the model reads. For a folder there are none: it reads each row's file."""

    table: Table
    texts: tuple[int, ...]
    image: int | None

    def of(self, row: Row) -> tuple[Any, str]:
        """The row's state, and a note on what could not be read of its files."""
        notes: list[str] = []
        if self.table.kind == "folder":
            state = self._content(self.file_of(row), notes)
            return state, "; ".join(notes)

        cells = [self._content(row.shown(column), notes) for column in self.texts]
        if all(map(is_blank, cells)):
            state = None
        elif len(cells) == 1:
            state = cells[0]
        else:
            titles = distinct_titles([self.table.header[column].strip() for column in self.texts])
            state = dict(zip(titles, cells, strict=True))
        if self.are_requests:
            fields = zip(self.table.header, row.cells, strict=True)
            request = {key: cell for key, cell in fields if key in REQUEST_IMAGES}
            state = with_images(request | {"state": state}, folder=self.table.folder)["state"]
        picture = None if self.image is None else _picture(row.cells[self.image], self.table.folder)
        return beside([picture] if picture else [], state), "; ".join(notes)

    @property
    def are_requests(self) -> bool:
        """Whether the rows are requests in JSON, whose `state` goes together with their `assets` and `images`."""
        titles = [self.table.header[column] for column in self.texts]
        return self.table.kind == "jsonl" and (titles == ["state"] or (not titles and self.image is None))

    def file_of(self, row: Row) -> Path | None:
        """The file, other than the table, from which the row's state is read."""
        if self.table.kind == "folder":
            return self.table.folder / str(row.cells[0])
        return None if self.image is None else path_in(row.cells[self.image], self.table.folder)

    def has_images(self) -> bool:
        if self.table.kind == "folder":
            return any(row.cells[0].lower().endswith(IMAGE_ENDINGS) for row in self.table.rows())
        return self.image is not None or (self.are_requests and any(key in self.table.header for key in REQUEST_IMAGES))

    def _content(self, cell: Any, notes: list[str], nesting: int = 0) -> Any:
        """What the model reads for a cell. The notes of any documents in it are added to `notes`."""
        if isinstance(cell, os.PathLike):
            return self._file_content(Path(cell), notes)
        if isinstance(cell, Document):
            notes.extend(cell.notes)
            return _text_or_pages(cell)
        if isinstance(cell, str):
            return plain_lines(cell) if self.table.kind == "csv" else cell
        if is_pillow(cell):
            return Image(cell)
        if isinstance(cell, Image) or nesting > MAX_NESTING:  # rendering will refuse such a depth
            return cell
        if isinstance(cell, Mapping):
            return {as_cell_text(key): self._content(item, notes, nesting + 1) for key, item in cell.items()}
        if isinstance(cell, list | tuple):
            return [self._content(item, notes, nesting + 1) for item in cell]
        return as_json(cell)

    def _file_content(self, path: Path, notes: list[str]) -> Any:
        if not path.is_file():
            raise InputError(f"{path.name} is not a regular file" if path.exists() else f"there is no file {path}")
        if path.suffix.lower() in IMAGE_ENDINGS:
            return Image(path)
        document = read_document(path, self.table.file_encoding)
        notes.extend(document.notes)
        return parse_json(document.text, path.name) if path.suffix.lower() == ".json" else _text_or_pages(document)


def _text_or_pages(document: Document) -> Document | str:
    """A document stays one if its pages can place a passage."""
    return document if document.page_starts and document.text.strip() else document.text


def is_pillow(cell: Any) -> bool:
    """Whether the cell is an image of the Pillow library, which need not be imported to tell."""
    return hasattr(cell, "getexif")


def path_in(cell: Any, folder: Path) -> Path | None:
    """The file that a cell of the image column names, unless it holds the image itself or an address."""
    is_path = isinstance(cell, str) and cell.strip() and not cell.startswith(IMAGE_STARTS) and "://" not in cell[:10]
    return folder / os.path.expanduser(cell.strip()) if is_path else None


def _picture(cell: Any, folder: Path) -> Image | None:
    """The image in a cell of the image column, or None if it is empty."""
    if isinstance(cell, Mapping):  # as data sets on the hub have it
        cell = cell.get("bytes") or cell.get("path")
    if is_blank(cell) or isinstance(cell, float):  # NaN
        return None
    if isinstance(cell, str):
        return Image(path_in(cell, folder) or decoded(cell))
    return cell if isinstance(cell, Image) else Image(cell)
