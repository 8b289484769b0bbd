"""Builds `umbel ask`'s state and questions from its files and flags."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from umbel.cli.model_options import progress
from umbel.decisions.assets import beside, with_images
from umbel.decisions.evidence.search import MAX_PASSAGES
from umbel.decisions.questions import Question, read_questions
from umbel.decisions.questions_file import read_questions_file
from umbel.decisions.wire import check_request
from umbel.errors import InputError
from umbel.images.image import MAX_BYTES, Image
from umbel.io.documents import read_document
from umbel.io.documents.states import state_in
from umbel.io.strict_json import parse_json
from umbel.io.text import decode, read_bytes, read_text, source_name
from umbel.support.arguments import whole_number

NO_QUESTIONS = 'no questions: give --noul, --choice, --score or --questions, or a request with "questions"'


class AddQuestion(argparse.Action):
    """Collects the questions of all kinds in one list, in the order they were typed."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option: str | None = None) -> None:
        namespace.asked = [*namespace.asked, (self.dest, values)]


def add_request_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(asked=[])
    parser.add_argument("request", nargs="?", metavar="REQUEST.json", help="a System One request, or - for stdin")
    state = parser.add_mutually_exclusive_group()
    state.add_argument("--state", metavar="TEXT", help="the text to ask about")
    state.add_argument("--file", metavar="F", help="text, JSON (.json), PDF, DOCX, HTML or e-mail; - for stdin")
    state.add_argument("--follow", metavar="F", help="like --file; print a JSON line again whenever F changes")
    parser.add_argument("--encoding", metavar="NAME", help="of --file, --follow or stdin (default: detected)")
    parser.add_argument(
        "--image", action="append", default=[], metavar="F", help="a picture, before the state (repeat freely)"
    )
    group = parser.add_argument_group("questions (repeat freely; write ID=QUESTION to name one)")
    group.add_argument("--questions", metavar="F", help="a JSON or YAML file of questions (one file)")
    group.add_argument("--noul", action=AddQuestion, nargs=1, metavar="Q", help="a yes-or-no question")
    group.add_argument(
        "--choice", action=AddQuestion, nargs="+", metavar=("Q", "OPTION"), help="options: NAME or NAME=DESCRIPTION"
    )
    group.add_argument("--score", action=AddQuestion, nargs="+", metavar=("Q", "LEVEL"), help="levels, lowest first")
    group.add_argument("--box", action=AddQuestion, nargs=1, metavar="Q", help="what to find in the image")


def read_request(options: argparse.Namespace) -> dict[str, Any]:
    """Reads the request file, which may also be just its `questions` object. Extra keys are ignored."""
    if [options.request, options.file, options.questions].count("-") > 1:
        raise InputError("standard input can hold only one of the request, the state and the questions")
    if options.request is None:
        return {}
    request = check_request(parse_json(read_text(options.request), source_name(options.request)))
    holds_only_questions = all(isinstance(value, dict) and "type" in value for value in request.values())
    if "questions" not in request and holds_only_questions:
        request = {"questions": request}
    return with_images(request, folder=Path(options.request).parent)


def evidence_of(options: argparse.Namespace, request: dict[str, Any]) -> int:
    """Returns how many passages each answer is to have. The flag comes before the request's own number."""
    if options.evidence is None:
        return whole_number("x_evidence", request.get("x_evidence", 0), 0, MAX_PASSAGES)
    return whole_number("--evidence", options.evidence, 0, MAX_PASSAGES)


def state_of(options: argparse.Namespace, request: dict[str, Any]) -> Any:
    images = [Image(read_bytes(path, MAX_BYTES) if path == "-" else path) for path in options.image]
    return beside(images, _given_state(options, request))


def _given_state(options: argparse.Namespace, request: dict[str, Any]) -> Any:
    if options.state is not None:
        return options.state
    if options.file is not None:
        document = read_document(options.file, options.encoding)
        print_notes(document.notes, options.file)
        return state_in(document, options.file)
    if "state" in request:
        return request["state"]
    if options.image:
        return None
    if options.request is None and not sys.stdin.isatty():
        piped = decode(read_bytes("-"), source_name("-"), options.encoding)
        print_notes(piped.notes, "-")
        if piped.text:
            return piped.text
    raise InputError('no state: give --state TEXT, --file F, --image F, or a request with a "state"')


def print_notes(notes: list[str], path: str) -> None:
    """Tells the user, on stderr, what was left out of a file or may be misread."""
    for note in notes:
        progress(f"umbel: {source_name(path)}: {note}")


def questions_of(options: argparse.Namespace, request: dict[str, Any]) -> dict[str, Question]:
    """Returns the request's questions, then those of --questions, then those typed as flags."""
    given: list[tuple[str, Any]] = []
    if "questions" in request:
        given += read_questions(request["questions"]).items()
    if options.questions is not None:
        given += read_questions_file(options.questions).items()
    given += [_typed_question(kind, text, criteria) for kind, (text, *criteria) in options.asked]

    questions = {}
    for name, question in given:
        if name in questions:
            raise InputError(f"duplicate question id {name!r}")
        questions[name] = question
    if questions:
        return read_questions(questions)
    if options.adapter:  # which may know its own
        return {}
    raise InputError(NO_QUESTIONS)


def _typed_question(kind: str, text: str, criteria: list[str]) -> tuple[str, dict[str, Any]]:
    """Returns the id and the wire format of a question that was typed as a flag. Without ID=, its text is its id."""
    named = re.fullmatch(r"([A-Za-z_][\w-]+)=(\S.*)", text, re.DOTALL)
    name, instructions = named.groups() if named else (text, text)
    if kind in ("choice", "score") and not criteria:
        raise InputError(f"--{kind} needs its options after the question: --{kind} {text!r} first second")
    if len(criteria) == 1 and "," in criteria[0] and "=" not in criteria[0]:
        criteria = [part.strip() for part in criteria[0].split(",")]
    if kind == "choice":
        return name, {"type": kind, "instructions": instructions, "criteria": _described_options(criteria)}
    return name, {"type": kind, "instructions": instructions, "criteria": criteria or None}


def _described_options(words: list[str]) -> dict[str, str | None]:
    options: dict[str, str | None] = {}
    for word in words:
        described = re.fullmatch(r"(.*?[^<>!=])=([^=].*)", word, re.DOTALL)  # "<=5" is a name
        name, description = described.groups() if described else (word, None)
        if name in options:
            raise InputError(f"duplicate option name {name!r}")
        options[name] = description
    return options
