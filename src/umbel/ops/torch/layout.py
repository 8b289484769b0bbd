"""A plan as the torch mixers see it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from umbel.ops.interface import Incoming, Mixed, State
from umbel.tree.plan import Plan

T = TypeVar("T")


@dataclass
class Counters:
    builds: int = 0  # of tiles and angles: once for each pass and kind of layer
    hits: int = 0  # layers that found them built
    blocks: int = 0  # of attention
    branches: int = 0  # nodes attended


class TorchLayout:
    """All layers and loops that run one plan share what is built from it."""

    def __init__(self, plan: Plan, counters: Counters) -> None:
        self.plan, self.counters = plan, counters
        self._built = plan.prepared

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        if key in self._built:
            self.counters.hits += 1
        else:
            self._built[key] = build()
            self.counters.builds += 1
        built: T = self._built[key]
        return built

    def mix_nodes(self, incoming: Incoming, mix: Callable[..., tuple[Tensor, State]], *inputs: Tensor) -> Mixed:
        """Runs `mix(parent state, *the node's rows of each input)` on each node in turn."""
        plan, outputs, states = self.plan, [], list[Any]()
        parents = set(plan.links)
        # One split, not a slice for each node: the gradient of a slice is as large as the whole.
        for index, rows in enumerate(zip(*(x.split(plan.lengths) for x in inputs), strict=True)):
            link = plan.links[index]
            output, state = mix(states[link] if link >= 0 else incoming[~link], *rows)
            outputs.append(output)
            states.append(state if plan.keep[index] or index in parents else None)
        return torch.cat(outputs), [state for state, keep in zip(states, plan.keep, strict=True) if keep]


def storage_of(tensors: tuple[Tensor, ...]) -> list[tuple[int, int]]:
    return [(tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()) for tensor in tensors]
