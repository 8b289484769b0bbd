"""States, instructions and descriptions are *content*: text, or any JSON value."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from umbel.errors import InputError

Content: TypeAlias = str | int | float | bool | Mapping[str, Any] | Sequence[Any] | None

MOST_NESTING = 64


def as_text(content: object) -> str:
    """Text stays as it is. Objects become `key: value` lines and arrays `- item` lines, nested by indenting."""
    return "" if content is None else "\n".join(_lines(content, 0))


def _lines(value: object, nesting: int) -> Iterator[str]:
    if nesting > MOST_NESTING:
        raise InputError(f"content is nested more than {MOST_NESTING} levels deep")
    if isinstance(value, Mapping) and value:
        entries = [(f"{_scalar(key)}:", item) for key, item in value.items()]
    elif isinstance(value, list | tuple) and value:
        entries = [("-", item) for item in value]
    else:
        yield from _scalar(value).split("\n")
        return
    for label, item in entries:
        lines = _lines(item, nesting + 1)
        # Further lines are indented, so a value can never pass for a key.
        own_lines = label != "-" and isinstance(item, Mapping | list | tuple) and item
        yield label if own_lines else f"{label} {next(lines)}"
        yield from (f"  {line}" for line in lines)


def _scalar(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"content holds {value}, which JSON does not allow")
    try:
        return json.dumps(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"content must be text or JSON, not {type(value).__name__}") from error
