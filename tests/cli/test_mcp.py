"""`umbel mcp`, through the SDK's own client."""

import asyncio
import os
import sys
from dataclasses import asdict

import pytest
from mcp import Client, StdioServerParameters

import umbel
from support.documents import drawn_pdf, text_at
from support.skeletons import STORED
from umbel.cli import main
from umbel.mcp.folders import AllowedFolders
from umbel.mcp.tools import build_server
from umbel.support.deferred import Deferred

TEXT = "A parcel came today. It is late. The text is a letter."
QUESTIONS = {
    "late": {"type": "noul", "instructions": "Is it late?"},
    "what": {"type": "choice", "instructions": "What came?", "criteria": ["a parcel", "a letter"]},
    "how": {"type": "score", "instructions": "How late?", "criteria": ["not", "very"]},
}


def calls(server, *requests):
    """Returns the names of the tools, and then the result of each request."""

    async def talk():
        async with Client(server) as client:
            names = [tool.name for tool in (await client.list_tools()).tools]
            return [names, *[await client.call_tool(*request) for request in requests]]

    return asyncio.run(talk())


def in_process(model, *folders):
    return build_server(Deferred.of(model._runtime), AllowedFolders(list(map(str, folders))))


@pytest.fixture
def allowed(tmp_path):
    folder = tmp_path / "allowed"
    (folder / "2024").mkdir(parents=True)
    (folder / "note.txt").write_text(TEXT)
    (folder / "2024/Terms.PDF").write_bytes(drawn_pdf(text_at(20, 200, "Terms."), text_at(20, 200, "It is late.")))
    (folder / ".env").write_text("hidden")
    (tmp_path / "outside.txt").write_text("outside")
    return folder


def test_the_command_answers_about_a_text_and_files_as_the_library_does(folder, model, allowed):
    arguments = ["-m", "umbel", "mcp", "--model", str(folder), "--allow", str(allowed)]
    _, text, listed, files = calls(
        StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ)),
        ("ask_text", {"text": TEXT, "questions": QUESTIONS}),
        ("list_files", {"pattern": "*.pdf"}),
        ("ask_files", {"paths": [str(allowed / "note.txt"), "2024/Terms.PDF"], "questions": QUESTIONS}),
    )
    expected = model.ask(TEXT, QUESTIONS, evidence=2)
    answers = text.structured_content["answers"]
    assert answers["late"]["probabilities"]["yes"] == expected["late"].noul
    assert answers["what"]["answer"] == expected["what"].choice
    assert answers["how"]["probabilities"]["very"] == expected["how"].probabilities["1"]
    assert answers["late"]["passages"] == list(map(asdict, expected["late"].evidence)) != []
    assert listed.structured_content == {"paths": [str(allowed.resolve() / "2024/Terms.PDF")], "has_more": False}
    note, terms = files.structured_content["files"]
    assert note["answers"] == answers
    assert {passage["page"] for answer in terms["answers"].values() for passage in answer["passages"]} <= {1, 2}


@pytest.mark.posix
def test_only_visible_files_in_the_allowed_folders_are_read(model, allowed):
    (allowed / "link.txt").symlink_to(allowed.parent / "outside.txt")
    os.mkfifo(allowed / "pipe")
    refused = ["../outside.txt", str(allowed.parent / "outside.txt"), "link.txt", ".env", "pipe", "2024", "none", "-"]
    _, listed, asked = calls(
        in_process(model, allowed),
        ("list_files", {}),
        ("ask_files", {"paths": [*refused, "note.txt"], "questions": QUESTIONS}),
    )
    assert [os.path.basename(path) for path in listed.structured_content["paths"]] == ["note.txt", "Terms.PDF"]
    *failed, note = asked.structured_content["files"]
    assert [file["error"].removeprefix(file["path"]) for file in failed] == [
        " is no file in the allowed folders; list_files shows those"
    ] * len(refused)
    assert note["answers"].keys() == QUESTIONS.keys()


def test_without_a_folder_there_are_no_tools_for_files_and_errors_name_their_cause(model):
    bad = {
        "give questions": {"text": TEXT},
        "empty": {"text": " ", "questions": QUESTIONS},
        "the limit is": {"text": "#" * 9000, "questions": QUESTIONS},
        "question 'q'": {"text": TEXT, "questions": {"q": {"type": "choice", "instructions": "What?"}}},
        "options": {"text": TEXT, "questions": {"q": {"type": "choice", "instructions": "What?", "options": ["a"]}}},
    }
    names, *results = calls(in_process(model), *(("ask_text", arguments) for arguments in bad.values()))
    assert names == ["ask_text", "trained_questions"]
    assert all(result.is_error and cause in result.content[0].text for cause, result in zip(bad, results, strict=True))


def test_an_adapter_answers_its_own_questions_even_without_passages(monkeypatch):
    monkeypatch.chdir(STORED)
    router = umbel.load(adapter="format-3-encoder")
    _, own, asked = calls(in_process(router), ("trained_questions", {}), ("ask_text", {"text": TEXT}))
    assert own.structured_content["what"]["criteria"] == {"a parcel": "big", "a letter": None}
    late = asked.structured_content["answers"]["late"]
    assert (late["probabilities"]["yes"], late["passages"]) == (router.ask(TEXT, router.questions)["late"].noul, None)


def test_a_missing_folder_is_named_at_once(tmp_path, capsys):
    assert main(["mcp", "--allow", str(tmp_path / "none")]) == 2 and "--allow needs a folder" in capsys.readouterr().err
