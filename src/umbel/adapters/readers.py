"""The readers that an adapter's read-out calls for."""

from collections.abc import Sequence

import numpy as np

from umbel.adapters.adapter import Adapter
from umbel.decisions.labels import LabelReader
from umbel.decisions.prompts import Prompts
from umbel.decisions.questions import option_keys
from umbel.decisions.readers import Head, HeadReader, PointingReader, Reader
from umbel.engine.engine import Engine
from umbel.errors import ModelError
from umbel.models.scorers import Scorer
from umbel.models.views import Pooled
from umbel.ops.interface import Floats


def head_tensors(centre: Floats, heads: Sequence[Head]) -> dict[str, Floats]:
    tensors = {"centre": centre}
    for number, head in enumerate(heads):
        tensors |= {f"heads.{number}.weight": head.weight, f"heads.{number}.bias": head.bias}
    return tensors


def _head_reader(adapter: Adapter, engine: Engine, prompts: Prompts) -> HeadReader:
    def take(name: str, *shape: int) -> Floats:
        if name not in adapter.tensors or adapter.tensors[name].shape != shape:
            raise ModelError(f"{adapter.name} is damaged: its read-out needs a tensor {name} of shape {shape}")
        return adapter.tensors[name].astype(np.float32)

    if not adapter.taps or not all(0 <= tap <= len(engine.decoder.blocks) for tap in adapter.taps):
        raise ModelError(f"{adapter.name} is damaged: its base has no layers {list(adapter.taps)}")
    pooled, heads = Pooled(engine.decoder, adapter.taps, len(prompts.opening)), []
    for number, question in enumerate(adapter.questions.values()):
        count = len(option_keys(question))
        heads.append(
            Head(question, take(f"heads.{number}.weight", count, pooled.features), take(f"heads.{number}.bias", count))
        )
    return HeadReader(engine.view(pooled), take("centre", pooled.features), heads)


def readers_for(adapter: Adapter, engine: Engine, prompts: Prompts, scorer: Scorer | None) -> list[Reader]:
    if scorer:
        return [PointingReader(adapter.readout, engine, prompts, scorer, boxes="box" in adapter.temperatures)]
    heads = [_head_reader(adapter, engine, prompts)] if adapter.readout == "head" else []
    return [*heads, LabelReader(engine, prompts, trained=adapter.readout == "labels")]
