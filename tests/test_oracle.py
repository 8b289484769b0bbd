"""Agreement with the unmodified transformers model, run on each path separately."""

import json
import random

import numpy as np
import pytest
import torch

import umbel
from helpers import random_paths, tokens
from tiny import edit_config, write_model
from umbel.checks.oracle import Oracle
from umbel.tree.forest import Node, depth_first
from umbel.tree.ids import join
from umbel.tree.plan import plan_pass

SCALINGS = [
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048, "mscale": 0.7, "mscale_all_dim": 1},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 256,
    },
]


def assert_agrees(folder, paths, tolerance=1e-4, **options):
    oracle = Oracle(folder)
    expected = np.concatenate([oracle.separate([path]) for path in paths])
    assert expected.std() > 100 * min(tolerance, 1e-3)
    np.testing.assert_allclose(umbel.load(folder, **options).logits(paths), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("device", ["cpu", "torch"])
def test_every_family(family_folder, device):
    draw = random.Random(0)
    stems = [tokens(draw, length) for length in (1, 3, 63, 64, 65, 129)]
    paths = [stem + tokens(draw, length) for stem in stems for length in (1, 2, 70)]
    assert_agrees(family_folder, paths + random_paths(draw), device=device)


def test_bf16_is_near(folder):
    assert_agrees(folder, random_paths(random.Random(1)), 0.15, precision="bf16")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_sharded_weights_of_each_type(tmp_path, dtype):
    write_model(tmp_path, "qwen3", dtype, shard="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_agrees(tmp_path, random_paths(random.Random(2)))


@pytest.mark.parametrize("old_spelling", [False, True])
@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
def test_rope_scalings(own_folder, scaling, old_spelling):
    if old_spelling:
        config = json.loads((own_folder / "config.json").read_text())
        del config["rope_parameters"]
        old = {"type" if key == "rope_type" else key: value for key, value in scaling.items()}
        (own_folder / "config.json").write_text(json.dumps(config | {"rope_scaling": old, "rope_theta": 5e4}))
    else:
        edit_config(own_folder, rope_parameters=scaling | {"rope_theta": 5e4})
    assert_agrees(own_folder, [tokens(random.Random(3), 300)], 2e-4)


def test_gradients_through_the_same_model_file(folder):
    paths, root = random_paths(random.Random(4), 5), Node.root()
    ends = [root.grow(join(path)) for path in paths]
    nodes = list(depth_first([root]))
    plan, _ = plan_pass(nodes)
    decoder = umbel.load(folder, device="torch")._engine.decoder
    rows = decoder.embed(join(*(node.tokens for node in nodes)))
    rows, _ = decoder.run(range(len(decoder.blocks)), rows, plan, [None])
    last_rows = [plan.starts[nodes.index(end)] + len(end.tokens) - 1 for end in ends]
    decoder.logits(rows[last_rows]).log_softmax(-1)[:, 7].sum().backward()

    oracle = Oracle(folder).model
    sum(oracle(torch.tensor([path])).logits[0, -1].log_softmax(-1)[7] for path in paths).backward()
    for name, parameter in oracle.named_parameters():
        assert parameter.grad.abs().max() > 1e-4
        torch.testing.assert_close(decoder.ops.parameters[name].grad, parameter.grad, atol=1e-4, rtol=1e-3)
