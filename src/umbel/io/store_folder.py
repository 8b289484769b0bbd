"""The store's folder: many sealed files under one byte budget, which all of a user's processes may share.

Once it is open, its failures only ever cost time. Readers take no lock, since a file appears whole or not at all.
Nothing waits for the disk: a file that a power cut has torn fails its checksum.
"""

import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from umbel.errors import InputError
from umbel.io.sealed import SEAL_BYTES, checked_index, is_trusted, sealed
from umbel.support.locks import leaf_lock
from umbel.support.plurals import in_units

log = logging.getLogger("umbel")

VERSION = 1
DEFAULT_BUDGET = 20 * 10**9
# The user's folder may be open to others, and may hold other files, so Umbel keeps to one of its own inside it.
OWN_FOLDER = "umbel-store"
ENDING = ".entry"
DRAFT = "draft"  # there is one writer at a time, so each clears away what a killed one left
LOCK = "lock"
USAGE = "usage"  # holds no less than the bytes of all entries, which spares most writers a scan
USAGE_DIGITS = 20
LOCK_SECONDS = 10
BLOCK_BYTES = 4096  # a file takes whole blocks of the disk
FILL_AFTER_EVICTING = 0.9  # of the budget, so that scans are rare
MIN_FREE_BYTES = 2 * 10**9  # that are left on the disk; on a small one, a tenth of it


@dataclass(frozen=True)
class Record:
    """What is to be written under a name."""

    name: str
    index: dict[str, Any]  # in JSON's types
    content: Sequence[memoryview] = ()


@dataclass(frozen=True)
class Found:
    """An entry that was read and checked."""

    index: dict[str, Any]
    content: memoryview


class _Entry(NamedTuple):
    name: str
    used_at: int
    size: int


class _NoRoom(Exception):
    """All that is in the store has to stay."""


class StoreFolder:
    """Entries by their names. The least recently used leave first, and among equals those with the last names."""

    def __init__(self, path: str | os.PathLike[str], budget: int) -> None:
        """Makes the folder if there is none, and refuses one that another user could change."""
        self.path = Path(os.path.expanduser(path))
        self.budget = budget
        self.damaged = 0  # entries that were found so
        self._own = self.path.absolute() / OWN_FOLDER
        self._keeps_since: int | None = None
        self._is_full = False  # of entries that it keeps
        self._said: set[str] = set()
        self._lock = leaf_lock()
        try:
            self._make_folder()
            is_private = is_trusted(self._own.stat())
        except OSError as error:
            raise InputError(f"the store {self.path} cannot be used as a folder: {error.strerror or error}") from None
        if not is_private:
            raise InputError(
                f"other users can change {self._own}, so it cannot be trusted; "
                "make it yours alone (chmod 700), or choose another store"
            )

    def keep_all_from_now_on(self) -> None:
        """Nothing that is written or touched from now on is evicted by this object: when full, it stops writing.

        A pass over more than the budget would otherwise evict each entry just before the next pass needs it.
        """
        self._keeps_since = time.time_ns()

    def has(self, name: str) -> bool:
        return os.path.isfile(self._file(name))

    def used_bytes(self) -> int:
        """About what all entries take."""
        with suppress(OSError), open(self._own / USAGE, "rb") as usage:
            return self._usage_in(usage)
        return 0

    def capacity(self) -> int:
        """The most that entries can take: the budget, or less on a disk that has no room for it."""
        with suppress(OSError):
            return max(0, min(self.budget, self.used_bytes() + self._room_on_disk()))
        return self.budget

    def read(self, name: str) -> Found | None:
        """The entry, if it is whole and no other user could have written it. A damaged one is removed."""
        if not self.has(name):
            return None
        try:
            with open(self._file(name), "rb", buffering=0) as file:
                content = memoryview(file.read() if is_trusted(os.fstat(file.fileno())) else b"")
        except FileNotFoundError:  # another process has just evicted it
            return None
        except OSError:
            content = memoryview(b"")
        index = checked_index(name, content)
        if index and index["version"] == VERSION:
            return Found(index, content)
        with self._lock:
            self.damaged += 1
        self.say_once(f"the store {self.path} holds damaged or foreign files; what they held is computed again")
        with suppress(OSError):
            os.unlink(self._file(name))
        return None

    def touch(self, names: Iterable[str]) -> None:
        """Marks those of the entries that exist as used, all at the same moment."""
        now = time.time_ns()
        for name in names:
            with suppress(OSError):  # a read-only store still serves
                os.utime(self._file(name), ns=(now, now))

    def write(self, records: Iterable[Record], family: Collection[str]) -> None:
        """Adds entries in order, for as long as there is room. If it has to stop, it says why.

        `family` names them, and those without which they are useless. None of these is evicted for another.
        """
        try:
            with self._writing() as usage:
                used = self._usage_in(usage)
                for record in records:
                    used = self._write_one(record, family, usage, used)
        except _NoRoom:
            self.say_once(f"the store {self.path} has reached its budget of {in_units(self.budget)}, and keeps no more")
        except OSError as error:
            self.say_once(f"the store {self.path} cannot keep more: {error.strerror or error}; no answer changes")
        self.touch(family)

    def say_once(self, note: str) -> None:
        with self._lock:
            is_new = note not in self._said
            self._said.add(note)
        if is_new:
            log.warning("umbel: %s", note)

    def _file(self, name: str) -> str:
        return f"{self._own}{os.sep}{name}{ENDING}"

    def _make_folder(self) -> None:
        self._own.mkdir(0o700, parents=True, exist_ok=True)

    @contextmanager
    def _writing(self) -> Iterator[BinaryIO]:
        """Holds the lock, which the system frees if this process is killed. Gives the file of the usage."""
        from filelock import FileLock, Timeout  # a run that only reads does without it

        self._make_folder()  # the user may have removed it, to empty the store
        lock = FileLock(self._own / LOCK, timeout=LOCK_SECONDS, mode=0o600)
        try:
            lock.acquire()
        except Timeout:
            raise OSError(f"another process has been writing to it for {LOCK_SECONDS} seconds") from None
        try:
            with open(self._own / USAGE, "r+b", buffering=0, opener=_private(os.O_CREAT)) as usage:
                yield usage
        finally:
            lock.release()

    def _usage_in(self, usage: BinaryIO) -> int:
        digits = checked_index(USAGE, memoryview(usage.read()))
        return sum(entry.size for entry in self._entries()) if digits is None else int(digits)

    def _write_one(self, record: Record, family: Collection[str], usage: BinaryIO, used: int) -> int:
        """Returns the bytes that are used after it."""
        index = json.dumps({"version": VERSION, **record.index}).encode()
        size = _on_disk(sum(part.nbytes for part in record.content) + len(index) + SEAL_BYTES)
        draft = self._own / DRAFT
        draft.unlink(missing_ok=True)
        if used + size > self.budget and not self._is_full:
            used = self._evict_for(size, family)
            _set_usage(usage, used)
        if used + size > self.budget:
            raise _NoRoom
        if size > self._room_on_disk():
            raise OSError("the disk is nearly full")

        _set_usage(usage, used + size)  # first, so that a kill leaves it too high and never too low
        try:
            with open(draft, "xb", opener=_private()) as file:
                file.writelines(sealed(record.name, record.content, index))
            os.replace(draft, self._file(record.name))
        finally:
            draft.unlink(missing_ok=True)
        return used + size

    def _room_on_disk(self) -> int:
        disk = shutil.disk_usage(self._own)
        return disk.free - min(MIN_FREE_BYTES, disk.total // 10)

    def _evict_for(self, size: int, family: Collection[str]) -> int:
        """Makes room for `size` more bytes if it can, and returns the bytes that are still used."""
        entries = sorted(self._entries(), key=lambda entry: entry.name, reverse=True)
        entries.sort(key=lambda entry: entry.used_at)
        used = sum(entry.size for entry in entries)
        if used + size <= self.budget:
            return used
        now = time.time_ns()
        for entry in entries:
            if used + size <= FILL_AFTER_EVICTING * self.budget:
                break
            is_kept = self._keeps_since is not None and self._keeps_since <= entry.used_at <= now
            if not is_kept and entry.name not in family:
                with suppress(FileNotFoundError):
                    os.unlink(self._file(entry.name))
                used -= entry.size
        self._is_full = self._keeps_since is not None and used + size > self.budget
        return used

    def _entries(self) -> Iterator[_Entry]:
        with os.scandir(self._own) as files:
            for file in files:
                with suppress(FileNotFoundError):  # a reader has just found it damaged
                    if file.name.endswith(ENDING) and file.is_file():
                        status = file.stat()
                        yield _Entry(file.name.removesuffix(ENDING), status.st_mtime_ns, _on_disk(status.st_size))


def _on_disk(size: int) -> int:
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES


def _set_usage(usage: BinaryIO, used: int) -> None:
    """Overwrites it in place, so its length must not change."""
    usage.seek(0)
    usage.write(b"".join(sealed(USAGE, (), json.dumps(f"{used:0{USAGE_DIGITS}}").encode())))
    usage.truncate()


def _private(more_flags: int = 0) -> Callable[[str, int], int]:
    """An opener that makes files which only their owner may read."""
    return lambda path, flags: os.open(path, flags | more_flags, 0o600)
