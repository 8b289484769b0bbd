"""The native back end: C++ kernels over NumPy arrays, with the same bits for a row in any company."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import ml_dtypes
import numpy as np

from umbel.ops import _native
from umbel.ops.interface import Activation, Floats, Incoming, Mixed, Rope, Stored
from umbel.ops.machine import instruction_set, usable_cores
from umbel.tree.ids import Ids
from umbel.tree.plan import Plan

ACTIVATIONS = dict(_native.Activation.__members__)


class NativeLayout:
    def __init__(self, plan: Plan) -> None:
        self.nodes = _native.Plan(plan.lengths, plan.links, plan.depths, plan.keep)
        self.positions = plan.positions
        self.angles: dict[Rope, Floats] = {}


class NativeOps:
    def __init__(self, precision: str = "fp32", threads: int | None = None, isa: str | None = None) -> None:
        self.precision = precision
        self.threads = threads or usable_cores()
        self.name = isa or instruction_set()
        self._bf16 = precision == "bf16"
        # An instruction for bf16 pairs adds each pair's products in another order.
        self.arithmetic = f"native {precision}" + (" pairs" if self._bf16 and self.name.endswith("bf16") else "")
        self._cpu = _native.Cpu(self.name, self.threads)

    def peak(self, rounds: int = 50_000) -> float:
        """FLOPs per second of multiply-adds in registers, at this precision, on these threads."""
        return self._cpu.peak(rounds, self._bf16)

    def matrix(self, name: str, weight: Stored, bias: Stored | None) -> _native.Matrix:
        # bf16 checkpoints stay bf16 in fp32 too: widening them later is exact.
        if self._bf16 or weight.dtype == ml_dtypes.bfloat16:
            weight = np.ascontiguousarray(weight, ml_dtypes.bfloat16).view(np.uint16)
        else:
            weight = np.ascontiguousarray(weight, np.float32)
        return self._cpu.pack(weight, None if bias is None else self.vector(name, bias))

    def vector(self, name: str, values: Stored) -> Floats:
        vector = values.astype(np.float32, order="C").reshape(-1)
        vector.flags.writeable = False
        return vector

    def layout(self, plan: Plan) -> NativeLayout:
        return NativeLayout(plan)

    def inference(self) -> AbstractContextManager[object]:
        return nullcontext()

    def from_numpy(self, x: Floats) -> Floats:
        return x

    def to_numpy(self, x: Floats) -> Floats:
        return x

    def take(self, x: Floats, rows: Sequence[int]) -> Floats:
        return x.take(rows, axis=0)

    def embed(self, table: _native.Matrix, ids: Ids) -> Floats:
        return self._cpu.embed(table, ids)

    def linear(self, x: Floats, weight: _native.Matrix, onto: Floats | None = None) -> Floats:
        return self._cpu.linear(x, weight, None, ACTIVATIONS["none"], onto, self._bf16)

    def gated_linear(self, x: Floats, gate: _native.Matrix, up: _native.Matrix, activation: Activation) -> Floats:
        return self._cpu.linear(x, gate, up, ACTIVATIONS[activation], None, self._bf16)

    def rms_norm(self, x: Floats, weight: Floats, epsilon: float, group: int | None = None) -> Floats:
        return self._cpu.rms_norm(x, weight, group or len(weight), epsilon)

    def log_softmax(self, x: Floats) -> Floats:
        return self._cpu.log_softmax(x)

    def rope(self, x: Floats, layout: NativeLayout, rope: Rope, head_dim: int) -> Floats:
        angles = layout.angles.get(rope)
        if angles is None:
            frequencies = np.array(rope.frequencies, np.float32)
            angles = layout.angles[rope] = self._cpu.rope_angles(layout.positions, frequencies, rope.scale)
        return self._cpu.rope(x, angles, head_dim)

    def attention(
        self,
        q: Floats,
        k: Floats,
        v: Floats,
        layout: NativeLayout,
        incoming: Incoming,
        head_dim: int,
        scale: float,
        window: int,
    ) -> Mixed:
        return self._cpu.attention(layout.nodes, incoming, q, k, v, head_dim, scale, window)
