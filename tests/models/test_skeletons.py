"""The skeletons stand in for checkpoints that transformers writes, so they must look like them."""

import pytest
from safetensors.numpy import load_file

from support import tiny, tiny_vision
from support.skeletons import TEXT_FAMILIES, VISION_FAMILIES
from support.store_skeleton import write_reference

pytestmark = pytest.mark.torch


def shapes_in(folder):
    return {name: tensor.shape for name, tensor in load_file(folder / "model.safetensors").items()}


@pytest.mark.parametrize("family", [*TEXT_FAMILIES, *VISION_FAMILIES])
def test_a_skeleton_has_the_tensors_and_shapes_that_transformers_writes(family, folder_of, tmp_path):
    assert shapes_in(folder_of(family)) == shapes_in(write_reference(tmp_path, family))


def test_every_tiny_config_has_a_skeleton():
    assert sorted([*tiny.CONFIGS, "mamba3"]) == TEXT_FAMILIES
    assert sorted(tiny_vision.CONFIGS) == sorted(VISION_FAMILIES)
