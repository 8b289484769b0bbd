"""A frozen matrix and its LoRA on a CPU, through the native kernels.

torch would compile a kernel for each new row count, and convert and reorder the weights on every step.
"""

from functools import cache, cached_property
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from umbel.ops.interface import Floats
from umbel.ops.native import NativeOps

_ops = cache(NativeOps)


class Packed:
    def __init__(self, weight: Tensor, precision: str, threads: int) -> None:
        self.ops, self._weight = _ops(precision, threads), weight.detach()
        self.forward = self._pack(self._weight)

    @cached_property
    def backward(self) -> Any:
        return self._pack(self._weight.T)

    def _pack(self, weight: Tensor) -> Any:
        narrow = weight.bfloat16()
        exact = torch.equal(narrow.float(), weight)  # then half the memory loses nothing
        return self.ops.matrix(
            "", narrow.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if exact else weight.numpy(), None
        )

    def product(self, a: Floats, b: Floats) -> Floats:
        return self.ops.add_product(np.zeros((len(a), b.shape[1]), np.float32), a, b)


def _array(x: Tensor) -> Floats:
    return x.detach().float().contiguous().numpy()


class FrozenProduct(torch.autograd.Function):
    """x·weightᵀ + scale · x·Aᵀ·Bᵀ"""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Packed, a: Tensor | None, b: Tensor | None, scale: float) -> Tensor:
        rows, ctx.settings = _array(x), (packed, scale)
        y = packed.ops.linear(rows, packed.forward)
        if a is not None and b is not None:
            low = packed.product(rows, _array(a).T) * scale
            packed.ops.add_product(y, low, _array(b).T)
            ctx.save_for_backward(x, torch.from_numpy(low), a, b)
        return torch.from_numpy(y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (packed, scale), by_y, saved = ctx.settings, _array(grad), ctx.saved_tensors
        by_x, by_a, by_b = packed.ops.linear(by_y, packed.backward), None, None
        if saved:
            x, low, a, b = map(_array, saved)
            by_low = packed.product(by_y, b) * scale
            packed.ops.add_product(by_x, by_low, a)
            by_a, by_b = torch.from_numpy(packed.product(by_low.T, x)), torch.from_numpy(packed.product(low.T, by_y)).T
        return torch.from_numpy(by_x), None, by_a, by_b, None
