"""From a folder to a decoder."""

import json

from umbel.models import family_of
from umbel.models.checkpoint import Checkpoint
from umbel.models.config import Config
from umbel.models.decoder import Decoder
from umbel.models.folder import Folder
from umbel.models.weights import Weights
from umbel.ops.interface import Ops


def load_decoder(folder: Folder, ops: Ops) -> tuple[Decoder, str]:
    """Also returns a text that differs whenever the config or a weight does."""
    config = Config(folder.json("config.json", required=True))
    build = family_of(config)
    checkpoint = Checkpoint(folder.weight_files())
    decoder = build(config, Weights(checkpoint, ops, []))
    return decoder, checkpoint.finish() + json.dumps(config.values, sort_keys=True)
