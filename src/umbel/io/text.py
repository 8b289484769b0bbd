"""Turns the bytes of a text file into text, whatever encoding it was saved in."""

import codecs
import io
import re
import sys
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from umbel.errors import InputError

MAX_BYTES = 64 << 20
SAMPLE_BYTES = 1 << 20  # from which the encoding is chosen
DOCUMENT_STARTS = (b"%PDF-", b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
PICTURE_STARTS = (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")
UTF_8 = ("utf-8", "utf-8-sig")
WESTERN = "cp1252"
# UTF-16, UTF-32 and ISO-2022 spell other letters with the bytes of ASCII.
NOT_BASED_ON_ASCII = re.compile(rb"\0|\x1b\$|\A\xff\xfe|\A\xfe\xff")
DAMAGED_BYTE = re.compile("[\udc80-\udcff]")  # as "surrogateescape" marks one
# What programs save text in today. Rarer encodings win short samples by chance, so they need --encoding.
DETECTED_ENCODINGS = (
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp1258", "cp874"),
    *("cp932", "euc_jis_2004", "iso2022_jp_2", "gb18030", "big5hkscs", "cp949"),
    *("iso8859-2", "iso8859-5", "iso8859-7", "koi8-r", "koi8-u", "cp850", "cp866", "mac-roman"),
)
# A few accents fit many encodings. Another must be this much more likely than the Western one to be chosen.
CLEAR_LEAD = 0.035


class DecodedText(NamedTuple):
    """A file's text, and what the user should know about how it was read."""

    text: str
    notes: list[str]


def source_name(path: str) -> str:
    return "standard input" if path == "-" else path


def read_bytes(path: str, most: int = MAX_BYTES) -> bytes:
    """Reads a whole file, or standard input for `-`."""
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


def read_text(path: str) -> str:
    return decode(read_bytes(path), source_name(path)).text


def decode(data: bytes, source: str, encoding: str | None = None, *, growing: bool = False) -> DecodedText:
    """Decodes a file's bytes, and turns every kind of line end into a newline.

    A `growing` file may end in half a letter, which is left for later.
    """
    chosen = choose_encoding(io.BytesIO(data), source, encoding, growing=growing)
    try:
        text = codecs.getincrementaldecoder(chosen)().decode(data, final=not growing)
    except UnicodeError as error:
        place = f" at byte {error.start}" if isinstance(error, UnicodeDecodeError) else ""
        name = chosen.removesuffix("-sig")
        raise InputError(f"{source} is not valid {name}{place}; save it as UTF-8 or give --encoding") from None
    text = plain_lines(without_nul(text, source))
    return DecodedText(text, encoding_notes(chosen, was_named=encoding is not None))


def choose_encoding(file: BinaryIO, source: str, encoding: str | None, *, growing: bool = False) -> str:
    """Returns the codec to read a file with: the `encoding` that the user named, UTF-8, or the one chardet finds."""
    start = file.read(SAMPLE_BYTES)
    if start.startswith(DOCUMENT_STARTS):
        raise InputError(f"{source} is a PDF, Office or zip file, not plain text")
    if start.startswith(PICTURE_STARTS):
        raise InputError(f"{source} is a picture, not text; `umbel ask` takes one with --image")
    if encoding is not None:
        return named_codec(encoding)
    if start.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    if NOT_BASED_ON_ASCII.search(start):
        return _detect(start)
    sample = _lines_beyond_ascii(file)
    is_whole = not growing and len(sample) < SAMPLE_BYTES
    return "utf-8" if _is_mostly_utf8(sample, is_whole) else _detect(sample)


def named_codec(encoding: str) -> str:
    """Returns Python's codec for a name that the user gave. The one for UTF-8 drops a byte order mark."""
    try:
        codec = codecs.lookup(encoding).name
        "".encode(codec)  # refuses codecs that are not for text, such as base64
    except (LookupError, ValueError):
        raise InputError(f"--encoding {encoding} is unknown; common ones are utf-8, cp1252 and shift_jis") from None
    return "utf-8-sig" if codec == "utf-8" else codec


def encoding_notes(encoding_used: str, was_named: bool) -> list[str]:
    """Returns a note if an encoding other than UTF-8 was detected, because detection can be wrong."""
    if was_named or encoding_used in UTF_8:
        return []
    return [f"read as {encoding_used}, because it is not UTF-8; if that is wrong, give --encoding"]


def _lines_beyond_ascii(file: BinaryIO) -> bytes:
    """Returns the first lines that can show a file's encoding, however late they come."""
    file.seek(0)
    sample = bytearray()
    for line in iter(partial(file.readline, SAMPLE_BYTES), b""):
        if not line.isascii():
            sample += line
        if len(sample) >= SAMPLE_BYTES:
            break
    return bytes(sample)


def _is_mostly_utf8(sample: bytes, is_whole: bool) -> bool:
    """A few damaged bytes must be refused by their place. Taken for another encoding, they would garble every line."""
    text, _ = codecs.utf_8_decode(sample, "surrogateescape", is_whole)
    damaged_bytes = len(DAMAGED_BYTE.findall(text))
    whole_letters = len(text) - len(text.encode("ascii", "ignore")) - damaged_bytes
    return whole_letters >= 2 * damaged_bytes


def _detect(sample: bytes) -> str:
    import chardet  # slow to import, and most files are UTF-8

    guesses = chardet.detect_all(
        sample, ignore_threshold=True, compat_names=False, include_encodings=DETECTED_ENCODINGS
    )
    close_guesses = [guess for guess in guesses if guess["confidence"] + CLEAR_LEAD > guesses[0]["confidence"]]
    if any(guess["encoding"] == WESTERN for guess in close_guesses):
        return WESTERN
    return guesses[0]["encoding"] or "latin-1"  # which takes any bytes, so that a binary file is refused for its NULs


def plain_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def without_nul(text: str, source: str) -> str:
    if "\0" in text:
        raise InputError(f"{source} holds NUL bytes, so it is not a text file")
    return text
