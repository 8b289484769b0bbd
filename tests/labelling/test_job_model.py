"""Which model and layout a job takes, and keeps."""

import json
import re
import shutil
from pathlib import Path

import pytest

import umbel
from support.helpers import computed
from support.label_jobs import QUESTIONS, interrupt, records, texts, write_input
from support.pictures import square
from support.skeletons import STORED
from umbel.cli import main
from umbel.decisions.questions import read_questions
from umbel.labelling.layouts import LayoutComparison, TableSample
from umbel.model import runtime_of

LONG_QUESTION = {"q": {"type": "noul", "instructions": "the text is " * 60}}
SHORT_TEXTS = [f"{number} came late" for number in range(20)]
LONG_TEXTS = [f"{number} {'a parcel came ' * 60}" for number in range(8)]


def unnamed(arguments):
    place = arguments.index("--model")
    return arguments[:place] + arguments[place + 2 :]


@pytest.fixture
def defaults(monkeypatch):
    """A function that makes two folders the default model and the former one."""

    def defaults(now, former):
        for module in ("umbel.labelling.job_model", "umbel.runtime.locating"):
            monkeypatch.setattr(f"{module}.DEFAULT_MODEL", str(now))
        monkeypatch.setattr("umbel.labelling.job_model.FORMER_DEFAULT_MODEL", str(former))

    return defaults


@pytest.mark.parametrize("layout", ["state-first", "question-first"])
@pytest.mark.parametrize(("questions", "rows"), [(LONG_QUESTION, SHORT_TEXTS), (QUESTIONS, LONG_TEXTS)])
def test_the_estimate_is_close_to_the_tokens_that_are_computed(folder, layout, questions, rows):
    model = umbel.load(folder, layout=layout)
    sample = TableSample(read_questions(questions), rows[:4], len(rows))
    estimate = LayoutComparison(runtime_of(model), sample).workloads[layout].tokens
    assert estimate == pytest.approx(computed(model, lambda: model.label(rows, questions)), rel=0.05)


@pytest.mark.parametrize(
    ("questions", "rows", "faster", "slower"),
    [
        (LONG_QUESTION, SHORT_TEXTS, "question-first", "state-first"),
        (QUESTIONS, LONG_TEXTS, "state-first", "question-first"),
    ],
)
def test_auto_takes_the_layout_that_is_otherwise_suggested(command, capsys, questions, rows, faster, slower):
    Path("q.json").write_text(json.dumps(questions))
    write_input(rows)
    assert main(command(f"--layout {slower} --limit 1")) == 0
    assert re.search(rf"--layout {faster} would be about [\d.]+ times as fast.*less accurate", capsys.readouterr().err)
    assert main(command(f"--layout {faster} --limit 1")) == 0
    said = capsys.readouterr().err
    assert "--layout" not in said and ": 1 row at" in said
    expected = records()
    assert main(command("--layout auto --limit 1")) == 0
    said = capsys.readouterr().err
    assert f"layout: {faster}, about" in said and ("less accurate" in said) == (faster == "question-first")
    assert records() == expected


def test_auto_keeps_the_layout_that_began_the_job(command, capsys):
    Path("q.json").write_text(json.dumps(LONG_QUESTION))
    write_input(SHORT_TEXTS[:6])
    assert main(command("--out whole.jsonl")) == 0
    interrupt(command(), 3)
    assert main(command("--layout auto")) == 0
    assert "layout: state-first, as the job began" in capsys.readouterr().err
    assert records() == records("whole.jsonl")


def test_auto_leaves_an_adapter_its_layout(command, capsys, folder_of):
    Path("q.json").write_text(json.dumps(LONG_QUESTION))
    flags = f"--layout auto --limit 1 --model {folder_of('qwen3_5_text')} --adapter {STORED}/read-outs/pointer"
    assert main(command(flags)) == 0
    assert "layout: state-first, which" in capsys.readouterr().err


def test_a_job_of_the_last_release_goes_on_with_the_former_default(tmp_path, monkeypatch, folder_of, defaults, capsys):
    monkeypatch.chdir(shutil.copytree(STORED / "journal-1", tmp_path / "job"))
    defaults(now=tmp_path / "never loaded", former=folder_of("llama"))
    job = ["label", "rows.csv", "--questions", "questions.json", "--out", "csv.csv"]
    shutil.copy("csv.csv.partial", "named.csv.partial")
    assert main([*job, "--out", "named.csv", "--model", str(folder_of("llama"))]) == 0
    interrupt(job, 6)  # which rewrites the journal in the newest format
    capsys.readouterr()
    assert main(job) == 0
    said = capsys.readouterr().err
    assert f"the default model was {folder_of('llama')}, so it goes on with that, in fp32" in said
    assert "going on after 6 of 8 rows" in said
    assert Path("csv.csv").read_bytes() == Path("named.csv").read_bytes()


def test_a_job_keeps_its_default_model_and_precision_until_it_restarts(command, folder, folder_of, defaults, capsys):
    defaults(now=folder, former="never loaded")
    assert main(command("--out int8.jsonl --precision int8")) == 0
    interrupt(unnamed(command()), 3)
    interrupt(unnamed(command()), 5)
    assert "default model was" not in capsys.readouterr().err
    defaults(now=folder_of("qwen2"), former="never loaded")
    assert main(unnamed(command())) == 0
    assert "goes on with that, in int8" in capsys.readouterr().err
    assert records() == records("int8.jsonl")
    interrupt(command(), 3)
    assert main(unnamed(command("--restart"))) == 0
    assert records() != records("int8.jsonl")


def test_a_picture_in_a_folder_does_not_switch_the_model_unannounced(command, folder_of, monkeypatch, capsys):
    seeing = folder_of("idefics3")
    monkeypatch.setattr("umbel.labelling.job_model.VISION_MODEL", str(seeing))
    Path("in").mkdir()
    Path("in/a.txt").write_text(texts(1)[0])
    Path("in/logo.png").write_bytes(square("red"))
    assert main(unnamed(command("", "in"))) == 0
    assert f"1 picture among 2 files (such as 'logo.png'), so {seeing} answers every row" in capsys.readouterr().err
    assert main(command("", "in")) == 3
    assert "answers every row" not in capsys.readouterr().err
