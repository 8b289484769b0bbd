"""States on disk, behind the prefix cache. Like the cache, it can save time and can never change an answer.

A record is named by a hash of all that decides its bits, and of the path's ids up to its depth. So paths that begin
alike share their pages, and a look-up needs no list of what is there.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from umbel.engine.checkpoints import spaced_depths, states_after_one_token
from umbel.engine.snapshot import Snapshot
from umbel.engine.state_records import RecordMaker, SnapshotBuilder
from umbel.io.store_folder import BLOCK_BYTES, Record, StoreFolder
from umbel.models.interface import Decoder, States
from umbel.support.build import build_digest
from umbel.support.locks import leaf_lock
from umbel.support.plurals import in_units
from umbel.support.version import VERSION
from umbel.tree.ids import Ids

MIN_TOKENS = 64  # a shorter path would take a whole page on disk, to save next to nothing
MAX_CHECKPOINTS = 8  # of one path, besides its end: a recurrent state may be as large as a thousand tokens' keys


@dataclass
class StoreStats:
    hits: int = 0  # look-ups that found more of a path than memory held
    misses: int = 0
    tokens: int = 0  # that the hits added
    damaged: int = 0  # files


class Store:
    """A store's folder and its counts, which the engines of one loader share."""

    def __init__(self, folder: StoreFolder) -> None:
        self.folder = folder
        self._stats = StoreStats()
        self._lock = leaf_lock()

    @property
    def stats(self) -> StoreStats:
        with self._lock:
            return replace(self._stats, damaged=self.folder.damaged)

    def count_look_up(self, found_tokens: int) -> None:
        with self._lock:
            self._stats.hits += found_tokens > 0
            self._stats.misses += found_tokens == 0
            self._stats.tokens += found_tokens


def store_key(*parts: str) -> str:
    """Names what this build of Umbel computes from `parts`. Others choose the texts, so the hash is a strong one."""
    return hashlib.sha256(ascii([VERSION, build_digest(), *parts]).encode()).hexdigest()


class RecordNames:
    """The names of the records along one path. They sort by depth, so the folder evicts a path from its end."""

    def __init__(self, key: str, path: Ids, page_tokens: int) -> None:
        self._path = path
        self._page_tokens = page_tokens
        self._hashes = [hashlib.sha256(key.encode())]  # after each number of whole pages
        for end in range(page_tokens, len(path) + 1, page_tokens):
            self._hashes.append(self._hashes[-1].copy())
            self._hashes[-1].update(path[end - page_tokens : end].tobytes())
        self.pages = [self._name(end, "page") for end in range(page_tokens, len(path) + 1, page_tokens)]

    def end(self, depth: int) -> str:
        return self._name(depth, "state")

    def _name(self, depth: int, kind: str) -> str:
        pages = depth // self._page_tokens
        digest = self._hashes[pages].copy()
        digest.update(self._path[pages * self._page_tokens : depth].tobytes())
        return f"{depth:08}-{kind}-{digest.hexdigest()[:40]}"


class RecordSizes(NamedTuple):
    """About how many bytes a decoder's records take."""

    page: int
    end: int  # without a partial page


class StoredStates:
    """The part of a store that holds one decoder's states. `other_makers` is what else decides their bits."""

    def __init__(self, store: Store, decoder: Decoder, fingerprint: bytes, other_makers: str) -> None:
        assert decoder.ops.codec
        self._store = store
        self._folder = store.folder
        self._decoder = decoder
        self._codec = decoder.ops.codec
        self._fingerprint = fingerprint
        self._key = store_key(fingerprint.hex(), self._codec.layout, other_makers)
        self._maker = RecordMaker(self._codec, decoder.recurrent_layers)
        self._sizes: RecordSizes | None = None

    def checkpoint_depths(self, start: int, end: int) -> Sequence[int]:
        """Where a path of `end` tokens has stored checkpoints, after `start`."""
        return spaced_depths(start, end, MAX_CHECKPOINTS) if self._decoder.recurrent_layers else ()

    def find(self, path: Ids, known: Snapshot) -> Snapshot:
        """The deepest snapshot from which `path` can go on: a stored one, or else `known`, which is on that path.

        A snapshot at its very end always has its last row.
        """
        if len(path) < MIN_TOKENS or known.depth == len(path):
            return known
        names = self._names(path)
        unreadable: set[str] = set()
        while (found := self._read_deepest(path, names, known, unreadable)) is None:
            pass  # one more record is known to be unreadable, so the next try will stop short of it
        self._store.count_look_up(found.depth - known.depth)
        return found

    def save(self, end: Snapshot, on_the_way: Sequence[Snapshot] = ()) -> None:
        """Writes what the store lacks of a path, and marks the rest as used. It picks the checkpoints that it wants."""
        if end.depth < MIN_TOKENS:
            return
        if self._bytes_for(end.depth, end.states) > self._folder.budget:
            budget = in_units(self._folder.budget)
            self._folder.say_once(f"a state that is larger than the store's whole budget of {budget} is not kept")
            return
        names = self._names(end.ids)
        family = set(self._family(names, end.depth))
        wanted_depths = self.checkpoint_depths(0, end.depth)
        points = [*(point for point in on_the_way if point.depth in wanted_depths), end]
        if all(map(self._folder.has, [*names.pages, *(names.end(point.depth) for point in points)])):
            self._folder.touch(family)
        else:
            self._folder.write(self._missing_records(names, points), family)

    def touch(self, path: Ids) -> None:
        """Marks what the store has of a path as used."""
        self._folder.touch(self._family(self._names(path), len(path)))

    def bytes_for(self, tokens: int) -> int:
        """About what a path of that length takes in the store, if it shares nothing."""
        if tokens < MIN_TOKENS:
            return 0
        return self._bytes_for(tokens, () if self._sizes else states_after_one_token(self._decoder))

    def _bytes_for(self, tokens: int, sample: States) -> int:
        if self._sizes is None:
            self._sizes = self._measure(sample)
        pages = -(-tokens // self._codec.page_tokens)
        return pages * self._sizes.page + (1 + len(self.checkpoint_depths(0, tokens))) * self._sizes.end

    def _measure(self, states: States) -> RecordSizes:
        page_bytes, recurrent_bytes = self._maker.content_bytes(states)
        return RecordSizes(page_bytes + BLOCK_BYTES, recurrent_bytes + BLOCK_BYTES)

    def _names(self, path: Ids) -> RecordNames:
        return RecordNames(self._key, path, self._codec.page_tokens)

    def _family(self, names: RecordNames, depth: int) -> list[str]:
        return [*names.pages, *map(names.end, (*self.checkpoint_depths(0, depth), depth))]

    def _missing_records(self, names: RecordNames, points: Sequence[Snapshot]) -> Iterator[Record]:
        """Shallow to deep, so that whatever part of them gets written is of use. Each is made when it is needed."""
        first_page = 0
        for point in points:
            whole_pages = point.depth // self._codec.page_tokens
            for page in range(first_page, whole_pages):
                if not self._folder.has(names.pages[page]):
                    yield self._maker.page(names.pages[page], point, page)
            first_page = whole_pages
            if not self._folder.has(names.end(point.depth)):
                yield self._maker.end(names.end(point.depth), point)

    def _read_deepest(self, path: Ids, names: RecordNames, known: Snapshot, unreadable: set[str]) -> Snapshot | None:
        """None if a record could not be read. That one is added to `unreadable`."""
        page_tokens = self._codec.page_tokens
        depth, has_end = self._deepest(len(path), names, known.depth, unreadable)
        if depth <= known.depth:
            return known
        builder = SnapshotBuilder(self._codec, self._decoder.recurrent_layers, known)
        is_whole = True
        for name in names.pages[known.depth // page_tokens : depth // page_tokens]:
            # It reads on after a damaged page, so that one run finds and replaces them all.
            page = self._folder.read(name)
            if page is None:
                unreadable.add(name)
                is_whole = False
            elif is_whole:
                builder.add_page(page)
        if has_end:
            end = self._folder.read(names.end(depth))
            if end is None:
                unreadable.add(names.end(depth))
                is_whole = False
            elif is_whole:
                builder.add_end(end, depth)
        return builder.snapshot(path, self._fingerprint) if is_whole else None

    def _deepest(self, length: int, names: RecordNames, known_depth: int, unreadable: set[str]) -> tuple[int, bool]:
        """How far the records that are there reach along a path, and whether an end record lies at that depth."""

        def is_there(name: str) -> bool:
            return name not in unreadable and self._folder.has(name)

        page_tokens = self._codec.page_tokens
        pages = known_depth // page_tokens
        while pages < len(names.pages) and is_there(names.pages[pages]):
            pages += 1
        # Histories can go on from any page. They have no last row there, so at least one token is left to compute.
        without_end = 0 if self._decoder.recurrent_layers else min(pages, (length - 1) // page_tokens) * page_tokens
        for depth in range(min(length, (pages + 1) * page_tokens - 1), max(known_depth, without_end), -1):
            if is_there(names.end(depth)):
                return depth, True
        return without_end, False
