"""A label job: it checks everything, answers the rows into the journal, and only then writes the outputs."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash

from umbel.decisions.questions import Question, images_of, wording
from umbel.decisions.questions_file import read_questions_file
from umbel.errors import InputError
from umbel.io.tables.table import Row, TableOptions
from umbel.io.tables.writing import format_of
from umbel.labelling.answering import item_of
from umbel.labelling.audit import Audit
from umbel.labelling.candidates import Candidate, candidates
from umbel.labelling.carrying import CarriedColumns
from umbel.labelling.job_model import JobModel
from umbel.labelling.journal import Journal, head_of_begun_job, new_head, open_journal
from umbel.labelling.layouts import TableSample
from umbel.labelling.outputs import Outputs, check_header_fits, publish
from umbel.labelling.review import Review
from umbel.labelling.state_columns import IMAGE_ENDINGS
from umbel.labelling.store_room import StoreRoom
from umbel.labelling.stored_answers import StoredAnswerer
from umbel.labelling.survey import Survey, say_how_it_is_read
from umbel.labelling.task import Entry, Task
from umbel.runtime import Runtime
from umbel.runtime.loader import LoadSettings, ModelChoice
from umbel.support.plurals import counted
from umbel.support.progress import Progress, Say

CACHE_BYTES = 512 << 20  # rows pass once, so only what they share is worth keeping


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """All that the user said about a job."""

    table: str  # a file, a folder, or `-` for standard input
    reading: TableOptions
    questions_file: str | None  # without one, the questions are those of the adapter's heads
    outputs: Outputs
    probabilities: bool
    evidence: int  # passages for each answer
    limit: int | None
    restart: bool
    model: ModelChoice
    settings: LoadSettings
    chooses_layout: bool
    ray_address: str | None
    carry: Path | None = None  # an earlier output, whose own columns go into the new one


@dataclass
class Tally:
    """How many of the written rows have an error, and how many a note."""

    errors: int = 0
    notes: int = 0


class LabelJob:
    """One run of `umbel label`.

    Making it checks the outputs, reads the whole table and then loads the model, so that a fault is named before the
    slow steps. `run` does the work.
    """

    def __init__(self, options: JobOptions, say: Say) -> None:
        self._options = options
        self._say = say
        self._check_paths()

        questions, model = self._read_questions()
        self._task = Task(options.table, options.reading, questions, options.probabilities, options.evidence)
        self._states = self._task.states()
        self._table = self._states.table
        outputs = options.outputs
        self._review = outputs.review and Review(outputs.review, outputs.review_rows, self._states, questions)
        self._audit = outputs.audit and Audit(outputs.audit, outputs.audit_rows, self._states, questions)
        is_for_sheet = format_of(outputs.table) == "xlsx"
        self._survey = Survey(Path(options.table), self._states, options.limit, must_fit_sheet=is_for_sheet)
        say_how_it_is_read(self._states, options.reading, say)
        carried = self._read_carried_columns()

        pictures = self._describe_pictures()
        self._job_model = model or self._load_model(pictures)
        if pictures and self._table.kind != "folder":  # a folder's other files can still be answered
            self.runtime.require_vision()
        if options.chooses_layout:
            self._job_model.choose_layout(self._sample)

        self._columns = self._task.columns(self.runtime, self._table.header, notes=self._table.kind == "folder")
        check_header_fits(outputs.table, [*self._table.header, *self._added_kinds(carried)])
        self._answerer = self._task.answerer(self.runtime, self._columns)
        store = self.runtime.store
        self._stored_answerer = store and StoredAnswerer(store.folder, self.runtime, self._task, self._columns)
        if not options.chooses_layout:
            self._job_model.suggest_layout(self._sample)

    @property
    def runtime(self) -> Runtime:
        return self._job_model.runtime

    def run(self) -> Tally:
        """Answers the rows that the journal lacks, and writes the outputs."""
        for wanted, given in self._columns.renamed.items():
            self._say(f"the table has a column like {wanted!r} already, so the new one is named {given!r}")
        prompt_format = self._job_model.settings.prompt_options.prompt_format
        head = new_head(self._signature(), self.runtime, prompt_format, self._job_model.default_model)
        path = self._options.outputs.journal
        with open_journal(path, head, self.runtime, self._say, restart=self._options.restart) as journal:
            rate = self._answer_into(journal)
            tally = self._write_table(journal, rate)
            self._write_worksheets(journal)
            if journal.count <= self._survey.count:  # a trial must not drop the answers of a longer run
                journal.remove()
        return tally

    def _check_paths(self) -> None:
        options = self._options
        options.outputs.check(Path(name) for name in (options.table, options.questions_file) if name)
        if options.ray_address and not Path(options.table).exists():
            raise InputError(f"--ray needs a table that is a file or a folder, and {options.table} is neither")
        if store := options.settings.store:
            if options.ray_address:
                raise InputError("a store is a folder on one machine, so --store and --ray cannot go together")
            if Path(store).expanduser().resolve().is_relative_to(Path(options.table).resolve()):
                raise InputError(f"the store's files would be rows of {options.table}; choose a place outside it")

    def _read_carried_columns(self) -> CarriedColumns | None:
        path = self._options.carry
        is_first_run = path and not path.exists() and path.resolve() == self._options.outputs.table.resolve()
        return CarriedColumns(path, self._states) if path and not is_first_run else None

    def _added_kinds(self, carried: CarriedColumns | None) -> dict[str, type]:
        """The columns that the output has after the table's."""
        kinds = self._columns.kinds
        return kinds | carried.kinds([*self._table.header, *kinds]) if carried else kinds

    def _read_questions(self) -> tuple[Mapping[str, Question], JobModel | None]:
        """The questions, and the model if it had to be loaded to learn them."""
        model = None
        questions: Mapping[str, Question] = {}
        if self._options.questions_file:
            questions = read_questions_file(self._options.questions_file)
        elif self._options.model.adapter:
            model = self._load_model(pictures=None)
            questions = model.runtime.questions
        if not questions:
            raise InputError("no questions: give --questions Q.json, or an --adapter that has heads")
        return questions, model

    def _load_model(self, pictures: str | None) -> JobModel:
        options = self._options
        begun = None if options.restart else head_of_begun_job(options.outputs.journal)
        settings = replace(options.settings, cache_bytes=CACHE_BYTES)
        return JobModel(options.model, settings, begun, pictures, self._say)

    def _describe_pictures(self) -> str | None:
        """Where the job has pictures, as the start of a sentence. None if it has none."""
        if self._table.kind == "folder" and self._states.has_images():
            names = [row.cells[0] for row in self._table.rows() if row.cells[0].lower().endswith(IMAGE_ENDINGS)]
            files = counted(self._survey.total, "file")
            return f"{self._table.source} has {counted(len(names), 'picture')} among {files} (such as {names[0]!r})"
        if self._states.has_images():
            return f"{self._table.source} has pictures"
        return "the questions have pictures" if any(map(images_of, self._task.questions.values())) else None

    def _sample(self) -> TableSample:
        """It is of the whole table even in a trial, so that a trial has the layout of the job."""
        return TableSample(self._task.questions, self._sample_states, self._survey.total)

    @cached_property
    def _sample_states(self) -> list[Any]:
        rows = (item_of(self._states, row) for row in self._survey.sample)
        return [row.state for row in rows if row.state is not None]

    def _signature(self) -> dict[str, str]:
        """All but the model that decides the entries. Stored journals hold these very texts."""
        questions = self._task.questions
        wordings = repr([(name, wording(question)) for name, question in questions.items()])
        signature = {
            "input": self._survey.digest,
            "questions": xxhash.xxh3_128_hexdigest(wordings.encode(errors="backslashreplace")),
            "columns": repr((list(self._columns.kinds), self._states.texts, self._states.image)),
        }
        if self._task.evidence:
            signature["evidence"] = str(self._task.evidence)
        if self.runtime.needs_decoder(questions) and not self.runtime.needs_decoder():
            # Its fingerprint leaves that out.
            signature["language model"] = self.runtime.conditions_for(questions).fingerprint
        return signature

    def _answer_into(self, journal: Journal) -> float | None:
        """Answers the rows that are left. Returns the rows a second, or None if none were left."""
        count = self._survey.count
        if journal.count:
            self._say(f"going on after {min(journal.count, count):,} of {counted(count, 'row')}")
        if journal.count >= count:
            return None
        if store := self.runtime.store:
            room = StoreRoom(store.folder, self.runtime, self._task.questions)
            room.reserve(self._sample_states, self._task.row_states(self._states, 0, count), count, self._say)
        progress = Progress("labelling", count, self._say, journal.count)
        for entries in self._answers(journal.count, count):
            journal.append(entries)
            rate = progress.rate_with(len(entries))
            progress.advance(len(entries), f", {counted(journal.count, 'row')} at {rate:,.1f} a second")
        if self._stored_answerer:
            self._say(f"store: {counted(self._stored_answerer.reused, 'answer')} had been computed before")
        return progress.rate

    def _answers(self, first: int, end: int) -> Iterable[list[Entry]]:
        """The entries of the rows from `first` up to `end`, some at a time."""
        if not self._options.ray_address:
            answerer = self._stored_answerer or self._answerer
            return answerer.answer(self._task.row_states(self._states, first, end))
        from umbel.labelling.ray import WorkerPlan, answer_on_cluster

        plan = WorkerPlan(
            task=self._task,
            choice=self._job_model.choice,
            settings=self._job_model.settings,
            fingerprint=self.runtime.fingerprint_for(self._task.questions),
            header=self._table.header,
            notes=self._columns.has_notes,
        )
        return answer_on_cluster(self._options.ray_address, plan, first, end)

    def _results(self, journal: Journal) -> Iterator[tuple[Row, Entry]]:
        """Each row with its entry. At the end, it makes sure that these were the rows that were answered."""
        rows = islice(self._table.rows(), self._survey.count)
        yield from zip(rows, journal.entries(), strict=False)  # after a longer run, a trial has entries to spare
        self._survey.check_unchanged()

    def _write_table(self, journal: Journal, rate: float | None) -> Tally:
        tally = Tally()
        carried = self._read_carried_columns()  # again, since a person may have worked on it meanwhile
        own_cells = carried.match(islice(self._table.rows(), self._survey.count), self._say) if carried else {}

        def labelled_rows() -> Iterator[Row]:
            for index, (row, entry) in enumerate(self._results(journal)):
                if self._columns.error_in(entry.cells) is not None:
                    tally.errors += 1
                if self._columns.note_in(entry.cells) is not None:
                    tally.notes += 1
                labelled = row._replace(cells=row.cells + entry.cells)
                yield carried.added_to(labelled, own_cells.get(index)) if carried else labelled

        path = self._options.outputs.table
        publish(path, self._table, self._added_kinds(carried), labelled_rows(), self._say)
        speed = "" if rate is None else f" at {rate:,.1f} a second"
        self._say(f"wrote {path}: {counted(self._survey.count, 'row')}{speed}")
        return tally

    def _write_worksheets(self, journal: Journal) -> None:
        """The audit is drawn first, so that the review's choice cannot bias it."""

        def eligible() -> Iterator[Candidate]:
            return candidates(self._results(journal), self._states, self.runtime.adapter.seen)

        audited = self._audit.write(eligible(), self._survey.digest, self._say) if self._audit else set()
        if self._review:
            self._review.write(eligible, audited, self._say)
