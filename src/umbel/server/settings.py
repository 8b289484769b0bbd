"""What the server allows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any


def _limit(default: int, meaning: str, with_vision: int | None = None) -> Any:
    """Declares a limit with its help text, and with its default for a vision model if that is another."""
    return field(default=default, metadata={"meaning": meaning, "with_vision": with_vision or default})


@dataclass(frozen=True)
class Limits:
    """The bounds on requests. Each is a flag of `umbel serve`."""

    max_body_bytes: int = _limit(4 << 20, "a request's body as sent", with_vision=24 << 20)
    max_decompressed_bytes: int = _limit(8 << 20, "a compressed body, once decompressed", with_vision=32 << 20)
    max_file_bytes: int = _limit(32 << 20, "a file that is opened in the playground")
    max_nesting: int = _limit(32, "levels of objects and arrays in a body")
    max_questions: int = _limit(256, "questions in a request")
    max_documents: int = _limit(1000, "documents in a request to rank them")
    max_images: int = _limit(16, "images in a request")
    max_tokens: int = _limit(32768, "the state and its longest question; never above the model's context")
    max_request_tokens: int = _limit(65536, "the state and all its questions")
    max_queue: int = _limit(64, "requests accepted and not yet answered")
    upload_seconds: int = _limit(10, "to send the headers, and again the body")

    @classmethod
    def from_flags(cls, flags: Mapping[str, int], has_vision: bool) -> "Limits":
        """Fills in the limits that `flags` leave out. A vision model has room for photographs by default."""
        defaults = {limit.name: limit.metadata["with_vision"] for limit in fields(cls)} if has_vision else {}
        return cls(**{**defaults, **flags})

    def path_tokens(self, context: int) -> int:
        """Returns the most tokens of a state and one question, for a model with that context."""
        return min(self.max_tokens, context)


@dataclass(frozen=True)
class Access:
    """Who may ask."""

    api_key: str | None = field(repr=False)
    hosts: tuple[str, ...]  # besides the loopback names
    origins: tuple[str, ...]  # of the sites whose pages may call
