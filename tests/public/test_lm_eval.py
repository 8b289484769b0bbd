"""The back end for lm-evaluation-harness, against the harness's own transformers back end."""

import json
import random
import shlex
from functools import partial

import pytest
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import umbel
from support.helpers import SMALL, computed
from support.pages import ROOT, blocks
from support.skeletons import edit_config
from umbel.lm_eval import UmbelLM

pytestmark = pytest.mark.torch

SHOTS = "a parcel came today\nis it late: yes\n\n" * 6
PAIRS = [(f"{SHOTS}the text {number} is", end) for number in range(4) for end in (" late", " a parcel", " x y z")]
PAIRS += [("", "a parcel"), ("ends with a space ", "late"), ("<|im_start|>user\n", "late")]


def requests(kind, arguments):
    return [Instance(kind, {}, each, index) for index, each in enumerate(arguments)]


@pytest.fixture(scope="module")
def oracle(folder):
    return HFLM(str(folder), device="cpu", dtype="float32", batch_size=4)


def test_likelihoods_agree_with_transformers_and_do_not_depend_on_batch_or_order(model, oracle, monkeypatch):
    greedy = model.generate(SHOTS, max_tokens=1)[0].ids
    harness = UmbelLM(model)
    found = harness.loglikelihood(requests("loglikelihood", PAIRS))
    expected = oracle.loglikelihood(requests("loglikelihood", PAIRS))
    assert [flag for _, flag in found] == [flag for _, flag in expected]
    assert [score for score, _ in found] == pytest.approx([score for score, _ in expected], abs=1e-3)
    assert harness._loglikelihood_tokens([(("", ""), harness.tok_encode(SHOTS), greedy)])[0][1]

    monkeypatch.setattr("umbel.lm_eval.CONTEXTS_IN_A_RUN", 2)
    order = random.Random(0).sample(range(len(PAIRS)), len(PAIRS))
    assert harness.loglikelihood(requests("loglikelihood", [PAIRS[i] for i in order])) == [found[i] for i in order]
    assert [harness.loglikelihood(requests("loglikelihood", [pair]))[0] for pair in PAIRS] == found


def test_shared_examples_are_read_once(model):
    work = computed(model, lambda: UmbelLM(model).loglikelihood(requests("loglikelihood", PAIRS[:12])))
    assert work < 2 * len(model.encode(SHOTS))


def test_rolling_likelihoods_agree_also_beyond_the_context(own_folder):
    edit_config(own_folder, max_position_embeddings=48)
    texts = requests("loglikelihood_rolling", [("a parcel",), (SHOTS,)])
    expected = HFLM(str(own_folder), device="cpu", dtype="float32").loglikelihood_rolling(texts)
    harness = UmbelLM(str(own_folder))
    assert harness.loglikelihood_rolling(texts) == pytest.approx(expected, abs=5e-3)
    with pytest.raises(umbel.ContextError):
        harness.loglikelihood(requests("loglikelihood", PAIRS[:1]))


def test_generation_agrees_and_repeats_are_different_samples(model, oracle):
    harness = UmbelLM(model)
    greedy = [(context, {"until": ["e"], "max_gen_toks": 6}) for context, _ in PAIRS[::3] if context]
    found = harness.generate_until(requests("generate_until", greedy))
    assert found == oracle.generate_until(requests("generate_until", greedy)) and any(found)

    sampled = requests("generate_until", [("a", {"do_sample": True, "temperature": 2.0, "max_gen_toks": 6})] * 3)
    assert len(set(harness.generate_until(sampled))) == 3
    with pytest.raises(umbel.InputError, match="num_beams"):
        harness.generate_until(requests("generate_until", [("a", {"num_beams": 2})]))


def test_the_chat_template_is_that_of_transformers(model, oracle):
    chat = [{"role": "user", "content": "late?"}, {"role": "assistant", "content": "It"}]
    assert UmbelLM(model).apply_chat_template(chat[:1]) == oracle.apply_chat_template(chat[:1])
    assert UmbelLM(model).apply_chat_template(chat, False) == oracle.apply_chat_template(chat, False)


def test_the_harnesss_command_runs_the_example_task(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "data")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("lm_eval.tasks.TaskManager", partial(TaskManager, include_defaults=False))  # thousands of files
    (command,) = [line for line in "".join(blocks("research.md", "sh")).splitlines() if "umbel.lm_eval" in line]
    _, _, *words = shlex.split(command.replace(SMALL, str(folder)))
    monkeypatch.setattr("sys.argv", [*words, "--limit", "3", "--output_path", str(tmp_path / "out")])
    cli_evaluate()
    assert "tickets" in capsys.readouterr().out
    (results,) = (tmp_path / "out").rglob("results*.json")
    assert json.loads(results.read_text())["results"]["tickets"]["acc,none"] in (0, 1 / 3, 2 / 3, 1)
