"""The API's routes."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse

from umbel.errors import UmbelError
from umbel.server import schemas
from umbel.server.access_log import log, note_work
from umbel.server.asking import Asking
from umbel.server.body import ParsedBody, parse_body
from umbel.server.catalogue import Catalogue
from umbel.server.metrics import Metrics
from umbel.server.replies import JsonReply, refusal
from umbel.server.reranking import rerank
from umbel.server.service import Served, Service
from umbel.support.version import VERSION

Handler = Callable[[ParsedBody], Awaitable[Served]]

STATE_HEADER = "x-umbel-state-tokens"
REUSED_HEADER = "x-umbel-reused-tokens"
REFUSAL_CAUSES = {
    400: "Too many tokens (`max_tokens_exceeded`), an image or a box that cannot be used, or damaged compression",
    401: "The API key is missing or wrong",
    403: "A foreign Host or Origin",
    408: "The body came too slowly",
    413: "The body is too large",
    415: "An unknown Content-Encoding",
    429: "The queue is full; see Retry-After",
}
REFUSALS: dict[int | str, dict[str, Any]] = {
    **{status: {"model": schemas.ErrorBody, "description": cause} for status, cause in REFUSAL_CAUSES.items()},
    422: {"model": schemas.InvalidBody, "description": "Not a valid request"},
}


def add_routes(app: FastAPI, service: Service, metrics: Metrics, load: Callable[[], Catalogue]) -> None:
    """`load` reads the adapters again."""
    _add_model_routes(app, service)

    @app.get("/v1/models", summary="Name the loaded models", response_model=schemas.ModelList)
    async def models() -> Response:
        return JsonReply(service.catalogue.listing())

    @app.post(
        "/v1/reload",
        summary="Read the adapters again, while requests go on",
        response_model=schemas.ModelList,
        responses={409: {"model": schemas.ErrorBody, "description": "One cannot be read, so all stay as they were"}},
    )
    async def reload() -> Response:
        try:
            service.catalogue = await service.load(load)
        except UmbelError as error:
            log.error("the adapters were not reloaded: %s", error)
            raise refusal(409, "api_usage_error", f"the adapters stay as they were: {error}") from None
        return JsonReply(service.catalogue.listing())

    @app.head("/health", include_in_schema=False)
    @app.get("/health", summary="Check that the server is up")
    async def health() -> schemas.Health:
        return schemas.Health(status="ok", version=VERSION, fingerprint=service.catalogue.default.fingerprint)

    @app.get("/metrics", summary="Prometheus metrics", response_class=PlainTextResponse)
    async def report() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _add_model_routes(app: FastAPI, service: Service) -> None:
    asking = Asking(service)

    def add(
        path: str,
        summary: str,
        handler: Handler,
        takes: type[schemas.Schema] = schemas.AskRequest,
        returns: type[schemas.Schema] = schemas.AskResponse,
    ) -> None:
        async def endpoint(request: Request) -> Response:
            return await _respond(request, service, handler)

        # The endpoint reads the body by itself, so FastAPI has to be told what it holds.
        content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{takes.__name__}"}}}
        app.add_api_route(
            path,
            endpoint,
            methods=["POST"],
            summary=summary,
            response_model=returns,
            responses=REFUSALS,
            openapi_extra={"requestBody": {"required": True, "content": content}},
        )

    add("/v1/systemone", "Answer questions about a state", asking.together)
    add("/v1/systemone/separate", "The same, one pass for each question", asking.separate)
    add(
        "/v1/systemone/permute",
        "Ask one choice with its options in several orders",
        asking.permute,
        takes=schemas.PermuteRequest,
        returns=schemas.PermuteResponse,
    )
    rankings = {"/v1/rerank": "Rank documents for a query", "/v2/rerank": "The same, where Cohere's ClientV2 asks"}
    for path, summary in rankings.items():
        add(path, summary, partial(rerank, service), takes=schemas.RerankRequest, returns=schemas.RerankResponse)


async def _respond(request: Request, service: Service, handler: Handler) -> Response:
    """Receives the body, takes a place in the queue, and answers."""

    async def parse_and_answer(body: bytes) -> Served:
        return await handler(await service.off_loop(parse_body, body, request.headers, service.limits))

    body = await service.uploads.read(request)
    with service.place_in_queue():
        served = await _until_client_leaves(request, parse_and_answer(body))
    note_work(request, served.work)
    headers = {STATE_HEADER: str(served.work.state_tokens), REUSED_HEADER: str(served.work.reused_tokens)}
    return JsonReply(served.body, headers=headers)


async def _until_client_leaves(request: Request, answering: Awaitable[Served]) -> Served:
    """Awaits the answer, but cancels it and raises `ClientDisconnect` if the client leaves first."""
    work = asyncio.ensure_future(answering)
    leaving = asyncio.ensure_future(request.receive())  # after the body, the only message left is the disconnect
    try:
        await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise ClientDisconnect
        return work.result()
    finally:
        work.cancel()
        leaving.cancel()
