"""Responses and refusals in the wire format."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.responses import JSONResponse


class Reply(JSONResponse):
    def render(self, content: Any) -> bytes:
        return json.dumps(content, allow_nan=False).encode()  # as `umbel ask --json` prints it


class Refusal(Exception):
    def __init__(self, status: int, detail: Any, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(status)
        self.status, self.detail, self.headers = status, detail, headers

    def reply(self) -> Reply:
        return Reply({"detail": self.detail}, self.status, self.headers)


def refusal(status: int, kind: str, message: str, headers: Mapping[str, str] | None = None) -> Refusal:
    return Refusal(status, {"error_type": kind, "message": message}, headers)


def problem(message: str, where: Sequence[str | int] = (), kind: str = "value_error") -> dict[str, Any]:
    return {"loc": ["body", *where], "msg": message, "type": kind}


def invalid(message: str, where: Sequence[str | int] = (), kind: str = "value_error") -> Refusal:
    return Refusal(422, [problem(message, where, kind)])


def overloaded(message: str, seconds: int = 1) -> Refusal:
    return refusal(429, "rate_limit_error", message, {"retry-after": str(seconds)})


def too_large(what: str, limit: int, flag: str) -> Refusal:
    # Clients look for that word before they shrink a state.
    message = f"{what} is above the limit of {limit:,} ({flag}); shorten it as for max_tokens_exceeded"
    return refusal(413, "request_too_large", message)
