"""Pictures in the tree: agreement with transformers, the same bits, and the caches."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch
import transformers

import umbel
from support.helpers import INSTRUCTION_SETS, TORCH_DEVICE, alone, computed, same_bits, tokens
from support.pictures import SMOLVLM, noise, path_of, square
from support.tiny_vision import oracle_logits
from umbel import Choice, Image, Noul, Score
from umbel.checks.prompting import check_prompting
from umbel.checks.verify import verify
from umbel.nn import TreeModule

pytestmark = pytest.mark.torch

WIDE, TALL, SMALL = noise(0, 150, 50), noise(1, 37, 90), noise(2, 9, 7)
LAYOUTS = [
    [[5, 6], WIDE, [7, 8]],
    [[5, 6], WIDE, [7, 8], TALL, [9]],
    [[5, 6], WIDE, [7, 8], SMALL, WIDE],
    [TALL, [9] * 70],
]
COLOUR = {"colour": Choice("Which colour?", ["red", "blue"]), "dark": Noul("Is it dark?")}


def pictures_in(layout):
    return [part for part in layout if not isinstance(part, list)]


@pytest.mark.parametrize("device", ["cpu", TORCH_DEVICE])
def test_wide_tall_several_and_in_a_branch_agree_with_transformers(vision_folder, device):
    model = umbel.load(vision_folder, detail="high", device=device)
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(vision_folder)
    paths = [path_of(model, layout) for layout in LAYOUTS]
    with torch.no_grad():
        expected = [
            oracle_logits(oracle, path, pictures_in(layout)) for path, layout in zip(paths, LAYOUTS, strict=True)
        ]
    np.testing.assert_allclose(model.logits(paths), torch.stack(expected), atol=2e-4)


@pytest.mark.parametrize(
    ("detail", "processing"), [("low", {"do_image_splitting": False}), ("medium", {"size": {"longest_edge": 96}})]
)
def test_each_detail_is_a_setting_of_the_processor(folder_of, detail, processing):
    model = umbel.load(folder := folder_of("idefics3"), detail=detail)
    oracle, path = transformers.AutoModelForImageTextToText.from_pretrained(folder), path_of(model, LAYOUTS[1])
    with torch.no_grad():
        np.testing.assert_allclose(
            model.logits([path])[0], oracle_logits(oracle, path, [WIDE, TALL], **processing), atol=2e-4
        )
    assert model.fingerprint != umbel.load(folder, detail="high").fingerprint


def test_gradients_through_pictures_agree_with_transformers(vision_folder):
    model = umbel.load(vision_folder, detail="high", device=TORCH_DEVICE)
    module, oracle = (
        TreeModule(model, checkpointing=True).train(),
        transformers.AutoModelForImageTextToText.from_pretrained(vision_folder),
    )
    paths = [path_of(model, layout) for layout in LAYOUTS[:2]]
    module(paths).square().sum().backward()
    for path, layout in zip(paths, LAYOUTS, strict=False):
        oracle_logits(oracle, path, pictures_in(layout)).square().sum().backward()
    expected = dict(oracle.named_parameters())
    for name, parameter in module.named_parameters():
        assert "vis" not in name
        wanted = expected[name].grad.flatten()
        np.testing.assert_allclose(
            parameter.grad.cpu().flatten(), wanted, atol=1e-3 * wanted.abs().max() + 1e-5, err_msg=name
        )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_same_bits_in_any_company_and_wherever_a_picture_is_cut(vision_folder, precision):
    model, draw = umbel.load(vision_folder, detail="medium", precision=precision), random.Random(0)
    paths = [path_of(model, layout) + tokens(draw, 2, 380) for layout in LAYOUTS] + [tokens(draw, 30, 380)]
    expected = alone(model, paths)
    assert same_bits(model.logits(paths[::-1] + paths)[len(paths) :], expected)
    assert same_bits(model.logits(paths), expected)
    for cut in range(1, len(paths[1]), 5):
        assert same_bits(model.logits([paths[1][cut:]], model.read(paths[1][:cut]))[0], expected[1])
    other = umbel.load(vision_folder, detail="medium", precision=precision, threads=3, cache_bytes=0)
    other._runtime.decoder.ops.rows_per_pass = 7
    assert same_bits(other.logits(paths), expected)
    assert other.stats.image_misses == len({token.tile for path in paths for token in path if token < 0})


@pytest.mark.parametrize("name", INSTRUCTION_SETS[1:])
def test_the_same_bits_on_each_instruction_set(folder_of, monkeypatch, name):
    model = umbel.load(folder := folder_of("qwen3_vl"))
    monkeypatch.setenv("UMBEL_ISA", name)
    paths = [path_of(model, LAYOUTS[1])]
    assert same_bits(umbel.load(folder).logits(paths), model.logits(paths))


def test_verify_covers_images(vision_folder):
    def load(**settings):
        return umbel.load(vision_folder, **settings)._runtime

    checks = list(verify(load(), load, 0))
    assert {check.status for check in checks} == {"ok"}
    assert [check.detail for check in checks if "image" in check.claim] == ["same bits"] * 4


def test_equal_sizes_are_not_equal_images(vision_folder):
    model, cold = umbel.load(vision_folder), umbel.load(vision_folder, cache_bytes=0)
    red, blue = (cold.ask(Image(square(colour)), COLOUR) for colour in ("red", "blue"))
    assert red != blue
    assert [model.ask(Image(square(colour)), COLOUR) for colour in ("red", "blue", "red")] == [red, blue, red]


def test_a_prefix_hit_does_no_image_work_and_costs_only_the_questions(vision_folder, monkeypatch):
    model, file = umbel.load(vision_folder), square("green")
    first, before = model.ask(Image(file), {"q": Noul("Is it dark?")}), model.stats
    monkeypatch.delattr("umbel.images.decoding.decode")
    questions = first.input_tokens - len(model._runtime.prompts.stem(Image(file)))
    assert computed(model, lambda: model.ask(Image(file), {"q": Noul("Is it dark?")})) == questions
    assert (model.stats.image_hits, model.stats.image_misses) == (before.image_hits, before.image_misses)


def test_features_serve_another_prefix_and_stay_within_their_budget(folder_of):
    folder, red, blue = folder_of("qwen3_vl"), Image(square("red")), Image(square("blue"))
    model = umbel.load(folder)
    model.ask(["one", red], COLOUR)
    size = model.stats.image_bytes
    model.ask(["two", red, red], COLOUR)
    assert (model.stats.image_misses, model.stats.image_hits, model.stats.image_bytes) == (1, 1, size)
    assert size == 4 * 3 * 40 * sum(token < 0 for token in model.encode(red))
    model.clear_cache()
    assert model.stats.image_bytes == 0
    for budget, misses in ((size - 1, 4), (size, 3), (2 * size, 2)):
        model = umbel.load(folder, image_cache_bytes=budget)
        for number, image in enumerate([red, red, blue, red]):
            model.ask([number, image], COLOUR)
        assert (model.stats.image_misses, model.stats.image_bytes) == (misses, budget // size * size)


def test_the_cache_keeps_no_image_alive(folder_of):
    model, image = umbel.load(folder_of("qwen3_vl")), Image(WIDE)
    pixels = weakref.ref(image._content)
    model.ask(image, COLOUR)
    model.ask([Image(TALL), Image(SMALL)], COLOUR)
    del image
    gc.collect()
    assert pixels() is None


def test_questions_and_options_hold_images_and_crops(vision_folder):
    model, whole = umbel.load(vision_folder), Image(WIDE)

    def questions(crop):
        part = Image(WIDE, crop)
        return {
            "noul": Noul(["Is this a part of it?", part]),
            "choice": Choice("Which?", {"a": part, "b": Image(TALL)}),
            "score": Score("How near?", [Image(TALL), {"like": part}]),
        }

    left, right = (model.ask(whole, questions(crop)) for crop in [(0, 0, 0.5, 1), (0.5, 0, 1, 1)])
    assert all(left[name] != right[name] for name in left)
    cut_first = Image(WIDE.crop((0, 0, 75, 50)))
    assert umbel.load(vision_folder).ask(whole, {"q": Noul(["Is this a part of it?", cut_first])})["q"] == left["noul"]


def test_text_that_spells_an_image_stays_text(folder_of):
    model, image = umbel.load(folder_of("idefics3")), Image(WIDE)
    stem = model._runtime.prompts.stem(f"{image!r} <global-img>")
    assert stem.min() >= 0
    assert model._runtime.encoder.tokenizer.markup("<global-img>")[0] not in stem


def test_a_session_sees_a_swapped_image_as_an_edit(vision_folder):
    model, cold, notes = umbel.load(vision_folder), umbel.load(vision_folder, cache_bytes=0), "a parcel came " * 150
    session = model.session(audit=True)
    for image in (Image(WIDE), Image(TALL)):
        session.update({"notes": notes, "photo": image})
        assert session.ask(COLOUR) == cold.ask({"notes": notes, "photo": image}, COLOUR)
    assert session.stats.refreshes == 1
    assert session.stats.reused_tokens >= 256
    session.append(" and ")
    assert same_bits(session.append(Image(SMALL)), cold.logits([session.ids])[0])
    with pytest.raises(umbel.InputError, match="edit all of it or none"):
        session.shorten(len(session.text) - 1)
    assert len(model.generate(session.prefix, max_tokens=2, temperature=1)[0].ids) == 2


@pytest.mark.parametrize("readout", ["qk-mean", "qk-layers"])
def test_pointing_and_region_replay_from_a_cached_prefix(vision_folder, readout):
    model, image = umbel.load(vision_folder, detail="high"), Image(WIDE)
    stem = [5, *model.encode(image), 6]
    cells = [index for index, token in enumerate(stem) if token < 0]
    replay = model.encode(image, region=(0.4, 0, 0.6, 0.5))
    path = [*stem, *replay, 7]
    rounds = [
        (len(stem) - 1, cells),
        (len(path) - 1, cells[:3] + [len(stem) + i for i, t in enumerate(replay) if t < 0]),
    ]
    cold, encoded = model.decide(path, rounds, readout=readout), model.stats.image_misses
    assert encoded == len({token.tile for token in stem if token < 0})
    assert 0 < sum(token < 0 for token in replay) < len(cells) / 2
    assert computed(model, lambda: model.decide(path, rounds, readout=readout)) == len(path) - len(stem)
    assert model.decide(path, rounds, readout=readout) == cold
    trained = TreeModule(umbel.load(vision_folder, detail="high", device=TORCH_DEVICE)).decide(
        [path], [rounds], readout=readout
    )
    for logits, probabilities in zip(trained[0], cold, strict=True):
        np.testing.assert_allclose(logits.softmax(0).detach().cpu(), probabilities, atol=1e-4)


def test_refusals(folder_of, model):
    qwen, tiles, image = *(umbel.load(folder_of(family)) for family in ("qwen3_vl", "idefics3")), Image(WIDE)
    for action, cause in [
        (lambda: model.ask(image, COLOUR), "reads text only"),
        (lambda: model.ask("text", {"q": Noul(image)}), "reads text only"),
        (lambda: tiles.logits([qwen.encode(image)]), "another kind of model"),
        (lambda: qwen.logits([[int(token) for token in qwen.encode(image)]]), "outside the vocabulary"),
        (lambda: qwen.ask(image, {"q": umbel.Box("the cat")}), "'q': a 'box' question .* pointing read-out"),
        (lambda: qwen.ask([image] * 1000, COLOUR), "the limit is 8,192"),
        (lambda: umbel.load(folder_of("qwen3_vl"), detail="max"), "detail must be"),
    ]:
        with pytest.raises(umbel.InputError, match=cause):
            action()


@pytest.mark.hub
@pytest.mark.slow
def test_smolvlm_agrees_with_its_processor_and_sees_colours():
    model, processor = umbel.load(SMOLVLM), transformers.AutoProcessor.from_pretrained(SMOLVLM)
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    for detail, splits in (("high", True), ("low", False)):
        inputs = processor(text="<image>", images=[WIDE], do_image_splitting=splits, return_tensors="pt")
        model._runtime.encoder.detail = detail
        path = model.encode(Image(WIDE))
        assert [oracle.config.image_token_id if token < 0 else token for token in path] == inputs["input_ids"][
            0
        ].tolist()
    with torch.no_grad():
        np.testing.assert_allclose(model.logits([path])[0], oracle(**inputs).logits[0, -1], atol=2e-3)
    for colour in ("red", "blue"):
        assert model.ask(Image(square(colour)), COLOUR)["colour"].choice == colour
    assert [check.status for check in check_prompting(model._runtime)] == ["ok", "ok"]  # its replies begin with a space
