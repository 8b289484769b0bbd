"""Mamba-2: no attention, feed-forward or positions."""

from umbel.models.blocks import Block, RmsNorm
from umbel.models.config import Config
from umbel.models.decoder import Decoder
from umbel.models.recurrent import UNSTATED_CONTEXT, Mamba2
from umbel.models.weights import Weights


def build(config: Config, weights: Weights) -> Decoder:
    config = config.with_defaults(max_position_embeddings=UNSTATED_CONTEXT).replace(
        rms_norm_eps=config.get("layer_norm_epsilon", float, 1e-5)
    )

    def block(index: int, layer: Weights) -> Block:
        mixer = Mamba2(
            config,
            layer / "mixer",
            heads=config.size("num_heads", 128),
            head_dim=config.size("head_dim", 64),
            state_size=config.size("state_size", 128),
            groups=config.size("n_groups", 8),
            taps=config.size("conv_kernel", 4),
            conv_bias=config.flag("use_conv_bias", True),
            bias=config.flag("use_bias"),
        )
        return Block(RmsNorm(config, layer / "norm"), mixer)

    norm = RmsNorm(config, weights / "backbone.norm_f")
    return Decoder(config, weights, block, norm, body="backbone", table="embeddings")
