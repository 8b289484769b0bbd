"""Fixtures for every test. Nothing here may import torch or transformers."""

import functools
import importlib.util
import os
import re
import shutil
import sys

import pytest

import umbel
from support.helpers import SMALL
from support.serving import Server
from support.skeletons import FAMILIES, HYBRIDS, VISION_FAMILIES, write_checkpoint
from support.training import run  # noqa: F401  (a fixture)
from umbel.decisions.encoder import VISION_MODEL
from umbel.runtime.defaults import DEFAULT_MODEL, FORMER_DEFAULT_MODEL
from umbel.training.recipe import DEFAULT_ENCODER
from umbel.weights.snapshots import find_snapshot

os.environ["UMBEL_WEIGHT_CACHE"] = "off"  # no test, and no process that one starts, may fill the user's own

LARGE_MODELS = {DEFAULT_MODEL, FORMER_DEFAULT_MODEL}
SMALL_MODELS = {SMALL, DEFAULT_ENCODER, VISION_MODEL}
WHOLE_FILE_NEEDS_TORCH = re.compile(r"^pytestmark = .*\bpytest\.mark\.torch\b", re.MULTILINE)


def torch_tests_can_run(config):
    """False if torch is missing, or if `-m` rules out every test that is marked `torch`."""
    expression = config.option.markexpr
    ruled_out = "not torch" in expression.split(" and ") and " or " not in expression
    return not ruled_out and importlib.util.find_spec("torch") is not None


def pytest_ignore_collect(collection_path, config):
    """Leaves out a file with `pytestmark = pytest.mark.torch` if its tests will not run: it imports torch."""
    if not collection_path.match("test_*.py") or torch_tests_can_run(config):
        return None
    return True if WHOLE_FILE_NEEDS_TORCH.search(collection_path.read_text(encoding="utf-8")) else None


def pytest_runtest_setup(item):
    """Skips a test that needs another operating system."""
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("needs Linux")
    if item.get_closest_marker("posix") and os.name != "posix":
        pytest.skip("needs a POSIX system")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Fails a test that reaches for a large model, or for a small published one without the mark `hub`."""
    forbidden = LARGE_MODELS if item.get_closest_marker("hub") else LARGE_MODELS | SMALL_MODELS

    def find_allowed_snapshot(name, revision):
        if name in forbidden:
            pytest.fail(f"this test must not load {name}")
        return find_snapshot(name, revision)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("umbel.weights.folder.find_snapshot", find_allowed_snapshot)
        return (yield)


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """A function from a family to the folder of its tiny checkpoint. Tests share it, so they must not change it."""
    return functools.cache(lambda family: write_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture(params=FAMILIES)
def family_folder(request, folder_of):
    return folder_of(request.param)


@pytest.fixture(params=HYBRIDS)
def hybrid_folder(request, folder_of):
    return folder_of(request.param)


@pytest.fixture(params=VISION_FAMILIES)
def vision_folder(request, folder_of):
    return folder_of(request.param)


@pytest.fixture(scope="session")
def vision_server(folder_of):
    with Server(folder_of("qwen3_vl"), "--max-images", 3) as running:
        yield running


@pytest.fixture(scope="session")
def folder(folder_of):
    return folder_of("llama")


@pytest.fixture(scope="module")
def tiny_default(folder):
    """Training takes the tiny model when none is named."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("umbel.training.run.SMALL_MODEL", str(folder))
        yield


@pytest.fixture
def own_folder(folder, tmp_path):
    """A copy that a test may damage."""
    return shutil.copytree(folder, tmp_path / "model")


@pytest.fixture
def model(folder):
    return umbel.load(folder)


@pytest.fixture(scope="session")
def small():
    return umbel.load(SMALL)


@pytest.fixture(scope="session")
def server(folder):
    with Server(folder) as running:
        yield running


@pytest.fixture(scope="session")
def locked_server(folder):
    with Server(folder, key="s3cret") as running:
        yield running
