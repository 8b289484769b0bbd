"""Umbel's adapter folders: a JSON manifest and safetensors, nothing else."""

import json
import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from umbel.adapters import certificate_file, peft, seen
from umbel.adapters.adapter import Adapter, read_tensors, tensor_file
from umbel.adapters.checksums import checksums_of, verify_checksums
from umbel.decisions.prompt_options import FIRST_PROMPT_FORMAT, STATE_FIRST, PromptOptions
from umbel.decisions.questions import as_wire, read_questions
from umbel.decisions.readouts import READOUTS
from umbel.decisions.readouts.base import UNTRAINED
from umbel.errors import InputError, ModelError, UnsupportedError
from umbel.io.atomic import check_replaceable, replace_folder
from umbel.looping.looper import LoopShape
from umbel.ops import PRECISIONS
from umbel.support.version import VERSION
from umbel.text.sentence_encoder import EncoderReference
from umbel.weights.folder import Folder
from umbel.weights.patch import WeightPatch

FORMAT = 3  # it added sentence encoders, the prompts' format and the precision
MANIFEST = "umbel.json"
READOUT = "readout.safetensors"
WEIGHTS = "weights.safetensors"
LOOP = "loop.safetensors"
OTHER_FILES = (READOUT, WEIGHTS, LOOP, peft.CONFIG, peft.WEIGHTS, seen.FILE)

WEIGHT_KINDS = ("base", "lora", "full")


def read(folder: Folder) -> Adapter:
    """Reads a folder of this format or an earlier one."""
    manifest = folder.json(MANIFEST, required=True)
    version = manifest.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise UnsupportedError(
            f"{folder.name} has adapter format {version}, but this Umbel reads up to {FORMAT}; upgrade it"
        )
    try:
        _check_manifest(manifest)
        verify_checksums(folder, manifest.get("checksums", {}))
        return _adapter_from(folder, manifest)
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{folder.path / MANIFEST} is damaged: {error!r}") from error


def _check_manifest(manifest: Mapping[str, Any]) -> None:
    """Raises a ValueError for a value that no release has written."""
    if manifest["format"] not in range(1, FORMAT + 1):
        raise ValueError("its format is unknown")
    if manifest["weights"] not in WEIGHT_KINDS:
        raise ValueError("its weights are unknown")
    if manifest["readout"] not in (UNTRAINED, *READOUTS):
        raise ValueError("its readout is unknown")
    if manifest.get("precision") not in (None, *PRECISIONS):
        raise ValueError("its precision is unknown")
    loop = manifest.get("loop")
    if loop and set(loop) != {field.name for field in fields(LoopShape)}:
        raise ValueError("its loop is unknown")
    checksums = manifest.get("checksums", {})
    if not isinstance(checksums, dict) or not checksums.keys() <= set(OTHER_FILES):
        raise ValueError("its checksums are not those of an adapter's files")


def _adapter_from(folder: Folder, manifest: Mapping[str, Any]) -> Adapter:
    base = manifest["base"]
    readout = manifest["readout"]
    loop = manifest.get("loop")
    layout = manifest.get("layout")
    encoder = manifest.get("encoder")
    reads_decoder = not encoder or bool(manifest["taps"])
    if not layout and readout != UNTRAINED and reads_decoder:
        layout = STATE_FIRST  # format 1 knew no other
    return Adapter(
        name=folder.name,
        base=str(base["name"]) if reads_decoder or base["name"] else None,
        revision=base["revision"],
        base_digest=str(base["digest"]) if reads_decoder else None,
        changes=_read_changes(folder, manifest["weights"]),
        readout=readout,
        tensors=read_tensors(folder, READOUT) if readout in READOUTS and READOUTS[readout].has_tensors else {},
        taps=tuple(map(int, manifest["taps"])),
        questions=read_questions(manifest["questions"]) if manifest["questions"] else {},
        temperatures=dict(manifest["temperatures"]),
        options=PromptOptions(
            detail=manifest.get("detail"),
            layout=layout or None,
            prompt_format=manifest.get("prompt_format", FIRST_PROMPT_FORMAT),
        ),
        pools_questions=manifest.get("pools") == "question",
        loop=loop,
        loop_tensors=read_tensors(folder, LOOP) if loop else {},
        encoder=EncoderReference(str(encoder["name"]), encoder["revision"], str(encoder["digest"]))
        if encoder
        else None,
        kernel_gamma=encoder["kernel_gamma"] if encoder else None,
        precision=manifest.get("precision"),
        training=manifest.get("training"),
        seen=seen.read_seen(folder),
    )


def _read_changes(folder: Folder, kind: str) -> WeightPatch:
    if kind == "lora":
        return peft.read_changes(folder)
    if kind == "full":
        return WeightPatch(replacements=read_tensors(folder, WEIGHTS))
    return WeightPatch()


def checked_target(out: str | os.PathLike[str]) -> Path:
    """Returns the folder that `out` names, if an adapter can be written there with nothing else lost."""
    folder = Path(out).expanduser().resolve()
    if folder == Path.cwd():
        raise InputError("an adapter needs a folder of its own, not the current one")
    check_replaceable(folder, MANIFEST, (MANIFEST, *OTHER_FILES, certificate_file.FILE, ".DS_Store"))
    return folder


def write(adapter: Adapter, out: str | os.PathLike[str]) -> None:
    """Replaces the folder `out` with the adapter, whole or not at all."""
    tensors_by_file = {READOUT: adapter.tensors, WEIGHTS: adapter.changes.replacements, LOOP: adapter.loop_tensors}
    files = {name: tensor_file(tensors) for name, tensors in tensors_by_file.items() if tensors}
    if adapter.changes.low_rank:
        files |= peft.lora_files(adapter)
    if adapter.seen:
        files[seen.FILE] = adapter.seen.as_file()
    manifest = {
        "format": FORMAT,
        "written_by": f"umbel {VERSION}",
        "base": {"name": adapter.base, "revision": adapter.revision, "digest": adapter.base_digest},
        "weights": _weight_kind(adapter.changes),
        "readout": adapter.readout,
        "taps": adapter.taps,
        "pools": "question" if adapter.pools_questions else "state",
        "questions": {name: as_wire(question) for name, question in adapter.questions.items()},
        "temperatures": adapter.temperatures,
        "detail": adapter.options.detail,
        "layout": adapter.options.layout,
        "prompt_format": adapter.options.prompt_format,
        "loop": adapter.loop,
        "encoder": {**adapter.encoder._asdict(), "kernel_gamma": adapter.kernel_gamma} if adapter.encoder else None,
        "precision": adapter.precision,
        "checksums": checksums_of(files),
        "training": adapter.training,
    }
    if adapter.certificate:  # it has a checksum of its own, so that it can be added and deleted by itself
        files[certificate_file.FILE] = certificate_file.as_file(adapter.certificate)
    files[MANIFEST] = f"{json.dumps(manifest, indent=2)}\n".encode()
    replace_folder(checked_target(out), files)


def _weight_kind(changes: WeightPatch) -> str:
    if changes.low_rank:
        return "lora"
    return "full" if changes.replacements else "base"
