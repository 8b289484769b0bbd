"""Convolutions, scans and running sums with gradients, node by node."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from umbel.ops.interface import Floats, Incoming, Mixed
from umbel.ops.torch.layout import TorchLayout, storage_of
from umbel.tree.plan import Plan

CHUNK = 64


@dataclass(frozen=True, eq=False)
class Recurrent:
    tensors: tuple[Tensor, ...]

    def storage(self) -> list[tuple[int, int]]:
        return storage_of(self.tensors)

    def numbers(self) -> Floats:
        return torch.cat([tensor.flatten() for tensor in self.tensors])[None].float().numpy(force=True)


def for_each_head(x: Tensor, dim: int, heads: int) -> Tensor:
    return x.reshape(len(x), -1, dim).repeat_interleave(heads * dim // x.shape[1], 1)


def _earlier_rows(plan: Plan, entering: int, memory: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Indexes into the entering windows followed by the pass's rows: under each tap, and of each kept window."""
    windows, under = list[list[int]](), list[list[int]]()
    for link, start, length in zip(plan.links, plan.starts, plan.lengths, strict=True):
        before = windows[link] if link >= 0 else range(~link * memory, (~link + 1) * memory)
        rows = [*before, *range(entering * memory + start, entering * memory + start + length)]
        windows.append(rows[length:])
        under += (rows[row : row + memory + 1] for row in range(length))
    kept = [row for window, keep in zip(windows, plan.keep, strict=True) if keep for row in window]
    return torch.tensor(under, device=device).T.contiguous(), torch.tensor(kept, dtype=torch.long, device=device)


def convolve(x: Tensor, weight: Tensor, layout: TorchLayout, incoming: Incoming) -> Mixed:
    taps, memory = weight[:, 0].T.contiguous(), weight.shape[2] - 1
    under, kept = layout.once(
        ("taps", memory, len(incoming)), lambda: _earlier_rows(layout.plan, len(incoming), memory, x.device)
    )
    blank = x.new_zeros(memory, x.shape[1])
    inputs = torch.cat([*(cast(Recurrent, state).tensors[0] if state else blank for state in incoming), x])
    y = taps[-1] * x
    for tap in range(memory):
        y = y + taps[tap] * inputs.index_select(0, under[tap])
    windows = inputs.index_select(0, kept).split(memory) if len(kept) else ()
    return y, [Recurrent((window.clone(),)) for window in windows]


def _scan_chunk(
    s: Tensor, q: Tensor, k: Tensor, u: Tensor, log_decay: Tensor, erase: Tensor | None, earlier: tuple[Tensor, ...]
) -> tuple[Tensor, Tensor]:
    """All are [heads, tokens, …]. Returns the tokens' outputs, and the matrix `s` after them.

    Token t writes k ⊗ (u − erase · what is recalled for k), and also the pair `earlier`, if there is one.
    """
    # Each span's own sum, since a difference of running sums loses digits under strong decay.
    spans = log_decay.expand(-1, -1, log_decay.shape[1]).tril(-1).cumsum(1)
    between, since_start = spans.exp().tril(), log_decay.cumsum(1).exp()
    if erase is not None:
        overlaps = (erase * between * (k @ k.mT)).tril(-1)
        u = torch.linalg.solve_triangular(overlaps, u - erase * since_start * (k @ s), upper=False, unitriangular=True)
    y, s = since_start * (q @ s), since_start[:, -1:] * s
    for key, value in [(k, u), *([earlier] if earlier else [])]:
        y, s = y + (between * (q @ key.mT)) @ value, s + key.mT @ (between[:, -1, :, None] * value)
    return y, s


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: list[Tensor],
    delta: bool,
    chunk: int,
    layout: TorchLayout,
    incoming: Incoming,
) -> Mixed:
    """q, k and v are [rows, heads, dim]; `gates` are the log decay, the strength and perhaps the carry.

    Chunks of one token are the step form, whose bits do not depend on where a path is cut.
    """

    def advance(parent: Recurrent | None, *inputs: Tensor) -> tuple[Tensor, Recurrent]:
        blank = (k[0, :, :, None] * v[0, :, None], k[0, :, None], v[0, :, None])
        s, last_k, last_v = parent.tensors if parent else map(torch.zeros_like, blank)
        outputs = []
        for chunks in zip(*(x.split(chunk) for x in inputs), strict=True):
            # Copies, so that a kernel never sees an address whose alignment depends on the row.
            copies = (x.transpose(0, 1).clone(memory_format=torch.contiguous_format) for x in chunks)
            query, key, value, log_decay, strength, *carry = copies
            earlier: tuple[Tensor, ...] = ()
            if carry:
                earlier = torch.cat([last_k, key[:, :-1]], 1), carry[0] * torch.cat([last_v, value[:, :-1]], 1)
            y, s = _scan_chunk(s, query, key, strength * value, log_decay, strength if delta else None, earlier)
            outputs.append(y.transpose(0, 1))
            last_k, last_v = key[:, -1:], value[:, -1:]
        return torch.cat(outputs), Recurrent((s, last_k.clone(), last_v.clone()))

    with torch.autocast(q.device.type, enabled=False):  # the state stays fp32
        return layout.mix_nodes(incoming, advance, q, k, v, *(gate[..., None] for gate in gates))


def running_sum(x: Tensor, layout: TorchLayout, incoming: Incoming) -> Mixed:
    def accumulate(parent: Recurrent | None, own: Tensor) -> tuple[Tensor, Recurrent]:
        sums = torch.cat([*(parent.tensors if parent else ()), own]).cumsum(0)[-len(own) :]
        return sums, Recurrent((sums[-1:].clone(),))

    return layout.mix_nodes(incoming, accumulate, x)


def pool(x: Tensor, counts: Tensor, layout: TorchLayout, incoming: Incoming) -> Mixed:
    """`counts` are the rows pooled up to each row."""

    def accumulate(parent: Recurrent | None, own: Tensor) -> tuple[Tensor, Recurrent]:
        before = parent.tensors if parent else (torch.zeros_like(own[:1]),) * 2
        sums, tops = torch.cat([before[0], own]).cumsum(0)[1:], torch.cat([before[1], own]).cummax(0).values[1:]
        return torch.stack([sums, tops], 1), Recurrent((sums[-1:].clone(), tops[-1:].clone()))

    both, states = layout.mix_nodes(incoming, accumulate, x * (counts > 0))
    return torch.cat([both[:, 0] / counts.clamp(min=1), both[:, 1]], 1), states
