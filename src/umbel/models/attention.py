"""Grouped-query attention."""

import math

from umbel.errors import ModelError
from umbel.models.blocks import RowWise
from umbel.models.config import Config
from umbel.models.weights import Weights
from umbel.ops.interface import Incoming, Layout, Mixed, Rope, Rows


def head_dim_of(config: Config) -> int:
    return config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))


def windows_of(config: Config, sliding: list[bool]) -> list[int]:
    """Each layer's window, 0 for none. `sliding` applies if the config lists no layer types."""
    kinds = {"full_attention": False, "sliding_attention": True}
    sliding = config.per_layer("layer_types", kinds, [list(kinds)[slides] for slides in sliding])
    return [config.size("sliding_window") if slides else 0 for slides in sliding]


class Attention:
    def __init__(
        self,
        config: Config,
        weights: Weights,
        rope: Rope | None,
        *,
        bias: bool = False,
        out_bias: bool | None = None,
        head_norms: tuple[RowWise, RowWise] | None = None,
        window: int = 0,
        scale: float | None = None,
    ) -> None:
        width, heads = config.size("hidden_size"), config.size("num_attention_heads")
        kv_heads = config.size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise ModelError(f"config.json: {heads} attention heads cannot share {kv_heads} key/value heads")
        self.ops, self.rope, self.head_norms, self.window = weights.ops, rope, head_norms, window
        self.heads, self.head_dim = heads, head_dim_of(config)
        self.scale = 1 / math.sqrt(self.head_dim) if scale is None else scale
        self.q_proj = weights.matrix("q_proj", heads * self.head_dim, width, bias)
        self.k_proj = weights.matrix("k_proj", kv_heads * self.head_dim, width, bias)
        self.v_proj = weights.matrix("v_proj", kv_heads * self.head_dim, width, bias)
        self.o_proj = weights.matrix("o_proj", width, heads * self.head_dim, bias if out_bias is None else out_bias)

    def __call__(self, x: Rows, layout: Layout, incoming: Incoming, onto: Rows | None = None) -> Mixed:
        ops = self.ops
        q, k, v = ops.linear(x, self.q_proj), ops.linear(x, self.k_proj), ops.linear(x, self.v_proj)
        if self.head_norms:
            q, k = self.head_norms[0](q), self.head_norms[1](k)
        if self.rope:
            q, k = ops.rope(q, layout, self.rope, self.head_dim), ops.rope(k, layout, self.rope, self.head_dim)
        mixed, states = ops.attention(q, k, v, layout, incoming, self.head_dim, self.scale, self.window)
        return ops.linear(mixed, self.o_proj, onto), states
