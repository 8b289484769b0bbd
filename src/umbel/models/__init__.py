"""Model families, written against ops. A family file holds only its differences."""

from collections.abc import Callable

from umbel.errors import UnsupportedError
from umbel.models import gemma3, granite, lfm2, llama, mamba2, mamba3, qwen2, qwen3, qwen3_5, smollm3
from umbel.models.config import Config
from umbel.models.decoder import Decoder
from umbel.models.weights import Weights

Family = Callable[[Config, Weights], Decoder]

FAMILIES: dict[str, Family] = {
    "gemma3_text": gemma3.build,
    "granitemoehybrid": granite.build,
    "lfm2": lfm2.build,
    "llama": llama.build,
    "mamba2": mamba2.build,
    "mamba3": mamba3.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
    "qwen3_5": qwen3_5.build,
    "qwen3_5_moe": qwen3_5.build_moe,
    "qwen3_5_moe_text": qwen3_5.build_moe,
    "qwen3_5_text": qwen3_5.build,
    "qwen3_moe": qwen3.build_moe,
    "smollm3": smollm3.build,
}


def family_of(config: Config) -> Family:
    is_mamba3 = config.get("ssm_cfg", dict, {}).get("layer") == "Mamba3"  # its authors write no model_type
    name = "mamba3" if is_mamba3 else config.get("model_type", str)
    if name not in FAMILIES:
        raise UnsupportedError(f"model_type {name!r} is not supported; Umbel runs {', '.join(FAMILIES)}")
    config.refuse("quantization_config")
    return FAMILIES[name]
