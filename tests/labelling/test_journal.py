"""A journal notices damage, and goes on under later versions."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from support.label_jobs import interrupt, records, write_input
from support.skeletons import STORED
from umbel.cli import main
from umbel.labelling.journal import Journal
from umbel.support.version import VERSION

JOURNAL = Path("out.csv.partial")


def flipped(line):
    """The line with another first decimal, so that it is still good JSON."""
    place = line.index(b"0.") + 2
    return line[:place] + (b"2" if line[place : place + 1] == b"1" else b"1") + line[place + 1 :]


# A change to a journal's lines, of which the first is its head, and how many rows it leaves usable.
DAMAGE = {
    "lost": (lambda lines: lines[:3] + lines[4:], 2),
    "first lost": (lambda lines: lines[:1] + lines[2:], 0),
    "doubled": (lambda lines: lines[:4] + lines[3:], 3),
    "reordered": (lambda lines: [*lines[:3], lines[4], lines[3], *lines[5:]], 2),
    "renumbered": (lambda lines: [*lines[:3], lines[4].replace(b'"row":4', b'"row":3')], 2),
    "a digit": (lambda lines: [*lines[:3], flipped(lines[3]), *lines[4:]], 2),
    "zeroed": (lambda lines: [*lines[:3], bytes(len(lines[3])), *lines[4:]], 2),
    "no text": (lambda lines: [*lines[:3], b"\xff\xfe\n", *lines[4:]], 2),
    "head lost": (lambda lines: lines[1:], 0),
    "head changed": (lambda lines: [lines[0].replace(b'"version":"', b'"version":"1'), *lines[1:]], 0),
    "head cut": (lambda lines: [lines[0][9:], *lines[1:]], 0),
}


@pytest.fixture
def job(command):
    """The arguments of a job on twelve distinct rows, whose right output is in whole.csv."""
    write_input([f"a parcel {number}" for number in range(12)])
    assert main(command("--out whole.csv")) == 0
    return command("--out out.csv")


@pytest.fixture
def finish(capsys, request_counts):
    """A function that runs a job to its right output, and returns what it said and how many rows it answered."""

    def finish(arguments):
        capsys.readouterr()
        request_counts.clear()
        assert main(arguments) == 0
        assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()
        assert [path.name for path in Path().glob("out*")] == ["out.csv"]
        return capsys.readouterr().err, sum(request_counts)

    return finish


@pytest.fixture
def upgrade(monkeypatch):
    def upgrade(version):
        for module in ("umbel.labelling.journal", "umbel.runtime.runtime"):
            monkeypatch.setattr(f"{module}.VERSION", version)

    return upgrade


def change_lines(change):
    JOURNAL.write_bytes(b"".join(change(JOURNAL.read_bytes().splitlines(keepends=True))))


def notice(count, version):
    return f"{count} answers came from an earlier version, Umbel {version}"


@pytest.mark.parametrize("name", DAMAGE)
def test_rows_are_answered_again_from_the_damage(job, finish, name):
    change, usable = DAMAGE[name]
    interrupt(job, 8)
    change_lines(change)
    said, rows = finish(job)
    assert ("damaged in its first line" if "head" in name else f"damaged at row {usable + 1},") in said
    assert rows == 12 - usable


def test_an_unfinished_last_line_is_no_damage(job, finish):
    interrupt(job, 8)
    JOURNAL.write_bytes(JOURNAL.read_bytes()[:-1])
    said, rows = finish(job)
    assert "damaged" not in said and "earlier version" not in said
    assert rows == 5


def test_another_jobs_lines_are_not_used(job, finish):
    interrupt([*job, "--layout", "question-first"], 8)
    others = JOURNAL.read_bytes().splitlines(keepends=True)
    interrupt([*job, "--restart"], 2)
    change_lines(lambda lines: lines + others[3:])
    assert finish(job)[1] == 10


def test_damage_during_the_run_gives_no_output(job, finish, monkeypatch, capsys):
    append = Journal.append

    def append_and_damage(journal, entries):
        append(journal, entries)
        change_lines(DAMAGE["lost"][0])

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append", append_and_damage)
        assert main(job) == 2
    assert "damaged at row 3 during the run" in capsys.readouterr().err
    assert not Path("out.csv").exists()
    assert finish(job)[1] == 10


@pytest.mark.parametrize("content", ["my notes\n", '{"format":4,"signature":{},"checksum":""}\n'])
def test_another_file_of_that_name_is_replaced_only_on_restart(job, finish, capsys, content):
    JOURNAL.write_text(content)
    assert main(job) == 2
    assert "--restart replaces it" in capsys.readouterr().err
    assert JOURNAL.read_text() == content
    assert finish([*job, "--restart"])[1] == 12


def test_the_notices_of_earlier_versions_outlast_interruptions(job, finish, upgrade):
    interrupt(job, 3)
    upgrade("8.0.0")
    interrupt(job, 5)
    upgrade("9.0.0")
    interrupt(job, 6)
    interrupt(job, 8)
    said, rows = finish(job)
    assert notice(3, VERSION) in said and notice(2, "8.0.0") in said and "9.0.0" not in said
    assert rows == 4


def test_a_notice_counts_only_the_answers_that_are_kept(job, finish, upgrade):
    interrupt(job, 6)
    upgrade("9.0.0")
    interrupt(job, 8)
    change_lines(DAMAGE["lost"][0])
    interrupt(job, 7)
    assert notice(2, VERSION) in finish(job)[0]


def test_a_later_version_still_refuses_another_model(job, upgrade, folder_of, capsys):
    interrupt(job, 3)
    before = JOURNAL.read_bytes()
    upgrade("9.0.0")
    assert main([*job, "--model", str(folder_of("qwen2"))]) == 2
    assert "whose model differed" in capsys.readouterr().err
    assert JOURNAL.read_bytes() == before


def test_a_job_goes_on_under_another_pillow(command, finish, folder_of, monkeypatch):
    model = f"--model {folder_of('idefics3')}"
    assert main(command(f"--out whole.csv {model}")) == 0
    monkeypatch.setattr("PIL.__version__", "1.0")
    interrupt(command(f"--out out.csv {model}"), 3)
    monkeypatch.setattr("PIL.__version__", "2.0")
    assert notice(3, f"{VERSION} with Pillow 1.0") in finish(command(f"--out out.csv {model}"))[0]


@pytest.fixture
def stored_job(tmp_path, monkeypatch, folder_of):
    """A function that puts a stored journal in place, and returns the arguments with which its job goes on."""

    def stored_job(folder, journal):
        monkeypatch.chdir(shutil.copytree(STORED / folder, tmp_path / "job"))
        Path(journal).replace(JOURNAL)
        arguments = ["label", "rows.csv", "--questions", "questions.json", "--model", str(folder_of("llama"))]
        assert main([*arguments, "--out", "whole.csv"]) == 0
        return [*arguments, "--out", "out.csv"]

    return stored_job


def test_a_stored_job_of_format_2_goes_on(stored_job, finish):
    """Its first four rows were answered by 0.2.0 and the next two by 0.3.0.dev0."""
    said, rows = finish(stored_job("journal-2", "out.csv.partial"))
    assert notice(4, "0.2.0") in said
    assert notice(2, "0.3.0.dev0") in said
    assert rows == 2


def test_format_1_becomes_the_newest_in_one_step(stored_job, finish, monkeypatch):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    job = stored_job("journal-1", "csv.csv.partial")
    before = JOURNAL.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_disk)
        assert main(job) == 2
    assert JOURNAL.read_bytes() == before
    interrupt(job, 6)
    assert JOURNAL.read_bytes().startswith(b'{"format":3,')
    said, rows = finish(job)
    assert notice(4, "0.2.0") in said
    assert rows == 2


def test_format_1_is_kept_up_to_a_line_that_is_no_entry(stored_job, finish):
    job = stored_job("journal-1", "csv.csv.partial")
    change_lines(lambda lines: [*lines[:3], b'"abc"\n', *lines[4:]])
    said, rows = finish(job)
    assert "damaged at row 3," in said and notice(2, "0.2.0") in said
    assert rows == 6


def test_a_stored_job_of_format_3_goes_on(stored_job, finish):
    assert finish(stored_job("journal-3", "out.csv.partial"))[1] == 3


def test_rows_of_an_earlier_format_are_reviewed_without_a_runner_up(stored_job, finish):
    finish([*stored_job("journal-2", "out.csv.partial"), "--review", "review.csv"])
    assert sorted(bool(row["what_runner_up"]) for row in records("review.csv")) == [False] * 6 + [True] * 2
