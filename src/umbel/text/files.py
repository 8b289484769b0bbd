"""Text files as people save them."""

import codecs
import sys
from pathlib import Path

from umbel.errors import InputError

MOST_BYTES = 64 << 20
MARKS = (  # UTF-32 first: its little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def source_name(path: str) -> str:
    return "standard input" if path == "-" else path


def read_bytes(path: str, most: int = MOST_BYTES) -> bytes:
    """A file, or standard input for `-`."""
    try:
        if path == "-":
            data = sys.stdin.buffer.read(most + 1)
        else:
            with Path(path).open("rb") as file:
                data = file.read(most + 1)
    except OSError as error:
        raise InputError(f"cannot read {source_name(path)}: {error.strerror}") from None
    if len(data) > most:
        raise InputError(f"{source_name(path)} is larger than the limit of {most >> 20:,} MiB")
    return data


def read_text(path: str, most: int = MOST_BYTES) -> str:
    return decode(read_bytes(path, most), source_name(path))


def decode(data: bytes, source: str, growing: bool = False) -> str:
    """UTF-8, UTF-16, UTF-32 with a mark, or Windows-1252. Every kind of line end becomes a newline.

    A `growing` file may end in half a letter, which is left for the next read.
    """
    if data.startswith((b"%PDF-", b"PK\x03\x04")):
        raise InputError(f"{source} is a PDF, Office or zip file; save it as plain text first")
    if data.startswith((b"\x89PNG", b"\xff\xd8\xff")):
        raise InputError(f"{source} is a picture, not text; `umbel ask` takes one with --image")
    encoding = next((name for mark, name in MARKS if data.startswith(mark)), None) or _unmarked_encoding(data, growing)
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=not growing)
    except UnicodeDecodeError as error:
        raise InputError(f"{source} is not valid text at byte {error.start}; save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{source} holds NUL bytes, so it is not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _unmarked_encoding(data: bytes, growing: bool) -> str:
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > len(data) // 4 and not min(even, odd):
        return "utf-16-be" if even else "utf-16-le"
    valid, read = codecs.utf_8_decode(data, "ignore", not growing)
    # Damaged UTF-8 still has some whole multi-byte letters; guessing Windows-1252 would garble them.
    return "cp1252" if valid.isascii() and len(valid) < read else "utf-8"
