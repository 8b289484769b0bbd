"""A vision transformer. It is frozen, and takes one tile at a time, so no tile's bits depend on another."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

from umbel.errors import ModelError
from umbel.images.cutting import Cutter
from umbel.images.patches import CHANNELS, Patches
from umbel.models.vision.layers import VisionBlock
from umbel.ops.interface import Floats, Matrix, Ops, Rows, RowWise
from umbel.tree.pictures import ImageTile
from umbel.tree.plan import Plan
from umbel.weights.config import Config
from umbel.weights.scope import Weights


@dataclass(frozen=True, eq=False, kw_only=True)
class Tower:
    """All that a model needs to see: how it cuts an image, and the network that turns each tile into rows."""

    ops: Ops
    cutter: Cutter
    patches: Patches
    embedding: Matrix  # of a patch's pixels
    position_table: Matrix  # a square of position embeddings, row by row
    position_table_side: int
    blocks: Sequence[VisionBlock]
    merger: RowWise  # turns the patches of each cell into one row of the decoder's width
    deep_mergers: Mapping[int, RowWise] = field(default_factory=dict)  # DeepStack, by the block that each follows

    def __call__(self, tile: ImageTile) -> Floats:
        """Returns a row for each cell: its embedding, and beside it what each of the decoder's first layers adds."""
        ops = self.ops
        positions = self.patches.positions(tile)
        plan = Plan.of_one_run(positions)
        layout = ops.layout(plan)
        with ops.inference():
            pixels = ops.from_numpy(self.patches.values(tile))
            x = ops.linear(pixels, self.embedding, onto=self._position_embeddings(tile))
            deep_features = []
            for index, block in enumerate(self.blocks):
                x = block(x, layout)
                if index in self.deep_mergers:
                    deep_features.append(self.deep_mergers[index](x))
            return ops.to_numpy(ops.join(self.merger(x), *deep_features))

    def _position_embeddings(self, tile: ImageTile) -> Rows:
        """Returns a row for each patch, blended from the nearest entries of the table."""
        ops = self.ops
        corners = (
            ops.multiply(ops.embed(self.position_table, entries), ops.from_numpy(shares))
            for entries, shares in self.patches.blend(tile, self.position_table_side)
        )
        return reduce(ops.add, corners)


@dataclass(frozen=True)
class TowerFamily:
    """Where a kind of checkpoint keeps its tower, and how to build it."""

    prefixes: tuple[str, ...]  # of the tower's tensors
    build: Callable[[Config, Config, Weights], Tower]  # takes the model's config and its image processor's


def read_patches(processor: Config, side: int, merge: int, frames: int = 1) -> Patches:
    """Reads how an image processor scales and normalises pixels."""
    # These values are printed into the model's fingerprint, where 1 and 1.0 differ.
    mean = [0] * CHANNELS
    deviation = [1] * CHANNELS
    if processor.flag("do_normalize", True):
        mean = processor.get("image_mean", list, [0.5] * CHANNELS)
        deviation = processor.get("image_std", list, [0.5] * CHANNELS)
    are_numbers = all(isinstance(value, int | float) for value in mean + deviation)
    if not (len(mean) == len(deviation) == CHANNELS and are_numbers and all(deviation)):
        raise ModelError("preprocessor_config.json: image_mean and image_std must be three numbers each")
    factor = processor.get("rescale_factor", float, 1 / 255) if processor.flag("do_rescale", True) else 1
    return Patches(side=side, merge=merge, frames=frames, factor=factor, mean=tuple(mean), deviation=tuple(deviation))
