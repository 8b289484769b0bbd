"""The torch back end's mixers, node by node, as their formulas read."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from umbel.ops.interface import Activation, Floats, Gates, Incoming, Mixed, State
from umbel.tree.plan import Plan

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "exp": torch.exp,
    "softplus": functional.softplus,
    "heavy_tail": lambda x: x.clamp(min=0) + 1 / (1 - x.clamp(max=0)),
}


def _storage(tensors: tuple[Tensor, ...]) -> list[tuple[int, int]]:
    return [(tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()) for tensor in tensors]


@dataclass(frozen=True, eq=False)
class Recurrent:
    tensors: tuple[Tensor, ...]

    def storage(self) -> list[tuple[int, int]]:
        return _storage(self.tensors)

    def numbers(self) -> Floats:
        return torch.cat([tensor.flatten() for tensor in self.tensors])[None].numpy(force=True)


@dataclass(frozen=True, eq=False)
class KeyValues:
    """A path's keys and values, side by side, as one run of rows per node."""

    runs: tuple[Tensor, ...]

    def storage(self) -> list[tuple[int, int]]:
        return _storage(self.runs)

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
    outputs, states, parents = [], list[Any](), set(plan.links)
    for index, (start, length, link, keep) in enumerate(
        zip(plan.starts, plan.lengths, plan.links, plan.keep, strict=True)
    ):
        output, state = mix(slice(start, start + length), states[link] if link >= 0 else incoming[~link])
        outputs.append(output)
        states.append(state if keep or index in parents else None)
    return torch.cat(outputs), [state for state, keep in zip(states, plan.keep, strict=True) if keep]


def _for_each_head(x: Tensor, dim: int, heads: int) -> Tensor:
    return x.reshape(len(x), -1, dim).repeat_interleave(heads * dim // x.shape[1], 1)


class TorchMixers:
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
            depths = torch.arange(len(path), device=q.device)
            distance = depths[rows.start - rows.stop :, None] - depths
            visible = (distance >= 0) & (distance < (window or len(path)))
            queries, keys, values = heads(q[rows], *path.chunk(2, 1))
            mixed = functional.scaled_dot_product_attention(
                queries, keys, values, visible, scale=scale, enable_gqa=True
            )
            return mixed[0].transpose(0, 1).flatten(1), state

        return mix_nodes(layout, incoming, attend)

    def convolve(
        self, x: Tensor, taps: tuple[Tensor, Tensor | None], activation: Activation, layout: Plan, incoming: Incoming
    ) -> Mixed:
        window = taps[0].shape[2] - 1

        def slide(rows: slice, parent: Recurrent | None) -> tuple[Tensor, Recurrent]:
            inputs = torch.cat([parent.tensors[0] if parent else x.new_zeros(window, x.shape[1]), x[rows]])
            y = functional.conv1d(inputs.T, *taps, groups=x.shape[1]).T
            return ACTIVATIONS[activation](y), Recurrent((inputs[-window:].clone(),))

        return mix_nodes(layout, incoming, slide)

    def scan(
        self, q: Tensor, k: Tensor, v: Tensor, key_dim: int, gates: Gates, layout: Plan, incoming: Incoming
    ) -> Mixed:
        heads = gates.decay.shape[1]
        q, k = (_for_each_head(x, key_dim, heads)[..., None] for x in (q, k))  # [rows, heads, key_dim, 1]
        v = v.unflatten(1, (heads, 1, -1))
        decay, strength = gates.decay[..., None, None], gates.strength[..., None, None]

        def advance(rows: slice, parent: Recurrent | None) -> tuple[Tensor, Recurrent]:
            s, last_k, last_v = parent.tensors if parent else map(torch.zeros_like, (k[0] * v[0], k[0], v[0]))
            outputs = []
            for t in range(rows.start, rows.stop):
                s = decay[t] * s
                if gates.carry is not None:
                    s = s + gates.carry[t, :, None, None] * last_k * last_v
                s = s + k[t] * strength[t] * (v[t] - k[t].mT @ s if gates.delta else v[t])
                y = q[t].mT @ s
                outputs.append((y if gates.skip is None else y + gates.skip[:, None, None] * v[t]).flatten())
                last_k, last_v = k[t], v[t]
            return torch.stack(outputs), Recurrent((s, last_k.clone(), last_v.clone()))

        return mix_nodes(layout, incoming, advance)

    def turn(
        self,
        q: Tensor,
        k: Tensor,
        biases: tuple[Tensor, Tensor],
        step: Tensor,
        speeds: Tensor,
        layout: Plan,
        incoming: Incoming,
    ) -> Mixed:
        def accumulate(rows: slice, parent: Recurrent | None) -> tuple[Tensor, Recurrent]:
            half_turns = (step[rows, :, None] * speeds[rows, None]).double().cumsum(0)
            half_turns = ((half_turns + parent.tensors[0] if parent else half_turns) % 2).float()
            return math.pi * half_turns, Recurrent((half_turns[-1].clone(),))

        angles, states = mix_nodes(layout, incoming, accumulate)
        heads, turned = step.shape[1], 2 * speeds.shape[1]

        def rotate(x: Tensor, bias: Tensor) -> Tensor:
            x = _for_each_head(x, len(bias) // heads, heads) + bias.view(heads, -1)
            a, b = x[..., :turned:2], x[..., 1:turned:2]
            pairs = torch.stack([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)
            return torch.cat([pairs.flatten(2), x[..., turned:]], -1).flatten(1)

        return torch.cat([rotate(q, biases[0]), rotate(k, biases[1])], 1), states
