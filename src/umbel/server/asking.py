"""Answers requests with questions: takes each through its steps, on the threads that are meant for them."""

import random
import time
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from umbel.decisions.answers import Answers
from umbel.decisions.assets import with_images
from umbel.decisions.content import Content, as_text
from umbel.decisions.kinds.choice import Choice
from umbel.decisions.questions import Question
from umbel.decisions.rich_text import RichText
from umbel.decisions.wire import response_body
from umbel.errors import InputError
from umbel.runtime import Runtime
from umbel.server.body import ParsedBody
from umbel.server.catalogue import ServedModel
from umbel.server.preparation import load_decoder_for, prepare, read_questions_of
from umbel.server.replies import Location, bad_request, invalid
from umbel.server.schemas import AskRequest, PermuteRequest, validated
from umbel.server.service import Served, Service, Work


class Answered(NamedTuple):
    """Answers, with what the cache spared them."""

    answers: Answers
    state_tokens: int  # with the prompt's opening
    reused_tokens: int  # of those

    def work(self, model: ServedModel) -> Work:
        readouts = sorted({answer.readout for answer in self.answers.values()})
        return Work(model.name, readouts, self.answers.input_tokens, self.state_tokens, self.reused_tokens)


class Asked(NamedTuple):
    """A checked request, and the model that answers all of it."""

    request: AskRequest
    model: ServedModel
    questions: dict[str, Question]


class _ImageFound(Exception):
    """Stops a helper thread at a request's first image, which it must not decode."""


class Asking:
    """The handlers of the System One routes."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def together(self, body: ParsedBody) -> Served:
        """Answers all questions in one run."""
        asked = await self._read(body)
        return await self._response(asked, await self._ask(asked))

    async def separate(self, body: ParsedBody) -> Served:
        """Answers each question in a run of its own. The counts are those of the first."""
        request, model, questions = asked = await self._read(body)
        service = self._service
        # The limits hold for the whole.
        await service.off_loop(prepare, request.state, questions, model.runtime, service.limits, request.x_evidence)
        runs = [await self._ask(Asked(request, model, {name: question})) for name, question in questions.items()]
        answers = Answers()
        for run in runs:
            answers.update(run.answers)
            answers.input_tokens += run.answers.input_tokens
        return await self._response(asked, runs[0]._replace(answers=answers))

    async def permute(self, body: ParsedBody) -> Served:
        """Asks one choice with its options as given, and then shuffled. The counts are those of the first run."""
        value = body.json_object()
        if isinstance(value.get("request"), dict):
            value = value | {"request": await self._with_images(value["request"], body.parts)}
        permute = await self._service.off_loop(validated, PermuteRequest, value)
        asked = await self._with_questions(permute.request, ["request", "questions"])
        name = permute.question
        choice = asked.questions.get(name)
        if not isinstance(choice, Choice):
            raise invalid("it must be the id of a choice in the request", ["question"])
        draw = random.Random(permute.seed)
        order = list(choice.criteria)
        runs = []
        reports = []
        for _ in range(permute.n_perm):
            start = time.perf_counter()
            reordered = Choice(choice.instructions, {option: choice.criteria[option] for option in order})
            run = await self._ask(asked._replace(questions={name: reordered}))
            runs.append(run)
            report = {
                "order": order,
                "probabilities": run.answers[name].probabilities,
                "choice": run.answers[name].choice,
                "latency_ms": 1e3 * (time.perf_counter() - start),
            }
            reports.append(report)
            order = draw.sample(order, len(order))
        return Served(_permute_body(reports), runs[0].work(asked.model))

    async def _read(self, body: ParsedBody) -> Asked:
        value = await self._with_images(body.json_object(), body.parts)
        request = await self._service.off_loop(validated, AskRequest, value)
        return await self._with_questions(request, ["questions"])

    async def _with_images(self, request: dict[str, Any], parts: dict[str, bytes]) -> dict[str, Any]:
        """Puts each image in its place. Only a request that has any waits for the threads that decode."""
        service = self._service
        image_count = 0

        def stop_at_image(field: str) -> None:
            name = request.get("model")
            model = service.catalogue.find(name if isinstance(name, str) else None)
            model.runtime.require_vision(f"an image in {field!r}")
            raise _ImageFound

        def count_image(field: str) -> None:
            nonlocal image_count
            image_count += 1
            if image_count > service.limits.max_images:
                raise InputError(f"there are more than {service.limits.max_images} images (--max-images)")

        try:
            with suppress(_ImageFound):
                return await service.off_loop(partial(with_images, request, parts, admit=stop_at_image))
            return await service.image_work.check(partial(with_images, request, parts, admit=count_image))
        except InputError as error:
            raise bad_request(str(error)) from None

    async def _with_questions(self, request: AskRequest, where: Location) -> Asked:
        """Checks the request's questions, and loads the decoder if one of them is the first to need it."""
        service = self._service
        model = service.catalogue.find(request.model)
        runtime = model.runtime
        if runtime.only_ranks:
            raise bad_request(f"{model.name} is a reranker, so it answers no questions; use /v1/rerank")
        questions = await service.off_loop(read_questions_of, request, runtime, service.limits, where)
        if not runtime.needs_decoder() and await service.off_loop(runtime.awaits_decoder, questions):
            await service.load(load_decoder_for, questions, runtime, where)
        return Asked(request, model, questions)

    async def _ask(self, asked: Asked) -> Answered:
        """Takes the steps of `Decider.ask`, with the scheduler in the engine's place."""
        service = self._service
        request = asked.request
        runtime = asked.model.runtime
        prepared = await service.off_loop(
            prepare, request.state, asked.questions, runtime, service.limits, request.x_evidence
        )
        outcomes = await service.run(runtime.engine, prepared.jobs) if prepared.jobs else {}
        answers = await service.off_loop(runtime.decider.finish, prepared, outcomes)
        reused_tokens = prepared.reused_tokens(outcomes)
        service.reused_tokens += reused_tokens
        state_tokens = len(prepared.stem) or prepared.input_tokens  # without a stem, those of a sentence encoder
        return Answered(answers, state_tokens, reused_tokens)

    async def _response(self, asked: Asked, answered: Answered) -> Served:
        request, model, questions = asked
        off_loop = self._service.off_loop
        fingerprint = await off_loop(model.runtime.fingerprint_for, questions)
        body = response_body(model.name, fingerprint, answered.answers)
        if request.x_show_reuse:
            body["x_reuse"] = await off_loop(_split_at_reuse, model.runtime, request.state, answered.reused_tokens)
        return Served(body, answered.work(model))


def _permute_body(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the runs, with how far they disagree."""
    spread = {}
    for option in runs[0]["order"]:
        probabilities = [run["probabilities"][option] for run in runs]
        spread[option] = max(probabilities) - min(probabilities)
    choices = {run["choice"] for run in runs}
    return {"runs": runs, "argmax_stable": len(choices) == 1, "spread": spread}


def _split_at_reuse(runtime: Runtime, state: Content, reused_tokens: int) -> dict[str, str]:
    """Returns the state's text, cut where its reused tokens end. An image counts as reused only if all of it is."""
    if not reused_tokens:
        return {"reused_text": "", "computed_text": as_text(state)}
    prompts = runtime.prompts
    text = prompts.render(state)
    tokens_left = max(0, reused_tokens - len(prompts.opening))
    cut = 0
    for part in text.parts:
        ids = prompts.encode(RichText.of(part))
        if tokens_left < len(ids):
            if isinstance(part, str):
                whole_letters = prompts.decode(ids[:tokens_left]).rstrip("\N{REPLACEMENT CHARACTER}")
                cut += len(whole_letters)
            break
        cut += len(str(part))
        tokens_left -= len(ids)
    return {"reused_text": str(text)[:cut], "computed_text": str(text)[cut:]}
