"""Flags from the environment, flags that do nothing, and the overview of the commands."""

import json
import re

import pytest

from support.serving import Server
from umbel import Score
from umbel.cli import main
from umbel.cli.overview import COMMANDS, GROUPS

ASK = ["ask", "--state", "late", "--noul", "Late?", "--json"]


def test_a_variable_sets_a_flag_unless_that_is_typed(folder, monkeypatch, capsys):
    def fingerprint(*flags):
        assert main([*ASK, *flags]) == 0
        return json.loads(capsys.readouterr().out)["x_fingerprint"]

    plain, rounded = fingerprint("--model", str(folder)), fingerprint("--model", str(folder), "--precision", "int8")
    windowed = fingerprint("--model", str(folder), "--windows")
    monkeypatch.setenv("UMBEL_MODEL", str(folder))
    monkeypatch.setenv("UMBEL_PRECISION", "int8")
    monkeypatch.setenv("UMBEL_THREADS", "")
    assert (fingerprint(), fingerprint("--precision=fp32")) == (rounded, plain)
    monkeypatch.setenv("UMBEL_WINDOWS", "True")
    assert fingerprint("--precision", "fp32") == windowed != plain


@pytest.mark.parametrize(
    ("variable", "value"), [("UMBEL_PORT", "tcp://x:1"), ("UMBEL_STRICT", "maybe"), ("UMBEL_LOG_FORMAT", "xml")]
)
def test_a_bad_variable_is_named(variable, value, monkeypatch, capsys):
    monkeypatch.setenv(variable, value)
    assert main(["serve"]) == 2 and f"{variable} must be" in capsys.readouterr().err


def test_variables_set_the_servers_flags(folder, monkeypatch):
    monkeypatch.setenv("UMBEL_MAX_QUESTIONS", "1")
    monkeypatch.setenv("UMBEL_ALLOW_HOST", "a.test, b.test")
    questions = {name: {"type": "noul", "instructions": "Late?"} for name in "ab"}
    with Server(folder) as server:
        reply = server.post({"state": "late", "questions": questions}, headers={"host": "b.test"})
    assert reply.status_code == 422 and "--max-questions" in reply.text


@pytest.mark.parametrize(
    ("line", "ignored"),
    [
        ("ask --state late --noul Late?", []),
        ("ask --state late --noul Late? --layout question-first --windows --invariant", ["--invariant"]),
        (
            "ask --state a --noul B --detail high --strict --encoding utf8",
            ["--detail", "--encoding", "--strict"],
        ),
        ("generate a --max-tokens 1 --windows --layout=question-first --seed 2", ["--layout", "--seed", "--windows"]),
        ("generate a --max-tokens 1 --temperature 1 --seed 2 --top-p 0.5", []),
        ("bench --workload ticket --no-peers --repeats 1 --window-tokens 99", ["--window-tokens"]),
        (
            "label test.csv --questions q.json --out o.csv --audit-rows 5 --strict",
            ["--audit-rows", "--strict"],
        ),
        ("train --detail high --invariant", ["--detail", "--invariant"]),
    ],
)
def test_a_flag_that_does_nothing_is_named_and_the_command_still_runs(run, folder, line, ignored):
    status, _, errors = run(f"{line} --model {folder}")
    assert status == 0 and sorted(re.findall(r"warning: (--\S+) has no effect", errors)) == ignored


def test_the_help_lists_each_command_under_its_group(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    paragraphs = capsys.readouterr().out.split("\n\n")
    for title, group in GROUPS.items():
        (paragraph,) = [text for text in paragraphs if text.startswith(f"{title}:")]
        assert re.findall(r"^  (\w+)", paragraph, re.M) == list(group)
    for name in COMMANDS:
        with pytest.raises(SystemExit):
            main([name, "--help"])
        assert capsys.readouterr().out.startswith(f"usage: umbel {name} ")


def test_a_score_shows_its_levels_name_first(folder, model, capsys):
    levels = ["1", "2", "3", "4", "5"]
    answer = model.ask("late", {"q": Score("How?", levels)})["q"]
    best = answer.legend[max(answer.probabilities, key=answer.probabilities.get)]
    main(["ask", "--model", str(folder), "--state", "late", "--score", "How?", *levels])
    assert capsys.readouterr().out.splitlines()[0].endswith(f" {best} (mean {answer.score + 1:.2f})")


def test_a_table_flag_that_the_format_has_no_use_for_is_named(run, folder):
    status, _, errors = run(f"eval test.csv --questions q.json --sheet A --separator comma --model {folder}")
    assert status == 0 and re.findall(r"(--\S+) has no effect on test.csv", errors) == ["--sheet"]
