"""Qwen3: a norm on each Q and K head."""

from umbel.models.attention import Attention, head_dim_of
from umbel.models.blocks import Block, GatedMlp, RmsNorm, standard_block
from umbel.models.config import Config
from umbel.models.decoder import Decoder
from umbel.models.qwen2 import late_windows
from umbel.models.rope import read_rope
from umbel.models.weights import Weights


def build(config: Config, weights: Weights) -> Decoder:
    config = config.with_defaults(max_position_embeddings=32768, head_dim=128)
    head_dim = head_dim_of(config)
    rope, windows, bias = read_rope(config, head_dim), late_windows(config), config.flag("attention_bias")

    def block(index: int, layer: Weights) -> Block:
        own = layer / "self_attn"
        norms = RmsNorm(config, own / "q_norm", head_dim), RmsNorm(config, own / "k_norm", head_dim)
        attention = Attention(config, own, rope, bias=bias, head_norms=norms, window=windows[index])
        return standard_block(config, layer, attention, GatedMlp(config, layer / "mlp"))

    return Decoder(config, weights, block, RmsNorm(config, weights / "model.norm"))
