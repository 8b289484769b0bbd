"""What the engine is asked to compute, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from umbel.engine.probe import AttentionProbe
from umbel.engine.snapshot import Snapshot
from umbel.models.interface import Decoder
from umbel.ops.interface import Floats, Rows
from umbel.tree.ids import NO_IDS, Ids


class Branch(NamedTuple):
    """Tokens that go on from a job's stem, and the rows that are wanted of them. Usually it is one question.

    After `ids` it may fork into several `tails`. The path to the end of each tail gives the rows at `reads`, which
    count back from that end as negative indexes do. Only the last of the stem's own rows can be among them.
    """

    ids: Ids
    tails: Sequence[Ids] = (NO_IDS,)  # with none at all, nothing is computed
    reads: Sequence[int] = (-1,)


@dataclass(frozen=True, eq=False)
class Job:
    """A stem and its branches: one small tree.

    Without a `start`, the stem is looked up in the cache and stored there. Two fields store less of it.
    `reusable_tokens` says that only its beginning may come again, as when a question stands before the state.
    `cache=False` says that none of it will, as for a table's row, so only what it shares with other jobs is stored.

    With a `probe`, the branches give no rows. Each says how its tokens at `reads` attend to the stem.
    """

    stem: Ids  # the path from the very first token to where the branches part
    branches: Sequence[Branch] = ()
    view: Decoder | None = None  # computes the rows, in place of the whole model
    image_depths: Ids = field(default_factory=lambda: NO_IDS)  # the stem's image tokens whose rows are wanted
    start: Snapshot | None = None  # a point on the stem that the caller holds; the cache is then left alone
    checkpoint_depths: Sequence[int] = ()  # with `start`: where to take snapshots on the way to the stem's end
    reusable_tokens: int | None = None  # None for the whole stem
    cache: bool = True
    probe: AttentionProbe | None = None

    @property
    def reusable_stem(self) -> Ids:
        return self.stem[: self.reusable_tokens]

    @property
    def needs_stem(self) -> bool:
        """False if it has branches but none reads a row, as when a question has only one option."""
        return not self.branches or any(branch.tails for branch in self.branches)

    def work(self) -> tuple[object, ...]:
        """Equal for two jobs that want the same rows of the same tokens."""
        branches = tuple(
            (branch.ids.tobytes(), tuple(tail.tobytes() for tail in branch.tails), tuple(branch.reads))
            for branch in self.branches
        )
        return self.stem.tobytes(), branches, self.view, self.probe, self.image_depths.tobytes()

    def path_lengths(self) -> list[int]:
        lengths = [len(self.stem) + len(branch.ids) + len(tail) for branch in self.branches for tail in branch.tails]
        return lengths or [len(self.stem)]

    def branch_tokens(self) -> int:
        """The tokens after the stem, counted as if no two branches or tails began alike."""
        return sum(len(branch.ids) + sum(map(len, branch.tails)) for branch in self.branches if branch.tails)


@dataclass(frozen=True, eq=False)
class JobRows:
    """The rows that a job asked for: NumPy arrays from the engine, and tensors with gradients in training."""

    branch_rows: list[Rows]  # for each branch, [tails × reads, width]
    image_rows: Rows | None  # [image depths, width], if the job named any


@dataclass(frozen=True, eq=False)
class Outcome(JobRows):
    """All that the engine gives back for a job."""

    branch_loops: list[int]  # for each branch, the most loops that one of its tails took; 0 if none looped
    snapshot: Snapshot  # at the stem's end; but for a job with branches, no deeper than the cache would keep
    checkpoints: list[Snapshot]  # on the way to `snapshot`, shallow to deep
    reused_tokens: int  # of the stem, which did not have to be computed
    attention: Sequence[Floats] = ()  # for each branch, if the job has a probe: its weights on the stem's tokens
