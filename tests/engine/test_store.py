"""States that outlive the process. Each `load` stands for a new process: it shares nothing but the folder."""

import multiprocessing
import os
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from filelock import FileLock

import umbel
from support.helpers import INSTRUCTION_SETS, alone, same_bits, tokens
from support.pictures import square
from support.skeletons import FAMILIES, HYBRIDS, STORED
from support.stores import entries, flip, size_of
from umbel.engine import engine
from umbel.engine import store as state_store
from umbel.io import store_folder
from umbel.io.store_folder import StoreFolder
from umbel.server.scheduler import Scheduler

PATH = tokens(random.Random(0), 300)
OTHER_PATHS = [tokens(random.Random(seed), 300) for seed in (1, 2, 3)]
LOG = "".join(f"{number} a parcel came today\n" for number in range(36))
QUESTIONS = {
    "late": {"type": "noul", "instructions": "Late?", "criteria": {"true": "after noon"}},  # HEADS have one for it
    "what": {"type": "choice", "instructions": "What came?", "criteria": {"a parcel": "big", "a text": None}},
}
HEADS = STORED / "read-outs" / "head"
FORK = multiprocessing.get_context("fork") if hasattr(os, "fork") else None
needs_fork = pytest.mark.skipif(FORK is None, reason="it needs fork")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def load(folder_of, store):
    def load(family="qwen3", **settings):
        return umbel.load(folder_of(family), **{"store": store, "threads": 1, **settings})

    return load


def stored_tokens(load, path=PATH):
    """How much of the path a new model takes from the store. Its logits must be those of a model without one."""
    model = load()
    assert same_bits(model.logits([path]), alone(load(store=None, store_bytes=None), [path]))
    assert model.stats.store_tokens + model.stats.computed_tokens == len(path)
    return model.stats.store_tokens


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        *((family, "fp32") for family in FAMILIES),
        *((family, precision) for family in ("smollm3", "qwen3_5_text") for precision in ("bf16", "int8")),
    ],
)
def test_a_stored_path_serves_itself_and_those_that_grew_or_were_edited(load, family, precision):
    load = partial(load, family, precision=precision)
    load().read(PATH)
    assert stored_tokens(load) == 300
    assert stored_tokens(load, [*PATH, 5, 6]) == 300
    assert stored_tokens(load, [*PATH[:280], 7]) == 256


@pytest.mark.parametrize(("family", "at_first"), [("qwen3", 64), ("lfm2", 0)])
def test_a_path_that_ends_with_a_page(load, family, at_first):
    load = partial(load, family)
    load().read(PATH)
    assert [stored_tokens(load, PATH[:128]), stored_tokens(load, PATH[:128])] == [at_first, 128]
    assert stored_tokens(load, [*PATH[:128], 1]) == 128


def test_shared_pages_are_stored_once_and_short_paths_not_at_all(load, store):
    model = load()
    model.read(PATH[:63])
    assert not entries(store)
    model.read(PATH)
    load().read([*PATH[:200], *OTHER_PATHS[0][:100]])
    assert (len(entries(store, "page")), len(entries(store, "state"))) == (4 + 1, 2)


def test_a_hybrid_keeps_a_bounded_number_of_checkpoints(load, store):
    path = tokens(random.Random(0), 2500)
    load = partial(load, "lfm2", cache_bytes=0)
    load().read(path)
    assert [int(file.name[:8]) for file in entries(store, "state")] == [512, 1024, 1536, 2048, 2500]
    assert stored_tokens(load, [*path[:1100], 1]) == 1024


def test_a_restored_state_enters_the_cache_and_goes_on_from_its_pages(load):
    load().read(PATH)
    model = load()
    held = model.read(PATH[:70])
    model.read(PATH)
    model.read(PATH)
    stats = model.stats
    assert (stats.store_hits, stats.store_tokens, stats.computed_tokens) == (2, 64 + 230, 6)
    assert same_bits(model.logits([[5], [6]], held), alone(load(store=None), [[*PATH[:70], 5], [*PATH[:70], 6]]))


@pytest.mark.parametrize("change", ["weights", "precision", "adapter", "version", "build", "instruction set"])
def test_no_state_serves_other_bits(load, monkeypatch, change):
    load = partial(load, "qwen3_5_text")
    load().read(PATH)
    if change == "weights":
        load = partial(load.func, "qwen3_5_moe_text")
    elif change == "precision":
        load = partial(load, precision="int8")
    elif change == "adapter":
        load = partial(load, adapter=STORED / "read-outs" / "labels")
    elif change == "version":
        monkeypatch.setattr(state_store, "VERSION", "9.9")
    elif change == "build":
        monkeypatch.setattr(state_store, "build_digest", lambda: "another")
    elif len(INSTRUCTION_SETS) > 1:
        monkeypatch.setenv("UMBEL_ISA", INSTRUCTION_SETS[1])
    else:
        pytest.skip("this machine has one instruction set")
    assert [stored_tokens(load), stored_tokens(load)] == [0, 300]


# Ways to ask

CROSSINGS = {
    "attention": ("qwen2", {}),
    "windows": ("qwen3", {"windows": 200}),
    "heads": ("qwen3_5_text", {"adapter": HEADS}),
    "pointer": ("qwen3_5_text", {"adapter": STORED / "read-outs" / "pointer"}),
    "images": ("qwen3_vl", {}),
}


def by_asking(model, state):
    return model.ask(state, QUESTIONS)


def in_a_session(model, state):
    session = model.session()
    session.update(state)
    assert session.stats.replayed_tokens == 0
    return session.ask(QUESTIONS)


def as_a_row(model, state):
    decider = model._runtime.decider
    return decider.answer_all([decider.prepare(state, QUESTIONS)], cache=False)[0]


def through_the_scheduler(model, state):
    decider, scheduler = model._runtime.decider, Scheduler()
    request = decider.prepare(state, QUESTIONS)
    result = scheduler.submit(decider.engine, request.jobs)
    while not result.done():
        scheduler.run_round()
    return decider.finish(request, result.result())


@pytest.mark.filterwarnings("ignore::umbel.UmbelWarning")  # of the question that has no head
@pytest.mark.parametrize("name", CROSSINGS)
def test_every_way_to_ask_fills_the_store_and_is_served_by_it(load, store, name):
    family, settings = CROSSINGS[name]
    load = partial(load, family, **settings)
    state = {"seen": umbel.Image(square("red")), "note": LOG} if name == "images" else LOG
    expected = load(store=None).ask(state, QUESTIONS)
    assert (expected["late"].window is not None) == (name == "windows")
    ways = [by_asking, in_a_session, as_a_row, through_the_scheduler]
    for filling, reading in zip(ways, [*ways[1:], ways[0]], strict=True):
        shutil.rmtree(store, ignore_errors=True)
        cold, warm = load(), load()
        assert filling(cold, state) == reading(warm, state) == expected
        assert warm.stats.store_tokens >= len(warm.encode(LOG))
        assert warm.stats.image_misses == 0


def test_evidence_and_boxes_come_from_a_stored_state(load, store):
    load().ask(LOG, QUESTIONS)
    model = load()
    assert model.ask(LOG, QUESTIONS, evidence=2) == load(store=None).ask(LOG, QUESTIONS, evidence=2)
    assert model.stats.store_hits == 1

    pointing = partial(umbel.load, adapter=STORED / "format-2-boxes", model=STORED / "base", threads=1)
    state, question = [LOG[:200], umbel.Image(square("red", 160)), LOG], {"box": umbel.Box("it")}
    expected = pointing(store=store).ask(state, question)
    model = pointing(store=store)
    assert model.ask(state, question) == expected == pointing().ask(state, question)
    assert (model.stats.store_hits, model.stats.image_misses) == (1, 0)


def test_rows_go_into_the_store_a_few_at_a_time_and_not_into_the_cache(load, monkeypatch):
    monkeypatch.setattr(engine, "STORED_STEMS_IN_A_RUN", 2)
    rows = [f"{number} {LOG[:300]}" for number in range(5)]
    plain, filling, reading = load(store=None), load(), load()
    assert filling.label(rows, QUESTIONS) == reading.label(rows, QUESTIONS) == plain.label(rows, QUESTIONS)
    assert filling.stats.cache_bytes == pytest.approx(plain.stats.cache_bytes, rel=0.05)
    assert reading.stats.store_hits == 5


@pytest.mark.parametrize("family", ["qwen3", HYBRIDS[0]])
def test_a_session_stores_its_first_reading_but_not_each_change(load, store, family):
    first = load(family).session()
    first.update(PATH)
    files = entries(store)
    first.append([5])
    second = load(family).session()
    second.update(PATH)
    assert (second.stats.reused_tokens, entries(store)) == (300, files)
    assert same_bits(second.edit(290, 300, [7]), alone(load(family, store=None), [[*PATH[:290], 7]])[0])
    assert second.stats.reused_tokens >= 256
    audited = load(family).session(audit=True)
    audited.update(PATH)
    assert audited.stats.computed_tokens == 300


# Accidents


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


DAMAGES = {
    "a flipped number": lambda path: flip(path, 100),
    "a flipped index": lambda path: flip(path, -30),
    "a flipped checksum": lambda path: flip(path, -1),
    "cut short": truncate,
    "empty": lambda path: path.write_bytes(b""),
    "another's content": lambda path: shutil.copyfile(entries(path.parents[1])[0], path),
    "writable by others": lambda path: path.chmod(0o666),
}


@pytest.mark.posix
@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(("family", "before_damage"), [("qwen3", 64), ("lfm2", 0)])
def test_damaged_files_are_computed_again_with_one_note(load, store, caplog, damage, family, before_damage):
    load = partial(load, family)
    load().read(PATH)
    for path in (*entries(store, "page")[1::2], entries(store, "state")[-1]):
        DAMAGES[damage](path)
    assert [stored_tokens(load), stored_tokens(load)] == [before_damage, 300]
    assert caplog.text.count("damaged or foreign") == 1


def test_a_hybrid_with_a_damaged_end_goes_on_from_a_checkpoint(load, store):
    load("lfm2").read(PATH)
    flip(entries(store, "state")[-1], 0)
    model = load("lfm2")
    model.read(PATH)
    assert (model.stats.store_tokens, model.stats.store_damaged) == (256, 1)


@pytest.mark.posix
@needs_fork
@pytest.mark.parametrize(("whole_files", "expected"), [(0, 0), (2, 128), (4, 256)])
def test_kill_9_while_storing(load, store, whole_files, expected):
    def store_and_die():
        def torn(*arguments):
            for part in sealed(*arguments):
                yield part
                if arguments[0] != store_folder.USAGE and len(entries(store)) == whole_files:
                    os.kill(os.getpid(), signal.SIGKILL)

        sealed = store_folder.sealed
        store_folder.sealed = torn
        load().read(PATH)

    process = FORK.Process(target=store_and_die)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and (store / "umbel-store" / "draft").exists()
    assert [stored_tokens(load), stored_tokens(load)] == [expected, 300]
    assert not (store / "umbel-store" / "draft").exists()


@pytest.mark.posix
@needs_fork
def test_two_writers_and_their_threads_keep_to_one_budget(load, store):
    load().read(PATH)
    budget = int(2.5 * size_of(store))
    paths = [PATH, *OTHER_PATHS]
    expected = alone(load(store=None), paths)

    def work(seed):
        model = load(store_bytes=budget, cache_bytes=0)
        order = random.Random(seed).choices(range(len(paths)), k=12)
        with ThreadPoolExecutor(2) as threads:
            found = list(threads.map(lambda index: model.logits([paths[index]])[0], order))
        assert same_bits(found, expected[order]) and not model.stats.store_damaged

    processes = [FORK.Process(target=work, args=(seed,)) for seed in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    assert 0 < size_of(store) <= budget


@pytest.mark.posix
def test_a_write_that_fails_halfway_only_costs_time(load, store, caplog):
    resource = pytest.importorskip("resource")
    model = load()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # the system refuses the rest, as on a full disk
    try:
        logits = model.logits([PATH])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert same_bits(logits, alone(load(store=None), [PATH]))
    assert "cannot keep more: File too large" in caplog.text
    assert sorted(os.listdir(store / "umbel-store")) in (["usage"], ["lock", "usage"])


def test_the_store_leaves_room_on_the_disk(load, store, monkeypatch, caplog):
    usage = shutil.disk_usage(".")._replace(total=10**12, free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert stored_tokens(load) == 0
    assert "the disk is nearly full" in caplog.text and not entries(store)


def test_a_stuck_writer_holds_up_no_answer(load, store, monkeypatch, caplog):
    monkeypatch.setattr(store_folder, "LOCK_SECONDS", 0)
    load().read(PATH)
    with FileLock(store / "umbel-store" / "lock"):
        assert stored_tokens(load, [*PATH, 5]) == 300
    assert "another process has been writing" in caplog.text


def test_the_folder_may_be_removed_while_a_model_uses_it(load, store):
    model = load()
    shutil.rmtree(store)
    model.read(PATH)
    assert stored_tokens(load) == 300


# The budget, and privacy


@pytest.mark.parametrize("usage_is_damaged", [False, True])
def test_the_least_recently_used_path_leaves_first_from_its_end(load, store, usage_is_damaged):
    first, second, third = OTHER_PATHS
    load().read(first)
    budget = int(2.7 * size_of(store))
    load = partial(load, store_bytes=budget)
    for path in (second, first):
        load().read(path)
    if usage_is_damaged:
        flip(store / "umbel-store" / "usage", 15)
    load().read(third)
    assert size_of(store) <= budget
    assert [stored_tokens(load, first), stored_tokens(load, third)] == [300, 300]
    assert 0 < stored_tokens(load, second) < 256


def test_a_state_above_the_whole_budget_evicts_nothing(load, store, caplog):
    load().read(PATH[:100])
    files = entries(store)
    assert stored_tokens(partial(load, store_bytes=2 * size_of(store)), OTHER_PATHS[0]) == 0
    assert entries(store) == files and "larger than the store's whole budget" in caplog.text


@pytest.mark.posix
@pytest.mark.skipif(os.name != "posix", reason="it needs modes")
def test_the_store_is_private(load, store):
    store.mkdir()
    store.chmod(0o777)
    load().read(PATH)
    assert [path for path in store.rglob("*") if path.stat().st_mode & 0o077] == []
    (store / "umbel-store").chmod(0o770)
    with pytest.raises(umbel.InputError, match="other users can change"):
        load()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"store": ""}, "must be a folder's path"),
        ({"store": True}, "must be a folder's path"),
        ({"store": __file__}, "cannot be used as a folder"),
        ({"store_bytes": 0}, "store_bytes must be"),
        ({"store": None, "store_bytes": 1000}, "needs one"),
    ],
)
def test_bad_settings_are_refused(load, settings, message):
    with pytest.raises(umbel.InputError, match=message):
        load(**settings)


@pytest.mark.torch
def test_a_torch_device_is_refused(load):
    with pytest.raises(umbel.UnsupportedError, match="a store needs the native back end"):
        load(device="torch")


@pytest.mark.posix
def test_the_files_of_another_build_are_never_used_and_give_way(store, tmp_path):
    shutil.copytree(STORED / "store-1", store)
    for path in store.rglob("*"):
        path.chmod(0o700)
    old_files = entries(store)
    folder = StoreFolder(store, 1)
    assert [folder.read(path.stem).index["version"] for path in old_files] == [1, 1, 1]

    umbel.load(STORED / "base", store=tmp_path / "empty").ask(LOG[:200], QUESTIONS)
    # The store refuses a state by an estimate of its size, which is a little high.
    room_for_one = StoreFolder(tmp_path / "empty", 1).used_bytes() * 11 // 10
    model = umbel.load(STORED / "base", store=store, store_bytes=room_for_one)
    model.ask(LOG[:200], QUESTIONS)
    assert (model.stats.store_hits, model.stats.store_damaged) == (0, 0)
    assert [path.name for path in entries(store)] == [path.name for path in entries(tmp_path / "empty")]
