"""What the server allows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any


def _limit(default: int, meaning: str, with_images: int | None = None) -> Any:
    return field(default=default, metadata={"meaning": meaning, "with_images": with_images or default})


@dataclass(frozen=True)
class Limits:
    """Each is a flag of `umbel serve`."""

    max_body_bytes: int = _limit(4 << 20, "a request's body as sent", 24 << 20)
    max_decompressed_bytes: int = _limit(8 << 20, "a compressed body, once decompressed", 32 << 20)
    max_nesting: int = _limit(32, "levels of objects and arrays in a body")
    max_questions: int = _limit(256, "questions in a request")
    max_images: int = _limit(16, "images in a request")
    max_tokens: int = _limit(32768, "the state and its longest question; never above the model's context")
    max_request_tokens: int = _limit(65536, "the state and all its questions")
    max_queue: int = _limit(64, "requests accepted and not yet answered")
    upload_seconds: int = _limit(10, "to send the headers, and again the body")

    @classmethod
    def given(cls, flags: Mapping[str, int], sees: bool) -> "Limits":
        """A model that `sees` has room for photographs by default."""
        return cls(**{limit.name: limit.metadata["with_images"] for limit in fields(cls) if sees} | dict(flags))


@dataclass(frozen=True)
class Access:
    api_key: str | None = field(repr=False)
    hosts: tuple[str, ...]  # besides the loopback names
    origins: tuple[str, ...]
