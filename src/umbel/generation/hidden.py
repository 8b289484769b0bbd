"""The rows between a model's layers, for those who study them."""

from collections.abc import Sequence

from umbel.engine.engine import Engine
from umbel.engine.job import Branch, Job
from umbel.models.views import Tapped
from umbel.ops.interface import Floats
from umbel.support.arguments import whole_number
from umbel.tree.ids import NO_IDS, Ids


def hidden_rows(engine: Engine, paths: Sequence[Ids], layer: int) -> list[Floats]:
    """For each path, [tokens, width]. `layer` indexes transformers' `hidden_states`, whose last has the final norm."""
    decoder = engine.decoder
    depth = whole_number("layer", layer, -decoder.layer_count - 1, decoder.layer_count) % (decoder.layer_count + 1)
    # The cache keeps no rows, so the whole of each path is a branch.
    view = Tapped(decoder, [depth])
    jobs = [Job(NO_IDS, [Branch(path, reads=range(-len(path), 0))], view) for path in paths]
    rows = [outcome.branch_rows[0] for outcome in engine.run(jobs)]
    if depth < decoder.layer_count:
        return rows
    ops = decoder.ops
    with ops.inference():
        return [ops.to_numpy(decoder.final_norm(ops.from_numpy(path_rows))) for path_rows in rows]
