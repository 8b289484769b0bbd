"""The torch back end: each kernel's plain, differentiable twin. It isolates paths to rounding, not to the bit."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from umbel.errors import UnsupportedError
from umbel.ops.interface import Activation, Floats, Rope, RowWise, Stored
from umbel.ops.torch_mixers import ACTIVATIONS, TorchMixers
from umbel.tree.ids import Ids
from umbel.tree.plan import Plan


class TorchOps(TorchMixers):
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

    def taps(self, name: str, weight: Stored, bias: Stored | None) -> tuple[Tensor, Tensor | None]:
        return self.matrix(name, weight, bias)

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

    def experts(self, x: Tensor, scores: Tensor, experts: Sequence[RowWise], top: int, renormalise: bool) -> Tensor:
        chosen = scores.argsort(dim=1, descending=True, stable=True)[:, :top]
        shares = scores.gather(1, chosen).softmax(1) if renormalise else scores.softmax(1).gather(1, chosen)
        total = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows, rank = torch.where(chosen == expert)
            total = total.index_add(0, rows, shares[rows, rank, None] * experts[expert](x[rows]))
        return total

    def split(self, x: Tensor, *widths: int) -> list[Tensor]:
        return [part.flatten(1) for part in x.unflatten(1, (-1, sum(widths))).split(widths, 2)]

    def add(self, x: Tensor, y: Tensor | float) -> Tensor:
        return x + y

    def multiply(self, x: Tensor, y: Tensor | float) -> Tensor:
        return x * y

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        return x.clamp(low, high)

    def gate(self, x: Tensor, activation: Activation, factor: Tensor | None = None) -> Tensor:
        y = ACTIVATIONS[activation](torch.atleast_2d(x))
        return y if factor is None else y * factor

    def l2_norm(self, x: Tensor, group: int, epsilon: float, length: float) -> Tensor:
        groups = x.reshape(len(x), -1, group)
        return (groups * torch.rsqrt(groups.square().sum(-1, keepdim=True) + epsilon)).flatten(1) * length

    def rms_norm(
        self, x: Tensor, weight: Tensor, epsilon: float, group: int | None = None, offset: float = 0
    ) -> Tensor:
        groups = x.unflatten(1, (-1, group or len(weight)))
        normed = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + epsilon)
        return torch.mul(normed.flatten(1), (offset + weight).repeat(x.shape[1] // len(weight)))

    def log_softmax(self, x: Tensor) -> Tensor:
        return x.log_softmax(-1)

    def rope(self, x: Tensor, layout: Plan, rope: Rope, head_dim: int) -> Tensor:
        positions = torch.tensor(layout.positions, dtype=torch.float32, device=self.device)
        angles = positions[:, None, None] * torch.tensor(rope.frequencies, device=self.device)
        cos, sin, pairs = angles.cos() * rope.scale, angles.sin() * rope.scale, len(rope.frequencies)
        a, b, rest = x.unflatten(1, (-1, head_dim)).split([pairs, pairs, head_dim - 2 * pairs], -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).flatten(1)
