"""A decoder that stops early, and whose rows are those of chosen layers, side by side."""

from collections.abc import Sequence

from umbel.models.decoder import Decoder, States, Watch
from umbel.ops.interface import Rows
from umbel.tree.ids import Ids
from umbel.tree.plan import Plan, Seen


class Tapped(Decoder):
    """`taps` count the layers before each tap, so 0 is the embedding. It shares the decoder's weights."""

    def __init__(self, decoder: Decoder, taps: Sequence[int]) -> None:
        vars(self).update(vars(decoder))
        self._whole = decoder
        self.taps, self.blocks = tuple(taps), decoder.blocks[: max(1, *taps)]
        self.recurrent_layers = [layer for layer in decoder.recurrent_layers if layer < len(self.blocks)]
        self.has_family = decoder.has_family
        self.view_name = f"taps {self.taps}"

    def embed(self, ids: Ids, seen: Seen | None = None) -> Rows:
        return self._whole.embed(ids, seen)

    def run(
        self, layers: range, rows: Rows, plan: Plan, incoming: Sequence[States | None], watch: Watch | None = None
    ) -> tuple[Rows, list[States]]:
        tapped = {0: rows}

        def tap(layer: int, output: Rows) -> None:
            if layer + 1 in self.taps:
                tapped[layer + 1] = output

        _, states = self._whole.run(layers, rows, plan, incoming, tap)
        return self.ops.join(*(tapped[tap] for tap in self.taps)), states


class Pooled(Tapped):
    """Each row pools the tapped rows of its path from depth `first` on. The pool is one more recurrent state."""

    pointable = False

    def __init__(self, decoder: Decoder, taps: Sequence[int], first: int) -> None:
        super().__init__(decoder, taps)
        self.first, self.features = first, 2 * len(taps) * self.width
        self.recurrent_layers.append(-1)
        self.view_name += f" pooled from {first}"

    def run(
        self, layers: range, rows: Rows, plan: Plan, incoming: Sequence[States | None], watch: Watch | None = None
    ) -> tuple[Rows, list[States]]:
        rows, states = super().run(layers, rows, plan, incoming)
        # A few tokens have rows hundreds of times longer than the rest, and would drown them.
        rows = self.ops.l2_norm(rows, self.width, 1e-12, 1)
        rows, pools = self.ops.pool(
            rows, self.first, self.ops.layout(plan), [path[-1] if path else None for path in incoming]
        )
        return rows, [(*own, pool) for own, pool in zip(states, pools, strict=True)]
