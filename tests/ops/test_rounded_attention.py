"""Attention and its history in bf16 and int8, which only the native back end has."""

import random

import numpy as np
import pytest

from support.helpers import INSTRUCTION_SETS, normal, same_bits
from umbel.ops.native import NativeOps
from umbel.tree.plan import Plan

PRECISIONS = ["bf16", "int8"]
ERRORS = {"bf16": 0.006, "int8": 0.025}  # relative to fp32, on numbers from a normal distribution
WITHOUT_BF16 = ["generic", "avx2", "avx_vnni", "avx512", "avx512_vnni", "neon_dot"]
BEST = INSTRUCTION_SETS[0]
# Each is a precision and an instruction set.
VARIANTS = [("int8", BEST), ("bf16", BEST), ("bf16", "emulated_bf16")]


def run(ops, tokens, lengths, links, *, state=None, depth=0, window=0, never_round=False):
    """Attends over a forest whose roots continue `state`. `tokens` is [rows, q or k or v, head, channel]."""
    depths = []
    for link in links:
        depths.append(depth if link < 0 else depths[link] + lengths[link])
    positions = np.concatenate([start + np.arange(length) for start, length in zip(depths, lengths, strict=True)])
    plan = Plan(
        lengths=tuple(lengths), links=tuple(links), depths=tuple(depths), keep=(True,) * len(links), positions=positions
    )
    q = tokens[:, :3].reshape(len(tokens), -1)
    k, v = (tokens[:, part].reshape(len(tokens), -1) for part in (3, 4))
    head_dim = tokens.shape[-1]
    return ops.attention(q, k, v, ops.layout(plan), [state], head_dim, head_dim**-0.5, window, never_round)


def chain(ops, tokens, **settings):
    rows, (state,) = run(ops, tokens, [len(tokens)], [-1], **settings)
    return rows, state


def made_up_tokens(count, head_dim, kv_heads=2):
    """Draws three query heads, a key and a value for each key/value head."""
    return normal(0, count, 5, kv_heads, head_dim)


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize(("head_dim", "window"), [(5, 0), (64, 0), (64, 1), (80, 70), (96, 0), (128, 40)])
@pytest.mark.parametrize(("precision", "isa"), VARIANTS)
def test_a_path_is_near_fp32_and_has_the_same_bits_wherever_it_is_cut(precision, isa, head_dim, window):
    ops = NativeOps(precision, 3, isa)
    tokens = made_up_tokens(143, head_dim, kv_heads=1)
    whole, end = chain(ops, tokens, window=window)
    exact, exact_end = chain(NativeOps(threads=1), tokens, window=window)
    assert 0 < error(whole, exact) < ERRORS[precision]
    assert 0 < error(end.numbers(), exact_end.numbers()) < ERRORS[precision] / 2
    for cut in (1, 17, 64, 126, 142):
        first, middle = chain(ops, tokens[:cut], window=window)
        second, state = chain(ops, tokens[cut:], state=middle, depth=cut, window=window)
        assert same_bits(np.vstack([first, second]), whole)
        assert same_bits(state.numbers(), end.numbers())


@pytest.mark.parametrize("head_dim", [20, 64, 96])
@pytest.mark.parametrize("isa", INSTRUCTION_SETS[1:])
def test_int8_has_the_same_bits_on_every_instruction_set(isa, head_dim):
    tokens = made_up_tokens(90, head_dim, kv_heads=1)
    tokens[::7] *= 30
    tokens[3] = 0
    tokens[5] = 1
    expected, _ = chain(NativeOps("int8", 1), tokens)
    assert np.isfinite(expected).all()
    assert same_bits(chain(NativeOps("int8", 2, isa), tokens)[0], expected)


@pytest.mark.parametrize("head_dim", [5, 64, 96])
@pytest.mark.parametrize("isa", [isa for isa in INSTRUCTION_SETS if isa in WITHOUT_BF16])
def test_bf16_has_the_same_bits_on_sets_without_its_instruction(isa, head_dim):
    tokens = made_up_tokens(90, head_dim, kv_heads=1)
    tokens[::7] *= 30
    expected, _ = chain(NativeOps("bf16", 1, "emulated_bf16"), tokens)
    assert same_bits(chain(NativeOps("bf16", 2, isa), tokens)[0], expected)


@pytest.mark.parametrize("window", [0, 1100])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_rows_have_the_same_bits_over_several_segments(precision, window):
    ops = NativeOps(precision, 3)
    tokens = made_up_tokens(2100, 16, kv_heads=1)
    tokens[1500, 3] *= 30  # a score far above all before it
    whole, state = chain(ops, tokens, window=window)
    assert error(whole, chain(NativeOps(threads=1), tokens, window=window)[0]) < 3 * ERRORS[precision]
    for start, length in [(1023, 1), (1022, 3), (1050, 20), (1500, 2), (2099, 1)]:
        part, _ = chain(ops, tokens[start : start + length], state=state.cut(start), depth=start, window=window)
        assert same_bits(part, whole[start : start + length])


@pytest.mark.parametrize(("precision", "isa"), VARIANTS)
def test_each_node_of_a_forest_equals_its_own_path_beside_damaged_siblings(precision, isa):
    ops = NativeOps(precision, 3, isa)
    vocabulary = made_up_tokens(100, 20)
    trunk = vocabulary[:70]
    for seed in range(4):
        draw = random.Random(seed)
        links = [draw.randrange(-1, node) for node in range(10)]
        nodes = [vocabulary[draw.choices(range(100), k=draw.choice([1, 2, 3, 9, 17, 67]))] for _ in links]
        damaged = [node for node in range(0, 10, 2) if node not in links]
        for node in damaged:
            nodes[node][:] = draw.choice([np.nan, np.inf])
        lengths = [len(node) for node in nodes]
        rows, states = run(ops, np.concatenate(nodes), lengths, links, state=chain(ops, trunk)[1], depth=70)
        paths = []
        for node, (link, found) in enumerate(zip(links, np.split(rows, np.cumsum(lengths)[:-1]), strict=True)):
            paths.append(np.concatenate([trunk if link < 0 else paths[link], nodes[node]]))
            if node not in damaged:
                alone, end = chain(ops, paths[node])
                assert same_bits(found, alone[-lengths[node] :])
                assert same_bits(states[node].numbers(), end.numbers())


@pytest.mark.parametrize("damage", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_damage_shows_in_the_rows_that_see_it_and_in_no_other(precision, isa, damage):
    ops = NativeOps(precision, 1, isa)
    tokens = made_up_tokens(24, 16, kv_heads=1)
    clean, _ = chain(ops, tokens, window=5)
    for part, seen_by in [(slice(3), range(10, 11)), (3, range(10, 15)), (4, range(10, 15))]:
        changed = tokens.copy()
        changed[10, part, 0, 7] = damage
        found, _ = chain(ops, changed, window=5)
        assert not np.isfinite(found[seen_by]).any()
        assert same_bits(np.delete(found, seen_by, axis=0), np.delete(clean, seen_by, axis=0))


def test_int8_survives_an_outlier_channel_and_a_first_token_that_takes_most_of_the_weight():
    tokens = made_up_tokens(64, 64)
    tokens[:, 3, :, 5] += 20  # in every key, where it changes no weight
    tokens[:, :3, :, 9] = 4
    tokens[0, 3, :, 9] = 14  # a thousand times the weight of any other key
    tokens[0, 4] *= 0.002
    exact, _ = chain(NativeOps(threads=1), tokens)
    assert error(chain(NativeOps("int8", 1), tokens)[0][32:], exact[32:]) < 0.04


@pytest.mark.parametrize(("kv_heads", "head_dim"), [(3, 64), (5, 64), (32, 64), (4, 128), (1, 256)])
def test_a_history_takes_a_fraction_of_the_memory(kv_heads, head_dim):
    tokens = made_up_tokens(64, head_dim, kv_heads)
    sizes = {}
    for precision in ("fp32", *PRECISIONS):
        _, state = chain(NativeOps(precision, 1), tokens, window=1)
        sizes[precision] = sum(size for _, size in state.storage())
    assert sizes["int8"] <= 0.3 * sizes["fp32"] and sizes["bf16"] <= 0.55 * sizes["fp32"]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_attention_that_must_not_be_rounded_stays_fp32(precision):
    ops = NativeOps(precision, 1)
    tokens = made_up_tokens(9, 8)
    rows, state = chain(ops, tokens, never_round=True)
    assert same_bits(rows, chain(NativeOps(threads=1), tokens)[0])
    with pytest.raises(ValueError, match="another precision"):
        chain(ops, tokens, state=state, depth=9)
    with pytest.raises(ValueError, match="needs fp32"):
        chain(ops, made_up_tokens(1, 513))
