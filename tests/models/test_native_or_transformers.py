"""Model types that have a native family, and yet must sometimes run through transformers."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers

import umbel
from support.helpers import random_paths, tokens
from support.skeletons import STORED, edit_config
from support.tiny import write_model
from umbel.checks.oracle import Oracle
from umbel.cli import main
from umbel.runtime.loader import Loader, LoadSettings

pytestmark = pytest.mark.torch

PATHS = random_paths(random.Random(0), 4)
QUESTIONS = {"late": umbel.Noul("Is it late?")}
SMALL_GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size_per_layer_input": 384,
}


def assert_agrees(model, folder, paths=PATHS):
    oracle = Oracle(folder)
    np.testing.assert_allclose(model.logits(paths), np.concatenate([oracle.separate([p]) for p in paths]), atol=2e-4)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("mistral", {"hidden_act": "relu"}, "relu"),
        ("gemma4_text", SMALL_GEMMA | {"num_kv_shared_layers": 2, "hidden_activation": "relu"}, "relu"),
    ],
)
def test_a_variant_that_the_family_refuses_runs_through_transformers(tmp_path, caplog, family, changes, cause):
    model = umbel.load(write_model(tmp_path, family, **changes))
    assert cause in caplog.text and "through transformers" in caplog.text
    assert_agrees(model, tmp_path)


def test_transformers_gets_ids_and_need_not_search_the_vocabulary_for_them(tmp_path, monkeypatch):
    changes = SMALL_GEMMA | {"hidden_size_per_layer_input": 8, "hidden_activation": "relu"}
    model = umbel.load(write_model(tmp_path, "gemma4_text", **changes))
    look_up = transformers.Gemma4TextModel.get_per_layer_inputs
    seen = []

    def recording(self, input_ids, *others):
        seen.append(input_ids)
        return look_up(self, input_ids, *others)

    monkeypatch.setattr(transformers.Gemma4TextModel, "get_per_layer_inputs", recording)
    model.logits([[5, 6, 7]])
    assert [ids.tolist() for ids in seen] == [[[5, 6, 7]]]


def test_longrope_is_exact_up_to_its_trained_length_and_refused_beyond(tmp_path):
    edit_config(write_model(tmp_path, "phi3"), original_max_position_embeddings=64)
    model = umbel.load(tmp_path)
    assert_agrees(model, tmp_path, [tokens(random.Random(1), 64)])
    with pytest.raises(umbel.ContextError, match="limit is 64"):
        model.logits([tokens(random.Random(1), 65)])


@pytest.mark.parametrize("family", ["mistral", "phi3"])
def test_heads_that_release_0_2_0_trained_through_transformers_keep_their_answers(folder_of, family, caplog):
    """phi3's manifest was edited to tap the last layer, whose rows transformers norms. 0.2.0 gave the answers."""
    adapter = STORED / "heads-through-transformers" / family
    stored = json.loads((adapter / "answers.json").read_text())
    model = umbel.load(folder_of(family), adapter=adapter)
    assert "without a native family" in caplog.text
    assert {text: model.ask(text, QUESTIONS)["late"].noul for text in stored} == pytest.approx(stored, abs=1e-4)


@pytest.mark.torch
def test_a_label_job_that_began_through_transformers_goes_on_there(folder_of, tmp_path, monkeypatch, capsys):
    """The fingerprint holds the versions of torch and transformers, so no stored journal can serve as it is."""
    monkeypatch.chdir(shutil.copytree(STORED / "journal-1", tmp_path / "job"))
    folder = folder_of("mistral")
    began = Loader(LoadSettings(through_transformers=True)).load(folder)
    journal = Path("csv.csv.partial")
    head, rows = journal.read_text().split("\n", 1)
    journal.write_text(json.dumps(json.loads(head) | {"model": began.fingerprint_in("0.2.0")}) + "\n" + rows)

    assert main(["label", "rows.csv", "--questions", "questions.json", "--out", "csv.csv", "--model", str(folder)]) == 0
    assert "4 answers came from an earlier version" in capsys.readouterr().err
