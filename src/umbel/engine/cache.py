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
    """Least recently used snapshots under a byte budget. One cache serves one loaded model."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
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

    def find(self, ids: Ids) -> Snapshot:
        """The deepest point from which `ids` can go on. At their end it has the last row."""
        with self._lock:
            key = ids.tobytes()
            at = bisect_left(self._keys, key)
            neighbours = self._keys[max(0, at - 1) : at + 1]
            if key in self._entries:
                depth = len(ids)
            else:
                matches = [(shared_length(self._entries[other].ids, ids[:-1]), other) for other in neighbours]
                depth, key = max(matches, default=(0, b""))
            if not depth:
                self._stats.misses += 1
                return START
            self._entries.move_to_end(key)
            self._stats.hits += 1
            self._stats.reused_tokens += depth
            return self._entries[key].cut(depth)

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
