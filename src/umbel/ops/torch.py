"""The torch back end: each kernel's plain, differentiable twin. It isolates paths to rounding, not to the bit."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from umbel.errors import UnsupportedError
from umbel.ops.interface import Activation, Floats, Incoming, Mixed, Rope, State, Stored
from umbel.tree.ids import Ids
from umbel.tree.plan import Plan

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


@dataclass(frozen=True, eq=False)
class KeyValues:
    """A path's keys and values, side by side, as one run of rows per node."""

    runs: tuple[Tensor, ...]

    def storage(self) -> list[tuple[int, int]]:
        return [(run.untyped_storage().data_ptr(), run.untyped_storage().nbytes()) for run in self.runs]

    def numbers(self) -> Floats:
        return torch.cat(self.runs).numpy(force=True)

    def cut(self, depth: int) -> KeyValues:
        runs = []
        for run in self.runs:
            if depth > 0:
                runs.append(run[:depth])
            depth -= len(run)
        return KeyValues(tuple(runs))


def mix_nodes(plan: Plan, incoming: Incoming, mix: Callable[[slice, Any], tuple[Tensor, State]]) -> Mixed:
    """Runs `mix(rows, parent state)` on each node in turn."""
    outputs, states = [], list[State]()
    for start, length, link in zip(plan.starts, plan.lengths, plan.links, strict=True):
        output, state = mix(slice(start, start + length), states[link] if link >= 0 else incoming[~link])
        outputs.append(output)
        states.append(state)
    return torch.cat(outputs), [state for state, keep in zip(states, plan.keep, strict=True) if keep]


class TorchOps:
    def __init__(self, device: str = "cpu", precision: str = "fp32", threads: int | None = None) -> None:
        try:
            self.device = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise UnsupportedError(f"torch cannot use device {device!r}: {str(error).splitlines()[0]}") from error
        if threads:
            torch.set_num_threads(threads)
        self.precision = precision
        self.threads = torch.get_num_threads()
        self.name = f"torch {self.device}"
        self.arithmetic = f"torch {torch.__version__} {self.device.type} {precision}"
        self.parameters: dict[str, Tensor] = {}  # by their names in the checkpoint

    def _parameter(self, name: str, values: Stored) -> Tensor:
        self.parameters[name] = torch.from_numpy(values.astype(np.float32)).to(self.device).requires_grad_()
        return self.parameters[name]

    def _rounded(self, x: Tensor) -> Tensor:
        return x.bfloat16().float() if self.precision == "bf16" else x

    def matrix(self, name: str, weight: Stored, bias: Stored | None) -> tuple[Tensor, Tensor | None]:
        offset = None if bias is None else self._parameter(f"{name}.bias", bias)
        return self._parameter(f"{name}.weight", weight), offset

    def vector(self, name: str, values: Stored) -> Tensor:
        return self._parameter(name, values.reshape(-1))

    def layout(self, plan: Plan) -> Plan:
        return plan

    def inference(self) -> AbstractContextManager[object]:
        return torch.no_grad()

    def from_numpy(self, x: Floats) -> Tensor:
        return torch.tensor(x, device=self.device)

    def to_numpy(self, x: Tensor) -> Floats:
        return x.numpy(force=True)

    def take(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        return x[list(rows)]

    def embed(self, table: tuple[Tensor, Tensor | None], ids: Ids) -> Tensor:
        return self._rounded(table[0][torch.tensor(ids, device=self.device)])

    def linear(self, x: Tensor, weight: tuple[Tensor, Tensor | None], onto: Tensor | None = None) -> Tensor:
        y = functional.linear(self._rounded(x), self._rounded(weight[0]), weight[1])
        return y if onto is None else onto + y

    def gated_linear(self, x: Tensor, gate: Any, up: Any, activation: Activation) -> Tensor:
        return ACTIVATIONS[activation](self.linear(x, gate)) * self.linear(x, up)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, group: int | None = None) -> Tensor:
        groups = x.unflatten(1, (-1, group or len(weight)))
        normed = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + epsilon)
        return torch.mul(normed.flatten(1), weight.repeat(x.shape[1] // len(weight)))

    def log_softmax(self, x: Tensor) -> Tensor:
        return x.log_softmax(-1)

    def rope(self, x: Tensor, layout: Plan, rope: Rope, head_dim: int) -> Tensor:
        positions = torch.tensor(layout.positions, dtype=torch.float32, device=self.device)
        angles = positions[:, None, None] * torch.tensor(rope.frequencies, device=self.device)
        cos, sin, pairs = angles.cos() * rope.scale, angles.sin() * rope.scale, len(rope.frequencies)
        a, b, rest = x.unflatten(1, (-1, head_dim)).split([pairs, pairs, head_dim - 2 * pairs], -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).flatten(1)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: Plan,
        incoming: Incoming,
        head_dim: int,
        scale: float,
        window: int,
    ) -> Mixed:
        def heads(*tensors: Tensor) -> Iterator[Tensor]:
            return (x.unflatten(1, (-1, head_dim)).transpose(0, 1)[None] for x in tensors)

        def attend(rows: slice, parent: KeyValues | None) -> tuple[Tensor, KeyValues]:
            state = KeyValues((*(parent.runs if parent else ()), torch.cat([k[rows], v[rows]], 1)))
            path = torch.cat(state.runs)
            depths = torch.arange(len(path), device=self.device)
            distance = depths[rows.start - rows.stop :, None] - depths
            visible = (distance >= 0) & (distance < (window or len(path)))
            queries, keys, values = heads(q[rows], *path.chunk(2, 1))
            mixed = functional.scaled_dot_product_attention(
                queries, keys, values, visible, scale=scale, enable_gqa=True
            )
            return mixed[0].transpose(0, 1).flatten(1), state

        return mix_nodes(layout, incoming, attend)
