"""Model families, written against ops. A family file holds only its differences."""

from collections.abc import Callable

from umbel.errors import UnsupportedError
from umbel.models import llama, qwen2, qwen3
from umbel.models.config import Config
from umbel.models.decoder import Decoder
from umbel.models.weights import Weights

Family = Callable[[Config, Weights], Decoder]

FAMILIES: dict[str, Family] = {
    "llama": llama.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
}


def family_of(config: Config) -> Family:
    name = config.get("model_type", str)
    if name not in FAMILIES:
        raise UnsupportedError(f"model_type {name!r} is not supported; Umbel runs {', '.join(FAMILIES)}")
    config.refuse("quantization_config")
    return FAMILIES[name]
