"""What holds for the family files, checked without torch."""

import gc
import weakref

import pytest

import umbel
from support.helpers import same_bits
from support.skeletons import TEXT_FAMILIES, VISION_FAMILIES
from umbel.models import FAMILIES
from umbel.models.loader import load_decoder
from umbel.ops.native import NativeOps
from umbel.weights.folder import Folder
from umbel.weights.patch import WeightPatch

# Word for word from docs/models.md of release 0.2.0. Never edit it.
EXAMPLE_OF_0_2_0 = """
from umbel.models import FAMILIES
from umbel.models.attention import Attention, head_dim_of
from umbel.models.blocks import RmsNorm, gated_mlp, standard_block
from umbel.models.decoder import Decoder
from umbel.models.rope import read_rope


def build(config, weights):
    rope = read_rope(config, head_dim_of(config))

    def block(index, layer):
        attention = Attention(config, layer / "self_attn", rope, bias=True, out_bias=False)
        return standard_block(config, layer, attention, gated_mlp(config, layer / "mlp"))

    return Decoder(config, weights, block, RmsNorm(config, weights / "model.norm"))


FAMILIES["biased_llama"] = build  # in the source, a line in models/__init__.py
"""


def test_the_example_family_of_release_0_2_0_still_works(folder_of, monkeypatch):
    expected = umbel.load(folder_of("qwen2")).logits([[3, 4]])
    exec(EXAMPLE_OF_0_2_0, {})
    monkeypatch.setitem(FAMILIES, "qwen2", FAMILIES.pop("biased_llama"))
    assert same_bits(umbel.load(folder_of("qwen2")).logits([[3, 4]]), expected)


@pytest.mark.parametrize("family", [*TEXT_FAMILIES, *VISION_FAMILIES])
def test_a_decoder_is_freed_without_the_cycle_collector(folder_of, family):
    """Every part that holds weights also holds its ops, so the ops go last."""
    folder = Folder(folder_of(family))
    ops = NativeOps()
    watched = weakref.ref(ops)
    gc.disable()
    try:
        loaded = load_decoder(folder, ops, watched, WeightPatch())
        del ops
        assert watched() is loaded.decoder.ops
        del loaded
        assert watched() is None
    finally:
        gc.enable()
