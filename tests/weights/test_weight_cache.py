"""The cache of packed weights on disk saves time, and whatever happens to it changes no answer."""

import errno
import gc
import os
import random
import shutil
import stat

import numpy as np
import pytest
from filelock import FileLock
from safetensors.numpy import load_file, save_file

import umbel
from support.helpers import same_bits
from support.pictures import square
from support.skeletons import STORED, edit_config
from umbel.errors import InputError, ModelError, UnsupportedError
from umbel.ops import _native
from umbel.ops.native import NativeOps
from umbel.weights import cache_folder, cached, packed_file
from umbel.weights.cache_folder import CacheFolder
from umbel.weights.tensor_file import TensorFile

PATHS = [[5, 6, 7, 8], [5, 6, 9]]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The folder of a cache that takes even tiny models."""
    path = tmp_path / "cache"
    monkeypatch.setenv("UMBEL_WEIGHT_CACHE", str(path))
    monkeypatch.delenv("UMBEL_WEIGHT_CACHE_BYTES", raising=False)
    monkeypatch.setattr(cached, "MIN_WEIGHTS", 0)
    return path


def entries(cache):
    return sorted(cache.glob("*.umbel-weights"))


def load(folder, precision="int8", **options):
    return umbel.load(folder, precision=precision, threads=1, **options)


def load_from_cache(folder, precision="int8"):
    """Fails if any tensor is read, or any matrix packed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(TensorFile, "read")
        patch.setattr(NativeOps, "matrix", None)
        return load(folder, precision)


def load_without_cache(folder, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UMBEL_WEIGHT_CACHE", "off")
        return load(folder, **options)


def assert_same(model, expected):
    assert model.fingerprint == expected.fingerprint
    assert same_bits(model.logits(PATHS), expected.logits(PATHS))


def test_every_family_starts_again_without_reading_or_packing(family_folder):
    first = load(family_folder)
    assert_same(load_from_cache(family_folder), first)


def test_a_vision_tower_is_kept_too(vision_folder, cache):
    image = umbel.Image(square("red"))
    question = {"q": umbel.Noul("Is it red?")}
    expected = load(vision_folder).ask(image, question)
    assert len(entries(cache)) == 2
    assert load_from_cache(vision_folder).ask(image, question) == expected


def test_each_precision_instruction_set_and_build_has_its_own_entry(folder, cache, monkeypatch):
    for precision in ("fp32", "bf16", "int8"):
        load(folder, precision)
        assert_same(load_from_cache(folder, precision), load_without_cache(folder, precision=precision))
    monkeypatch.setenv("UMBEL_ISA", "generic")
    load(folder)
    monkeypatch.setattr(cached, "_code_digest", lambda: "another build")
    load(folder)
    assert len(entries(cache)) == (4 if _native.instruction_sets()[0] == "generic" else 5)


def test_a_model_outlives_its_entry(folder, cache):
    first = load(folder)
    second = load_from_cache(folder)
    shutil.rmtree(cache)
    gc.collect()
    assert_same(second, first)


def test_weights_changed_in_place_are_read_again_even_with_their_old_time(own_folder):
    before = load(own_folder)
    file = own_folder / "model.safetensors"
    times = file.stat()
    with file.open("r+b") as opened:
        opened.seek(times.st_size // 2 // 4 * 4)
        opened.write(bytes(4000))
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    after = load(own_folder)
    assert after.fingerprint != before.fingerprint
    assert_same(after, load_without_cache(own_folder))


def test_another_config_has_another_entry(own_folder, cache):
    load(own_folder)
    edit_config(own_folder, rms_norm_eps=0.5)
    load(own_folder)
    assert len(entries(cache)) == 2


def test_weights_that_change_during_the_load_are_refused_and_not_kept(own_folder, cache, monkeypatch):
    monkeypatch.setattr(TensorFile, "wait_until_changes_show", lambda file: os.utime(file.path, (1, 1)))
    with pytest.raises(ModelError, match="changed while it was being read"):
        load(own_folder)
    assert not entries(cache)


def test_a_refused_model_is_not_kept(own_folder, cache):
    file = own_folder / "model.safetensors"
    save_file(load_file(file) | {"extra": np.zeros(3, np.float32)}, file)
    with pytest.raises(UnsupportedError, match="extra"):
        load(own_folder)
    assert not entries(cache)


def test_an_adapter_that_changes_weights_neither_uses_the_cache_nor_fills_it(cache):
    base, adapter = STORED / "base", STORED / "format-2-question-first"
    plain = load(base)
    kept = entries(cache)
    adapted = load(base, adapter=adapter)
    assert not same_bits(adapted.logits(PATHS), plain.logits(PATHS))
    assert_same(adapted, load_without_cache(base, adapter=adapter))
    assert entries(cache) == kept
    assert_same(load_from_cache(base), plain)


def test_any_damage_is_noticed_and_repaired(folder, cache):
    expected = load(folder)
    (entry,) = entries(cache)
    whole = entry.read_bytes()
    draw = random.Random(0)
    places = [0, len(whole) - 1, len(whole) - 20, len(whole) - 50, *draw.sample(range(len(whole)), 4)]
    flipped = [whole[:at] + bytes([whole[at] ^ 1 << draw.randrange(8)]) + whole[at + 1 :] for at in places]
    for damaged in (*flipped, b"", b"x", whole[:-1], whole[: len(whole) // 2], whole + b"\0", bytes(len(whole))):
        entry.write_bytes(damaged)
        assert_same(load(folder), expected)
        assert entry.read_bytes() == whole


def test_an_entry_under_another_name_is_not_used(folder, cache):
    expected = load(folder)
    (entry,) = entries(cache)
    load(folder, "bf16")
    (other,) = set(entries(cache)) - {entry}
    other.replace(entry)
    assert_same(load(folder), expected)


@pytest.mark.posix
@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_the_cache_is_private_and_trusts_no_file_that_others_may_write(folder, cache):
    load(folder)
    (entry,) = entries(cache)
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700
    assert stat.S_IMODE(entry.stat().st_mode) == 0o600
    assert CacheFolder.from_environment().read(entry.stem)
    entry.chmod(0o666)
    assert CacheFolder.from_environment().read(entry.stem) is None


def test_the_least_recently_used_entry_leaves_and_other_files_stay(folder, tmp_path, cache, monkeypatch):
    used, unused, new = (shutil.copytree(folder, tmp_path / name) for name in ("used", "unused", "new"))
    load(used)
    load(unused)
    for entry in entries(cache):
        os.utime(entry, (1, 1))
    load_from_cache(used)
    (cache / "notes.txt").write_text("mine")
    (cache / "killed.umbel-weights-draft").write_text("half")
    monkeypatch.setenv("UMBEL_WEIGHT_CACHE_BYTES", str(sum(entry.stat().st_size for entry in entries(cache))))
    load(new)
    assert len(entries(cache)) == 2
    load_from_cache(used)
    load_from_cache(new)
    assert (cache / "notes.txt").exists()
    assert not list(cache.glob("*draft"))


def fail_halfway(file, *_):
    file.write(b"half")
    raise OSError(errno.ENOSPC, "No space left on device")


def refuse(*_, **__):
    raise OSError(errno.EROFS, "Read-only file system")


@pytest.mark.parametrize("cause", ["Not a directory", "Read-only", "No space left", "half of the", "allows 100B"])
def test_a_cache_that_cannot_be_written_says_why_and_only_costs_time(cause, folder, cache, monkeypatch, caplog):
    if cause == "Not a directory":
        cache.write_text("a file")
        monkeypatch.setenv("UMBEL_WEIGHT_CACHE", str(cache / "below"))
    elif cause == "Read-only":
        monkeypatch.setattr(cache_folder.tempfile, "mkstemp", refuse)
    elif cause == "No space left":
        monkeypatch.setattr(cache_folder, "write_packed", fail_halfway)
    elif cause == "half of the":
        usage = shutil.disk_usage(folder)._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    else:
        monkeypatch.setenv("UMBEL_WEIGHT_CACHE_BYTES", "100")
    assert_same(load(folder), load_without_cache(folder))
    assert cause in caplog.text
    assert not list(cache.glob("*.umbel-weights*"))


def test_a_read_only_cache_still_serves(folder, monkeypatch):
    expected = load(folder)
    monkeypatch.setattr(os, "utime", refuse)
    assert_same(load_from_cache(folder), expected)


def test_a_start_does_not_wait_for_another_writer(folder, cache):
    cache.mkdir()
    with FileLock(cache / cache_folder.LOCK_NAME):
        assert_same(load(folder), load_without_cache(folder))
    assert not entries(cache)


def test_where_the_cache_lies_and_what_turns_it_off(folder, tmp_path, cache, monkeypatch):
    load_without_cache(folder)
    with monkeypatch.context() as patch:
        patch.setenv("UMBEL_WEIGHT_CACHE_BYTES", "0")
        load(folder)
    with monkeypatch.context() as patch:
        patch.setattr(cached, "MIN_WEIGHTS", 10**8)
        load(folder)
    assert not cache.exists()

    monkeypatch.delenv("UMBEL_WEIGHT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    load(folder)
    assert entries(tmp_path / "umbel" / "weights")


@pytest.mark.parametrize(("name", "value"), [("UMBEL_WEIGHT_CACHE", "no"), ("UMBEL_WEIGHT_CACHE_BYTES", "2GB")])
def test_bad_settings_are_refused(name, value, folder, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=f"{name} must be .*{value}"):
        load(folder)


def test_matrices_that_span_several_writes_come_back_whole(folder, monkeypatch):
    monkeypatch.setattr(packed_file, "WRITE_BYTES", 1000)
    first = load(folder)
    assert_same(load_from_cache(folder), first)


def test_borrowed_words_must_fit_the_shape_and_be_aligned():
    words = NativeOps("int8", 1).matrix("", np.ones((128, 64), np.float32), None).packed.words
    with pytest.raises(ValueError, match="do not fit"):
        _native.Matrix(words, 129, 64, _native.WordFormat.int8, None)
    with pytest.raises(ValueError, match="cache line"):
        _native.Matrix(words[4 : 4 + len(words) // 2], 64, 64, _native.WordFormat.int8, None)


def test_a_stored_file_is_read_by_its_own_version_only(monkeypatch):
    with (STORED / "packed-weights-1").open("rb") as file:
        packed = packed_file.read_packed(file, "key")
        assert packed.digests == {"w.weight": "F32abc"}
        assert [(matrix.name, bytes(matrix.words)) for matrix in packed.matrices] == [("w", bytes(range(256)))]
        monkeypatch.setattr(packed_file, "VERSION", 2)
        assert packed_file.read_packed(file, "key") is None
