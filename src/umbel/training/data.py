"""The labelled rows of one or more tables. All of them are checked before any work starts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from umbel.decisions.content import as_text, images_in
from umbel.decisions.kinds import kind_of
from umbel.decisions.kinds.base import Label
from umbel.decisions.kinds.label_cells import LabelCell, listed_lines
from umbel.decisions.questions import Question, images_of, wording
from umbel.errors import InputError
from umbel.images.image import Image
from umbel.io.tables.table import TableOptions
from umbel.labelling.worksheet_format import Origin
from umbel.support.plurals import counted
from umbel.support.progress import Say
from umbel.training.rows import WrittenRow, at_line, read_rows
from umbel.training.sources import OpenSource, TableSource, open_source, open_sources


@dataclass(frozen=True, eq=False)
class Example:
    """A row's state, with the labels that it has."""

    line: int
    state: Any
    labels: dict[str, Label]  # by question id
    source: str = ""  # its table's name in messages

    def questions(self) -> dict[str, Question]:
        return {name: label.question for name, label in self.labels.items()}


@dataclass(frozen=True)
class Dataset:
    """The labelled rows of one table, or of several together."""

    source: str
    examples: list[Example]
    expected_ids: tuple[str, ...] = ()  # of the questions that were given beside the file, with labels or not
    origin: Origin = "table"
    skipped_lines: tuple[int, ...] = ()  # of one table's rows that have no label

    @cached_property
    def by_question(self) -> dict[str, list[Example]]:
        """For each question id that has labels, the examples that hold them."""
        examples = defaultdict(list)
        for example in self.examples:
            for name in example.labels:
                examples[name].append(example)
        return dict(examples)

    def fixed_questions(self) -> dict[str, Question]:
        """The questions that read the same on every row."""
        fixed = {}
        for name, examples in self.by_question.items():
            question = examples[-1].labels[name].question
            expected = wording(question)
            if all(wording(example.labels[name].question) == expected for example in examples):
                fixed[name] = question
        return fixed

    def images(self) -> list[Image]:
        """The images of the first row that has any."""
        for example in self.examples:
            in_questions = [images_of(label.question) for label in example.labels.values()]
            if images := images_in([example.state, *in_questions]):
                return images
        return []

    def points_into_images(self) -> bool:
        """Whether any label is a place in an image."""
        labels = (label for example in self.examples for label in example.labels.values())
        return any(kind_of(label.question).points_into_image for label in labels)


def by_state(examples: Iterable[Example]) -> list[list[Example]]:
    """Groups the rows about one text, so that none is judged by a model that has seen its twin."""
    groups = defaultdict(list)
    for example in examples:
        groups[_plain_words(example)].append(example)
    return list(groups.values())


def _plain_words(example: Example) -> str:
    """The state without its case and spacing."""
    return " ".join(as_text(example.state).casefold().split())


def read_dataset(
    source: TableSource, questions: Mapping[str, Question] | None, reading: TableOptions, say: Say
) -> Dataset:
    """Reads and checks a labelled table. A file names images by their paths from its folder."""
    questions = questions or {}
    return _read(open_source(source, reading, questions), questions, say, may_lack_columns=False)


def read_datasets(
    sources: Sequence[TableSource], questions: Mapping[str, Question], reading: TableOptions, say: Say
) -> Dataset:
    """Reads any number of labelled tables as one. A label replaces those that earlier tables give the same text."""
    if len(sources) == 1:
        parts = [read_dataset(sources[0], questions, reading, say)]
    else:
        opened = open_sources(sources, reading, list(questions))
        parts = [_read(source, questions, say, may_lack_columns=True) for source in opened]
    for part in parts:
        if part.origin == "answers":
            say(f"{part.source} has a model's answers, and those that nobody has corrected are learnt from too")
    if len(parts) == 1:
        return parts[0]

    examples: list[Example] = []
    for part in parts:
        examples = [*_not_replaced(examples, part, say), *part.examples]
    data = Dataset(" and ".join(part.source for part in parts), examples, tuple(questions))
    if parts and (unlabelled := [name for name in questions if name not in data.by_question]):
        raise InputError(f"{data.source} have no labels for {unlabelled[0]!r}")
    return data


def _not_replaced(earlier: Iterable[Example], later: Dataset, say: Say) -> list[Example]:
    """The earlier examples, without the labels that `later` gives again."""
    later_labels = {
        (_plain_words(example), name, wording(label.question)): label
        for example in later.examples
        for name, label in example.labels.items()
    }
    kept = []
    corrections = 0
    for example in earlier:
        words = _plain_words(example)
        labels = {}
        for name, label in example.labels.items():
            replacement = later_labels.get((words, name, wording(label.question)))
            if replacement is None:
                labels[name] = label
            elif replacement.target != label.target:
                corrections += 1
        if labels:
            kept.append(replace(example, labels=labels))
    if corrections:
        say(f"{later.source} changes {counted(corrections, 'earlier label')} of the same texts")
    return kept


def _read(opened: OpenSource, questions: Mapping[str, Question], say: Say, *, may_lack_columns: bool) -> Dataset:
    source = opened.table.source
    rows = read_rows(opened, questions, say, may_lack_columns=may_lack_columns)
    _settle_columns(source, rows, say)

    examples = []
    unlabelled_lines = []
    missing = Counter[str]()
    for row in rows:
        labels = _read_labels(source, row)
        if not labels:
            unlabelled_lines.append(row.line)
            continue
        with at_line(source, row.line):
            if not as_text(row.state).strip():
                raise InputError("the row has a label but no text")
        missing.update(row.questions.keys() - labels.keys())
        examples.append(Example(row.line, row.state, labels, source))
    if not examples:
        raise InputError(f"{source} has no labelled rows")

    if unlabelled_lines:
        count = len(unlabelled_lines)
        say(f"{source}: {count:,} row(s) have no label at all and are left out ({listed_lines(unlabelled_lines)})")
    for name, count in sorted(missing.items()):
        say(f"{source}: {count:,} row(s) have no label for {name!r}, and count for their other questions only")
    return Dataset(source, examples, tuple(questions), opened.origin, tuple(unlabelled_lines))


class ColumnKey(NamedTuple):
    """Labels are one column if they have the same id and options, even where their instructions vary."""

    name: str
    kind: str
    options: tuple[str, ...]

    @classmethod
    def of(cls, name: str, question: Question) -> "ColumnKey":
        kind = kind_of(question)
        return cls(name, kind.name, tuple(kind.option_names(question)))


def _settle_columns(source: str, rows: Sequence[WrittenRow], say: Say) -> None:
    """Lets each question's kind decide what its column of labels means, and puts the settled cells in the rows."""
    columns = defaultdict(list)
    for row in rows:
        for name in row.cells:
            columns[ColumnKey.of(name, row.questions[name])].append(row)

    notes: dict[str, None] = {}  # an ordered set
    for key, filled_rows in columns.items():
        name = key.name
        question = filled_rows[0].questions[name]
        try:
            column = kind_of(question).settle_column(question, [row.cells[name] for row in filled_rows])
        except InputError as error:
            raise InputError(f"{source}, {name!r}: {error}") from None
        for row, cell in zip(filled_rows, column.cells, strict=True):
            row.cells[name] = cell
        if column.blank_means is not None:
            _fill_blanks(rows, key, column.blank_means)
        notes |= dict.fromkeys(f"{source}, {name!r}: {note}" for note in column.notes)
    for note in notes:
        say(note)


def _fill_blanks(rows: Sequence[WrittenRow], key: ColumnKey, value: Any) -> None:
    for row in rows:
        is_blank = key.name in row.questions and key.name not in row.cells
        if is_blank and ColumnKey.of(key.name, row.questions[key.name]) == key:
            row.cells[key.name] = LabelCell(row.line, value)


def _read_labels(source: str, row: WrittenRow) -> dict[str, Label]:
    """The labels that the row has, by question id."""
    labels = {}
    for name, question in row.questions.items():
        if name not in row.cells:
            continue
        cell = row.cells[name]
        with at_line(source, row.line, name):
            label = kind_of(question).read_label(question, cell.value, cell.target)
        if label:
            labels[name] = label
    return labels
