"""Nothing that a release offered to programs goes missing."""

import json
import os
import subprocess
import sys

import pytest

from release import surface
from support.skeletons import STORED
from umbel.cli import main

RELEASES = ["0.2.0", "0.3.0"]
SURFACES = [json.loads((STORED / f"surface-{release}.json").read_text()) for release in RELEASES]  # what each one added


def missing(part, facts):
    pinned = {fact for offered in SURFACES for fact in offered[part]}
    return sorted(pinned - set(facts))


def test_the_library_keeps_its_names_and_parameters(folder):
    assert missing("library", surface.library_facts(folder)) == []


@pytest.mark.torch
def test_the_torch_modules_keep_their_names_and_parameters():
    assert missing("torch", surface.torch_facts()) == []


def test_the_commands_keep_their_flags_and_json_keys(folder, tmp_path):
    assert missing("commands", surface.command_facts(folder, tmp_path)) == []


def test_the_server_keeps_its_routes_fields_headers_and_metrics(server):
    assert missing("server", surface.server_facts(server)) == []


def test_a_lost_name_is_noticed(folder, monkeypatch):
    monkeypatch.delattr("umbel.Session.fork")
    assert "Session.fork" in missing("library", surface.library_facts(folder))


def test_each_exit_status_keeps_its_meaning(folder, tmp_path, monkeypatch):
    ask = ["ask", "--state", "late", "--noul", "Late?", "--model"]
    assert main([*ask, str(folder)]) == 0
    assert main([*ask, str(tmp_path)]) == 1
    assert main(["ask", "--no-such-flag"]) == 2
    assert main([]) == 2

    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("id,text\n1,late\n2,\n")
    (tmp_path / "questions.json").write_text(json.dumps(surface.QUESTIONS))
    assert main(["label", "rows.csv", "--questions", "questions.json", "--out", "out.csv", "--model", str(folder)]) == 3

    for error, status in ((MemoryError, 1), (KeyboardInterrupt, 130)):

        def fail(*_, error=error, **__):
            raise error

        monkeypatch.setattr("umbel.Model.ask", fail)
        assert main([*ask, str(folder)]) == status


def test_a_closed_pipe_keeps_its_status(folder):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "umbel", "ask", "--state", "late", "--noul", "Late?", "--model", folder]
    with os.fdopen(writing) as closed:
        assert subprocess.run(command, stdout=closed).returncode == 141
