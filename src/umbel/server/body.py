"""From an upload to a JSON value, in bounded time and memory."""

import asyncio
import gzip
import io
import re
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from starlette.requests import Request

from umbel.errors import InputError
from umbel.io.strict_json import parse_json
from umbel.server.multipart import read_parts
from umbel.server.replies import bad_request, invalid, overloaded, refusal, too_large
from umbel.server.settings import Limits

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DECOMPRESSORS: dict[str, Callable[[io.BytesIO], Any]] = {"gzip": gzip.open, "x-gzip": gzip.open, "zstd": zstd.open}
FULL_UPLOADS = 16  # bodies of the largest size that may be on their way at once
VALUES_PER_TOKEN = 4  # each value in a prompt costs a token or more; the rest is room for ignored keys
JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
NOT_PUNCTUATION = bytes(set(range(256)) - set(b"[]{},"))


class ParsedBody(NamedTuple):
    """A body's JSON value, and its other parts by name if it is multipart."""

    value: Any
    parts: dict[str, bytes]

    def json_object(self) -> dict[str, Any]:
        if not isinstance(self.value, dict):
            raise invalid("the body must be a JSON object", error_type="dict_type")
        return self.value


class Uploads:
    """Receives bodies. A slow upload takes no place in the queue, only room for the bytes that it has sent."""

    def __init__(self, max_bytes: int, flag: str, seconds: int, full_uploads: int = FULL_UPLOADS) -> None:
        """`flag` is the one that sets `max_bytes`."""
        self._max_bytes = max_bytes
        self._flag = flag
        self._seconds = seconds
        self._free_bytes = full_uploads * max_bytes

    async def read(self, request: Request) -> bytes:
        max_bytes = self._max_bytes
        declared_bytes = int(request.headers.get("content-length", 0))
        if declared_bytes > max_bytes:
            raise too_large(f"a body of {declared_bytes:,} bytes", max_bytes, self._flag)
        body = bytearray()
        try:
            async with asyncio.timeout(self._seconds):
                async for chunk in request.stream():
                    body += chunk
                    self._free_bytes -= len(chunk)
                    if len(body) > max_bytes:
                        raise too_large("the body's size in bytes", max_bytes, self._flag)
                    if self._free_bytes < 0:
                        raise overloaded("too many large uploads are under way")
            return bytes(body)
        except TimeoutError:
            message = f"the body did not arrive within {self._seconds} s (--upload-seconds)"
            raise refusal(408, "request_timeout", message, {"connection": "close"}) from None
        finally:
            self._free_bytes += len(body)


def parse_body(body: bytes, headers: Mapping[str, str], limits: Limits) -> ParsedBody:
    """Decompresses a body, takes it apart if it is multipart, and parses its JSON."""
    encoding = headers.get("content-encoding", "").strip().lower()
    body = _decompressed(body, encoding, limits.max_decompressed_bytes)
    content_type = headers.get("content-type", "")
    if not content_type.lower().startswith("multipart/"):
        return ParsedBody(_json_value(body, limits), {})
    parts = read_parts(body, content_type, limits.max_images)
    if "request" not in parts:
        raise bad_request("a multipart body needs its JSON in a part named 'request'")
    value = _json_value(parts.pop("request"), limits)
    return ParsedBody(value, parts)


def _decompressed(body: bytes, encoding: str, max_bytes: int) -> bytes:
    if encoding in ("", "identity"):
        return body
    if encoding not in DECOMPRESSORS:
        message = f"Content-Encoding {encoding!r} is not supported; use zstd, gzip or none"
        raise refusal(415, "api_usage_error", message, {"accept-encoding": "zstd, gzip"})
    try:
        with DECOMPRESSORS[encoding](io.BytesIO(body)) as file:
            plain: bytes = file.read(max_bytes + 1)
    except (OSError, EOFError, zlib.error, zstd.ZstdError):
        raise bad_request(f"the body is not valid {encoding}, or is cut off") from None
    if len(plain) > max_bytes:
        raise too_large("the decompressed body's size in bytes", max_bytes, "--max-decompressed-bytes")
    return plain


def _json_value(body: bytes, limits: Limits) -> Any:
    try:
        text = body.decode("utf-8-sig")
        _check_structure(body, limits)
        return parse_json(text, "the body")
    except UnicodeDecodeError as error:
        raise invalid(f"the body is not UTF-8 at byte {error.start}", error_type="json_invalid") from None
    except InputError as error:
        raise invalid(str(error), error_type="json_invalid") from None


def _check_structure(body: bytes, limits: Limits) -> None:
    """Refuses JSON that is too deep or has too many values. Parsed, it could take fifty times its text's memory."""
    max_values = VALUES_PER_TOKEN * limits.max_request_tokens
    outside_strings, string_count = JSON_STRING.subn(b"", body, count=max_values + 1)
    punctuation = outside_strings.translate(None, NOT_PUNCTUATION)[: max_values + 1]
    all_strings_are_gone = string_count <= max_values  # or their brackets would count
    if all_strings_are_gone and _depth(punctuation) > limits.max_nesting:
        raise invalid(f"the body is nested more than {limits.max_nesting} levels deep (--max-nesting)")
    if max(string_count, len(punctuation)) > max_values:
        raise too_large("the number of JSON values", max_values, f"{VALUES_PER_TOKEN} times --max-request-tokens")


def _depth(punctuation: bytes) -> int:
    """Returns the most brackets that are open at once."""
    marks = np.frombuffer(punctuation, np.uint8)
    opens = np.isin(marks, list(b"[{")).astype(np.int32)
    closes = np.isin(marks, list(b"]}"))
    return int((opens - closes).cumsum().max(initial=0))
