"""Middleware that gives each request an id, a latency sample and a log line. No user's text reaches the last two."""

import json
import logging
import re
import time
import traceback
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from umbel.server.metrics import Metrics
from umbel.server.service import Work

ID_HEADER = "x-typesafe-request-id"
SAFE_ID = re.compile(r"[A-Za-z0-9_.-]{1,64}")
METHODS = ("GET", "HEAD", "POST", "OPTIONS")
UNLOGGED_ROUTES = ("/health", "/metrics")  # polled all day

log = logging.getLogger("umbel.server")


@dataclass(frozen=True)
class AccessLine:
    """The log's message for one request."""

    request_id: str
    method: str
    route: str
    status: int
    milliseconds: float
    work: Work | None  # if a model answered it

    def __str__(self) -> str:
        return f"{self.request_id} {self.method} {self.route} {self.status} {self.milliseconds:.0f} ms"

    def fields(self) -> dict[str, Any]:
        of_request = {name: value for name, value in vars(self).items() if name != "work"}
        return of_request | (self.work._asdict() if self.work else {})


class JsonFormatter(logging.Formatter):
    """Writes each record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": super().format(record),
        }
        return json.dumps(line | record.msg.fields() if isinstance(record.msg, AccessLine) else line)


def start_log(as_json: bool) -> None:
    """Sends the log to stderr."""
    handler = logging.StreamHandler()
    as_text = logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S")
    handler.setFormatter(JsonFormatter() if as_json else as_text)
    logging.basicConfig(handlers=[handler])
    log.setLevel(logging.INFO)


def note_work(request: Request, work: Work) -> None:
    """Adds to the request's line in the log what answering it took."""
    request.state.work = work


class AccessLog:
    """Logs and times every request. A path that is none of `routes`, or an unusual method, is logged as "other"."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: Collection[str]) -> None:
        self._app = app
        self._metrics = metrics
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()
        request_id = _request_id(Headers(scope=scope))
        status = 0
        scope["state"] = {"work": None}  # ASGI's place for what a route tells the middleware

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = MutableHeaders(scope=message)
                headers[ID_HEADER] = request_id
                headers["server-timing"] = f"total;dur={1e3 * (time.perf_counter() - start):.1f}"
                headers["x-content-type-options"] = "nosniff"
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:  # the app has already answered with a 500
            frames = "".join(traceback.format_tb(error.__traceback__))  # its message might quote the request
            log.error("%s failed with %s\n%s", request_id, type(error).__name__, frames)
        self._record(scope, request_id, status, time.perf_counter() - start)

    def _record(self, scope: Scope, request_id: str, status: int, seconds: float) -> None:
        route = scope["path"] if scope["path"] in self._routes else "other"
        method = scope["method"] if scope["method"] in METHODS else "other"
        self._metrics.latency.labels(route, status).observe(seconds)
        if route not in UNLOGGED_ROUTES or status != 200:
            log.info(AccessLine(request_id, method, route, status, round(1e3 * seconds, 1), scope["state"]["work"]))


def _request_id(headers: Headers) -> str:
    """Returns the client's own id if it is safe to log, and otherwise a new one."""
    given = headers.get(ID_HEADER) or headers.get("x-request-id", "")
    return given if SAFE_ID.fullmatch(given) else f"req_{uuid.uuid4().hex}"
