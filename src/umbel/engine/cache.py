"""The prefix cache. It can save time, and can never change an answer."""

import threading
from bisect import bisect_left, insort
from collections import OrderedDict
from dataclasses import dataclass, replace

from umbel.engine.snapshot import START, Snapshot
from umbel.tree.ids import Ids, shared_length


@dataclass
class CacheStats:
    hits: int = 0  # look-ups that found at least one token
    misses: int = 0
    reused_tokens: int = 0
    evictions: int = 0
    entries: int = 0
    bytes: int = 0  # memory that entries share counts once


class PrefixCache:
    """Least recently used snapshots under a byte budget. One cache serves one loaded model.

    Keys and values serve any prefix of their entry. A recurrent state serves its entry's whole path only, so a
    hybrid's checkpoints are entries of their own.
    """

    def __init__(self, budget: int, recurrent: bool) -> None:
        self.budget = budget
        self._recurrent = recurrent
        self._lock = threading.Lock()
        self._entries: OrderedDict[bytes, Snapshot] = OrderedDict()
        self._keys: list[bytes] = []  # sorted, so a path's longest match is its neighbour
        self._users: dict[int, int] = {}  # of each block of memory
        self._stats = CacheStats()

    @property
    def stats(self) -> CacheStats:
        with self._lock:
            return replace(self._stats, entries=len(self._entries))

    def clear(self) -> None:
        with self._lock:
            while self._entries:
                self._drop(next(iter(self._entries)))

    def find(self, ids: Ids) -> tuple[Snapshot, int]:
        """The deepest point from which `ids` can go on, and how far any entry agrees with them.

        A point at their end has the last row.
        """
        with self._lock:
            key, depth, shared = self._locate(ids)
            if not depth:
                self._stats.misses += 1
                return START, shared
            self._entries.move_to_end(key)
            self._stats.hits += 1
            self._stats.reused_tokens += depth
            return self._entries[key].cut(depth), shared

    def peek(self, ids: Ids) -> int:
        """The depth that `find` would give. It counts as no use."""
        with self._lock:
            return self._locate(ids)[1]

    def _locate(self, ids: Ids) -> tuple[bytes, int, int]:
        key, shared = self._longest_match(ids)
        if not self._recurrent:
            return key, shared if key == ids.tobytes() else max(0, min(shared, len(ids) - 1)), shared
        depth = shared
        while depth and ids[:depth].tobytes() not in self._entries:
            depth = self._shared_with_predecessor(ids[:depth])
        return ids[:depth].tobytes(), depth, shared

    def _longest_match(self, ids: Ids) -> tuple[bytes, int]:
        at = bisect_left(self._keys, ids.tobytes())
        matches = [(key, shared_length(self._entries[key].ids, ids)) for key in self._keys[max(0, at - 1) : at + 1]]
        return max(matches, key=lambda match: match[1], default=(b"", 0))

    def _shared_with_predecessor(self, ids: Ids) -> int:
        """Every entry that is a shorter prefix of `ids` is also a prefix of the key just before theirs."""
        at = bisect_left(self._keys, ids.tobytes())
        return shared_length(self._entries[self._keys[at - 1]].ids, ids) if at else 0

    def store(self, snapshot: Snapshot) -> None:
        """A snapshot above the whole budget is not stored and evicts nothing."""
        key = snapshot.ids.tobytes()
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return
            blocks = snapshot.storage()
            if sum(blocks.values()) + len(key) > self.budget:
                return
            self._entries[key] = snapshot
            insort(self._keys, key)
            self._stats.bytes += len(key) + sum(size for block, size in blocks.items() if block not in self._users)
            for block in blocks:
                self._users[block] = self._users.get(block, 0) + 1
            while self._stats.bytes > self.budget:
                self._drop(next(iter(self._entries)))
                self._stats.evictions += 1

    def _drop(self, key: bytes) -> None:
        del self._keys[bisect_left(self._keys, key)]
        self._stats.bytes -= len(key)
        for block, size in self._entries.pop(key).storage().items():
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                self._stats.bytes -= size
