"""The files that the user lets agents ask about."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from umbel.errors import InputError


class AllowedFolders:
    """Folders, and all that is below them but for hidden files and links that lead out."""

    def __init__(self, folders: Sequence[str]) -> None:
        self.roots = [Path(folder).expanduser().resolve() for folder in folders]
        for folder, root in zip(folders, self.roots, strict=True):
            if not folder or not root.is_dir():
                raise InputError(f"--allow needs a folder, and {folder!r} is not one")

    def file(self, path: str) -> Path:
        """The file at an absolute path, or at a relative one in exactly one of the folders."""
        found = {file for root in self.roots if (file := self._if_allowed(root / path))}
        if len(found) > 1:
            raise InputError(f"{path} is in more than one allowed folder; give its absolute path")
        if not found:  # the same words for every cause, so that they tell nothing of what is outside
            raise InputError(f"{path} is no file in the allowed folders; list_files shows those")
        return found.pop()

    def files(self, pattern: str) -> Iterator[Path]:
        """The files whose name, or whose path from their allowed folder, matches in any letter case."""
        for root in self.roots:
            for folder, subfolders, names in os.walk(root):
                subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
                for name in sorted(names):
                    path = Path(folder, name)
                    spellings = (name, path.relative_to(root).as_posix())
                    matches = any(fnmatchcase(text.casefold(), pattern.casefold()) for text in spellings)
                    if matches and self._if_allowed(path):
                        yield path

    def _if_allowed(self, path: Path) -> Path | None:
        """Where the path really leads, if that is an ordinary file that may be read."""
        try:
            real = Path(os.path.realpath(path, strict=True))
        except (OSError, ValueError):
            return None
        for root in self.roots:
            if real.is_relative_to(root) and not any(part.startswith(".") for part in real.relative_to(root).parts):
                return real if real.is_file() else None
        return None
