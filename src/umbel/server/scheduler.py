"""One thread runs the model, in rounds. A round is one forest of short requests, or one slice of a long one."""

import threading
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakValueDictionary

from cachetools import TTLCache

from umbel.engine.engine import Engine
from umbel.engine.job import Job, Outcome
from umbel.server.chunks import SLICE, WHOLE, ChunkedRequest, PrefillCursor

ROUND = 2 * WHOLE  # the most tokens in one round
PATIENCE = 1024  # tokens of others' work, after which the oldest request gets a round
# Requests whose clients have left wait for a retry. Each holds its state's memory, whatever the cache's budget.
MAX_ABANDONED = 4
ABANDONED_SECONDS = 60


@dataclass(eq=False)
class QueueEntry:
    """A waiting request, and the promise of its outcomes. Cancelling that stops the work."""

    jobs: Sequence[Job]
    work: Hashable  # equal for a request and its retry
    request: ChunkedRequest
    result: Future[dict[Job, Outcome]] = field(default_factory=Future)


class Scheduler:
    """Takes requests from any thread, and serves the one with the least work left first."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: list[QueueEntry] = []  # oldest first
        self._cursors: WeakValueDictionary[tuple[object, ...], PrefillCursor] = WeakValueDictionary()
        self._abandoned: TTLCache[Hashable, ChunkedRequest] = TTLCache(MAX_ABANDONED, ABANDONED_SECONDS)
        self._overtaken = 0  # tokens computed since the oldest request had a round
        self._closed = False
        self.rounds = 0
        self.tokens_left = 0  # of all waiting requests, as of the last round

    def submit(self, engine: Engine, jobs: Sequence[Job]) -> Future[dict[Job, Outcome]]:
        work = (engine, *(job.work() for job in jobs))
        entry = QueueEntry(jobs, work, ChunkedRequest(engine, jobs, partial(self._cursor_of, engine)))
        with self._changed:
            self._queue.append(entry)
            self._changed.notify()
        return entry.result

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def run(self) -> None:
        """Runs rounds until it is closed."""
        while True:
            with self._changed:
                # It also wakes while idle, to free the requests that nobody came back for.
                self._changed.wait_for(lambda: self._queue or self._closed, ABANDONED_SECONDS)
                if self._closed:
                    return
            self.run_round()

    def run_round(self) -> None:
        self._drop_finished()
        with self._changed:
            entries = list(self._queue)
        self._resume_retries(entries)
        if entries:
            self.rounds += 1  # first, or a client with its answer might not see it counted
            self._advance(self._choose(entries))
        self._drop_finished()

    def _cursor_of(self, engine: Engine, job: Job) -> PrefillCursor:
        key = engine, job.view, job.reusable_stem.tobytes()
        with self._changed:
            return self._cursors.setdefault(key, PrefillCursor(engine, job))

    def _drop_finished(self) -> None:
        with self._changed:
            for entry in [entry for entry in self._queue if entry.result.done()]:
                self._queue.remove(entry)
                if entry.result.cancelled():
                    entry.request.give_up()
                    if entry.request.has_begun_branches:
                        self._abandoned[entry.work] = entry.request
            if not self._queue:
                self.tokens_left = 0
                self._overtaken = 0

    def _resume_retries(self, entries: list[QueueEntry]) -> None:
        """Gives each retry the request that its client left, with the questions that are answered already."""
        self._abandoned.expire()
        for entry in entries:
            if self._abandoned and not entry.request.has_begun_branches:
                entry.request = self._abandoned.pop(entry.work, entry.request)

    def _choose(self, entries: list[QueueEntry]) -> list[QueueEntry]:
        """The requests of the next round. Only those that it will finish share one, so none waits for a long one."""
        tokens_left = {entry: entry.request.tokens_left() for entry in entries}
        self.tokens_left = sum(tokens_left.values())
        oldest = entries[0]
        by_work = sorted(entries, key=tokens_left.__getitem__)
        first = oldest if self._overtaken >= PATIENCE else by_work[0]

        chosen = [first]
        tokens = SLICE
        if first.request.can_run_whole():
            tokens = tokens_left[first]
            for entry in by_work:
                if tokens + tokens_left[entry] > ROUND:
                    break
                if (
                    entry is not first
                    and entry.request.engine is first.request.engine
                    and entry.request.can_run_whole()
                ):
                    chosen.append(entry)
                    tokens += tokens_left[entry]
        self._overtaken = 0 if oldest in chosen else self._overtaken + max(tokens, 1)
        return chosen

    def _advance(self, entries: list[QueueEntry]) -> None:
        requests = [entry.request for entry in entries]
        try:
            if len(requests) > 1 or requests[0].can_run_whole():
                _run_together(requests)
            else:
                requests[0].step()
        except Exception as error:
            if len(entries) == 1:
                with suppress(InvalidStateError):  # its client has just left
                    entries[0].result.set_exception(error)
            else:
                for entry in entries:  # one by one, so that only the cause fails
                    self._advance([entry])
            return
        for entry in entries:
            if entry.request.is_done:
                with suppress(InvalidStateError):
                    entry.result.set_result(dict(zip(entry.jobs, entry.request.outcomes(), strict=True)))


def _run_together(requests: Sequence[ChunkedRequest]) -> None:
    jobs = {request: request.whole_jobs() for request in requests}
    all_jobs = [job for request_jobs in jobs.values() for job in request_jobs]
    outcomes = dict(zip(all_jobs, requests[0].engine.run(all_jobs), strict=True))
    for request, request_jobs in jobs.items():
        request.complete([outcomes[job] for job in request_jobs])
