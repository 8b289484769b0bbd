"""States, instructions and descriptions are *content*: text, images, or any JSON value that holds them."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from umbel.decisions.rich_text import RichText, TextWithImages
from umbel.errors import ContextError, InputError
from umbel.images.image import Image
from umbel.io.documents import Document

Content: TypeAlias = str | int | float | bool | Image | RichText | Document | Mapping[str, Any] | Sequence[Any] | None

MAX_NESTING = 64
MAX_RENDERED_CHARACTERS = 1 << 25  # of JSON: indenting can make it a hundred times longer than it was sent
CHARACTERS_PER_TOKEN = 4  # to estimate what is too long to tokenise
INDENT = "  "


class PlacedValue(NamedTuple):
    """A value without entries, and its place in the text that `render` gives."""

    value: object
    path: tuple[str | int, ...]  # the keys and indexes that lead to it
    start: int
    indent: int  # the spaces that were put after each of its line breaks


def render(content: object, max_tokens: int | None = None) -> RichText:
    """Content as the model reads it.

    Text stays as it is. Objects become `key: value` lines and arrays `- item` lines, nested by indenting.
    JSON that is too large to render is refused, as a `ContextError` if there are `max_tokens` to compare it with.
    """
    if content is None:
        return RichText()
    if not has_entries(content):
        return RichText.of(scalar(content))
    writer = _Writer(max_tokens)
    writer.write(content)
    return RichText.of(*writer.pieces)


def placed_values(content: object) -> list[PlacedValue]:
    """The content's values, in the order in which `render` writes them."""
    if not has_entries(content):
        return [] if content is None else [PlacedValue(content, (), 0, 0)]
    writer = _Writer(None, notes_places=True)
    writer.write(content)
    return writer.places


def as_text(content: object) -> str:
    """Content as plain text, in which an image stands as its `repr`."""
    return str(render(content))


def has_entries(value: object) -> bool:
    """Whether it is an object or an array, and not an empty one."""
    return isinstance(value, Mapping | list | tuple) and bool(value)


def scalar(value: object) -> str | Image | RichText:
    """A value without entries, as a piece of a `RichText`."""
    if isinstance(value, TextWithImages):
        return value.source
    if isinstance(value, str | Image | RichText):
        return value
    if isinstance(value, Document):
        return value.text
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"content holds {value}, which JSON does not allow")
    try:
        return json.dumps(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"content must be text or JSON, or an umbel.Image, not {type(value).__name__}") from error


class _Writer:
    """Renders JSON piece by piece, and counts each piece's characters before it builds it."""

    def __init__(self, max_tokens: int | None, notes_places: bool = False) -> None:
        self.pieces: list[str | Image | RichText] = []
        self.places: list[PlacedValue] = []
        self._notes_places = notes_places
        self._characters = 0
        self._max_tokens = max_tokens

    def write(self, value: Any, path: tuple[str | int, ...] = ()) -> None:
        """Goes on in the current line. Further lines are indented, so a value can never pass for a key."""
        if len(path) > MAX_NESTING:
            raise InputError(f"content is nested more than {MAX_NESTING} levels deep")
        indent = INDENT * len(path)
        if not has_entries(value):
            if self._notes_places:
                self.places.append(PlacedValue(value, path, self._characters, len(indent)))
            self._add(scalar(value), indent)
        elif isinstance(value, Mapping):
            for index, (key, item) in enumerate(value.items()):
                self._add("\n" if index else "", indent)
                self._add(scalar(key))
                self._add(":\n" if has_entries(item) else ": ", indent + INDENT)
                self.write(item, (*path, str(scalar(key))))
        else:
            for index, item in enumerate(value):
                self._add("\n- " if index else "- ", indent)
                self.write(item, (*path, index))

    def _add(self, piece: str | Image | RichText, indent: str = "") -> None:
        text = str(piece)
        self._characters += len(text) + len(indent) * text.count("\n")
        if self._characters > MAX_RENDERED_CHARACTERS:
            if self._max_tokens:
                raise ContextError(self._characters // CHARACTERS_PER_TOKEN, self._max_tokens, estimated=True)
            raise InputError(f"as text, this JSON has more than the limit of {MAX_RENDERED_CHARACTERS:,} characters")
        if isinstance(piece, str):
            self.pieces.append(piece.replace("\n", "\n" + indent))
        else:
            self.pieces.append(RichText.of(piece).indented(indent))


def images_in(content: object, nesting: int = 0) -> list[Image]:
    """Every image in the content, in keys too."""
    if isinstance(content, Image | RichText | TextWithImages):
        return RichText.of(scalar(content)).images
    if not isinstance(content, Mapping | list | tuple) or nesting > MAX_NESTING:
        return []
    parts = [*content, *content.values()] if isinstance(content, Mapping) else content
    return [image for part in parts for image in images_in(part, nesting + 1)]


def as_written(content: Any) -> Any:
    """The content with its writer's own placeholders where images were put."""
    return _with_plain_text(content, lambda text: str(text) if text.as_written is None else text.as_written)


def as_storable(content: Any) -> Any:
    """The content with a `repr` where images were put, so that it reads the same once it has been stored as JSON."""
    return _with_plain_text(content, str, image_as=repr)


def _with_plain_text(
    content: Any, plain: Callable[[RichText], str], image_as: Callable[[Image], object] = lambda image: image
) -> Any:
    def converted(part: Any) -> Any:
        if isinstance(part, RichText):
            return plain(part)
        if isinstance(part, Image):
            return image_as(part)
        if isinstance(part, Document):
            return part.text
        if isinstance(part, Mapping):
            return {converted(key): converted(item) for key, item in part.items()}
        return list(map(converted, part)) if isinstance(part, list | tuple) else part

    return converted(content)
