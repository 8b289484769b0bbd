"""All that a model file may call. Only mixers see a layout; every other op is row-wise."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from umbel.tree.ids import Ids
from umbel.tree.plan import Plan

# Each back end has its own types for these, and only it looks inside them.
Rows: TypeAlias = Any  # [tokens, width], fp32
Matrix: TypeAlias = Any  # weights [outputs, inputs], with an optional bias
Vector: TypeAlias = Any
Layout: TypeAlias = Any  # a plan, prepared once for all layers

Stored: TypeAlias = NDArray[Any]  # a tensor as the checkpoint holds it: fp32, fp16 or bf16
Floats: TypeAlias = NDArray[np.float32]
Activation: TypeAlias = Literal["none", "silu", "gelu_tanh", "sigmoid", "tanh"]


class State(Protocol):
    """What one layer remembers of a path. A value: it never changes."""

    def storage(self) -> Iterable[tuple[int, int]]:
        """The address and size in bytes of each block of memory that it keeps alive."""

    def numbers(self) -> Floats:
        """A copy of its contents, for comparing."""

    def cut(self, depth: int) -> "State":
        """The state after only the first `depth` tokens."""


# One layer's states that enter a pass; None at the start of a path.
Incoming: TypeAlias = Sequence[State | None]
# A mixer's rows, and its states for the nodes that the plan keeps.
Mixed: TypeAlias = tuple[Rows, Sequence[State]]


@dataclass(frozen=True)
class Rope:
    """Channel i of a head turns with channel i + len(frequencies), by position × frequency i."""

    frequencies: tuple[float, ...]
    scale: float = 1.0  # on cos and sin


class Ops(Protocol):
    precision: str
    threads: int
    name: str
    arithmetic: str  # equal for two back ends exactly when they promise equal bits

    def matrix(self, name: str, weight: Stored, bias: Stored | None) -> Matrix: ...

    def vector(self, name: str, values: Stored) -> Vector: ...

    def layout(self, plan: Plan) -> Layout: ...

    def inference(self) -> AbstractContextManager[object]:
        """No gradients are recorded inside."""

    def from_numpy(self, x: Floats) -> Rows: ...

    def to_numpy(self, x: Rows) -> Floats: ...

    def take(self, x: Rows, rows: Sequence[int]) -> Rows: ...

    def embed(self, table: Matrix, ids: Ids) -> Rows: ...

    def linear(self, x: Rows, weight: Matrix, onto: Rows | None = None) -> Rows:
        """onto + x·weight"""

    def gated_linear(self, x: Rows, gate: Matrix, up: Matrix, activation: Activation) -> Rows:
        """activation(x·gate) ⊙ (x·up)"""

    def rms_norm(self, x: Rows, weight: Vector, epsilon: float, group: int | None = None) -> Rows:
        """Normalises each `group` channels (by default, the weight's length). A short weight repeats."""

    def log_softmax(self, x: Rows) -> Rows: ...

    def rope(self, x: Rows, layout: Layout, rope: Rope, head_dim: int) -> Rows: ...

    def attention(
        self, q: Rows, k: Rows, v: Rows, layout: Layout, incoming: Incoming, head_dim: int, scale: float, window: int
    ) -> Mixed:
        """Each row attends to its own path: all of it, or the last `window` tokens if that is not 0."""
