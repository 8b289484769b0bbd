"""Label jobs that release 0.2.0 left half done (journal format 1)."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from support.skeletons import STORED
from umbel.cli import main

# The name of each stored job: its table, its model's family, and its other flags.
JOBS = {
    **{ending: (f"rows.{ending}", "llama", []) for ending in ("csv", "xlsx", "parquet", "jsonl")},
    "adapter": ("rows.csv", "qwen3_5_text", ["--adapter", STORED / "read-outs" / "pointer"]),
    "idefics3": ("rows.csv", "idefics3", []),
    "qwen3_vl": ("rows.csv", "qwen3_vl", ["--layout", "question-first", "--windows"]),
}
KEPT = 0.125  # a confidence that no model gives again


@pytest.fixture
def go_on(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "journal-1", tmp_path / "job"))

    def go_on(name, model):
        table, _, flags = JOBS[name]
        arguments = ["label", table, "--questions", "questions.json", "--out", f"{name}.csv", "--model", model, *flags]
        return main([str(argument) for argument in arguments])

    return go_on


@pytest.mark.parametrize("name", JOBS)
def test_a_job_goes_on_keeps_its_answers_and_says_whose_they_are(go_on, name, folder_of, capsys):
    journal = Path(f"{name}.csv.partial")
    head, *entries = map(json.loads, journal.read_text().splitlines())
    for cells, *_ in entries:
        cells[1] = KEPT
    journal.write_text("".join(f"{json.dumps(line)}\n" for line in (head, *entries)))

    assert go_on(name, folder_of(JOBS[name][1])) == 0
    assert "4 answers came from an earlier version, Umbel 0.2.0" in capsys.readouterr().err
    rows = csv.DictReader(Path(f"{name}.csv").read_text("utf-8-sig").splitlines())
    assert [float(row["late_confidence"]) == KEPT for row in rows] == [True] * 4 + [False] * 4


def test_a_job_does_not_go_on_with_another_model(go_on, folder_of, capsys):
    before = Path("csv.csv.partial").read_bytes()
    assert go_on("csv", folder_of("qwen2")) == 2
    assert "model differed" in capsys.readouterr().err
    assert Path("csv.csv.partial").read_bytes() == before
