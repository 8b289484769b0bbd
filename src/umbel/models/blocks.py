"""The parts that families share: a block is a norm and a mixer, then a norm and a feed-forward."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from umbel.models.config import Config
from umbel.models.weights import Weights
from umbel.ops.interface import Activation, Incoming, Layout, Mixed, Rows

RowWise = Callable[[Rows], Rows]

ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


class Mixer(Protocol):
    def __call__(self, x: Rows, layout: Layout, incoming: Incoming, onto: Rows | None = None) -> Mixed: ...


class FeedForward(Protocol):
    def __call__(self, x: Rows, onto: Rows | None = None) -> Rows: ...


class RmsNorm:
    def __init__(self, config: Config, weights: Weights, width: int | None = None) -> None:
        self.ops = weights.ops
        self.weight = weights.vector("weight", width or config.size("hidden_size"))
        self.epsilon = config.get("rms_norm_eps", float, 1e-6)

    def __call__(self, x: Rows) -> Rows:
        return self.ops.rms_norm(x, self.weight, self.epsilon)


class GatedMlp:
    def __init__(self, config: Config, weights: Weights, bias: bool = False) -> None:
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        self.ops = weights.ops
        self.activation = config.choose("hidden_act", ACTIVATIONS, "silu")
        self.gate_proj = weights.matrix("gate_proj", inner, width, bias)
        self.up_proj = weights.matrix("up_proj", inner, width, bias)
        self.down_proj = weights.matrix("down_proj", width, inner, bias)

    def __call__(self, x: Rows, onto: Rows | None = None) -> Rows:
        hidden = self.ops.gated_linear(x, self.gate_proj, self.up_proj, self.activation)
        return self.ops.linear(hidden, self.down_proj, onto)


@dataclass(frozen=True)
class Block:
    mixer_norm: RowWise
    mixer: Mixer
    feed_norm: RowWise
    feed: FeedForward

    def __call__(self, x: Rows, layout: Layout, incoming: Incoming) -> Mixed:
        x, states = self.mixer(self.mixer_norm(x), layout, incoming, onto=x)
        return self.feed(self.feed_norm(x), onto=x), states


def standard_block(config: Config, layer: Weights, mixer: Mixer, feed: FeedForward) -> Block:
    return Block(
        RmsNorm(config, layer / "input_layernorm"), mixer, RmsNorm(config, layer / "post_attention_layernorm"), feed
    )
