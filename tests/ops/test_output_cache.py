"""`some_outputs` packs a set of columns once, in bounded memory, and never serves stale weights."""

import gc
import mmap
import weakref
from itertools import combinations, islice
from pathlib import Path

import numpy as np
import pytest

from support.helpers import TORCH_DEVICE, normal, same_bits
from umbel.ops import open_ops
from umbel.ops.native import NativeOps, backend

WIDTH = 256
PANEL_BYTES = 64 * WIDTH * 4  # what up to 64 columns take
MEMORY_STATUS = Path("/proc/self/statm")


def test_columns_are_packed_once_for_each_table_and_order():
    ops = NativeOps(threads=1)
    x = normal(0, 2, WIDTH)
    tables = [ops.matrix("table", normal(seed, 9, WIDTH), None) for seed in (1, 2)]
    for table in tables:
        for ids in ([1, 2], [2, 1]):
            matrix = ops.some_outputs(table, np.array(ids))
            assert matrix is ops.some_outputs(table, np.array(ids))
            assert same_bits(ops.linear(x, matrix), ops.linear(x, table)[:, ids])


def test_the_least_recently_used_columns_go_and_oversized_ones_are_not_kept(monkeypatch):
    monkeypatch.setattr(backend, "OUTPUT_CACHE_BYTES", 2 * PANEL_BYTES)
    ops = NativeOps(threads=1)
    table = ops.matrix("table", normal(1, 200, WIDTH), None)

    def columns(ids):
        return ops.some_outputs(table, np.array(ids))

    first = columns([0])
    second = columns([1])
    assert columns(range(200)) is not columns(range(200))
    assert columns([0]) is first
    columns([2])
    assert columns([0]) is first
    assert columns([1]) is not second


def resident_bytes():
    return int(MEMORY_STATUS.read_text().split()[1]) * mmap.PAGESIZE


@pytest.mark.linux
@pytest.mark.skipif(not MEMORY_STATUS.exists(), reason="needs Linux")
def test_resident_memory_stays_bounded_over_thousands_of_column_sets():
    """They take 250 MB in all. A few stay in use, and must not hold on to the memory around them."""
    ops = NativeOps(threads=1)
    table = ops.matrix("table", normal(1, 200, WIDTH), None)
    in_use = []
    before = resident_bytes()
    for number, ids in enumerate(islice(combinations(range(200), 2), 4000)):
        matrix = ops.some_outputs(table, np.array(ids))
        if number % 200 == 0:
            in_use.append(matrix)
    assert resident_bytes() - before < 2 * backend.OUTPUT_CACHE_BYTES


def test_the_cache_goes_with_its_back_end_without_the_cycle_collector():
    gc.disable()
    try:
        ops = NativeOps(threads=1)
        ops.some_outputs(ops.matrix("table", normal(1, 9, WIDTH), None), np.array([1]))
        parts = [weakref.ref(ops), weakref.ref(ops._output_cache)]
        del ops
        assert [part() for part in parts] == [None, None]
    finally:
        gc.enable()


@pytest.mark.torch
@pytest.mark.parametrize("frozen", [False, True])
def test_torch_follows_a_change_of_the_table(frozen):
    import torch

    ops = open_ops(TORCH_DEVICE, "fp32", None)
    table = ops.matrix("table", normal(1, 9, WIDTH), None)
    table.weight.requires_grad_(not frozen)
    x = ops.from_numpy(normal(0, 2, WIDTH))
    ids = np.array([1, 2])
    before = ops.to_numpy(ops.linear(x, ops.some_outputs(table, ids)))
    with torch.no_grad():
        table.weight *= 2
    assert same_bits(ops.to_numpy(ops.linear(x, ops.some_outputs(table, ids))), 2 * before)
