"""Labelled rows from a JSONL or CSV file. All of it is checked before any work starts."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from umbel.decisions.assets import beside, with_images
from umbel.decisions.content import as_text, images_in
from umbel.decisions.questions import Box, Question, images_of, read_questions, wording
from umbel.decisions.wire import check_request, parse_json
from umbel.errors import InputError
from umbel.images.image import Image
from umbel.tables.delimited import Table, read_table
from umbel.text.files import read_text, source_name
from umbel.training.labels import Label, read_label

MOST_BYTES = 1 << 30
TEXT_COLUMNS = ("text", "state")
IMAGE_COLUMN = "image"

Say = Callable[[str], None]


@dataclass(frozen=True, eq=False)
class Example:
    line: int
    state: Any
    labels: dict[str, Label]  # by question id


@dataclass(frozen=True)
class Dataset:
    source: str
    examples: list[Example]

    def fixed_questions(self) -> dict[str, Question]:
        """Those that read the same on every row."""
        seen: dict[str, dict[str, Question]] = {}
        for example in self.examples:
            for name, label in example.labels.items():
                if len(own := seen.setdefault(name, {})) < 2:
                    own[wording(label.question)] = label.question
        return {name: own.popitem()[1] for name, own in seen.items() if len(own) == 1}

    def images(self) -> list[Image]:
        """Of the first row that has any."""
        rows = ([each.state, *(images_of(label.question) for label in each.labels.values())] for each in self.examples)
        return next(filter(None, map(images_in, rows)), [])

    def has_boxes(self) -> bool:
        return any(isinstance(label.question, Box) for each in self.examples for label in each.labels.values())

    def ids(self) -> list[str]:
        return list(dict.fromkeys(name for example in self.examples for name in example.labels))


@contextmanager
def at_line(source: str, line: int, question: str | None = None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}, line {line}{f', {question!r}' if question else ''}: {error}") from None


def read_questions_file(path: str) -> dict[str, Question]:
    """A `questions` object, or a request that holds one."""
    found = parse_json(read_text(path), source_name(path))
    found = with_images(found, folder=Path(path).parent) if isinstance(found, dict) and "questions" in found else found
    inner = found.get("questions") if isinstance(found, dict) else None
    return read_questions(inner if isinstance(inner, dict) and not isinstance(inner.get("type"), str) else found)


def read_dataset(
    path: str,
    questions: Mapping[str, Question] | None,
    text_column: str | None,
    say: Say,
    image_column: str | None = None,
) -> Dataset:
    """Images are named by their paths from the file's folder."""
    folder = Path(path).parent
    source, text = source_name(path), read_text(path, MOST_BYTES)
    if path.lower().endswith((".jsonl", ".ndjson", ".json")) or text.lstrip().startswith("{"):
        rows = _json_rows(text, source, questions, text_column, image_column, folder)
    elif questions:
        rows = _table_rows(
            read_table(
                text,
                source,
                [*questions, image_column or IMAGE_COLUMN, *([text_column] if text_column else TEXT_COLUMNS)],
            ),
            questions,
            text_column,
            image_column,
            folder,
        )
    else:
        raise InputError(f"{source} is a table, so it needs --questions Q.json to say what its columns mean")
    examples, skipped, missing = [], [], Counter[str]()
    for line, state, labels in rows:
        given = {name: label for name, label in labels.items() if label}
        if not given:
            skipped.append(line)
            continue
        with at_line(source, line):
            if not as_text(state).strip():
                raise InputError("the row has a label but no text")
        missing.update(labels.keys() - given.keys())
        examples.append(Example(line, state, given))
    if not examples:
        raise InputError(f"{source} has no labelled rows")
    if skipped:
        lines = ", ".join(map(str, skipped[:10])) + ", …" * (len(skipped) > 10)
        say(f"{source}: {len(skipped):,} row(s) have no label at all and are left out (line {lines})")
    for name, count in sorted(missing.items()):
        say(f"{source}: {count:,} row(s) have no label for {name!r}, and count for their other questions only")
    return Dataset(source, examples)


Rows = Iterator[tuple[int, Any, dict[str, Label | None]]]


def _labels(
    source: str, line: int, questions: Mapping[str, Question], values: Mapping[str, tuple[Any, Any]]
) -> dict[str, Label | None]:
    labels = {}
    for name, question in questions.items():
        with at_line(source, line, name):
            labels[name] = read_label(question, *values[name])
    return labels


def _records(text: str, source: str) -> Iterator[tuple[int, Any]]:
    """One on each line, or all in one array."""
    if not text.lstrip().startswith("["):
        lines = enumerate(text.split("\n"), 1)
        yield from ((line, parse_json(own, f"{source}, line {line}", line)) for line, own in lines if own.strip())
        return
    counted, end, line = 0, text.index("[") + 1, 1
    for record in parse_json(text, source):
        start = next(at for at in range(end, len(text)) if text[at] not in ", \t\n")
        line, counted, end = (
            line + text.count("\n", counted, start),
            start,
            json.JSONDecoder().raw_decode(text, start)[1],
        )
        yield line, record


def _json_rows(
    text: str,
    source: str,
    questions: Mapping[str, Question] | None,
    text_column: str | None,
    image_column: str | None,
    folder: Path,
) -> Rows:
    """Labelled requests; or, with `questions`, flat records that read like a table's rows."""
    for line, record in _records(text, source):
        with at_line(source, line):
            record = with_images(check_request(record), folder=folder)
            key = text_column or next((name for name in TEXT_COLUMNS[::-1] if name in record), "state")
            picture = image_column or (IMAGE_COLUMN if key not in record and IMAGE_COLUMN in record else None)
            if (picture or key) not in record:
                raise InputError(f"the record has no {picture or key!r}")
            state = _pictured(record.get(key), record[picture] if picture else None, folder)
            if questions and "questions" not in record:
                own, values = questions, {name: (record.get(name), None) for name in questions}
            else:
                own = read_questions(record.get("questions"))
                values = {name: (wire.get("label"), wire.get("target")) for name, wire in record["questions"].items()}
        yield line, state, _labels(source, line, own, values)


def _table_rows(
    table: Table, questions: Mapping[str, Question], text_column: str | None, image_column: str | None, folder: Path
) -> Rows:
    columns = {name: table.column(name) for name in questions}
    others = [column for column, title in enumerate(table.header) if title and column not in columns.values()]
    usual = [column for column in map(table.find, TEXT_COLUMNS) if column in others]
    picture = table.column(image_column) if image_column else None
    if picture is None and not (text_column or usual) and table.find(IMAGE_COLUMN) in others:
        picture = table.find(IMAGE_COLUMN)
    candidates = [table.column(text_column)] if text_column else usual[:1] or (others if picture is None else [])
    if len(candidates) > 1 or (not candidates and picture is None) or set(candidates) & set(columns.values()):
        raise InputError(
            f"{table.source}, line {table.header_line}: choose the text with --text-column from {table.titles()}"
        )
    for line, cells in table.rows:
        values = {name: (cells[column].strip(), None) for name, column in columns.items()}
        with at_line(table.source, line):
            text = "".join(cells[column] for column in candidates if column is not None)
            state = _pictured(text, None if picture is None else cells[picture], folder)
        yield line, state, _labels(table.source, line, questions, values)


def _pictured(state: Any, path: object, folder: Path) -> Any:
    return beside([Image(folder / Path(str(path).strip()).expanduser())], state) if str(path or "").strip() else state
