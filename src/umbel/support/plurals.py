"""Counts, lists and sizes in messages."""

from collections.abc import Sequence

from tqdm import tqdm


def counted(count: int, thing: str) -> str:
    """Such as "1 row" or "2,000 rows"."""
    return f"{count:,} {thing}" if count == 1 else f"{count:,} {thing}s"


def first_few(names: Sequence[str], most: int) -> str:
    """Such as "a, b" or "a, b and 3 more"."""
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most} more" if len(names) > most else listed


def in_units(size: float) -> str:
    """Bytes for people, such as 2.50GB."""
    return tqdm.format_sizeof(size, suffix="B")
