"""Llama, and SmolLM2."""

from umbel.models.attention import Attention, head_dim_of
from umbel.models.blocks import Block, RmsNorm, gated_mlp, standard_block
from umbel.models.config import Config
from umbel.models.decoder import Decoder
from umbel.models.rope import read_rope
from umbel.models.weights import Weights


def build(config: Config, weights: Weights, body: str = "model") -> Decoder:
    config = config.with_defaults(max_position_embeddings=2048)
    config.refuse("rope_interleaved")
    rope = read_rope(config, head_dim_of(config))

    def block(index: int, layer: Weights) -> Block:
        attention = Attention(config, layer / "self_attn", rope, bias=config.flag("attention_bias"))
        return standard_block(config, layer, attention, gated_mlp(config, layer / "mlp", bias=config.flag("mlp_bias")))

    return Decoder(config, weights, block, RmsNorm(config, weights / body / "norm"), body=body)
