"""The ops on the C++ kernels, over NumPy arrays.

NumPy computes here only what IEEE arithmetic fixes to the bit, such as one sum or product for each number.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import accumulate, pairwise
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from umbel.ops import _native
from umbel.ops.base import FORMATS, Ops
from umbel.ops.native.codec import NativeCodec
from umbel.ops.native.machine import instruction_set, usable_cores
from umbel.ops.native.matrices import MatrixCache, NativeMatrix
from umbel.ops.types import Activation, Floats, GatedWeights, Gates, Incoming, Mixed, Rope, RowNorm, RowWise, Stored
from umbel.tree.ids import Ids
from umbel.tree.plan import Plan

ACTIVATIONS = dict(_native.Activation.__members__)
OUTPUT_CACHE_BYTES = 32 << 20  # for `some_outputs`: about a hundred read-outs of a model 1,024 wide
PEAK_ROUNDS = 50_000
GENERIC_PEAK_ROUNDS = 500  # without an instruction for it, a multiply-add is about a hundred times slower


class NativeTaps(NamedTuple):
    """The weights of a depthwise convolution."""

    weights: Floats  # [taps, channels], oldest tap first
    bias: Floats | None


class NativeLayout:
    """A plan as the kernels see it."""

    def __init__(self, plan: Plan) -> None:
        self.nodes = _native.Plan(plan.lengths, plan.links, plan.depths, plan.keep)
        self.positions = plan.positions
        # Each row's cosines and sines, shared by all layers and loops that run this plan.
        self.angles: dict[Rope, Floats] = plan.prepared.setdefault(NativeLayout, {})


class NativeOps(Ops):
    """The back end for CPUs. It gives a row the same bits in any company, and on any number of threads."""

    bitwise = True
    invariant = True

    def __init__(self, precision: str = "fp32", threads: int | None = None, isa: str | None = None) -> None:
        super().__init__(precision)
        self.threads = threads or usable_cores()
        self.name = isa or instruction_set()
        self.arithmetic = f"native {precision}"
        if self.formats.activations == "bf16" and self.name.endswith(("bf16", "amx", "i8mm")):
            # Each instruction that multiplies bf16 numbers adds their products in an order of its own.
            self.arithmetic += f" {self.name}"
        self._cpu = _native.Cpu(self.name, self.threads)
        self._precision = _native.Precision[self.formats.activations]
        self._output_cache = MatrixCache(OUTPUT_CACHE_BYTES)
        self.codec = NativeCodec(self._cpu, self.name)

    def peak_flops(self) -> float:
        return self.peak(GENERIC_PEAK_ROUNDS if self.name == "generic" else PEAK_ROUNDS)

    def peak(self, rounds: int) -> float:
        """Measures operations per second over `rounds` of multiply-adds in registers, on all threads."""
        return self._cpu.peak(rounds, self._precision)

    def bandwidth(self, size: int) -> float:
        """Measures the bytes per second that all threads read from a block of `size` bytes."""
        return self._cpu.bandwidth(size)

    def equivalent_variants(self) -> list[str]:
        if self.formats.activations == "bf16":
            return []
        return [name for name in _native.instruction_sets() if name != self.name]

    def inference(self) -> AbstractContextManager[object]:
        return np.errstate(all="ignore")  # as in the kernels, damage shows as numbers that are not finite

    def layout(self, plan: Plan) -> NativeLayout:
        return NativeLayout(plan)

    def matrix(self, name: str, weight: Stored, bias: Stored | None, never_quantise: bool = False) -> NativeMatrix:
        return self._pack(weight, self._bias(name, bias), never_quantise=never_quantise, in_arena=True)

    def _pack(self, weight: Stored, bias: Floats | None, *, never_quantise: bool, in_arena: bool) -> NativeMatrix:
        """Rounds and reorders weights for the product kernel.

        The arena has huge pages, but frees memory only in slabs of 64 MB, so it is for the model's own weights.
        """
        formats = self.formats
        if never_quantise and formats.weights == "int8":
            formats = FORMATS["fp32"]
        # Weights that come as bf16 stay so at fp32 too: the kernel widens them, which is exact.
        if formats.weights == "bf16" or weight.dtype == ml_dtypes.bfloat16:
            weight = np.ascontiguousarray(weight, ml_dtypes.bfloat16).view(np.uint16)
        else:
            weight = np.ascontiguousarray(weight, np.float32)
        packed = self._cpu.pack(weight, bias, to_int8=formats.weights == "int8", in_arena=in_arena)
        return NativeMatrix(packed, activations=_native.Precision[formats.activations])

    def vector(self, name: str, values: Stored) -> Floats:
        vector = values.astype(np.float32, order="C").reshape(-1)
        vector.flags.writeable = False
        return vector

    def _bias(self, name: str, bias: Stored | None) -> Floats | None:
        return None if bias is None else self.vector(name, bias)

    def taps(self, name: str, weight: Stored, bias: Stored | None) -> NativeTaps:
        channels = len(weight)
        by_tap = self.vector(name, weight[:, 0].T).reshape(-1, channels)
        return NativeTaps(by_tap, self._bias(name, bias))

    def embed(self, table: NativeMatrix, ids: Ids) -> Floats:
        return self._cpu.embed(table.packed, ids)

    def some_outputs(self, table: NativeMatrix, ids: Ids) -> NativeMatrix:
        def pack() -> NativeMatrix:
            return self._pack(self.embed(table, ids), None, never_quantise=True, in_arena=False)

        return self._output_cache.get((table, np.asarray(ids, np.int64).tobytes()), pack)

    def from_numpy(self, x: Floats) -> Floats:
        return x

    def to_numpy(self, x: Floats) -> Floats:
        return x

    def take(self, x: Floats, rows: Sequence[int]) -> Floats:
        return x.take(rows, axis=0)

    def put(self, x: Floats, rows: Sequence[int], new: Floats) -> Floats:
        changed = x.copy()
        changed[list(rows)] = new
        return changed

    def regroup(self, x: Floats, width: int) -> Floats:
        return x.reshape(-1, width)

    def split(self, x: Floats, *widths: int) -> list[Floats]:
        repeats = x.reshape(len(x), -1, sum(widths))
        edges = accumulate(widths, initial=0)
        return [repeats[..., start:end].reshape(len(x), -1) for start, end in pairwise(edges)]

    def join(self, *parts: Floats) -> Floats:
        return np.concatenate(parts, axis=1)

    def stack(self, parts: Sequence[Floats]) -> Floats:
        return np.concatenate(parts)

    def linear(
        self, x: Floats, weight: NativeMatrix, onto: Floats | None = None, activation: Activation = "none"
    ) -> Floats:
        return self._cpu.linear(x, weight.packed, None, ACTIVATIONS[activation], onto, weight.activations)

    def linears(self, x: Floats, weights: Sequence[NativeMatrix]) -> list[Floats]:
        # One call rounds the rows once, and shares all the products out among the threads together.
        return self._cpu.linears(x, [weight.packed for weight in weights], weights[0].activations)

    def gated_linear(self, x: Floats, gate: NativeMatrix, up: NativeMatrix, activation: Activation) -> Floats:
        # One call never writes the two products to memory.
        return self._cpu.linear(x, gate.packed, up.packed, ACTIVATIONS[activation], None, gate.activations)

    def feed_forward(
        self, x: Floats, weights: GatedWeights, onto: Floats | None = None, norm: RowNorm | None = None
    ) -> Floats:
        gate, up, down, activation = weights
        precision = gate.activations
        if precision is _native.Precision.fp32 or down.activations is not precision:
            rows: Floats = super().feed_forward(x, weights, onto, norm)
            return rows
        # One call writes the normed and the hidden rows to memory only in their rounded form.
        return self._cpu.feed_forward(
            x, gate.packed, up.packed, down.packed, ACTIVATIONS[activation], onto, precision, *(norm or ())
        )

    def add_product(self, total: Floats, a: Floats, b: Floats) -> Floats:
        """Adds a·b to `total` in place, in fp32. It is for matrices that are used once, and is no part of `Ops`."""
        self._cpu.add_product(total, a, np.ascontiguousarray(b))
        return total

    def _top_columns(self, x: Floats, count: int) -> NDArray[np.intp]:
        return np.argsort(-x, axis=1, kind="stable")[:, :count]

    def _take_columns(self, x: Floats, columns: NDArray[np.intp]) -> Floats:
        return np.take_along_axis(x, columns, axis=1)

    def _sum_experts(self, x: Floats, experts: Sequence[RowWise], chosen: NDArray[np.intp], shares: Floats) -> Floats:
        total = np.zeros(x.shape, np.float32)
        for expert in np.unique(chosen):
            rows, ranks = np.nonzero(chosen == expert)
            total[rows] += shares[rows, ranks, None] * experts[expert](x[rows])
        return total

    def add(self, x: Floats, y: Floats | float) -> Floats:
        return np.add(x, y, dtype=np.float32)

    def multiply(self, x: Floats, y: Floats | float) -> Floats:
        return np.multiply(x, y, dtype=np.float32)

    def sqrt(self, x: Floats) -> Floats:
        return np.sqrt(x)

    def clamp(self, x: Floats, low: float, high: float) -> Floats:
        return x.clip(low, high)

    def gate(self, x: Floats, activation: Activation, factor: Floats | None = None) -> Floats:
        return self._cpu.gate(np.atleast_2d(x), ACTIVATIONS[activation], factor)

    def dot(self, x: Floats, y: Floats) -> Floats:
        # NumPy chooses the order of a sum, but a running sum has only one order.
        running_sums = np.multiply(x, y, dtype=np.float64).cumsum(axis=1)
        return running_sums[:, -1:].astype(np.float32)

    def log_softmax(self, x: Floats) -> Floats:
        return self._cpu.log_softmax(x)

    def layer_norm(self, x: Floats, weight: Floats, bias: Floats, epsilon: float) -> Floats:
        return self._cpu.layer_norm(x, weight, bias, epsilon)

    def rms_norm(
        self, x: Floats, weight: Floats, epsilon: float, group: int | None = None, offset: float = 0
    ) -> Floats:
        return self._cpu.rms_norm(x, weight, group or len(weight), epsilon, offset)

    def _scaled_rms_norm(self, x: Floats, group: int, epsilon: float, scale: float) -> Floats:
        return self._cpu.rms_norm(x, np.zeros(group, np.float32), group, epsilon, scale)

    def rope(self, x: Floats, layout: NativeLayout, rope: Rope, head_dim: int) -> Floats:
        angles = layout.angles.get(rope)
        if angles is None:
            angles = self._rope_angles(layout.positions, rope)
            layout.angles[rope] = angles
        return self._cpu.rope(x, angles, head_dim)

    def _rope_angles(self, positions: Ids, rope: Rope) -> Floats:
        """Computes each row's cosines, then its sines: [rows, 2 × frequencies]."""
        frequencies = np.array(rope.frequencies, np.float32)
        by_axis = [
            self._cpu.rope_angles(np.ascontiguousarray(axis), frequencies, rope.scale)
            for axis in np.atleast_2d(positions)
        ]
        if len(by_axis) == 1:
            return by_axis[0]
        axis_of_column = (*rope.axes, *rope.axes)
        return np.choose(axis_of_column, by_axis)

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
        never_round: bool = False,
    ) -> Mixed:
        precision = _native.Precision.fp32 if never_round else self._precision
        return self._cpu.attention(layout.nodes, incoming, q, k, v, head_dim, scale, window, precision)

    def bidirectional_attention(
        self, q: Floats, k: Floats, v: Floats, head_dim: int, scale: float, lengths: Sequence[int] | None = None
    ) -> Floats:
        return self._cpu.bidirectional_attention(q, k, v, head_dim, scale, [len(q)] if lengths is None else lengths)

    def convolve(
        self, x: Floats, taps: NativeTaps, activation: Activation, layout: NativeLayout, incoming: Incoming
    ) -> Mixed:
        return self._cpu.convolve(layout.nodes, incoming, x, taps.weights, taps.bias, ACTIVATIONS[activation])

    def scan(
        self, q: Floats, k: Floats, v: Floats, key_dim: int, gates: Gates, layout: NativeLayout, incoming: Incoming
    ) -> Mixed:
        return self._cpu.scan(
            layout.nodes,
            incoming,
            q=q,
            k=k,
            v=v,
            key_dim=key_dim,
            decay=self.gate(gates.log_decay, "exp"),
            strength=gates.strength,
            carry=gates.carry,
            skip=gates.skip,
            delta=gates.delta,
        )

    def cumulative_rope(
        self,
        q: Floats,
        k: Floats,
        biases: tuple[Floats, Floats],
        step: Floats,
        speeds: Floats,
        layout: NativeLayout,
        incoming: Incoming,
    ) -> Mixed:
        q_bias, k_bias = biases
        return self._cpu.cumulative_rope(layout.nodes, incoming, q, k, q_bias, k_bias, step, speeds)

    def pool(self, x: Floats, counts: Ids, layout: NativeLayout, incoming: Incoming) -> Mixed:
        return self._cpu.pool(layout.nodes, incoming, x, counts)
