"""`Model.label` on data frames, paths and documents."""

import datetime
from pathlib import Path

import pandas
import polars
import pyarrow
import pytest

import umbel
from support.documents import pdf
from support.pictures import square
from umbel.io.documents import Document

QUESTIONS = {"late": umbel.Noul("Late?")}
TEXTS = ["a parcel came late", None, "the text is late"]


@pytest.fixture
def model(folder_of):
    return umbel.load(folder_of("llama"))


def confidence(model, state):
    return abs(2 * model.ask(state, QUESTIONS)["late"].noul - 1)


@pytest.fixture
def confidences(model):
    return [text and confidence(model, text) for text in TEXTS]


def test_pandas_keeps_its_index_its_types_and_its_names(model, confidences, monkeypatch):
    monkeypatch.setattr("umbel.io.tables.data_frames.SLICE_ROWS", 2)
    columns = {
        "text": TEXTS,
        0: pandas.array([1, None, 3], "Int8"),
        "kind": pandas.Categorical(["a", None, "a"]),
        "at": pandas.to_datetime(["2024-01-02", None, "2024-01-03"], utc=True),
        "mixed": [1, "a", [2]],
    }
    frame = pandas.DataFrame(columns, index=pandas.Index([5, 5, 2], name="id")).rename(columns={"at": "kind"})
    before = frame.copy()
    labelled = model.label(frame, QUESTIONS)
    pandas.testing.assert_frame_equal(frame, before)
    pandas.testing.assert_frame_equal(labelled.iloc[:, :5], before)
    assert list(map(str, labelled.dtypes.iloc[5:])) == ["boolean", "float64", "string"]
    assert labelled["late_confidence"].iloc[::2].tolist() == confidences[::2]
    assert labelled["late"].isna().tolist() == [False, True, False]


def test_a_series_becomes_a_frame(model, confidences):
    labelled = model.label(pandas.Series(TEXTS, index=list("abc")), QUESTIONS)
    assert labelled.columns[0] == "text" and labelled.loc["c", "late_confidence"] == confidences[2]
    assert [row["late_confidence"] for row in model.label(polars.Series(TEXTS), QUESTIONS)] == confidences


@pytest.mark.parametrize("make", [pyarrow.table, pyarrow.record_batch, polars.DataFrame])
def test_a_frame_comes_back_as_its_own_kind_whatever_its_cells(model, confidences, make):
    far = pyarrow.array([0, None, 253_402_300_800_000], pyarrow.timestamp("ms"))
    frame = make({"text": TEXTS, "until": far, "day": [datetime.date(2024, 1, 2)] * 3})
    labelled = model.label(frame, QUESTIONS)
    assert type(labelled) is type(frame) and labelled.select(["text", "until", "day"]).equals(frame)
    assert pyarrow.table(labelled)["late_confidence"].to_pylist() == confidences


def test_a_path_is_read_and_never_answered_by_its_name(model, tmp_path):
    (tmp_path / "a.txt").write_text("a parcel came late")
    (tmp_path / "b.pdf").write_bytes(pdf("Late", ""))
    paths = [tmp_path / "a.txt", tmp_path / "b.pdf", tmp_path / "missing.txt", tmp_path]
    rows = model.label(paths, QUESTIONS)
    expected = [confidence(model, "a parcel came late"), confidence(model, "Late"), None, None]
    assert [row["late_confidence"] for row in rows] == expected
    assert [row["text"] for row in rows] == paths and "page 2" in rows[1]["umbel_note"]
    assert "there is no file" in rows[2]["umbel_error"] and "not a regular file" in rows[3]["umbel_error"]
    frame = pandas.DataFrame({"id": [1, 2], "file": paths[:2]})
    assert model.label(frame, QUESTIONS)["late_confidence"].tolist() == expected[:2]
    with pytest.warns(UserWarning, match="page 2"):
        (nested,) = model.label([{"text": {"letter": paths[1]}}], QUESTIONS)
    assert nested["late_confidence"] == confidence(model, {"letter": "Late"})
    with pytest.raises(umbel.InputError, match="label takes"):
        model.label(Path("rows.csv"), QUESTIONS)


def test_a_picture_s_path_is_read_as_the_picture(folder_of, tmp_path):
    model = umbel.load(folder_of("qwen3_vl"))
    picture, letter = tmp_path / "a.png", tmp_path / "b.txt"
    picture.write_bytes(square("red"))
    letter.write_text("late")
    expected = confidence(model, umbel.Image(picture))
    assert model.label([picture, letter], QUESTIONS)[0]["late_confidence"] == expected
    assert model.label([{"id": 1, "photo": picture}], QUESTIONS)[0]["late_confidence"] == expected


def test_a_document_is_read_as_its_text(model):
    (row,) = model.label([Document(text="a parcel came late", notes=["a picture is not read"])], QUESTIONS)
    assert row["late_confidence"] == confidence(model, "a parcel came late")
    assert row["umbel_note"] == "a picture is not read"
