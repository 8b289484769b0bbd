"""Which packed rows see which keys, as rectangles. Only a rectangle on an edge of the tree needs a mask."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from umbel.tree.ids import Ids
from umbel.tree.plan import Plan

TILE_ROWS, TILE_KEYS = 256, 2048
FEW_ROWS = 64  # on a CPU, for a pass of short paths, in which most of a large tile would be masked
HIDDEN = -1e30  # finite, so that a row with no key in a tile gets weight 0 there and no NaN

# For each state that enters the pass, its runs of keys: which source each is, and its length.
Runs = tuple[tuple[tuple[int, int], ...], ...]


class Tile(NamedTuple):
    rows: slice
    source: int  # 0 is the pass's own keys
    keys: slice
    mask: Tensor | None  # added to the scores


def _tiles(first: int, source: int, start: int, visible: NDArray[np.bool_], device: torch.device) -> Iterator[Tile]:
    rows, keys = np.flatnonzero(visible.any(1)), np.flatnonzero(visible.any(0))
    if len(rows):
        visible = visible[rows[0] : rows[-1] + 1, keys[0] : keys[-1] + 1]
        mask = None if visible.all() else torch.tensor(~visible, device=device) * HIDDEN
        yield Tile(
            slice(first + rows[0], first + rows[-1] + 1), source, slice(start + keys[0], start + keys[-1] + 1), mask
        )


def _stretches(keys: Ids) -> Iterator[Ids]:
    for stretch in np.split(keys, np.flatnonzero(np.diff(keys) > 1) + 1):
        yield from (stretch[i : i + TILE_KEYS] for i in range(0, len(stretch), TILE_KEYS))


def lay_tiles(plan: Plan, runs: Runs, window: int, device: torch.device) -> list[Tile]:
    """The plan is depth first, so the rows that see a key are those from it to the end of its node's subtree."""
    ends, origins = list(accumulate(plan.lengths)), list[int]()
    for link in plan.links:
        origins.append(origins[link] if link >= 0 else ~link)
    for node, link in reversed(list(enumerate(plan.links))):
        if link >= 0:
            ends[link] = max(ends[link], ends[node])
    reach, origin = np.repeat(ends, plan.lengths), np.repeat(origins, plan.lengths)
    depth = np.concatenate([np.arange(d, d + n) for d, n in zip(plan.depths, plan.lengths, strict=True)])
    oldest = depth - window if window else np.full_like(depth, -1)
    holders = defaultdict(list)
    for number, own in enumerate(runs):
        for (source, length), end in zip(own, accumulate(length for _, length in own), strict=True):
            holders[source, end - length, length].append(number)

    tiles: list[Tile] = []
    height = FEW_ROWS if device.type == "cpu" and depth.max() < 2 * TILE_ROWS else TILE_ROWS
    for first in range(0, len(depth), height):
        rows = np.arange(first, min(first + height, len(depth)))
        for keys in (*_stretches(np.flatnonzero(reach[:first] > first)), rows):
            visible = (keys <= rows[:, None]) & (rows[:, None] < reach[keys]) & (depth[keys] > oldest[rows, None])
            tiles += _tiles(first, 0, int(keys[0]), visible, device)
        for (source, start, length), numbers in holders.items():
            for keys in _stretches(np.arange(length)):
                visible = np.isin(origin[rows], numbers)[:, None] & (start + keys > oldest[rows, None])
                tiles += _tiles(first, source, int(keys[0]), visible, device)
    return tiles


def number_runs(states: Sequence[tuple[Tensor, ...]]) -> tuple[Runs, list[Tensor]]:
    """A run that several states hold is one source. Numbers start at 1."""
    sources = {id(run): run for runs in states for run in runs}
    numbers = {key: number for number, key in enumerate(sources, 1)}
    return tuple(tuple((numbers[id(run)], len(run)) for run in runs) for runs in states), list(sources.values())
