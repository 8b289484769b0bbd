"""What the playground needs beside the API. These routes are private, so they may change in any release."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI, Request, Response

from umbel.decisions.content import as_text
from umbel.decisions.edits import differences, nearest
from umbel.decisions.kinds import kind_of
from umbel.decisions.questions import Question, wording
from umbel.errors import UmbelError
from umbel.io.documents.reading import parse_document
from umbel.runtime import Runtime
from umbel.server.body import Uploads, parse_body
from umbel.server.catalogue import DEFAULT_ALIAS
from umbel.server.preparation import load_decoder_for, read_questions_of
from umbel.server.replies import JsonReply, bad_request
from umbel.server.schemas import AskRequest, validated
from umbel.server.service import Service

MODELS_ROUTE = "/playground/models"
QUESTIONS_ROUTE = "/playground/questions"
DOCUMENT_ROUTE = "/playground/document"
FILES_AT_ONCE = 2


def add_playground_routes(app: FastAPI, service: Service) -> list[str]:
    """Returns the routes that it has added."""
    limits = service.limits
    files = Uploads(limits.max_file_bytes, "--max-file-bytes", limits.upload_seconds, FILES_AT_ONCE)
    reader = ThreadPoolExecutor(1, "document")  # a slow file must not hold up the helpers
    reading = asyncio.Semaphore(FILES_AT_ONCE)

    @app.get(MODELS_ROUTE, include_in_schema=False)
    async def models() -> Response:
        catalogue = service.catalogue
        described = [_describe(name, name, runtime) for name, runtime in catalogue.named.items()]
        if catalogue.default not in catalogue.named.values():
            described.insert(0, _describe(DEFAULT_ALIAS, catalogue.default.name, catalogue.default))
        return JsonReply({"models": described, "limits": asdict(limits)})

    @app.post(QUESTIONS_ROUTE, include_in_schema=False)
    async def questions(request: Request, load: bool = False) -> Response:
        """Takes a request to ask, and says what its model would make of each question.

        Typing must not start a download, so a decoder that a question awaits is loaded only with `load`.
        """
        body = await service.uploads.read(request)
        with service.place_in_queue():
            parsed = await service.off_loop(parse_body, body, request.headers, limits)
            asked = await service.off_loop(validated, AskRequest, parsed.json_object())
            runtime = service.catalogue.find(asked.model).runtime
            checked = await service.off_loop(read_questions_of, asked, runtime, limits, ["questions"])
            if load and await service.off_loop(runtime.awaits_decoder, checked):
                await service.load(load_decoder_for, checked, runtime, ["questions"])
            return JsonReply({name: await service.off_loop(_advice, name, checked[name], runtime) for name in checked})

    @app.post(DOCUMENT_ROUTE, include_in_schema=False)
    async def document(request: Request, name: str = "the file") -> Response:
        """Takes the bytes of a file, and gives its text. Nothing is kept."""
        with service.place_in_queue():
            async with reading:
                data = await files.read(request)
                try:
                    read = await asyncio.get_running_loop().run_in_executor(reader, parse_document, data, name)
                except UmbelError as error:
                    raise bad_request(str(error)) from None
        return JsonReply(asdict(read))

    return [MODELS_ROUTE, QUESTIONS_ROUTE, DOCUMENT_ROUTE]


def _describe(name: str, title: str, runtime: Runtime) -> dict[str, Any]:
    """What a model can do, and the questions that it was trained or certified for."""
    return {
        "name": name,
        "title": title,
        "fingerprint": runtime.fingerprint,
        "only_ranks": runtime.only_ranks,
        "takes_photos": runtime.sees,
        "finds_boxes": runtime.sees and not runtime.only_ranks and runtime.decider.points_into_images,
        "questions": [_as_form(name, question) for name, question in runtime.questions.items()],
    }


def _as_form(name: str, question: Question) -> dict[str, Any]:
    """A question as plain text, which the model reads as it does the original. Lists keep their order in a browser."""
    kind = kind_of(question)
    options = kind.options(question)
    if kind.is_ordinal:
        listed = kind.option_names(question)
        descriptions = []
    else:
        listed = [] if kind.is_binary else [option.key for option in options]
        descriptions = [[option.key, as_text(option.description)] for option in options if option.description]
    return {
        "id": name,
        "type": kind.name,
        "text": as_text(question.instructions),
        "options": listed,
        "descriptions": descriptions,
    }


def _advice(name: str, question: Question, runtime: Runtime) -> dict[str, Any]:
    """Whether the question is one of the model's own or nearly so, and whether its answer can have passages."""
    known = runtime.questions
    is_known = wording(question) in map(wording, known.values())
    near_miss = None
    if known and not is_known:
        known_name, is_edited = nearest(name, question, known)
        if is_edited:
            near_miss = {"id": known_name, "how": differences(question, known[known_name])}
    awaits_decoder = runtime.awaits_decoder({name: question})
    return {
        "is_known": is_known,
        "near_miss": near_miss,
        "loads_model": awaits_decoder,
        "has_evidence": not awaits_decoder and runtime.gives_evidence(question),
    }
