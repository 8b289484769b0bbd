"""A stack of blocks between an embedding table and a vocabulary head."""

from collections.abc import Callable, Sequence

from umbel.models.blocks import Block, RowWise
from umbel.models.config import Config
from umbel.models.weights import Weights
from umbel.ops.interface import Rows, State
from umbel.tree.ids import Ids
from umbel.tree.plan import Plan

States = tuple[State, ...]  # of one path, layer by layer


class Decoder:
    def __init__(
        self, config: Config, weights: Weights, make_block: Callable[[int, Weights], Block], norm: RowWise
    ) -> None:
        body = weights / "model"
        self.ops, self.norm = weights.ops, norm
        self.vocabulary, self.width = config.size("vocab_size"), config.size("hidden_size")
        self.context = config.size("max_position_embeddings")
        self.blocks = [make_block(i, body / "layers" / i) for i in range(config.size("num_hidden_layers"))]
        self.block_weights = sum(weights.sizes)
        self.table = self.head = body.matrix("embed_tokens", self.vocabulary, self.width)
        if not config.flag("tie_word_embeddings") or weights.shape("lm_head.weight"):
            self.head = weights.matrix("lm_head", self.vocabulary, self.width)
        weights.skip("*.rotary_emb.inv_freq")

    def embed(self, ids: Ids) -> Rows:
        return self.ops.embed(self.table, ids)

    def run(
        self, layers: range, rows: Rows, plan: Plan, incoming: Sequence[States | None]
    ) -> tuple[Rows, list[States]]:
        """The one primitive: rows through `layers`. Also returns each kept node's states in those layers."""
        layout = self.ops.layout(plan)
        by_layer = []
        for layer in layers:
            rows, states = self.blocks[layer](rows, layout, [path[layer] if path else None for path in incoming])
            by_layer.append(states)
        return rows, list(zip(*by_layer, strict=True))

    def logits(self, rows: Rows) -> Rows:
        """Takes rows as the last block leaves them."""
        return self.ops.linear(self.norm(rows), self.head)
