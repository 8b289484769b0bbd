"""Looped depth, on an attention model with a window and on hybrids."""

import json
import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import umbel
from support.helpers import TORCH_DEVICE, body_for, computed, random_paths, request, same_bits, tokens
from support.pictures import noise
from support.serving import Server
from support.training import QUESTIONS
from umbel.decisions.answers import probabilities_of
from umbel.nn import LoopedModule
from umbel.training.evaluation.metrics import summary

pytestmark = pytest.mark.torch

BLOCK = (1, 2)
PATHS = [*random_paths(random.Random(0), 5, lengths=(1, 2, 17, 64)), [7]]
PATHS += [PATHS[0], [*PATHS[0], 9]]
HINTS = [tokens(random.Random(seed), 1 + seed % 3) for seed in range(len(PATHS))]
BOTH = pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])


def last_logits(results):
    return np.array([loops[-1].logits for loops in results])


def trained(folder, loops=3, block=BLOCK, **options):
    """With every added parameter moved off its start."""
    module = LoopedModule(umbel.load(folder, device=TORCH_DEVICE), loops, block=block, **options)
    torch.manual_seed(0)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if name.startswith("loop.") or ".lora_" in name:
                parameter += (0.5 if ".out." in name else 0.05) * torch.randn_like(parameter)
    return module


def hints_for(halting):
    return HINTS if halting in ("gru", "countdown") else None


def test_one_loop_is_the_plain_model_and_fast_is_dense(family_folder):
    model, last = umbel.load(family_folder), len(umbel.load(family_folder)._runtime.decoder.blocks)
    for block in (BLOCK, (0, last)):
        assert same_bits(last_logits(model.loop(PATHS, 1, block=block)), model.logits(PATHS))
        fast = last_logits(model.loop(PATHS, 3, block=block))
        assert same_bits(last_logits(model.loop(PATHS, 3, block=block, mode="dense")), fast)
        assert not np.allclose(fast, model.logits(PATHS), atol=1e-2)


@BOTH
def test_a_fresh_bridge_and_lora_change_no_bit(folder_of, family, tmp_path):
    base = umbel.load(folder_of(family))
    LoopedModule(umbel.load(folder_of(family), device=TORCH_DEVICE), 3, block=BLOCK).save(tmp_path / "out")
    fresh = umbel.load(tmp_path / "out")
    assert same_bits(last_logits(fresh.loop(PATHS, 1)), base.logits(PATHS))
    assert same_bits(last_logits(fresh.loop(PATHS)), last_logits(base.loop(PATHS, 3, block=BLOCK)))


@pytest.mark.parametrize("mode", ["fast", "full"])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_it_agrees_with_the_layers_of_transformers(folder_of, family, mode):
    oracle, path = transformers.AutoModelForCausalLM.from_pretrained(folder_of(family)), PATHS[2]
    layer = oracle.model.layers[1]

    def rms(x):
        return (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    def looped(first, *arguments, **keywords):
        rows = first
        for _ in range(3):
            output = type(layer).forward(layer, rows, *arguments, **keywords)
            bridged = output * rms(first) / rms(output)
            rows = bridged if mode == "full" else torch.cat([first[:, :-1], bridged[:, -1:]], 1)
        return output

    layer.forward = looped
    expected = oracle(torch.tensor([path]), use_cache=False).logits[0, -1].detach().cpu()
    found = umbel.load(folder_of(family)).loop(PATHS, 3, block=BLOCK, mode=mode)[2][-1].logits
    np.testing.assert_allclose(found, expected, atol=3e-4)


@BOTH
@pytest.mark.parametrize(
    ("trainable", "checkpointing"), [("lora", False), ("block", True), ("all", False), ("all", True)]
)
def test_fast_matches_dense_in_logits_and_all_gradients(folder_of, family, trainable, checkpointing):
    module = trained(
        folder_of(family), trainable=trainable, halting="mlp", classes=5, checkpointing=checkpointing
    ).train()
    labels, results = [[1, 2, -1]] * 4 + [[0, 3, 4]] * 4, []
    for mode in ("fast", "dense"):
        module.zero_grad()
        (found := module(PATHS, tokens=[5, 6, 7, 8, 9], mode=mode)).loss(labels).backward()
        gradients = {name: p.grad.cpu() for name, p in module.named_parameters() if p.grad is not None}
        assert gradients.keys() == {name for name, p in module.named_parameters() if p.requires_grad}
        results.append({"logits": found.logits.detach().cpu(), "stops": found.stops.detach().cpu()} | gradients)
    own = [name for name in results[0] if ".layers." in name]
    assert all(".layers.1." in name for name in own) == (trainable != "all")
    assert all("q_proj.lora" in name or "v_proj.lora" in name for name in own) == (trainable == "lora")
    for name, expected in results[1].items():
        np.testing.assert_allclose(results[0][name], expected, atol=3e-4 * expected.abs().max() + 1e-6, err_msg=name)


@BOTH
def test_a_last_loop_loss_reaches_every_loop_the_bridge_and_the_prefix(folder_of, family, monkeypatch):
    module = trained(folder_of(family), trainable="all").train()

    def prefix_gradient():
        module.zero_grad()
        found = module([[5, 6, 7, 8]], tokens=[9, 10], every_loop=False)
        for rows in found.working:
            rows.retain_grad()
        found.loss([[-1, -1, 0]]).backward()
        assert all(rows.grad.any() for rows in found.working) and module.loop.bridge.weight.grad.any()
        return module.model.embed_tokens.weight.grad[5]

    assert prefix_gradient().any()
    plain = module._decoder.run

    def detaching(layers, rows, plan, *rest):
        with torch.set_grad_enabled(not any(plan.keep)):
            return plain(layers, rows, plan, *rest)

    monkeypatch.setattr(module._decoder, "run", detaching)
    assert not prefix_gradient().any()


@BOTH
def test_prefix_rows_stay_the_same_across_loops(folder_of, family):
    module = trained(folder_of(family))
    fast, dense, full = (
        module(PATHS, mode=mode, hidden=True).hidden[2].detach().cpu() for mode in ("fast", "dense", "full")
    )
    assert fast.shape == (3, len(PATHS[2]), 40)
    assert same_bits(fast[0, :-1], fast[2, :-1]) and not same_bits(fast[0, -1], fast[2, -1])
    assert same_bits(dense[0, :-1], dense[2, :-1]) and not same_bits(full[0, :-1], full[2, :-1])
    np.testing.assert_allclose(fast, dense, atol=1e-4 * dense.abs().max())


@pytest.mark.parametrize("halting", ["mlp", "gru", "countdown"])
def test_stop_loss_and_task_loss_stay_apart_for_heads_that_count(folder, halting):
    module = trained(folder, trainable="all", halting=halting).train()
    for output, of_head in (("stops", True), ("logits", False)):
        module.zero_grad()
        getattr(module(PATHS, hints=hints_for(halting)), output).sum().backward()
        reached = {".halting." in name for name, p in module.named_parameters() if p.grad is not None and p.grad.any()}
        assert reached == ({True, False} if of_head and halting == "mlp" else {of_head})
    module.zero_grad()
    found = module(PATHS, hints=hints_for(halting))
    (1e3 * found.stops.sum() + found.logits.sum()).backward()
    module.clip_gradients()
    total = torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None]).square().sum()
    assert total.item() == pytest.approx(1 if halting == "mlp" else 2, rel=1e-3)


@BOTH
@pytest.mark.parametrize("halting", ["mlp", "gru", "countdown"])
def test_saved_and_reloaded_it_halts_in_a_batch_as_one_by_one(folder_of, family, halting, tmp_path):
    module, hints = trained(folder_of(family), 6, halting=halting, classes=3), hints_for(halting)
    module.save(tmp_path / "out")
    model, expected = umbel.load(tmp_path / "out"), module(PATHS, hints=hints, tokens=[3, 4, 5])
    whole = model.loop(PATHS, hints=hints, halt=False, every_loop=True, tokens=[3, 4, 5])
    for name, wanted in {
        "logits": expected.logits,
        "readout": expected.readout,
        "stop": expected.stops.sigmoid(),
    }.items():
        np.testing.assert_allclose(
            [[getattr(loop, name) for loop in own] for own in whole], wanted.detach().cpu(), atol=2e-3
        )
    np.testing.assert_allclose(
        [[loop.margin(1) for loop in own] for own in whole],
        expected.margins(torch.ones(8, 6).long()).detach().cpu(),
        atol=2e-3,
    )

    threshold = float(np.clip(np.median([own[1].stop for own in whole]), 1e-30, 1 - 1e-7))
    together = model.loop(PATHS, hints=hints, threshold=threshold, tokens=[3, 4, 5])
    assert len({len(own) for own in together}) > 1
    other = umbel.load(tmp_path / "out", threads=3, cache_bytes=0)
    for index, (own, every) in enumerate(zip(together, whole, strict=True)):
        (alone,) = other.loop([PATHS[index]], hints=hints and [hints[index]], threshold=threshold, tokens=[3, 4, 5])
        assert len(own) == len(alone) == next((loop.number for loop in every if loop.stop >= threshold), 6)
        assert same_bits(own[-1].logits, alone[-1].logits) and same_bits(own[-1].logits, every[len(own) - 1].logits)
        assert all(loop.logits is None for loop in own[:-1])


def test_halted_leaves_drop_out_and_the_coda_runs_only_where_it_is_read(model, monkeypatch):
    decoder, calls, seen = model._runtime.decoder, [], []
    paths = [[*range(3, 200), start, 5] for start in range(4)]
    assert computed(model, lambda: model.loop(paths, 4, block=BLOCK)) == 197 + 4
    plain = decoder.run
    monkeypatch.setattr(
        decoder,
        "run",
        lambda layers, rows, *rest: calls.append((layers.start, len(rows))) or plain(layers, rows, *rest),
    )
    model.loop(paths, 3, block=BLOCK)
    assert calls == [(0, 4), (1, 4), (1, 4), (1, 4), (2, 4)]
    calls.clear()
    found = model.loop(paths, 3, block=BLOCK, stop=lambda loop: loop.number > loop.path, watch=seen.append)
    assert [len(own) for own in found] == [1, 2, 3, 3]
    assert [rows for layer, rows in calls if layer == 1] == [4, 3, 2]
    assert [(loop.number, loop.path) for loop in seen][3:6] == [(1, 3), (2, 1), (2, 2)]
    assert same_bits(found[1][1].logits, model.loop(paths[1:2], 2, block=BLOCK)[0][1].logits)


def test_a_prompt_with_an_image_loops(vision_folder):
    model = umbel.load(vision_folder)
    paths = [[5, *model.encode(umbel.Image(noise(0, 90, 40))), 6], [5, 6]]
    assert same_bits(last_logits(model.loop(paths, 1, block=BLOCK)), model.logits(paths))
    assert same_bits(*(last_logits(model.loop(paths, 3, block=BLOCK, mode=mode)) for mode in ("fast", "dense")))


def test_refusals_come_before_any_work(folder, tmp_path):
    module, base = trained(folder, halting="countdown"), umbel.load(folder)
    module.save(tmp_path / "out")
    model, found = umbel.load(tmp_path / "out"), module([[5, 6]], tokens=[1, 2])
    for action, cause in [
        (lambda: base.loop([[5]], 2, block=(1, 1)), "the block must be"),
        (lambda: base.loop([[5]], 2, block=(2, 4)), "from 0 to 3"),
        (lambda: base.loop([[5]], 0), "loops must be"),
        (lambda: base.loop([[5]]), "loops must be"),
        (lambda: base.loop([[5, 384]], 2), "outside the vocabulary"),
        (lambda: base.loop([[5]], 2, tokens=[384]), "outside the vocabulary"),
        (lambda: base.loop([[5], []], 2), "empty"),
        (lambda: base.loop([[5]], 2, mode="slow"), "mode must be"),
        (lambda: base.loop([[5]], 2, threshold=0.5), "needs a halting head"),
        (lambda: base.loop([[5]], 2, hints=[[1]]), "hints are for"),
        (lambda: model.loop([[5]], hints=[[1]], threshold=1), "between 0 and 1"),
        (lambda: model.loop([[5]], hints=[[1]], threshold=0.5, stop=bool), "beside a stop rule"),
        (lambda: model.loop([[5]]), "needs hints"),
        (lambda: model.loop([[5]], block=(0, 1)), "was trained to loop"),
        (lambda: LoopedModule(umbel.load(tmp_path / "out", device=TORCH_DEVICE), 2), "adapted already"),
        (lambda: LoopedModule(umbel.Model(module._trainable.runtime), 2), "adapted already"),
        (lambda: LoopedModule(umbel.load(folder, device=TORCH_DEVICE), 2, halting="soon"), "halting must be"),
        (lambda: umbel.Model(module.train()._trainable.runtime).loop([[5, 6]], 2), "training mode"),
        (lambda: found.loss([[0, 1]]), r"\[1, 3\] \(paths, loops\)"),
        (lambda: found.loss([[0, 1, 2]]), "from -1 to 1"),
        (lambda: found.loss([[-1, -1, -1]]), "needs a label"),
    ]:
        with pytest.raises(umbel.InputError, match=cause):
            action()
    assert base.stats.computed_tokens == model.stats.computed_tokens == 0
    with torch.no_grad():
        module.loop.halting.gain.fill_(3e38)
    module.eval().save(tmp_path / "out")
    with pytest.raises(umbel.ModelError, match="stop probability is not finite"):
        umbel.load(tmp_path / "out").loop([[5]], hints=[[1, 2, 3]])


@pytest.mark.parametrize(("family", "flags"), [("llama", "--halting"), ("qwen3_5_text", "--supervise last")])
def test_train_writes_an_adapter_like_any_other(run, folder_of, monkeypatch, family, flags):
    held_out = []
    monkeypatch.setattr(
        "umbel.training.evaluation.metrics.summary",
        lambda found, *rest: held_out.extend(found) or summary(found, *rest),
    )
    assert (
        run(f"train --method lora --loops 3 --block 1 2 --epochs 2 --learning-rate 0.01 {flags}", folder_of(family))[0]
        == 0
    )
    model, body = umbel.load("out"), request("7 a parcel came late " * 99, questions=QUESTIONS)
    for each in held_out[:9]:
        assert probabilities_of(model.ask(each.example.state, QUESTIONS)[each.name]) == pytest.approx(
            each.probabilities, abs=2e-3
        )
    expected = body_for(model, body)
    assert {answer["x_loops"] for answer in expected["answers"].values()} <= ({1, 2, 3} if "halting" in flags else {3})
    assert computed(model, lambda: model.ask(**body)) < 200
    for name, question in QUESTIONS.items():
        assert umbel.load("out").ask(body["state"], {name: question})[name] == model.ask(**body)[name]
    assert json.loads(run("eval test.csv --questions q.json --adapter out --json")[1])["overall"]["n"] == 110
    with Server(folder_of(family), "--adapter", "out") as server:
        assert server.post(body).json() == expected


@pytest.mark.parametrize(
    "flags",
    [
        "--loops 2",
        "--method lora --halting",
        "--method lora --loops 0",
        "--method lora --loops 2 --readout head",
        "--method lora --loops 2 --block 2 9",
    ],
)
def test_train_refuses_bad_loop_flags(run, flags):
    assert run(f"train {flags}")[0] == 2
    assert not Path("out").exists()


def test_a_tiny_model_learns_to_chase_pointers_past_its_trained_depth(tmp_path):
    example = runpy.run_path(str(Path(__file__).parent.parents[1] / "examples/pointer_chasing.py"))
    example["main"](
        [
            "--out",
            str(tmp_path),
            "--letters",
            "ABCDE",
            "--depth",
            "2",
            "--tables",
            "10",
            "--starts",
            "5",
            "--steps",
            "160",
            "--tests",
            "40",
        ]
    )
    rows = json.loads((tmp_path / "results.json").read_text())["depths"]
    assert min(row["looped"] for row in rows) >= 0.9 > 0.6 > rows[-1]["control"]
    assert min(row["halting"] for row in rows[:2]) == 1
