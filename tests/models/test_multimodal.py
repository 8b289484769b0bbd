"""Checkpoints with a tower: the text model of Gemma's and Mistral's, SmolVLM2, and LoRAs that also cover the tower."""

import copy
import json
import random

import numpy as np
import peft
import pytest
import torch
import transformers

import umbel
from support.helpers import TORCH_DEVICE, random_paths
from support.pictures import noise, path_of
from support.tiny import CONFIGS, save
from support.tiny_vision import oracle_logits, write_vision_model
from umbel.checks.oracle import Oracle
from umbel.nn import TreeModule

pytestmark = pytest.mark.torch

PATHS = random_paths(random.Random(0), 4)
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 12}
GEMMAS = {
    "gemma3": {
        "text_config": CONFIGS["gemma3_text"],
        "vision_config": TOWER | {"image_size": 16},
        "mm_tokens_per_image": 4,
    },
    "gemma4": {
        "text_config": CONFIGS["gemma4_text"] | EXPERTS | {"use_bidirectional_attention": "vision"},
        "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    },
}


def write_gemma(folder, family, **text_changes):
    torch.manual_seed(0)
    settings = copy.deepcopy(GEMMAS[family])
    settings["text_config"] |= text_changes
    config = transformers.AutoConfig.for_model(family, **settings)
    return save(transformers.AutoModelForImageTextToText.from_config(config), folder)


def oracle_of(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder)


def logits_of(oracle):
    with torch.no_grad():
        return np.array([oracle(input_ids=torch.tensor([path])).logits[0, -1].numpy() for path in PATHS])


def write_lora(base, folder, targets="all-linear"):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=targets, init_lora_weights=False)
    tuned = peft.get_peft_model(oracle_of(base), config).eval()
    tuned.save_pretrained(folder)
    return tuned


@pytest.mark.parametrize("device", ["cpu", TORCH_DEVICE])
@pytest.mark.parametrize("family", GEMMAS)
def test_gemmas_text_runs_natively_and_its_images_are_refused(tmp_path, family, device, caplog):
    model = umbel.load(write_gemma(tmp_path, family), device=device)
    assert "through transformers" not in caplog.text
    np.testing.assert_allclose(model.logits(PATHS), logits_of(oracle_of(tmp_path)), atol=2e-4)
    with pytest.raises(umbel.InputError, match="images are not supported"):
        model.ask(["look", umbel.Image(noise(0, 20, 20))], {"dark": umbel.Noul("Is it dark?")})


def test_gemma3_under_either_set_of_names_and_with_defaults_left_out(tmp_path):
    folder = write_gemma(tmp_path / "published", "gemma3", num_attention_heads=8, num_key_value_heads=4)
    config = json.loads((folder / "config.json").read_text())
    for key in ("num_attention_heads", "num_key_value_heads", "tie_word_embeddings"):
        del config["text_config"][key]
    del config["tie_word_embeddings"]
    (folder / "config.json").write_text(json.dumps(config))
    oracle = oracle_of(folder)
    oracle.save_pretrained(tmp_path / "renamed", save_original_format=False)
    for name, stored in [("published", b'"language_model.model.norm'), ("renamed", b'"model.language_model.norm')]:
        assert stored in (tmp_path / name / "model.safetensors").read_bytes()
        np.testing.assert_allclose(umbel.load(tmp_path / name).logits(PATHS), logits_of(oracle), atol=2e-4)


@pytest.mark.parametrize("family", GEMMAS)
def test_a_lora_on_all_of_a_gemma_changes_its_text_model(tmp_path, family):
    base = write_gemma(tmp_path / "base", family, enable_moe_block=False)
    expected = logits_of(write_lora(base, tmp_path / "lora"))
    np.testing.assert_allclose(umbel.load(tmp_path / "lora").logits(PATHS), expected, atol=2e-4)
    assert np.abs(umbel.load(base).logits(PATHS) - expected).max() > 0.1


@pytest.mark.parametrize("family", GEMMAS)
def test_peft_loads_our_lora_of_a_gemma(tmp_path, family):
    base = write_gemma(tmp_path / "base", family)
    module = TreeModule(umbel.load(base, device=TORCH_DEVICE))
    module.add_lora(2, 2)
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    module.save(tmp_path / "lora")
    expected = logits_of(peft.PeftModel.from_pretrained(oracle_of(base), tmp_path / "lora"))
    np.testing.assert_allclose(umbel.load(tmp_path / "lora").logits(PATHS), expected, atol=2e-4)


@pytest.mark.parametrize(("text_model", "context"), [("mistral", 8192), ("ministral3", 256)])
def test_the_text_model_of_mistral3(tmp_path, text_model, context):
    text = CONFIGS["mistral"] | {"model_type": text_model, "sliding_window": None}
    if text_model == "ministral3":
        yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": context}
        text["rope_parameters"] = yarn | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
    config = transformers.AutoConfig.for_model(
        "mistral3",
        text_config=text,
        vision_config=TOWER | {"image_size": 16, "head_dim": 8},
        tie_word_embeddings=text_model == "ministral3",
    )
    torch.manual_seed(0)
    base = save(transformers.AutoModelForImageTextToText.from_config(config), tmp_path / "base")
    model = umbel.load(base)
    oracle = Oracle(base)
    np.testing.assert_allclose(model.logits(PATHS), [oracle.separate([path])[0] for path in PATHS], atol=2e-4)
    with pytest.raises(umbel.ContextError):
        model.logits([[5] * (context + 1)])
    expected = logits_of(write_lora(base, tmp_path / "lora"))
    np.testing.assert_allclose(umbel.load(tmp_path / "lora").logits(PATHS), expected, atol=2e-4)


def assert_agrees_on_pictures(model, oracle):
    pictures = [noise(0, 150, 50), noise(1, 37, 90)]
    path = path_of(model, [[5, 6], pictures[0], [7], pictures[1], [9]])
    with torch.no_grad():
        np.testing.assert_allclose(model.logits([path])[0], oracle_logits(oracle, path, pictures), atol=2e-4)


def test_smolvlm(tmp_path):
    write_vision_model(tmp_path, "smolvlm")
    assert_agrees_on_pictures(umbel.load(tmp_path, detail="high"), oracle_of(tmp_path))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "idefics3"])
def test_a_lora_on_every_linear_module_changes_the_tower_too(folder_of, family, tmp_path):
    tuned = write_lora(folder_of(family), tmp_path)
    assert_agrees_on_pictures(umbel.load(tmp_path, detail="high"), tuned)
