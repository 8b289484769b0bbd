"""A request's jobs as steps of bounded size, so that the work of many callers can take turns."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from umbel.engine.engine import Engine, Run
from umbel.engine.job import Job, Outcome
from umbel.engine.snapshot import Snapshot

SLICE = 256  # tokens in one step of a long request
WHOLE = 384  # a request up to this size is not cut


class PrefillCursor:
    """How far one stem has been read. All waiting requests with that stem share it, even without a cache."""

    def __init__(self, engine: Engine, job: Job) -> None:
        self._engine = engine
        self._job = Job(job.reusable_stem, view=job.view)
        self._run: Run | None = None
        self.end: Snapshot | None = None  # once all of it is read

    @property
    def is_under_way(self) -> bool:
        return self._run is not None

    def tokens_left(self) -> int:
        if self.end:
            return 0
        if self._run:
            return self._run.tokens_left
        return len(self._job.stem) - self._engine.cached_depth(self._job)

    def step(self) -> int:
        """Reads one slice, and returns the number of its tokens."""
        self._run = self._run or Run(self._engine, [self._job], max_rows=SLICE)
        tokens = self._run.step()
        if not self._run.tokens_left:
            (outcome,) = self._run.finish()
            self.end = outcome.snapshot
            self._run = None
        return tokens

    def give_up(self) -> None:
        if self._run:
            self._run.give_up()


class ChunkedRequest:
    """The jobs of one request. A short one runs whole, with others. A long one reads its stems, then its branches."""

    def __init__(self, engine: Engine, jobs: Sequence[Job], cursor_of: Callable[[Job], PrefillCursor]) -> None:
        self.engine = engine
        self._jobs = jobs
        self._outcomes: dict[Job, Outcome] = {}
        self._cursors = {job: cursor_of(job) for job in jobs}
        self._waiting = list(jobs)  # whose branches have not begun
        self._branches: tuple[list[Job], Run] | None = None  # that are under way
        self._stem_tokens = dict.fromkeys(self._cursors.values(), 0)  # that were read in this request's turns
        # A cursor reads only the part of a stem that may come again. The rest goes with the branches.
        self._branch_tokens = {job: len(job.stem) - len(job.reusable_stem) + job.branch_tokens() for job in jobs}

    @property
    def is_done(self) -> bool:
        return not (self._waiting or self._branches)

    @property
    def has_begun_branches(self) -> bool:
        """Whether it holds work that the cache would not keep."""
        return bool(self._outcomes or self._branches)

    def outcomes(self) -> list[Outcome]:
        """Of its jobs, in their order, once it is done."""
        return [self._outcomes[job] for job in self._jobs]

    def tokens_left(self) -> int:
        stems = sum(cursor.tokens_left() for cursor in self._stem_tokens)
        waiting = sum(self._branch_tokens[job] for job in self._waiting)
        return stems + waiting + (self._branches[1].tokens_left if self._branches else 0)

    def can_run_whole(self) -> bool:
        """Whether one round can finish it, in one forest with other such requests."""
        is_under_way = self._branches or any(cursor.is_under_way for cursor in self._stem_tokens)
        return not is_under_way and self.tokens_left() <= WHOLE

    def whole_jobs(self) -> list[Job]:
        """All that is left. Nothing moves until `complete` has their outcomes."""
        return [self._from_cursor(job) for job in self._waiting]

    def complete(self, outcomes: Sequence[Outcome]) -> None:
        self._record(self._waiting, outcomes)
        self._waiting = []

    def step(self) -> None:
        """Computes one slice of a stem or, once all are read, of the branches."""
        for cursor in self._stem_tokens:
            if not cursor.end:
                tokens = cursor.step()
                self._stem_tokens[cursor] += tokens
                if tokens:
                    return
        if not self._branches:
            view = self._waiting[0].view
            jobs = [job for job in self._waiting if job.view is view]
            self._branches = jobs, Run(self.engine, [self._from_cursor(job) for job in jobs], max_rows=SLICE)
            self._waiting = [job for job in self._waiting if job.view is not view]
        jobs, run = self._branches
        run.step()
        if not run.tokens_left:
            self._record(jobs, run.finish())
            self._branches = None

    def give_up(self) -> None:
        """Caches what was read, so that a retry can go on from there."""
        for cursor in self._stem_tokens:
            cursor.give_up()

    def _from_cursor(self, job: Job) -> Job:
        return replace(job, start=self._cursors[job].end)

    def _record(self, jobs: Sequence[Job], outcomes: Sequence[Outcome]) -> None:
        for job, outcome in zip(jobs, outcomes, strict=True):
            # A job that goes on from its cursor seems to have reused all that the cursor read for it.
            reused_tokens = outcome.reused_tokens - self._stem_tokens[self._cursors[job]]
            self._outcomes[job] = replace(outcome, reused_tokens=reused_tokens)
