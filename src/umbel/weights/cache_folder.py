"""The folder of packed weights on disk, which all of a user's processes share. Its failures only ever cost time."""

from __future__ import annotations

import logging
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from umbel.errors import InputError
from umbel.io.sealed import is_trusted
from umbel.support.plurals import in_units
from umbel.weights.packed_file import PackedCheckpoint, read_packed, write_packed

log = logging.getLogger("umbel")

FOLDER_VARIABLE = "UMBEL_WEIGHT_CACHE"
BUDGET_VARIABLE = "UMBEL_WEIGHT_CACHE_BYTES"
OFF = "off"
DEFAULT_BUDGET = 20 * 10**9
# The folder may hold other files too, so only those with these endings are ever removed.
ENTRY_ENDING = ".umbel-weights"
DRAFT_ENDING = ".umbel-weights-draft"
LOCK_NAME = "umbel-weights.lock"
OWNER_ONLY = 0o700


@dataclass(frozen=True)
class CacheFolder:
    """Packed checkpoints by their keys, up to `budget` bytes in all. The least recently used leave first."""

    path: Path
    budget: int

    @staticmethod
    def from_environment() -> CacheFolder | None:
        """Returns the user's cache, or None if it is turned off."""
        setting = os.environ.get(FOLDER_VARIABLE, "").strip()
        budget = os.environ.get(BUDGET_VARIABLE, "").strip() or str(DEFAULT_BUDGET)
        if not budget.isdecimal():
            raise InputError(f"{BUDGET_VARIABLE} must be a whole number of bytes, not {budget!r}")
        if setting.lower() == OFF or not int(budget):
            return None
        usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "umbel", "weights")
        path = Path(os.path.expanduser(setting or usual))
        if path.is_absolute():
            return CacheFolder(path, int(budget))
        if setting:
            raise InputError(f"{FOLDER_VARIABLE} must be a folder's absolute path, or {OFF}, not {setting!r}")
        log.warning("umbel: there is no home folder to keep packed weights in; name another with %s", FOLDER_VARIABLE)
        return None

    def read(self, key: str) -> PackedCheckpoint | None:
        """Maps the entry with this key, if there is one that is whole and that no other user could have written."""
        entry = self._entry(key)
        try:
            if not entry.is_file():
                return None
            with entry.open("rb") as file:
                packed = read_packed(file, key) if is_trusted(os.fstat(file.fileno())) else None
        except OSError:
            return None
        with suppress(OSError):  # a read-only cache still serves
            os.utime(entry)
        return packed

    def write(self, key: str, packed: PackedCheckpoint) -> None:
        """Adds an entry, and evicts others to make room. If it cannot, it logs why."""
        from filelock import FileLock, Timeout  # only a first start needs it

        try:
            self.path.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
            with FileLock(self.path / LOCK_NAME, blocking=False):
                self._make_room(key, packed.nbytes)
                self._write_entry(key, packed)
        except Timeout:
            return  # another process is writing, most likely the same entry
        except OSError as error:
            log.warning(
                "umbel: the next start will be as slow, since the packed weights cannot be kept in %s: %s. "
                "Set %s to another folder, or to %s",
                *(self.path, error.strerror or error, FOLDER_VARIABLE, OFF),
            )
        else:
            log.warning("umbel: kept %s of packed weights in %s, for a quick start", in_units(packed.nbytes), self.path)

    def _entry(self, key: str) -> Path:
        return self.path / f"{key}{ENTRY_ENDING}"

    def _make_room(self, key: str, size: int) -> None:
        """Evicts until `size` more bytes fit the budget. It evicts nothing for an entry that will not be written."""
        if size > self.budget:
            raise OSError(f"they take {in_units(size)}, and {BUDGET_VARIABLE} allows {in_units(self.budget)}")
        # Under the lock, any draft is that of a process that was killed.
        for useless in (*self.path.glob(f"*{DRAFT_ENDING}"), self._entry(key)):
            useless.unlink(missing_ok=True)

        oldest_first = sorted(self.path.glob(f"*{ENTRY_ENDING}"), key=lambda entry: entry.lstat().st_mtime_ns)
        sizes = {entry: entry.lstat().st_size for entry in oldest_first}
        excess = sum(sizes.values()) + size - self.budget
        leaving = []
        freed = 0
        for entry in oldest_first:
            if freed < excess:
                leaving.append(entry)
                freed += sizes[entry]
        free = shutil.disk_usage(self.path).free + freed
        if 2 * size > free:
            raise OSError(f"they take {in_units(size)}, more than half of the {in_units(free)} that are free")
        for entry in leaving:
            entry.unlink(missing_ok=True)  # a process that has mapped it keeps it

    def _write_entry(self, key: str, packed: PackedCheckpoint) -> None:
        """It does not wait for the disk: an entry that a power cut has torn fails its checksum."""
        descriptor, draft = tempfile.mkstemp(DRAFT_ENDING, dir=self.path)  # which only its owner may read
        try:
            with open(descriptor, "wb") as file:
                write_packed(file, key, packed)
            os.replace(draft, self._entry(key))
        finally:
            Path(draft).unlink(missing_ok=True)
