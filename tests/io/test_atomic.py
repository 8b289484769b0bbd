"""Replacing files without losing anything."""

import errno
import os
import stat
from pathlib import Path

import pytest

from umbel.errors import InputError
from umbel.io.atomic import check_replaceable, check_writable, replace_file, replace_keeping_old


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(text, name="a.csv"):
    return replace_keeping_old(Path(name), lambda draft: draft.write_text(text))


def files(folder="."):
    return {path.name: path.read_text() for path in Path(folder).iterdir() if path.is_file()}


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def test_each_old_content_is_kept_once():
    kept = [write(text) for text in ("one", "one", "two", "one", "six")]
    assert kept == [None, None, Path("a.old-1.csv"), Path("a.old-2.csv"), Path("a.old-1.csv")]
    assert files() == {"a.csv": "six", "a.old-1.csv": "one", "a.old-2.csv": "two"}


@pytest.mark.posix
def test_a_link_or_a_folder_is_no_backup():
    write("old")
    Path("a.old-1.csv").symlink_to("a.csv")
    Path("a.old-2.csv").symlink_to("nowhere")
    Path("a.old-3.csv").mkdir()
    assert write("new") == Path("a.old-4.csv")
    assert Path("a.old-4.csv").read_text() == "old"


@pytest.mark.posix
@pytest.mark.parametrize("permissions", [0o600, 0o664, 0o444])
def test_the_new_file_and_the_backup_have_the_old_mode(permissions):
    write("old")
    os.chmod("a.csv", permissions)
    os.utime("a.csv", (1000, 1000))
    draft_modes = []
    backup = replace_keeping_old(Path("a.csv"), lambda draft: draft_modes.append(mode(draft)))
    assert (mode("a.csv"), mode(backup), draft_modes) == (permissions, permissions, [0o600])
    assert backup.stat().st_mtime == 1000


@pytest.mark.posix
def test_a_new_file_has_the_usual_mode():
    Path("usual").touch()
    write("new")
    assert mode("a.csv") == mode("usual")


@pytest.mark.posix
def test_a_link_goes_on_pointing_at_the_file():
    Path("shared").mkdir()
    Path("a.csv").symlink_to("shared/real.csv")
    check_writable(Path("a.csv"))
    assert write("old") is None
    assert write("new") == Path("shared/real.old-1.csv").resolve()
    replace_file(Path("a.csv"), b"newer")
    assert Path("a.csv").is_symlink()
    assert files("shared") == {"real.csv": "newer", "real.old-1.csv": "old"}


def test_a_failed_draft_or_backup_changes_nothing(monkeypatch):
    write("old")
    with pytest.raises(InputError, match=r"cannot write a\.csv: No space"):
        replace_keeping_old(Path("a.csv"), failing(errno.ENOSPC))
    monkeypatch.setattr("shutil.copyfile", failing(errno.ENOSPC))
    with pytest.raises(InputError, match="No space"):
        write("new")
    assert files() == {"a.csv": "old"}


def test_checking_changes_nothing():
    write("old")
    check_writable(Path("a.csv"))
    check_writable(Path("b.csv"))
    assert files() == {"a.csv": "old"}
    assert os.stat("a.csv").st_nlink == 1


@pytest.mark.posix
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("no/a.csv", "folder that exists"),
        ("file/a.csv", "folder that exists"),
        ("dangling", "folder that exists"),
        (".", "not a folder"),
        ("pipe", "a pipe"),
        ("loop", "symbolic links"),
        ("a" * 300, "too long"),
        ("a" * 250, "too long"),  # no room for a draft's name
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_written_is_refused(name, cause):
    Path("file").touch()
    Path("dangling").symlink_to("no/a.csv")
    Path("loop").symlink_to("loop")
    os.mkfifo("pipe")
    with pytest.raises(InputError, match=cause):
        check_writable(Path(name))


def test_a_mounted_file_is_refused_but_a_disk_without_links_is_not(monkeypatch):
    write("old")
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    check_writable(Path("a.csv"))
    monkeypatch.setattr(os, "link", failing(errno.EXDEV))
    with pytest.raises(InputError, match="mount point"):
        check_writable(Path("a.csv"))


def test_a_mounted_folder_is_refused(monkeypatch):
    Path("out").mkdir()
    monkeypatch.setattr(os.path, "ismount", lambda path: path == Path("out"))
    with pytest.raises(InputError, match="mount point"):
        check_replaceable(Path("out"), "mark", ["mark"])


@pytest.mark.posix
def test_another_users_file_in_a_shared_folder_is_refused(monkeypatch):
    write("old")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    check_writable(Path("a.csv"))
    os.chmod(".", 0o1777)
    with pytest.raises(InputError, match="another user"):
        check_writable(Path("a.csv"))
