"""The tools that agents call. Their docstrings and descriptions are written for those agents."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Annotated, Any, Literal

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import BaseModel, ConfigDict, Field

from umbel.decisions.answers import Answers
from umbel.decisions.content import Content, as_text
from umbel.decisions.evidence.search import MAX_PASSAGES
from umbel.decisions.kinds import kind_of
from umbel.decisions.passage import Passage
from umbel.decisions.questions import Question, as_wire, read_questions
from umbel.errors import InputError, UmbelError
from umbel.io.documents import read_document
from umbel.io.documents.states import state_in
from umbel.mcp.folders import AllowedFolders
from umbel.runtime import Runtime
from umbel.support.deferred import Deferred
from umbel.support.version import VERSION

log = logging.getLogger("umbel")

MAX_FILES = 20  # in one call
MAX_QUESTIONS = 256
MAX_LISTED = 500
USUAL_PASSAGES = 2
INSTRUCTIONS = (
    "Umbel answers yes-or-no, choice and score questions about a text with a small local model. It gives probabilities "
    "and the passages at which it looked, so you need not read the text yourself. It can be wrong: check the passages. "
    "Reading a text is the slow part and is done once, so put all questions in one call; later calls are quick."
)


class AskedQuestion(BaseModel):
    """One question. Ask one thing in it, and name that thing in its instructions."""

    model_config = ConfigDict(extra="forbid")

    type: Literal["noul", "choice", "score"] = Field(description="noul is a yes-or-no question.")
    instructions: str = Field(description="The question itself.")
    criteria: list[str] | dict[str, str | None] | None = Field(
        None, description="A choice's options, as names or name to description; a score's levels, lowest first."
    )


class Verdict(BaseModel):
    """The answer to one question."""

    answer: str = Field(description="The likeliest option.")
    probabilities: dict[str, float]
    sure: bool | None = Field(description="Whether a certificate bounds its errors. Null if there is none.")
    passages: list[Passage] | None = Field(description="Where the model looked, best first. They are no proof.")


class TextResult(BaseModel):
    answers: dict[str, Verdict]


class FileResult(BaseModel):
    path: str
    answers: dict[str, Verdict] | None = None
    notes: list[str] = Field(default=[], description="What could not be read of the file.")
    error: str | None = None


class FileResults(BaseModel):
    files: list[FileResult]


class FileList(BaseModel):
    paths: list[str]
    has_more: bool = Field(description=f"More than {MAX_LISTED} files match; narrow the pattern.")


Questions = Annotated[
    dict[str, AskedQuestion] | None,
    Field(max_length=MAX_QUESTIONS, description="By ids of your choice. Without any, those of trained_questions."),
]
Passages = Annotated[
    int | None,
    Field(ge=0, le=MAX_PASSAGES, description=f"For each answer. By default {USUAL_PASSAGES}, if the model gives any."),
]


class Tools:
    """The methods that are offered as tools. The SDK calls them on threads."""

    def __init__(self, runtime: Deferred[Runtime], folders: AllowedFolders) -> None:
        self._runtime = runtime
        self._folders = folders

    def ask_text(self, text: str, questions: Questions = None, passages: Passages = None) -> TextResult:
        """Answers questions about a text. Each is answered as if it were the only one."""
        with _as_tool_error():
            return TextResult(answers=self._ask(text, self._checked(questions), passages))

    def ask_files(
        self,
        paths: Annotated[list[str], Field(min_length=1, max_length=MAX_FILES)],
        questions: Questions = None,
        passages: Passages = None,
    ) -> FileResults:
        """Answers the same questions about each of some files: text, PDF, Word, HTML or e-mail."""
        with _as_tool_error():
            checked = self._checked(questions)
        return FileResults(files=[self._ask_file(path, checked, passages) for path in paths])

    def list_files(self, pattern: Annotated[str, Field(description="Such as *.pdf or 2024/*")] = "*") -> FileList:
        """Lists the files that you may ask about."""
        paths = [str(path) for path in islice(self._folders.files(pattern), MAX_LISTED + 1)]
        return FileList(paths=paths[:MAX_LISTED], has_more=len(paths) > MAX_LISTED)

    def trained_questions(self) -> dict[str, Any]:
        """The questions that this model was trained or certified for, if any. Ask them unchanged."""
        with _as_tool_error():
            return {name: as_wire(question) for name, question in self._runtime.get().questions.items()}

    def _checked(self, questions: dict[str, AskedQuestion] | None) -> dict[str, Question]:
        if questions:
            return read_questions({name: question.model_dump() for name, question in questions.items()})
        if trained := self._runtime.get().questions:
            return trained
        raise InputError("give questions: this model has none of its own")

    def _ask_file(self, path: str, questions: dict[str, Question], passages: int | None) -> FileResult:
        try:
            document = read_document(self._folders.file(path))
            answers = self._ask(state_in(document, path), questions, passages)
            return FileResult(path=path, answers=answers, notes=document.notes)
        except UmbelError as error:
            return FileResult(path=path, error=str(error))

    def _ask(self, state: Content, questions: dict[str, Question], passages: int | None) -> dict[str, Verdict]:
        runtime = self._runtime.get()
        if not as_text(state).strip():
            raise InputError("the text is empty")
        by_count: defaultdict[int, dict[str, Question]] = defaultdict(dict)  # asking apart changes no answer
        for name, question in questions.items():
            usual = USUAL_PASSAGES if runtime.gives_evidence(question) else 0
            by_count[usual if passages is None else passages][name] = question
        verdicts: dict[str, Verdict] = {}
        for count, group in by_count.items():
            verdicts |= _verdicts(runtime.decider.ask(state, group, count))
        return {name: verdicts[name] for name in questions}


def _verdicts(answers: Answers) -> dict[str, Verdict]:
    verdicts = {}
    for name, answer in answers.items():
        probabilities = dict(kind_of(answer).display(answer).bars)
        verdicts[name] = Verdict(
            answer=max(probabilities, key=probabilities.__getitem__),
            probabilities=probabilities,
            sure=answer.sure,
            passages=None if answer.evidence is None else list(answer.evidence),
        )
    return verdicts


@contextmanager
def _as_tool_error() -> Iterator[None]:
    """The SDK shows an agent the message of a `ToolError` only."""
    try:
        yield
    except UmbelError as error:
        raise ToolError(str(error)) from None


def build_server(runtime: Deferred[Runtime], folders: AllowedFolders) -> MCPServer:
    server = MCPServer("umbel", instructions=INSTRUCTIONS, version=VERSION, log_level="WARNING")
    tools = Tools(runtime, folders)
    offered: list[Callable[..., object]] = [tools.ask_text, tools.trained_questions]
    if folders.roots:
        offered += [tools.ask_files, tools.list_files]
    for tool in offered:
        server.add_tool(tool, annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False))
    return server


def serve(runtime: Deferred[Runtime], folders: AllowedFolders) -> None:
    """Serves on standard input and output. Clients wait only seconds for a greeting, so the model loads meanwhile."""

    def load() -> None:
        try:
            runtime.get()
        except UmbelError as error:
            log.error("umbel: %s", error)  # each call tries again, and tells its agent

    threading.Thread(target=load, name="loading", daemon=True).start()
    build_server(runtime, folders).run()
