"""What `umbel label` and `Model.label` answer."""

import json
from pathlib import Path

import pandas
import polars
import pyarrow
import pytest
from PIL import Image as Pillow

import umbel
from support.documents import pdf
from support.helpers import computed
from support.label_jobs import QUESTIONS, cells_for, edit, records, texts, write_input
from support.pictures import square
from umbel.cli import main


@pytest.mark.parametrize("layout", ["state-first", "question-first"])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_row_has_the_bits_of_ask(command, folder_of, family, layout):
    write_input(rows := texts(40) + [f"{'the text is ' * 40}{end}" for end in "abc"])
    assert main(command(f"--model {folder_of(family)} --layout {layout}")) == 0
    model = umbel.load(folder_of(family), layout=layout, cache_bytes=0)
    assert records() == [
        {"id": f"{n:05}", "text": text} | cells_for(model.ask(text, QUESTIONS)) for n, text in enumerate(rows)
    ]
    assert not list(Path().glob("out.jsonl.*"))


def test_equal_rows_and_what_rows_share_are_read_once(folder, monkeypatch):
    monkeypatch.setattr("umbel.labelling.answering.FOREST_ROWS", 4)
    model, rows = umbel.load(folder), [f"{'the text is ' * 100}{number}" for number in range(12)]
    one = computed(model, lambda: model.label(rows[:1], QUESTIONS))
    model.clear_cache()
    twelve = computed(model, lambda: model.label(rows, QUESTIONS))
    model.clear_cache()
    assert computed(model, lambda: model.label(rows * 5, QUESTIONS)) == twelve < 12 * one - 11 * 290
    assert model.stats.cache_entries <= 6
    long = {"q": umbel.Noul("the text is " * 100)}
    first = umbel.load(folder, layout="question-first")
    assert computed(first, lambda: first.label(texts(12), long)) < 0.3 * computed(
        model, lambda: model.label(texts(12), long)
    )
    assert first.fingerprint != model.fingerprint


def test_only_the_latest_distinct_rows_are_remembered(model, monkeypatch, request_counts):
    monkeypatch.setattr("umbel.labelling.answering.MAX_REMEMBERED_CELLS", 2 * (8 + 16))  # two rows
    rows = ["late", "today", "late", "came", "late", "today"]
    labelled = model.label(rows, QUESTIONS)
    assert sum(request_counts) == 4
    assert labelled == [{"text": text} | cells_for(model.ask(text, QUESTIONS)) for text in rows]


def test_bad_rows_get_an_error_cell_and_their_own_status(command, capsys):
    write_input(["fine", " ", "word " * 9000, "fine too"])
    assert main(command("--probabilities")) == 3
    assert "2 row(s) could not be answered" in capsys.readouterr().err
    found = records()
    assert [(row["umbel_error"] or "")[:15] for row in found] == ["", "the row is empt", "the input needs", ""]
    assert found[1]["what"] is None and found[0]["what_p_a parcel"] + found[0]["what_p_a letter"] == pytest.approx(1)
    assert main(command("--windows --limit 3")) == 3
    assert [bool(row["what_window"]) for row in records()] == [False, False, True]


def test_a_folder_of_documents_and_pictures(command, folder_of, capsys):
    files = {"a.txt": b"caf\xe9", "b/c.pdf": pdf("Late", ""), "d.png": square("red"), "e.png": b"no", ".hidden": b"x"}
    for name, content in files.items():
        Path("in", name).parent.mkdir(exist_ok=True)
        Path("in", name).write_bytes(content)
    model = umbel.load(folder_of("qwen3_vl"))
    assert main(command(f"--model {model.name} --review r.csv", "in")) == 3
    found = records()
    assert [row["file"] for row in found] == ["a.txt", "d.png", "e.png", "b/c.pdf"]
    assert "not an image" in found.pop(2)["umbel_error"] and found[2]["umbel_note"] == "no text on page 2 of 2"
    for row, state in zip(found, ["café", umbel.Image(files["d.png"]), "Late"], strict=True):
        assert row.items() >= cells_for(model.ask(state, QUESTIONS)).items()
    capsys.readouterr()
    edit("r.csv", umbel_checked="x")
    assert main(["eval", "r.csv", "--questions", "q.json", "--model", model.name, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["overall"] | {"ece": 0} == {"n": 9, "accuracy": 1, "ece": 0}
    assert main(command("--out in/out.csv", "in")) == 2
    Path("p.csv").write_text("id,photo\n1,in/d.png\n")
    assert main(command("", "p.csv")) == 2
    assert main(command(f"--model {model.name}", "p.csv")) == 0
    assert records()[0]["how"] == found[1]["how"]
    Path("p.jsonl").write_text(json.dumps({"state": "P", "assets": {"P": {"path": "in/d.png"}}}))
    assert main(command(f"--model {model.name}", "p.jsonl")) == 0
    assert records()[0]["how"] == found[1]["how"] == model.label([Pillow.open("in/d.png")], QUESTIONS)[0]["how"]
    assert main(["ask", "--file", "in/b/c.pdf", "--noul", "Late?", "--model", model.name]) == 0
    assert "no text on page 2" in capsys.readouterr().err


def test_tables_in_memory(model):
    rows = [{"id": 7, "title": "late", "text": text} for text in (*texts(3), None)]
    expected = model.label(rows, QUESTIONS)
    assert expected[:3] == [row | cells_for(model.ask(row["text"], QUESTIONS)) for row in rows[:3]]
    assert expected[3]["umbel_error"] == "the row is empty"
    frame = pandas.DataFrame(rows, index=[5, 5, 2, 9])
    labelled = model.label(frame, QUESTIONS)
    assert list(frame) == ["id", "title", "text"] and labelled[list(frame)].equals(frame)
    assert pyarrow.Table.from_pandas(labelled, preserve_index=False).to_pylist() == expected
    assert model.label(polars.DataFrame(rows), QUESTIONS).to_dicts() == expected
    assert model.label(pyarrow.Table.from_pylist(rows), QUESTIONS).to_pylist() == expected
    both = model.label(rows[:1], QUESTIONS, text_column=["title", "id"])[0]
    assert both["how"] == model.ask({"title": "late", "id": 7}, QUESTIONS)["how"].score
    endless = model.label((f"a parcel {number}" for number in range(10**9)), QUESTIONS)
    assert next(endless) == {"text": "a parcel 0"} | cells_for(model.ask("a parcel 0", QUESTIONS))
    for bad in ("in.csv", {"text": ["a"]}, 5):
        with pytest.raises(umbel.InputError, match="label takes"):
            model.label(bad, QUESTIONS)
