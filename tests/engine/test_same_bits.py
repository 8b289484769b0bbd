"""The promise, on every family and instruction set."""

import multiprocessing
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import umbel
from support.helpers import INSTRUCTION_SETS, alone, random_paths, same_bits, tokens


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_company_order_chunks_threads_and_cache(family_folder, isa, precision, monkeypatch):
    monkeypatch.setenv("UMBEL_ISA", isa)
    draw = random.Random(f"{family_folder.name} {isa} {precision}")
    paths = random_paths(draw)
    expected = alone(umbel.load(family_folder, precision=precision, threads=1, cache_bytes=0), paths)
    for threads in (1, 2, 5):
        model = umbel.load(family_folder, precision=precision, threads=threads)
        model._runtime.decoder.ops.rows_per_pass, model._runtime.decoder.ops.nodes_per_pass = (
            draw.choice([7, 64, 512]),
            draw.choice([2, 128]),
        )
        order = draw.choices(range(len(paths)), k=2 * len(paths))
        assert same_bits(model.logits([paths[i] for i in order]), expected[order])
        for i in order[:4]:
            assert same_bits(model.logits([paths[i]])[0], expected[i])


def test_fp32_is_the_same_on_every_instruction_set(family_folder, monkeypatch):
    paths, results = random_paths(random.Random(1)), []
    for isa in INSTRUCTION_SETS:
        monkeypatch.setenv("UMBEL_ISA", isa)
        model = umbel.load(family_folder)
        results.append((model.fingerprint, model.logits(paths).tobytes()))
    assert len(set(results)) == 1


def test_a_path_split_at_each_token_or_appended_one_by_one(family_folder):
    model, path = umbel.load(family_folder, cache_bytes=0), tokens(random.Random(2), 70)
    expected, grown = model.logits([path]), model.read(path[:1])
    for cut in range(1, len(path) + 1):
        assert same_bits(model.logits([path[cut:]], model.read(path[:cut])), expected)
        assert same_bits(model.logits([path[cut:]], grown), expected)
        grown = grown.extend(path[cut : cut + 1])


@pytest.mark.parametrize("stem_length", [1, 3, 63, 64, 65, 129])
def test_a_prefix_is_unchanged_by_use_under_concurrent_load(family_folder, stem_length):
    model, draw = umbel.load(family_folder), random.Random(stem_length)
    stem, branches = tokens(draw, stem_length), [tokens(draw, length) for length in (1, 2, 70) * 3]
    expected = alone(model, [stem + branch for branch in branches])
    prefix = model.read(stem)
    before = [state.numbers() for state in prefix._snapshot.states]
    with ThreadPoolExecutor(4) as pool:
        longer = list(pool.map(prefix.extend, branches))
        assert same_bits(np.concatenate(list(pool.map(lambda end: model.logits([[]], end), longer))), expected)
    assert same_bits(model.logits(branches, prefix), expected)
    assert all(map(same_bits, before, (state.numbers() for state in prefix._snapshot.states)))


def test_control_one_other_token_far_back_is_noticed(family_folder):
    path = tokens(random.Random(3), 12)
    first, second = umbel.load(family_folder).logits([[3, *path], [4, *path]])
    assert not same_bits(first, second)


def test_shared_tokens_are_computed_once(model):
    paths = random_paths(random.Random(4), 40, vocabulary=6)
    model.logits(paths)
    assert model.stats.computed_tokens == len({tuple(p[:end]) for p in paths for end in range(1, len(p) + 1)})


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gives_the_same_bits(model):
    paths, context = [tokens(random.Random(5), 300)], multiprocessing.get_context("fork")
    expected, results = alone(model, paths), context.Queue()
    child = context.Process(target=lambda: results.put(model.logits(paths)), daemon=True)
    child.start()
    assert same_bits(results.get(timeout=30), expected)
