"""`umbel ask` answers about a file as it does about the text that the file shows."""

import io
import json
import sys
from pathlib import Path

import pytest

from support.documents import docx, paragraph, run
from umbel.cli import main

RUSSIAN = "Посылка пришла поздно."


@pytest.fixture
def ask(folder_of, capsys, tmp_path, monkeypatch):
    """Runs the command, and returns its answers and what it wrote on stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        assert main(["ask", *arguments, "--json", "--model", str(folder_of("llama"))]) == status
        output = capsys.readouterr()
        return json.loads(output.out)["answers"] if status == 0 else None, output.err

    return run_command


def test_each_note_is_a_line_on_stderr(ask):
    Path("a.docx").write_bytes(docx(paragraph("Paid", run("x", "<w:vanish/>"), run("y", "<w:strike/>"))))
    answers, errors = ask("--file", "a.docx", "--noul", "Late?")
    assert answers == ask("--state", "Paid", "--noul", "Late?")[0]
    assert "umbel: a.docx: hidden text was left out\numbel: a.docx: struck-through text was left out\n" in errors


@pytest.mark.parametrize("source", [["--file", "a.txt"], ["--file", "-"], []])
@pytest.mark.parametrize(("encoding", "flags"), [("cp1251", []), ("cp855", ["--encoding", "cp855"])])
def test_an_encoding_is_named_or_detected_with_a_note(ask, monkeypatch, source, encoding, flags):
    Path("a.txt").write_bytes(RUSSIAN.encode(encoding))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(RUSSIAN.encode(encoding))))
    answers, errors = ask(*source, *flags, "--noul", "Late?")
    assert answers == ask("--state", RUSSIAN, "--noul", "Late?")[0]
    assert ("read as cp1251" in errors) == (not flags)


def test_a_json_file_is_still_parsed(ask):
    Path("a.json").write_text('{"paid":\n\n true}')
    Path("request.json").write_text('{"state": {"paid": true}}')
    assert ask("--file", "a.json", "--noul", "Late?")[0] == ask("request.json", "--noul", "Late?")[0]


def test_a_questions_file_adds_to_the_flags(ask):
    Path("q.yaml").write_text("late: Late?")
    answers, _ = ask("--state", "Paid", "--questions", "q.yaml", "--noul", "lost=Lost?")
    assert answers == ask("--state", "Paid", "--noul", "late=Late?", "--noul", "lost=Lost?")[0]
    _, errors = ask("--state", "Paid", "--questions", "q.yaml", "--noul", "late=Lost?", status=2)
    assert "duplicate question id 'late'" in errors


def test_an_extra_key_passes_in_a_request_but_not_in_a_questions_file(ask):
    Path("q.json").write_text('{"questions": {"late": {"type": "noul", "instructions": "Late?", "text": "?"}}}')
    assert list(ask("q.json", "--state", "Paid")[0]) == ["late"]
    assert "q.json: question 'late': unknown key 'text'" in ask("--questions", "q.json", "--state", "Paid", status=2)[1]
