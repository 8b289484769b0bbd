"""The one way in: jobs become a forest, and come back as snapshots and rows."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from umbel.engine.cache import PrefixCache
from umbel.engine.runner import ForestRun
from umbel.engine.snapshot import START, Snapshot
from umbel.errors import ContextError, InputError
from umbel.models.decoder import Decoder
from umbel.ops.interface import Floats
from umbel.tree.forest import Node
from umbel.tree.ids import Ids

LOGITS_PER_BATCH = 4 << 20


class Branch(NamedTuple):
    ids: Ids
    reads: int = 1  # rows wanted from its end; at most one of them lies in the stem


@dataclass(frozen=True, eq=False)
class Job:
    stem: Ids  # the path from the very first token to where the branches part
    branches: Sequence[Branch] = ()
    start: Snapshot | None = None  # a point on the stem that the caller holds; without one, the cache is used


@dataclass(frozen=True, eq=False)
class Outcome:
    snapshot: Snapshot  # at the stem's end
    rows: list[Floats]  # of each branch
    reused_tokens: int


class Engine:
    """Safe under threads: a run owns all that it changes, except for the cache, which locks."""

    most_rows = 512
    most_nodes = 128  # each may copy a partial page

    def __init__(self, decoder: Decoder, cache_bytes: int) -> None:
        self.decoder = decoder
        self.cache = PrefixCache(cache_bytes)
        self.computed_tokens = 0
        self._lock = threading.Lock()

    def check(self, job: Job) -> None:
        lengths = [len(job.stem) + len(branch.ids) for branch in job.branches] or [len(job.stem)]
        if not min(lengths):
            raise InputError("a path is empty; it needs at least one token")
        if max(lengths) > self.decoder.context:
            raise ContextError(max(lengths), self.decoder.context)

    def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        for job in jobs:
            self.check(job)
        starts = [job.start or (self.cache.find(job.stem) if len(job.stem) else START) for job in jobs]
        roots: dict[Node, Snapshot] = {}
        by_path: dict[bytes, Node] = {}
        stems = []
        for job, start in zip(jobs, starts, strict=True):
            root = by_path.setdefault(start.ids.tobytes(), Node.root(start.depth))
            if root not in roots or start.last_row is not None:
                roots[root] = start
            stems.append(root.grow(job.stem[start.depth :]))
            stems[-1].keep = True
        leaves = [[(stem.grow(b.ids), b.reads) for b in job.branches] for job, stem in zip(jobs, stems, strict=True)]

        run = ForestRun(self.decoder, roots)
        reads = [(stem, 1) for stem in stems] + [leaf for ends in leaves for leaf in ends]
        run.compute(reads, self.most_rows, self.most_nodes)
        with self._lock:
            self.computed_tokens += run.tokens

        outcomes = []
        for job, start, stem, ends in zip(jobs, starts, stems, leaves, strict=True):
            snapshot = start
            if len(job.stem) > start.depth:
                snapshot = Snapshot(job.stem, run.states[stem], run.rows(stem, 1))
                if job.start is None:
                    self.cache.store(snapshot)
            outcomes.append(Outcome(snapshot, [run.rows(*end) for end in ends], start.depth))
        return outcomes

    def logits(self, rows: Floats, log_softmax: bool = False) -> Iterator[Floats]:
        """Each row's logits, made in batches of bounded size."""
        decoder, ops = self.decoder, self.decoder.ops
        batch = max(16, LOGITS_PER_BATCH // decoder.vocabulary)
        for first in range(0, len(rows), batch):
            with ops.inference():
                logits = decoder.logits(ops.from_numpy(rows[first : first + batch]))
                result = ops.to_numpy(ops.log_softmax(logits) if log_softmax else logits)
            yield from result

    def all_logits(self, rows: Sequence[Floats]) -> Floats:
        """[rows, vocabulary] in one array of the caller's own."""
        result = np.empty((sum(map(len, rows)), self.decoder.vocabulary), np.float32)
        if rows:
            for index, logits in enumerate(self.logits(np.concatenate(rows))):
                result[index] = logits
        return result
