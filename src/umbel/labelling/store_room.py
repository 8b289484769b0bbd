"""Before a job begins: whether its rows will fit the store, and which of the store's entries it must not evict."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import mean
from typing import Any

from umbel.decisions.prompt_options import QUESTION_FIRST
from umbel.decisions.questions import Questions
from umbel.engine.store import StoredStates
from umbel.errors import InputError
from umbel.io.store_folder import BLOCK_BYTES, StoreFolder
from umbel.labelling.answering import RowState
from umbel.labelling.stored_answers import record_name
from umbel.runtime import Runtime
from umbel.support.plurals import counted, in_units
from umbel.support.progress import Say
from umbel.tree.ids import Ids

ESTIMATE_MARGIN = 2  # a sample may miss the longest rows


class StoreRoom:
    """The room that one job's rows take in a store."""

    def __init__(self, folder: StoreFolder, model: Runtime, questions: Questions) -> None:
        self._folder = folder
        self._model = model
        self._assignment = model.decider.assign(questions)

    def reserve(self, sample: Sequence[Any], rows: Iterable[RowState], row_count: int, say: Say) -> None:
        """Says if the rows will not fit. From then on the job evicts only what other work has left in the store.

        `sample` has the states of random rows. `rows` are read only if the store may have to evict.
        """
        folder = self._folder
        if self._model.layout == QUESTION_FIRST and self._assignment.reads_stem:
            say("question-first reads a row anew after each question, so the store keeps only its answers")
        needed = row_count * mean(map(self._bytes_for, sample)) if sample else 0
        capacity = folder.capacity()
        if needed > capacity:
            limit = "--store-bytes allows" if capacity == folder.budget else "the disk has room for"
            say(
                f"{counted(row_count, 'row')} need about {in_units(needed)} in the store, and {limit} "
                f"{in_units(capacity)}; it keeps about {int(row_count * capacity / needed):,} of them, "
                "and the others are read again each time"
            )
        folder.keep_all_from_now_on()
        used = folder.used_bytes()
        if used and used + ESTIMATE_MARGIN * needed > folder.budget:
            for row in rows:
                self._touch(row.state)

    def _bytes_for(self, state: Any) -> int:
        return BLOCK_BYTES + sum(stored.bytes_for(len(path)) for stored, path in self._paths(state))

    def _touch(self, state: Any) -> None:
        with suppress(InputError):
            self._folder.touch([record_name(state)])
        for stored, path in self._paths(state):
            stored.touch(path)

    def _paths(self, state: Any) -> Iterator[tuple[StoredStates, Ids]]:
        """The paths that the store would keep for this row alone, each with its part of the store."""
        try:
            request = self._model.decider.prepare(state, self._assignment)
        except InputError:
            return
        jobs = [job for plan in request.plans for job in plan.jobs if job.reusable_tokens is None]
        for job in {(job.view, job.stem.tobytes()): job for job in jobs}.values():
            engine = self._model.engine
            stored = engine.stored_states(job.view)
            if stored and engine.only_stores(replace(job, cache=False)):
                yield stored, job.stem
