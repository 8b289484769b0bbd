"""What the native back end promises beyond test_conformance.py."""

import os
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest

from support.helpers import INSTRUCTION_SETS, normal, same_bits
from umbel.errors import UnsupportedError
from umbel.ops import _native
from umbel.ops.interface import Gates, Rope
from umbel.ops.native import NativeOps
from umbel.ops.native.machine import usable_cores
from umbel.tree.plan import Plan


def chain(ops, rows, depth=0):
    """The layout of one node, whose state is kept."""
    positions = np.arange(depth, depth + rows)
    return ops.layout(Plan(lengths=(rows,), links=(-1,), depths=(depth,), keep=(True,), positions=positions))


def test_a_long_product_is_near_float64():
    ops = NativeOps()
    x = normal(0, 9, 4096)
    weights = normal(1, 130, 4096)
    exact = np.float64(x) @ np.float64(weights.T)
    assert np.linalg.norm(ops.linear(x, ops.matrix("w", weights, None)) - exact) < 5e-7 * np.linalg.norm(exact)


@pytest.mark.parametrize("window", [0, 40, 1100])
def test_attention_over_several_segments_has_the_same_bits_row_by_row(window):
    count = 2100
    settings = {"head_dim": 8, "scale": 0.5, "window": window}
    q, k, v = (normal(seed, count, width) for seed, width in enumerate((32, 16, 16)))
    k[1500] *= 30  # a score far above all before it
    ops = NativeOps("fp32", 3)
    whole, (state,) = ops.attention(q, k, v, chain(ops, count), [None], **settings)

    visible = np.tri(count, dtype=bool) & ~np.tri(count, k=-(window or count), dtype=bool)
    for head in range(4):
        columns = slice(8 * head, 8 * head + 8)
        shared = slice(head // 2 * 8, head // 2 * 8 + 8)
        weights = np.exp(0.5 * np.float64(q[:, columns]) @ k[:, shared].T) * visible
        exact = weights @ v[:, shared] / weights.sum(axis=1, keepdims=True)
        np.testing.assert_allclose(whole[:, columns], exact, atol=2e-5)

    for isa in INSTRUCTION_SETS:
        other = NativeOps("fp32", 2, isa)
        for start, length in [(1023, 1), (1022, 3), (1024, 1), (1050, 20), (1500, 2), (2047, 2), (2099, 1)]:
            rows = slice(start, start + length)
            layout = chain(other, length, start)
            part, _ = other.attention(q[rows], k[rows], v[rows], layout, [state.cut(start)], **settings)
            assert same_bits(part, whole[rows])

    k[:1024] = np.nan
    damaged, _ = ops.attention(q, k, v, chain(ops, count), [None], **settings)
    if window == 40:
        assert same_bits(damaged[-1], whole[-1])
    else:
        assert np.isnan(damaged[-1]).all()


def test_shapes_are_checked_at_the_boundary():
    ops = NativeOps()
    x = normal(0, 4, 8)
    matrix = ops.matrix("w", normal(1, 5, 8), None)
    layout = chain(ops, 4)
    _, (state,) = ops.attention(x, x, x, layout, [None], 4, 1.0, 0)
    calls = [
        lambda: ops.linear(x[:, :7], matrix),
        lambda: ops.linear(x, matrix, x),
        lambda: ops.linear(normal(0, 4, 16)[:, ::2], matrix),
        lambda: ops.embed(matrix, np.array([5])),
        lambda: ops.embed(matrix, np.array([-1])),
        lambda: ops.rms_norm(x, normal(2, 3), 1e-5),
        lambda: ops.rope(x[:3], layout, Rope((1.0,)), 4),
        lambda: ops.attention(x[:3], x, x, layout, [None], 4, 1.0, 0),
        lambda: ops.attention(x, x, x, layout, [None], 3, 1.0, 0),
        lambda: ops.attention(x, x, x, layout, [], 4, 1.0, 0),
        lambda: ops.attention(x, x, x, layout, [state], 4, 1.0, 0),
        lambda: state.cut(5),
        lambda: _native.Plan([1], [0], [0], [True]),
    ]
    for call in calls:
        with pytest.raises(ValueError):
            call()


def recurrent_mixer(ops, name, rows, layout, incoming):
    x = normal(0, rows, 8)
    gate = normal(1, rows, 2)
    if name == "convolve":
        return ops.convolve(x, ops.taps("c", normal(2, 8, 1, 4), None), "silu", layout, incoming)
    if name == "cumulative_rope":
        return ops.cumulative_rope(x, x, (normal(3, 8), normal(4, 8)), gate, gate, layout, incoming)
    if name == "pool":
        return ops.pool(x, np.arange(rows), layout, incoming)
    gates = Gates(gate, gate, carry=gate if name == "trapezoid" else None, delta=name == "delta")
    return ops.scan(x, x, x, 4, gates, layout, incoming)


@pytest.mark.parametrize("name", ["convolve", "plain", "delta", "trapezoid", "cumulative_rope", "pool"])
def test_a_recurrent_mixer_checks_its_rows_and_states(name):
    ops = NativeOps()
    mix = partial(recurrent_mixer, ops, name)
    _, (state,) = mix(2, chain(ops, 2), [None])
    mix(1, chain(ops, 1, depth=2), [state])
    other_name = "plain" if name == "cumulative_rope" else "cumulative_rope"
    calls = [
        lambda: mix(1, chain(ops, 2), [None]),
        lambda: mix(1, chain(ops, 1), []),
        lambda: mix(1, chain(ops, 1, depth=2), [None]),
        lambda: mix(1, chain(ops, 1, depth=3), [state]),
        lambda: mix(1, chain(ops, 1, depth=2), ["a state"]),
        lambda: recurrent_mixer(ops, other_name, 1, chain(ops, 1, depth=2), [state]),
    ]
    for call in calls:
        with pytest.raises(ValueError):
            call()


@pytest.mark.torch
def test_flushing_subnormals_elsewhere_changes_no_bit():
    import torch

    ops = NativeOps(threads=1)
    x = normal(0, 2, 64) * np.float32(1e-39)
    matrix = ops.matrix("w", normal(1, 8, 64), None)
    expected = ops.linear(x, matrix)
    torch.set_flush_denormal(True)
    try:
        found = ops.linear(x, matrix)
    finally:
        torch.set_flush_denormal(False)
    assert expected.any() and same_bits(found, expected)


def test_idle_threads_sleep():
    ops = NativeOps(threads=4)
    ops.peak(100)
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - before < 0.05


def test_the_gil_is_released():
    """With no forced switches, this thread can only run during the kernel if the kernel lets go of the GIL."""
    ops = NativeOps(threads=1)
    seen = threading.Event()
    outcomes = []

    def work():
        for _ in range(10_000):
            if seen.is_set():
                break
            ops.peak(1000)
        outcomes.append(seen.is_set())

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        worker = threading.Thread(target=work)
        worker.start()
        seen.set()
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert outcomes == [True]


def test_an_instruction_set_can_be_forced(monkeypatch):
    monkeypatch.setenv("UMBEL_ISA", "generic")
    assert NativeOps().name == "generic"
    monkeypatch.setenv("UMBEL_ISA", "sse9")
    with pytest.raises(UnsupportedError, match="sse9"):
        NativeOps()


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_every_other_instruction_set_is_equivalent_except_in_bf16(precision):
    ops = NativeOps(precision)
    assert sorted([ops.name, *ops.equivalent_variants()]) == sorted(INSTRUCTION_SETS)
    assert NativeOps("bf16").equivalent_variants() == []


@pytest.mark.linux
@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 8), ("250000 100000", 3), ("1000 100000", 1)])
def test_threads_follow_the_container_quota(tmp_path, monkeypatch, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/cpu.max").write_text(quota)
    assert usable_cores(tmp_path) == cores
