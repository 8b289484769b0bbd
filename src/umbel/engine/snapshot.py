"""The model's state after a path."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

from umbel.models.decoder import States
from umbel.ops.interface import Floats, History
from umbel.tree.ids import NO_IDS, Ids


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A value. Snapshots along one path share the memory of their keys and values."""

    ids: Ids
    states: States
    last_row: Floats | None  # [1, width], after the last block; a cut snapshot has none
    tag: bytes = b""  # names the layers, weights and numeric mode that made it

    @property
    def depth(self) -> int:
        return len(self.ids)

    def cut(self, depth: int) -> Snapshot:
        """Only for a model without recurrent layers."""
        if depth == self.depth:
            return self
        states = tuple(cast(History, state).cut(depth) for state in self.states)
        return Snapshot(self.ids[:depth], states, None, self.tag) if depth else START

    def storage(self) -> dict[int, int]:
        """The size in bytes of each block of memory that it keeps alive, by address."""
        blocks = {address: size for state in self.states for address, size in state.storage()}
        for array in (self.ids, self.last_row):
            if array is not None:
                owner = array if array.base is None else array.base
                blocks[id(owner)] = owner.nbytes
        return blocks


START = Snapshot(NO_IDS, (), None)
