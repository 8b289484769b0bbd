"""Which packed rows see which keys, as rectangles. Only a rectangle on an edge of the tree needs a mask."""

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

SHORT_SOURCE, FEW_SOURCES = 256, 4


class Runs(NamedTuple):
    """The runs of keys that enter a pass, by number."""

    lengths: tuple[int, ...]
    held: tuple[tuple[int, ...], ...]  # by each state, in the order of its path
    sources: tuple[tuple[int, ...], ...]  # those that are read as one tensor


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
    depth = plan.row_depths
    oldest = depth - window if window else np.full_like(depth, -1)
    holds, starts = np.zeros((len(runs.held), len(runs.lengths)), bool), [0] * len(runs.lengths)
    for state, own in enumerate(runs.held):
        holds[state, list(own)] = True
        for run, start in zip(own, accumulate((runs.lengths[run] for run in own), initial=0), strict=False):
            starts[run] = start
    sources = [
        (
            np.repeat(own, [runs.lengths[run] for run in own]),
            np.concatenate([starts[run] + np.arange(runs.lengths[run]) for run in own]),
        )
        for own in runs.sources
    ]

    tiles: list[Tile] = []
    height = FEW_ROWS if device.type == "cpu" and depth.max() < 2 * TILE_ROWS else TILE_ROWS
    for first in range(0, len(depth), height):
        rows = np.arange(first, min(first + height, len(depth)))
        for keys in (*_stretches(np.flatnonzero(reach[:first] > first)), rows):
            visible = (keys <= rows[:, None]) & (rows[:, None] < reach[keys]) & (depth[keys] > oldest[rows, None])
            tiles += _tiles(first, 0, int(keys[0]), visible, device)
        held = holds[origin[rows]]
        for source, (run_of_key, key_depth) in enumerate(sources, 1):
            for keys in _stretches(np.arange(len(run_of_key))):
                tiles += _tiles(
                    first,
                    source,
                    int(keys[0]),
                    held[:, run_of_key[keys]] & (key_depth[keys] > oldest[rows, None]),
                    device,
                )
    return tiles


def number_runs(states: Sequence[tuple[Tensor, ...]]) -> tuple[Runs, list[Tensor]]:
    """A run that several states hold counts once. Many short ones become one source, or each would cost a call."""
    tensors = {id(run): run for runs in states for run in runs}
    numbers, lengths = {key: number for number, key in enumerate(tensors)}, tuple(map(len, tensors.values()))
    short = tuple(number for number, length in enumerate(lengths) if length < SHORT_SOURCE)
    together = [short] if len(short) > FEW_SOURCES else []
    alone = [(number,) for number, length in enumerate(lengths) if not together or length >= SHORT_SOURCE]
    held = tuple(tuple(numbers[id(run)] for run in runs) for runs in states)
    return Runs(lengths, held, (*alone, *together)), list(tensors.values())
