"""What a file's text is asked about as."""

from typing import Any

from umbel.io.documents.document import Document
from umbel.io.strict_json import parse_json


def parse_state(text: str, path: str) -> Any:
    """Returns the value in a file whose name ends in .json, and the text of any other."""
    return parse_json(text, path) if path.lower().endswith(".json") else text


def state_in(document: Document, path: str) -> Any:
    """As `parse_state`, but a document that has pages keeps them."""
    return document if document.page_starts else parse_state(document.text, path)
