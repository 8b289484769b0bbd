"""Runs of token ids."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from umbel.errors import InputError
from umbel.tree.pictures import PictureToken, pictures_of, with_pictures

Ids = NDArray[np.int64]


def frozen(ids: Ids) -> Ids:
    ids.flags.writeable = False
    return ids


NO_IDS = frozen(np.empty(0, np.int64))


def join(*runs: Iterable[int]) -> Ids:
    ids = frozen(np.concatenate([np.asarray(run, np.int64) for run in runs]))
    if not len(ids) or ids.min() >= 0:
        return ids
    return with_pictures(ids, (picture for run in runs for picture in pictures_of(run)))


def checked_ids(ids: object, vocabulary: int) -> Ids:
    """A private, read-only copy of a caller's ids."""
    expected = "token ids must be a flat list of whole numbers"
    try:
        array = np.asarray(ids)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(expected) from error
    if array.ndim != 1:
        found = f"shape {array.shape}" if array.ndim else type(ids).__name__
        raise InputError(f"{expected}, not {found}")
    if array.dtype.kind not in "iu" and not all(type(token) is int for token in array):
        raise InputError(f"{expected}, not {array.dtype.name} values")
    outside = np.flatnonzero((array < 0) | (array >= vocabulary)) if len(array) else NO_IDS
    listed = ids if isinstance(ids, list | tuple) else ()
    for at in outside:
        if not listed or type(listed[at]) is not PictureToken:
            raise InputError(f"token id {array[at]} at index {at} is outside the vocabulary (0 to {vocabulary - 1})")
    return join(listed if len(outside) else array)


def shared_length(a: Ids, b: Ids) -> int:
    """How many leading ids are equal."""
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length
