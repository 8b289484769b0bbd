"""From a folder to a decoder."""

import json
from dataclasses import dataclass

from umbel.errors import ModelError
from umbel.models import family_of
from umbel.models.changes import Changes
from umbel.models.checkpoint import Checkpoint
from umbel.models.config import Config
from umbel.models.decoder import Decoder
from umbel.models.folder import Folder
from umbel.models.weights import Weights
from umbel.ops.interface import Ops


@dataclass(frozen=True)
class Loaded:
    decoder: Decoder
    digest: str  # of the stored weights, before any change
    config: str
    stored_names: frozenset[str]
    changed: bool  # from what a plain model folder holds


def load_decoder(folder: Folder, ops: Ops, changes: Changes, backbone_only: bool = False) -> Loaded:
    """With `backbone_only`, the files hold what is under `model.`, and no vocabulary head."""
    config = Config(folder.json("config.json", required=True))
    config = config.replace(tie_word_embeddings=True) if backbone_only else config
    build = family_of(config)
    checkpoint = Checkpoint(folder.weight_files(), "model." if backbone_only else "")
    names, changed = frozenset(checkpoint.unread()), backbone_only or bool(changes.left())
    decoder = build(config, Weights(checkpoint, changes, ops, []))
    if left := changes.left():
        raise ModelError(f"the adapter is for another base model: it changes {left[0]}, which {folder.name} lacks")
    return Loaded(decoder, checkpoint.finish(), json.dumps(config.values, sort_keys=True), names, changed)
