"""Tree attention with gradients. Keys are read where they are, and no score outlives its tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from umbel.ops.interface import Floats, Incoming, Mixed
from umbel.ops.torch.layout import TorchLayout, storage_of
from umbel.ops.torch.tiles import Tile, lay_tiles, number_runs

SHORT_RUN = 64  # a shorter last run is copied into the next, so that one-token steps do not pile up runs
LONG_RUN = 1024  # a CPU compiles a bf16 kernel for each new shape, which only long runs repay
FIXED_ROWS = 32
FUSED_DEVICES = ("cpu",)  # whose fused kernel returns each row's log-sum-exp


@dataclass(frozen=True, eq=False)
class KeyValues:
    """A path's keys and values, side by side, in runs of rows."""

    runs: tuple[Tensor, ...] = ()

    def storage(self) -> list[tuple[int, int]]:
        return storage_of(self.runs)

    def numbers(self) -> Floats:
        return torch.cat(self.runs).numpy(force=True)

    def cut(self, depth: int) -> KeyValues:
        runs = []
        for run in self.runs:
            if depth > 0:
                runs.append(run[:depth])
            depth -= len(run)
        return KeyValues(tuple(runs))

    def extended(self, run: Tensor) -> KeyValues:
        short = self.runs[-1:] if self.runs and len(self.runs[-1]) < SHORT_RUN else ()
        return KeyValues((*self.runs[: len(self.runs) - len(short)], torch.cat([*short, run])))


def _heads(x: Tensor, head_dim: int) -> Tensor:
    return x.view(1, len(x), -1, head_dim).transpose(1, 2)


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """[key/value heads, group, rows, keys]"""
    scores = (q.reshape(k.shape[1], -1, *q.shape[2:]) @ k.transpose(0, 1).mT).float() * scale
    return scores if mask is None else scores + mask


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Sequence[Tensor]:
    """One tile's output and log-sum-exp."""
    if q.device.type in FUSED_DEVICES:
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return cast(Sequence[Tensor], fused(q, k, v, attn_mask=mask, scale=scale))
    scores = _scores(q, k, mask, scale)
    out = scores.softmax(-1).to(v.dtype) @ v.transpose(0, 1)
    return out.reshape(q.shape), scores.logsumexp(-1).reshape(q.shape[:3])


def _gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, total: Tensor, mask: Tensor | None, scale: float
) -> Sequence[Tensor]:
    """One tile's share of the gradients, given the rows' output and log-sum-exp over all their tiles."""
    if q.device.type in FUSED_DEVICES:
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return cast(Sequence[Tensor], fused(grad, q, k, v, out, total, 0.0, False, attn_mask=mask, scale=scale))
    weights = _scores(q, k, mask, scale)
    grad, queries, out, total = (x.reshape(*weights.shape[:3], -1) for x in (grad, q, out, total))
    weights = (weights - total).exp()
    by_score = (weights * (grad @ v.transpose(0, 1).mT - (grad * out).sum(-1, keepdim=True)) * scale).to(q.dtype)
    by_value = weights.to(q.dtype).mT @ grad
    return (by_score @ k.transpose(0, 1)).reshape(q.shape), (by_score.mT @ queries).sum(1)[None], by_value.sum(1)[None]


class TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiles: list[Tile], head_dim: int, scale: float, q: Tensor, *sources: Tensor) -> Tensor:
        result = torch.zeros_like(q, dtype=torch.float32)
        queries, out = _heads(q, head_dim), _heads(result, head_dim)
        total = torch.full(out.shape[:3], -torch.inf, device=q.device)
        for rows, source, keys, mask in tiles:
            k, v = _heads(sources[source][keys], head_dim).chunk(2, 1)
            part, share = _attend(queries[:, :, rows], k, v, mask, scale)
            both = torch.logaddexp(total[:, :, rows], share)
            out[:, :, rows].lerp_(part.float(), (share - both).exp()[..., None])
            total[:, :, rows] = both
        ctx.settings = tiles, head_dim, scale
        ctx.save_for_backward(q, result, total, *sources)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (tiles, head_dim, scale), (q, out, total, *sources) = ctx.settings, ctx.saved_tensors
        by_query, *by_source = (torch.zeros_like(x, dtype=torch.float32) for x in (q, *sources))
        grad, queries, out = (_heads(x.to(q.dtype).contiguous(), head_dim) for x in (grad, q, out))
        for rows, source, keys, mask in tiles:
            k, v = _heads(sources[source][keys], head_dim).chunk(2, 1)
            own = grad[:, :, rows], queries[:, :, rows], k, v, out[:, :, rows], total[:, :, rows]
            sums = _heads(by_query[rows], head_dim), *_heads(by_source[source][keys], head_dim).chunk(2, 1)
            for so_far, share in zip(sums, _gradients(*own, mask, scale), strict=True):
                so_far += share
        return None, None, None, by_query, *by_source


def _together(layout: TorchLayout, runs: list[Tensor]) -> Tensor:
    """With gradients it is kept for the plan's next loop; the runs are kept too, so that their ids stay theirs."""
    if not torch.is_grad_enabled():
        return torch.cat(runs)
    return layout.once(tuple(map(id, runs)), lambda: (torch.cat(runs), runs))[0]


def tree_attention(
    q: Tensor, kv: Tensor, layout: TorchLayout, incoming: Incoming, head_dim: int, scale: float, window: int
) -> Mixed:
    plan, device = layout.plan, q.device.type
    entering = [cast(KeyValues, state or KeyValues()) for state in incoming]
    runs, tensors = number_runs([state.runs for state in entering])
    sources = [
        tensors[own[0]] if len(own) == 1 else _together(layout, [tensors[run] for run in own]) for own in runs.sources
    ]
    tiles = layout.once((runs, window), lambda: lay_tiles(plan, runs, window, q.device))
    layout.counters.blocks += len(tiles)
    narrow = torch.is_autocast_enabled(device) and (device != "cpu" or max(plan.lengths) > LONG_RUN)
    dtype = torch.get_autocast_dtype(device) if narrow else torch.float32
    inputs = [x.to(dtype).contiguous() for x in (q, kv, *sources)]
    with torch.autocast(device, enabled=False):
        out = TiledAttention.apply(tiles, head_dim, scale, *inputs)  # type: ignore[no-untyped-call]
    if not any(plan.keep):
        return out, []
    return out, layout.mix_nodes(entering, lambda parent, own: (own[:0], parent.extended(own)), kv)[1]


def fixed_attention(
    q: Tensor, kv: Tensor, layout: TorchLayout, incoming: Incoming, head_dim: int, scale: float, window: int
) -> Mixed:
    """Each call's shape, and a token's slot in it, follow from the token's depth alone. It copies each node's path."""

    def attend(parent: KeyValues, q: Tensor, kv: Tensor) -> tuple[Tensor, KeyValues]:
        state = parent.extended(kv)
        path = torch.cat(state.runs)
        before, after = (len(path) - len(q)) % FIXED_ROWS, -len(path) % FIXED_ROWS
        path, outputs = functional.pad(path, (0, 0, 0, after)), []
        blocks = functional.pad(q, (0, 0, before, after)).split(FIXED_ROWS)
        for end, block in zip(range(len(path), 0, -FIXED_ROWS), reversed(blocks), strict=False):
            depths = torch.arange(end, device=q.device)
            distance = depths[-FIXED_ROWS:, None] - depths
            visible = (distance >= 0) & (distance < (window or end))
            k, v = _heads(path[:end], head_dim).chunk(2, 1)
            mixed = functional.scaled_dot_product_attention(
                _heads(block, head_dim), k, v, visible, scale=scale, enable_gqa=True
            )
            outputs.append(mixed[0].transpose(0, 1).flatten(1).float())
        layout.counters.blocks += len(blocks)
        return torch.cat(outputs[::-1])[before : before + len(q)], state

    return layout.mix_nodes([state or KeyValues() for state in incoming], attend, q, kv)
