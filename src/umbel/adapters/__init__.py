"""What training adds to a base model: Umbel's own folders, plain PEFT LoRAs, and Kev checkpoints."""

from umbel.adapters import kev, own, peft
from umbel.adapters.adapter import Adapter
from umbel.errors import ModelError
from umbel.models.folder import Folder


def holds_adapter(folder: Folder) -> bool:
    return (
        folder.has(own.MANIFEST) or folder.has(kev.HEAD) or (folder.has(peft.CONFIG) and not folder.has("config.json"))
    )


def read_adapter(folder: Folder) -> Adapter:
    for mark, read in ((own.MANIFEST, own.read), (kev.HEAD, kev.read), (peft.CONFIG, peft.read)):
        if folder.has(mark):
            return read(folder)
    raise ModelError(f"{folder.name} is not an adapter: it has no {own.MANIFEST}, {peft.CONFIG} or {kev.HEAD}")
