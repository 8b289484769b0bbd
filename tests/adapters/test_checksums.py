"""Damage to an adapter's files is noticed at load."""

import hashlib
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import umbel
from support.skeletons import STORED
from umbel.adapters import read_adapter, umbel_format
from umbel.adapters.adapter import Adapter
from umbel.weights.folder import Folder
from umbel.weights.patch import WeightPatch

QUESTIONS = {"late": umbel.Noul("Late?")}


def rewritten(stored, out):
    """A stored adapter, as it is written today."""
    umbel_format.write(read_adapter(Folder(STORED / stored)), out)
    return out


def manifest_of(adapter):
    return json.loads((adapter / "umbel.json").read_text())


def zero(path):
    save_file({name: np.zeros_like(tensor) for name, tensor in load_file(path).items()}, path, {"format": "pt"})


@pytest.fixture
def pointer(tmp_path):
    """An adapter with a LoRA's two files and a read-out."""
    return rewritten("read-outs/pointer", tmp_path / "pointer")


@pytest.fixture
def base(folder_of):
    return folder_of("qwen3_5_text")


def test_the_manifest_keeps_its_format_and_has_a_sha256_of_every_other_file(pointer):
    others = [path for path in pointer.iterdir() if path.name != "umbel.json"]
    assert len(others) == 3
    assert manifest_of(pointer)["format"] == 3
    assert manifest_of(pointer)["checksums"] == {
        path.name: f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}" for path in others
    }


def test_an_adapter_answers_alike_with_and_without_checksums(pointer, base):
    stored = STORED / "read-outs" / "pointer"
    assert "checksums" not in manifest_of(stored)
    before, after = (umbel.load(base, adapter=adapter) for adapter in (stored, pointer))
    assert after.fingerprint == before.fingerprint
    assert after.ask("a parcel", QUESTIONS) == before.ask("a parcel", QUESTIONS)


@pytest.mark.parametrize(
    ("stored", "name"),
    [
        ("read-outs/pointer", "adapter_model.safetensors"),
        ("read-outs/head", "readout.safetensors"),
        ("format-2-loops", "loop.safetensors"),
    ],
)
def test_zeroed_tensors_are_refused_by_their_file_s_name(stored, name, base, tmp_path):
    adapter = rewritten(stored, tmp_path / "adapter")
    zero(adapter / name)
    with pytest.raises(umbel.ModelError, match=f"{name} is damaged or was changed"):
        umbel.load(base, adapter=adapter)


def test_zeroed_whole_weights_are_refused(base, tmp_path):
    changes = WeightPatch(replacements={"model.norm.weight": np.ones(40, np.float32)})
    umbel_format.write(Adapter(changes=changes), tmp_path / "full")
    zero(tmp_path / "full" / "weights.safetensors")
    with pytest.raises(umbel.ModelError, match=r"weights\.safetensors is damaged or was changed"):
        umbel.load(base, adapter=tmp_path / "full")


def test_a_file_from_another_adapter_is_refused(pointer, base):
    shutil.copy(STORED / "read-outs" / "labels" / "adapter_model.safetensors", pointer)
    with pytest.raises(umbel.ModelError, match=r"adapter_model\.safetensors is damaged or was changed"):
        umbel.load(base, adapter=pointer)


def test_a_changed_lora_scale_is_refused(pointer, base):
    config = pointer / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 0}))
    with pytest.raises(umbel.ModelError, match=r"adapter_config\.json is damaged or was changed"):
        umbel.load(base, adapter=pointer)


def test_a_missing_file_is_refused_by_its_name(pointer, base):
    (pointer / "readout.safetensors").unlink()
    with pytest.raises(umbel.ModelError, match=r"cannot read .*readout\.safetensors, which is part of the adapter"):
        umbel.load(base, adapter=pointer)


@pytest.mark.parametrize("checksums", [None, ["readout.safetensors"], {"notes.txt": "sha256:0"}])
def test_checksums_of_another_shape_are_refused(pointer, base, checksums):
    (pointer / "umbel.json").write_text(json.dumps(manifest_of(pointer) | {"checksums": checksums}))
    with pytest.raises(umbel.ModelError, match=r"umbel\.json is damaged"):
        umbel.load(base, adapter=pointer)
