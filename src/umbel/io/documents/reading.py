"""Hands a file to the reader for its format."""

import os
from pathlib import PurePath

from umbel.errors import InputError, UmbelError
from umbel.io.documents.document import Document
from umbel.io.documents.formats import Format, format_of
from umbel.io.text import decode, named_codec, read_bytes, source_name

MAX_BYTES = 256 << 20


def read_document(path: str | os.PathLike[str], encoding: str | None = None) -> Document:
    """Reads a text, PDF, Word (.docx), HTML or e-mail (.eml) file. Its content says which it is.

    `encoding` is that of text, HTML or e-mail; without it, the encoding is detected. The path `-` is standard input.
    Raises `InputError` for a file that is damaged, too large or of another format.
    """
    path = os.fspath(path)
    if encoding is not None:
        named_codec(encoding)  # a misspelt name is an error even where the format needs none
    return parse_document(read_bytes(path, MAX_BYTES), source_name(path), encoding)


def parse_document(data: bytes, source: str, encoding: str | None = None) -> Document:
    """Reads the content of the file that is named `source`."""
    file_format = format_of(data, PurePath(source).suffix.lower(), source)
    try:
        document = _read_as(file_format, data, source, encoding)
    except (UmbelError, MemoryError, ImportError):
        raise
    except Exception as error:  # a damaged file can fail anywhere in a library
        raise InputError(f"{source} is not a readable {file_format.value}; open it and save it again") from error
    if file_format is not Format.TEXT and not document.text.strip():
        reasons = "".join(f"; {note}" for note in document.notes)
        raise InputError(f"{source} has no text{reasons}")
    return document


def _read_as(file_format: Format, data: bytes, source: str, encoding: str | None) -> Document:
    """Each reader is imported when it is first needed, which keeps `import umbel` quick."""
    match file_format:
        case Format.PDF:
            from umbel.io.documents.pdf.reader import read_pdf

            return read_pdf(data, source)
        case Format.WORD:
            from umbel.io.documents.word.reader import read_word

            return read_word(data, source)
        case Format.HTML:
            from umbel.io.documents.html.reader import read_html

            return read_html(data, source, encoding)
        case Format.MAIL:
            from umbel.io.documents.mail import read_mail

            return read_mail(data, source, encoding)
        case Format.TEXT:
            decoded = decode(data, source, encoding)
            return Document(decoded.text, decoded.notes)
