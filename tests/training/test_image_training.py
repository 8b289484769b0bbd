"""Heads on pictures, and learning to point."""

import json
import random

import numpy as np
import pytest
from PIL import Image as Pillow

import umbel
from support.helpers import computed
from support.pictures import letters, square
from support.serving import Server
from support.training import read_label
from umbel.cli import main
from umbel.decisions.kinds.box import box_answer, corner_shares

BOX = {"q": umbel.Box("the square")}


def run(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)["questions"]["q"]


def write_scenes(folder, name, count, seed):
    draw, lines = random.Random(seed), ["Image;q"]
    for number in range(count):
        left, top, scene = 16 * draw.randrange(3), 16 * draw.randrange(3), Pillow.new("RGB", (64, 64), (number,) * 3)
        scene.paste("red", (left, top, left + 32, top + 32))
        scene.paste("lime", (left + 16, top + 16, left + 32, top + 32))
        scene.paste("blue", (left, top, left + 16, top + 16))
        scene.save(folder / f"{name}{number}.png")
        lines.append(
            f"{name}{number}.png;" + ", ".join(str(edge / 64) for edge in (left + 4, top + 4, left + 28, top + 28))
        )
    (folder / f"{name}.csv").write_text("\n".join(lines))
    return folder / f"{name}.csv"


def test_a_head_learns_from_a_table_of_pictures(vision_folder, tmp_path, capsys):
    rows = [(f"{number}.png", number % 2) for number in range(24)]
    for number, (name, red) in enumerate(rows):
        (tmp_path / name).write_bytes(square((200 + number, 0, 0) if red else (0, 0, 200 + number)))
    (data := tmp_path / "data.csv").write_text("photo,q\n" + "".join(f"{name},{red}\n" for name, red in rows))
    (questions := tmp_path / "q.json").write_text('{"q": {"type": "noul", "instructions": "Red?"}}')
    out, column = tmp_path / "out", ["--image-column", "photo"]
    run(
        capsys,
        "train",
        data,
        "--questions",
        questions,
        "--model",
        vision_folder,
        "--out",
        out,
        "--detail",
        "medium",
        *column,
    )
    assert run(capsys, "eval", data, "--adapter", out, *column)["accuracy"] == 1
    assert umbel.load(adapter=out).fingerprint == umbel.load(adapter=out, detail="medium").fingerprint
    with pytest.raises(umbel.InputError, match="trained with detail 'medium'"):
        umbel.load(adapter=out, detail="low")
    (tmp_path / "3.png").write_bytes(b"text")
    assert main(["eval", str(data), "--adapter", str(out), *column]) == 2
    assert "line 5" in capsys.readouterr().err


@pytest.mark.torch
@pytest.mark.slow
def test_it_learns_to_point_and_serves_boxes(folder_of, tmp_path, capsys, monkeypatch):
    base, out, encodings = folder_of("qwen3_vl"), tmp_path / "out", []
    (questions := tmp_path / "q.json").write_text('{"q": {"type": "box", "instructions": "the square"}}')
    train = ["train", write_scenes(tmp_path, "train", 60, 0), "--questions", questions, "--model", base, "--out", out]
    assert main([*map(str, train)]) == 2
    assert "--method lora" in capsys.readouterr().err
    encode = umbel.models.vision.tower.Tower.__call__
    monkeypatch.setattr("umbel.models.vision.tower.Tower.__call__", lambda *both: encodings.append(1) or encode(*both))
    run(capsys, *train, "--method", "lora", "--epochs", 12, "--learning-rate", 3e-3, "--batch-states", 8)
    assert len(encodings) == 60
    test, page = write_scenes(tmp_path, "test", 20, 1), tmp_path / "report.html"
    found = run(capsys, "eval", test, "--questions", questions, "--adapter", out, "--report", page)
    assert found["accuracy"] >= 0.9 > 0.3 >= found["majority"]["accuracy"]
    assert "centre control" in page.read_text()

    model, image = umbel.load(adapter=out), umbel.Image(tmp_path / "test0.png")
    cold = model.ask(image, BOX)
    assert computed(model, lambda: model.ask(image, BOX)) == cold.input_tokens - len(model._runtime.prompts.stem(image))
    assert model.ask(image, BOX | {"other": umbel.Noul("Red?"), "more": umbel.Box()})["q"] == cold["q"]
    for state in ("text", [image, image]):
        with pytest.raises(umbel.InputError, match="only one"):
            model.ask(state, BOX)
    with Server(base, "--adapter", out) as server:
        body = {
            "state": None,
            "images": [letters((tmp_path / "test0.png").read_bytes())],
            "questions": json.loads(questions.read_text()),
        }
        for _ in ("cold", "cached"):
            answer = server.post(body).json()["answers"]["q"]
            assert (answer["box"], answer["confidence"], answer["x_heat"]) == (
                cold["q"].box,
                cold["q"].confidence,
                cold["q"].heat,
            )


def test_a_corner_comes_back_from_its_shares():
    draw = random.Random(0)
    for _ in range(50):
        left, right, top, bottom = (
            *sorted(draw.uniform(0.1, 0.9) for _ in "ab"),
            *sorted(draw.uniform(0.1, 0.9) for _ in "ab"),
        )
        found = box_answer([corner_shares(left, top, 5, 8), corner_shares(right, bottom, 5, 8)], 8, "")
        np.testing.assert_allclose([*found.box.values(), found.confidence], [left, top, right, bottom, 1])


@pytest.mark.parametrize(
    ("label", "edges"),
    [
        ("[0.1, .2, 0.3, 1]", (0.1, 0.2, 0.3, 1)),
        ('{"top": 0.2, "bottom": 1, "Left": 0.1, "right": 0.3}', (0.1, 0.2, 0.3, 1)),
        ({"x": 0.5, "y": 0}, (0.5, 0, 0.5, 0)),
        ("0.5 0.25", (0.5, 0.25, 0.5, 0.25)),
    ],
)
def test_boxes_and_points_as_people_type_them(label, edges):
    assert read_label(BOX["q"], label).target == edges


@pytest.mark.parametrize("label", ["10, 20, 30, 40", "0.1, 0.2, 0.3", "-0.1, 0, 1, 1", "yes", 3])
def test_a_bad_box_is_refused(label):
    with pytest.raises(umbel.InputError, match="as fractions"):
        read_label(BOX["q"], label)
