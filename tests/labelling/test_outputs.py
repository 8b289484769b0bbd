"""A label job's outputs are checked before the work, and spoil nothing that was there."""

import errno
import os
import sys
from pathlib import Path

import openpyxl
import pytest

from support.label_jobs import answered, records, write_input
from support.tables import as_xls
from umbel.cli import main
from umbel.labelling.journal import Journal


@pytest.mark.posix
def test_a_clash_is_renamed_and_the_input_is_never_replaced(command, capsys):
    Path("in.csv").write_text("text,Late,how confidence\na parcel,mine,too\n")
    assert main(command()) == 0
    (row,) = records()
    assert (row["Late"], row["how confidence"]) == ("mine", "too") and {
        "late_umbel",
        "how_umbel_confidence",
        "what",
    } < row.keys()
    os.link("in.csv", "link.csv")
    Path("review.csv").write_text("corrected")
    for line, cause in [
        ("--out in.csv", "would replace"),
        ("--out link.csv", "would replace"),
        ("--out o.txt", "must end in"),
        ("--out no/o.csv", "folder that exists"),
        ("--review review.csv", "corrections"),
        ("--limit 0", "--limit"),
    ]:
        assert main(command(line)) == 2
        assert cause in capsys.readouterr().err
    write_input(["a", "b" * 40_000])
    assert main(command("--out o.xlsx --model none/such")) == 2
    assert "line 3: an xlsx cell holds 32,767" in capsys.readouterr().err


def test_an_output_that_cannot_be_finished_leaves_the_old_one_and_the_answers(command, monkeypatch):
    def full_disk(path, *_, **__):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    Path("out.jsonl").write_text("old")
    with monkeypatch.context() as patch:
        patch.setattr("umbel.labelling.outputs.write_table", full_disk)
        assert main(command()) == 2
    assert Path("out.jsonl").read_text() == "old" and answered("out.jsonl.partial") == 12
    monkeypatch.delattr("umbel.decisions.decider.Decider.answer_all")
    assert main(command()) == 0 and len(records()) == 12


def test_numbers_that_are_read_without_their_formats_get_a_note(command, capsys):
    Path("in.xls").write_bytes(as_xls([["text", "share"], ["late", 0.45]]))
    assert main(command("--text-column text --text-column share", table="in.xls")) == 0
    assert "0.45 for 45%" in capsys.readouterr().err


@pytest.mark.posix
def test_a_workbook_with_notes_is_kept(command, capsys):
    assert main(command("--out out.xlsx")) == 0
    book = openpyxl.load_workbook("out.xlsx")
    book.active["Z2"] = "my note"
    book.save("out.xlsx")
    os.chmod("out.xlsx", 0o640)
    assert main(command("--out out.xlsx")) == 0
    assert "kept the old out.xlsx as out.old-1.xlsx" in capsys.readouterr().err
    assert openpyxl.load_workbook("out.old-1.xlsx").active["Z2"].value == "my note"
    assert os.stat("out.xlsx").st_mode & 0o777 == 0o640


def test_a_trial_keeps_a_finished_output_and_a_repeat_makes_no_copy(command):
    for flags in ("", "", "--limit 2", "--limit 3"):
        assert main(command(flags)) == 0
    rows = {path.name: len(records(path.name)) for path in Path().glob("out*")}
    assert rows == {"out.old-1.jsonl": 12, "out.old-2.jsonl": 2, "out.jsonl": 3}


def test_an_input_that_came_through_standard_input_is_kept(command, monkeypatch):
    before = Path("in.csv").read_bytes()
    with open("in.csv") as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert main(command("--out in.csv --limit 2", "-")) == 0
    assert Path("in.old-1.csv").read_bytes() == before
    assert len(records("in.csv")) == 2


@pytest.mark.parametrize("flag", ["--out", "--review"])
def test_an_unwritable_output_is_found_before_the_model_loads(command, monkeypatch, capsys, flag):
    def refusal(name):
        assert main(command(f"{flag} {name} --model ./no-such-model")) == 2
        return capsys.readouterr().err

    def link_across_a_mount(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    def touch_unless_read_only(path, touch=Path.touch, **options):  # root could write whatever the folder's mode
        if path.parent.name == "read-only":
            raise OSError(errno.EROFS, "Read-only file system")
        touch(path, **options)

    assert "name too long" in refusal(f"{'a' * 246}.csv")
    Path("mounted.csv").touch()
    monkeypatch.setattr(os, "link", link_across_a_mount)
    assert "mount point" in refusal("mounted.csv")
    Path("read-only").mkdir()
    monkeypatch.setattr(Path, "touch", touch_unless_read_only)
    assert "cannot write read-only/o.csv: Read-only" in refusal("read-only/o.csv")


@pytest.mark.parametrize(("flags", "columns"), [("--out o.xlsx", 10), ("--review r.xlsx", 14)])
def test_columns_that_a_sheet_cannot_hold_are_refused_first(
    command, monkeypatch, capsys, request_counts, flags, columns
):
    monkeypatch.setattr("umbel.io.tables.xlsx_writing.MAX_COLUMNS", columns - 1)
    assert main(command(flags)) == 2
    assert f"the output has {columns}" in capsys.readouterr().err
    assert not request_counts
    monkeypatch.setattr("umbel.io.tables.xlsx_writing.MAX_COLUMNS", columns)
    assert main(command(flags)) == 0


def test_an_input_that_changes_during_the_run_gives_no_output(command, monkeypatch, capsys):
    append = Journal.append

    def append_and_change(journal, entries):
        append(journal, entries)
        write_input(["other"] * 12)

    monkeypatch.setattr(Journal, "append", append_and_change)
    assert main(command()) == 2
    assert "in.csv changed during the run" in capsys.readouterr().err
    assert not Path("out.jsonl").exists()
