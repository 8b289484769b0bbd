"""Images through the server, the official SDK and the command line."""

import json

import pytest
import typesafe_sdk as sdk

import umbel
from support.helpers import body_for, request
from support.pictures import encoded, letters, noise, square
from umbel.cli import main
from umbel.decisions.assets import beside
from umbel.decisions.rich_text import RichText

RED, BLUE = square("red"), square("blue")


@pytest.fixture(scope="module")
def cold(folder_of):
    return umbel.load(folder_of("qwen3_vl"), cache_bytes=0)


def asset(file):
    return {"type": "image", "format": "png", "data_base64": letters(file)}


def test_one_alias_for_other_images_and_another_for_the_same(vision_server, cold):
    for alias, file, cached in [("PIC", RED, False), ("PIC", BLUE, False), ("PIC", RED, True), ("<new>", RED, True)]:
        response = vision_server.post(request(f"See {alias} here", assets={alias: asset(file)}, x_show_reuse=True))
        image, body = umbel.Image(file), response.json()
        assert body.pop("x_reuse")["computed_text"].endswith(f"{image!r} here") != cached
        assert body == body_for(cold, request(RichText.of("See ", image, " here")))
        assert (response.headers["x-umbel-reused-tokens"] == response.headers["x-umbel-state-tokens"]) == cached


@pytest.mark.parametrize("compression", ["zstd", False])
def test_the_official_sdk(vision_server, cold, compression):
    file = encoded(noise(0))
    with sdk.TypeSafeClient(base_url=vision_server.url, api_key="local", compression=compression) as client:
        levels = [red := sdk.Image(RED), "blue"]
        questions = {"q": {"type": "score", "instructions": "Which?", "criteria": levels}}
        found = client.system_one(state={"photo": sdk.Image(file)}, questions=questions).answers["q"]
    expected = cold.ask({"photo": umbel.Image(file)}, {"q": umbel.Score("Which?", [umbel.Image(RED), "blue"])})["q"]
    assert found.score == expected.score
    assert list(found.legend.values()) == [str(red), "blue"]


def test_the_forms_of_other_servers(vision_server, cold):
    url, image = f"data:image/png;base64,{letters(RED)}", umbel.Image(RED)
    for sent, state in [
        (request("text", images=[url]), beside([image], "text")),
        (request(None, images=[letters(RED).rstrip("=")]), image),
        (request({"screenshot": url, "image": "a word"}), {"screenshot": image, "image": "a word"}),
        (request([{"content": [{"type": "image_url", "image_url": {"url": url}}]}]), [{"content": [image]}]),
    ]:
        assert vision_server.post(sent).json() == body_for(cold, request(state))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (request("none", assets={"PIC": asset(RED)}), "'PIC' occurs nowhere"),
        (request("PIC", assets={"PIC": asset(RED[:60])}), "cut off"),
        (request("PIC", assets={"PIC": asset(b"text")}), "not an image"),
        (request("PIC", assets={"PIC": {"type": "image", "data_base64": "é"}}), "not valid base64"),
        (request("PIC", assets={"PIC": {"type": "image", "path": __file__}}), "base64 or a data URL"),
        (request("PIC", assets={"PIC": {"type": "image", "part": "asset-0"}}), "no part 'asset-0'"),
        (request("P" * 5000, assets={"P": asset(RED)}), "more than 4,096 times"),
        (request("PIC", assets=["PIC"]), "must map"),
        (request(images=["https://example.com/a.png"]), "fetches no address"),
        (request(images=[letters(RED)] * 4), "--max-images"),
        (request(images=[letters(RED)], questions={"q": {"type": "box"}}), "pointing read-out"),
    ],
)
def test_bad_images_are_refused(vision_server, body, cause):
    response = vision_server.post(body)
    assert response.status_code == 400
    assert cause in response.json()["detail"]["message"]


def test_bad_multipart_bodies_are_refused(vision_server):
    good = (None, json.dumps(request("PIC", assets={"PIC": {"type": "image", "part": "a"}})))
    assert vision_server.post(files=[("request", good), ("a", RED)]).status_code == 200
    for files, cause in [
        ([("a", RED)], "named 'request'"),
        ([("request", good), ("a", RED), ("b", RED)], "'b' belongs to no entry"),
        ([("request", good), ("a", RED), ("a", RED)], "two parts"),
        ([("request", good), *((name, RED) for name in "abcd")], "--max-images"),
    ]:
        assert cause in vision_server.post(files=files).json()["detail"]["message"]
    for content, kind, cause in [
        (b"--b\r\nContent-Disposition: form-data; name=a\r\n\r\nabc", "; boundary=b", "cut off"),
        (b"--b\r\n\r\nabc\r\n--b--", "; boundary=b", "name not found"),
        (b"--b\r\nPRIVATE: " + b"a" * 5000, "; boundary=b", "damaged"),
        (b"PRIVATE--b\r\nPRIVATE \r\n", "; boundary=b", "multipart body"),
        (b"--b\r\n\0", "; boundary=b", "damaged"),
        (b"x", "", "no boundary"),
    ]:
        response = vision_server.post(content=content, headers={"content-type": f"multipart/form-data{kind}"})
        assert cause in response.json()["detail"]["message"]
    assert "PRIVATE" not in vision_server.log


def test_a_placeholder_may_stand_in_a_key_but_not_in_an_options_name(vision_server, cold):
    assets = {"PIC": asset(RED)}
    expected = body_for(cold, request({RichText.of("see ", umbel.Image(RED)): 1}))
    assert vision_server.post(request({"see PIC": 1}, assets=assets)).json() == expected
    choice = {"type": "choice", "criteria": {"a PIC": None, "b": None}}
    (problem,) = vision_server.post(request(questions={"q": choice}, assets=assets)).json()["detail"]
    assert "a PIC" in problem["loc"] and "name cannot hold an image" in problem["msg"]


def test_a_photograph_fits_in_the_default_limits(vision_server):
    assert vision_server.post(request(images=[letters(encoded(noise(0, 1500, 1000), "BMP"))])).status_code == 200


def test_the_command_line(cold, folder, tmp_path, capsys):
    (tmp_path / "red.png").write_bytes(RED)
    (tmp_path / "request.json").write_text(json.dumps(request("PIC", assets={"PIC": {"path": "red.png"}})))
    (tmp_path / "questions.json").write_text(json.dumps(request()["questions"]))
    picture = str(tmp_path / "red.png")
    for arguments in ([str(tmp_path / "request.json")], [str(tmp_path / "questions.json"), "--image", picture]):
        assert main(["ask", *arguments, "--json", "--model", cold.name]) == 0
        assert json.loads(capsys.readouterr().out) == body_for(cold, request(umbel.Image(RED)))
    for flag, cause in (("--image", "reads text only"), ("--file", "with --image")):
        assert main(["ask", flag, picture, "--noul", "Red?", "--model", str(folder)]) == 2
        assert cause in capsys.readouterr().err
