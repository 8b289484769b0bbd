"""Snapshots of models on the Hugging Face hub. Its library is slow to import, so each function does that itself."""

import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from umbel.errors import ModelError, UmbelError, UnsupportedError
from umbel.support.plurals import in_units

log = logging.getLogger("umbel")

SECONDS_TO_ANSWER = 10


@dataclass(frozen=True)
class HubSnapshot:
    """One commit of a repository in the hub's cache. Other programs share the cache, so any file may be missing."""

    name: str
    path: Path

    @property
    def commit(self) -> str:
        return self.path.name

    def listing(self) -> set[str] | None:
        """Returns the names of all the commit's files, or None if no download has recorded them."""
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            return {file.path for file in get_cached_repo_tree(self.name, revision=self.commit)}
        except errors.CachedRepoTreeNotFoundError:
            return None

    def lacking(self, files: Iterable[str]) -> list[str]:
        """Returns those of `files` that are not on disk, and that the commit has or may have."""
        from huggingface_hub import try_to_load_from_cache

        listing = self.listing()
        # The look-up gives None for a file that is neither on disk nor remembered to be absent.
        unseen = [file for file in files if try_to_load_from_cache(self.name, file, revision=self.commit) is None]
        return unseen if listing is None else [file for file in unseen if file in listing]

    def download(self, files: Sequence[str]) -> None:
        """Downloads those of `files` that the commit has. It checks the disk and says their size first."""
        from huggingface_hub import hf_hub_download, snapshot_download

        with _naming_failures(self.name, self.commit):
            on_hub = _files_on_hub(self.name, self.commit)
            wanted = [file for file in files if file in on_hub]
            if not wanted:
                return
            previews = [hf_hub_download(self.name, file, revision=self.commit, dry_run=True) for file in wanted]
            self._announce(sum(preview.file_size or 0 for preview in previews if preview.will_download))
            snapshot_download(self.name, revision=self.commit, allow_patterns=wanted)

    def _announce(self, size: int) -> None:
        if not size:  # an earlier commit has the same files
            return
        cache = self.path.parents[2]
        free = shutil.disk_usage(self.path).free
        if size > free:
            raise ModelError(
                f"{self.name} needs {in_units(size)} of disk, but {cache} has {in_units(free)} free; "
                "make room, or set HF_HOME to a folder on another disk"
            )
        log.warning("umbel: downloading %s (%s) to %s", self.name, in_units(size), cache)


def is_hub_name(name: str) -> bool:
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True


def snapshot_on_disk(name: str, revision: str | None, files: Iterable[str]) -> HubSnapshot | None:
    """Returns the revision's snapshot if it is on disk and has any of `files`, without using the network."""
    from huggingface_hub import try_to_load_from_cache

    for file in files:
        path = try_to_load_from_cache(name, file, revision=revision)
        if isinstance(path, str):
            return HubSnapshot(name, Path(path).parent)
    return None


def download(name: str, revision: str | None, files: Sequence[str]) -> HubSnapshot:
    """Asks the hub which commit the revision is now, and downloads those of `files` that it has."""
    from huggingface_hub import snapshot_download

    with _naming_failures(name, revision):
        on_hub = _files_on_hub(name, revision)
        refuse_gguf(name, on_hub)
        if on_hub.isdisjoint(files):
            raise ModelError(f"{name} is not a model or an adapter: it has no config.json")
        return HubSnapshot(name, Path(snapshot_download(name, revision=revision, allow_patterns=list(files))))


def refuse_gguf(name: str, files: Iterable[str]) -> None:
    """Refuses a model whose only weights are in llama.cpp's format."""
    suffixes = {Path(file).suffix.lower() for file in files}
    if ".gguf" in suffixes and ".safetensors" not in suffixes:
        raise UnsupportedError(
            f"{name} holds GGUF weights, which are for llama.cpp; name the safetensors model that it was made from"
        )


def _files_on_hub(name: str, revision: str | None) -> set[str]:
    """Lists a revision's files. It goes before each download, which would hide or long retry a failure to connect."""
    from huggingface_hub import HfApi

    info = HfApi().model_info(name, revision=revision, timeout=SECONDS_TO_ANSWER)
    return {file.rfilename for file in info.siblings or []}


@contextmanager
def _naming_failures(name: str, revision: str | None) -> Iterator[None]:
    """Turns whatever goes wrong on the way to the hub into one line that names the cause."""
    from huggingface_hub import errors

    try:
        yield
    except UmbelError:
        raise
    except errors.GatedRepoError as error:
        raise ModelError(f"{name} is gated: accept its terms on the hub, then run `hf auth login`") from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{name} has no revision {revision!r}") from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError(f"{name!r} is not a folder here or a public model on the hub") from error
    except Exception as error:  # the hub's HTTP client has errors of its own, and changes between releases
        cause = error.__cause__ or error
        refusals = [link for link in (error, cause) if isinstance(link, errors.HfHubHTTPError)]
        if any(refusal.response.status_code == HTTPStatus.TOO_MANY_REQUESTS for refusal in refusals):
            raise ModelError(
                f"{name} could not be downloaded: the hub's rate limit was reached; "
                "wait a few minutes, or run `hf auth login` for a higher limit"
            ) from error
        first_line = (str(cause).strip() or type(error).__name__).splitlines()[0]
        raise ModelError(f"{name} could not be downloaded; check the name and the network ({first_line})") from error
