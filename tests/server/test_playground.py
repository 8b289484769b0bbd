"""The playground in a real Chromium. Each test runs with a mouse on a desktop, and by keyboard on a phone's width."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import umbel
from support.documents import docx, drawn_pdf, paragraph, picture, text_at
from support.helpers import body_for
from support.pictures import encoded, noise, square
from support.serving import Server
from support.skeletons import STORED
from support.visitor import Visitor
from umbel.cli import main
from umbel.decisions.assets import with_images
from umbel.decisions.kinds.box import box_answer, corner_shares
from umbel.decisions.wire import response_body

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
MARKUP = """<img src=x onerror="document.title='ran'"> it's $(echo) `x` \\ null é😀"""
TEXT = "A parcel came today. It is late. The text is a letter."
READ_PHOTO = "async (id) => (await (await import('./playground/storage.js')).readPhoto(id))?.size"

pytestmark = [pytest.mark.browser, pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")]
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic", "--disable-sync"])


@pytest.fixture(params=["desktop", "phone"])
def user(request, browser):
    page = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
    errors, urls = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    yield Visitor(page, on_phone=request.param == "phone")
    overflow = page.evaluate("document.documentElement.scrollWidth - innerWidth")
    page.close()
    assert not errors and all(url.startswith(("http://127.0.0.1:", "data:", "blob:")) for url in urls)
    assert overflow <= 0


@pytest.fixture(scope="module")
def certified(tmp_path_factory):
    """The folder of an adapter with heads on a sentence encoder, and a certificate."""
    questions = {
        "late": umbel.Noul("Is it late?", {"true": "not today"}),
        "what": umbel.Choice("What came?", {"parcel": "big:\nin a box", "letter": None}),
    }
    rows = [
        {"text": f"{what} came {when} " + "the " * number, "late": when == "late", "what": what}
        for number in range(40)
        for what in ("parcel", "letter")
        for when in ("late", "today")
    ]
    router = umbel.train(rows[::3], questions, model=STORED / "base", encoder=str(STORED / "encoder"))
    folder = tmp_path_factory.mktemp("certified") / "adapter"
    umbel.certify(router, [row for index, row in enumerate(rows) if index % 3], accuracy=0.5).save(folder)
    return folder


@pytest.fixture(scope="module")
def server_of_adapters(certified):
    adapters = [certified, f"boxes={STORED / 'format-2-boxes'}"]
    with Server(STORED / "base", *(part for adapter in adapters for part in ("--adapter", adapter))) as running:
        yield running


def test_answers_stand_beside_their_marked_passages_until_something_changes(user, server, model):
    user.start(server, TEXT, "Is it late?")
    user.ask()
    expected = model.ask(TEXT, {"q": umbel.Noul("Is it late?")}, evidence=2)["q"]
    passages = [passage.text for passage in expected.evidence]
    expect(user.card(0).locator(".bar").first).to_have_text(f"yes{expected.noul:.1%}")
    expect(user.card(0).locator(".passage")).to_have_text(passages)
    assert sorted(user.page.locator("mark").all_text_contents()) == sorted(passages) != []
    user.press(user.card(0).locator(".passage").first)
    expect(user.page.locator("mark.chosen")).to_be_in_viewport()

    user.press("Copy as curl")
    expect(user.page.locator("#copied")).to_have_text("Copied.")
    for field, text in ((user.document, TEXT), (user.field(0, "text"), "Is it late?")):
        user.write(field, "something else")
        expect(user.card(0)).to_contain_text("out of date")
        expect(user.page.locator("mark")).to_have_count(0)
        expect(user.page.locator("#copied")).to_contain_text("out of date")
        expect(user.page.locator("#code")).to_contain_text("something else")
        user.write(field, text)
        expect(user.card(0)).not_to_contain_text("out of date")


def test_a_passage_is_marked_at_its_place_after_letters_of_two_code_units(user, server):
    text = "😀😀 It is late. It is late."
    start = text.rindex("It")
    passage = {"text": text[start:], "start": start, "end": len(text), "page": None, "weight": 1, "field": None}
    answer = {"type": "noul", "noul": 0.9, "x_readout": "base", "x_evidence": [passage]}
    user.start(server, text, "Late?")
    user.page.route("**/systemone", lambda route: route.fulfill(json={"answers": {"q1": answer}}))
    user.ask()
    assert user.page.evaluate("[...marks.childNodes].map(node => node.textContent)") == [
        text[:start],
        text[start:],
        "\n",
    ]


def test_work_outlasts_a_reload_and_the_reference_and_can_be_cleared(user, vision_server):
    page = user.page
    user.start(vision_server, TEXT, "Is it late?")
    user.choose_file("Add a photo", "a.png", square("red"))
    user.ask()
    answer = user.card(0).locator(".answer").text_content()

    def visit_the_reference():
        user.press(page.get_by_role("link", name="API reference"))
        page.wait_for_url("**/docs")
        page.go_back()

    for leave in (page.reload, visit_the_reference):
        leave()
        expect(user.document).to_have_value(TEXT)
        expect(page.locator("article")).to_have_count(1)
        expect(user.card(0).locator(".answer")).to_have_text(answer)
        expect(page.get_by_alt_text("a.png")).to_have_js_property("naturalWidth", 40)

    photo_id = page.evaluate("JSON.parse(localStorage['umbel-playground-1']).document.photos[0].id")
    assert page.evaluate(READ_PHOTO, photo_id) is not None
    user.press("Clear all")
    expect(user.document).to_have_value("")
    assert page.evaluate("localStorage.length + sessionStorage.length") == 0
    assert page.evaluate(READ_PHOTO, photo_id) is None
    page.reload()
    expect(user.document).to_have_value(re.compile("LEASE"))


def test_what_replaces_or_removes_work_can_be_undone(user, vision_server):
    user.start(vision_server, TEXT, "Is it late?")
    user.choose_file("Add a photo", "a.png", square("red"))
    user.ask()
    changes = {
        "A ticket": lambda: user.press("A ticket"),
        "a file": lambda: user.choose_file("Open a file", "a.txt", b"another text"),
        "the question": lambda: user.press("Remove question q1"),
        "the photo": lambda: user.press("Remove a.png"),
        "all": lambda: user.press("Clear all"),
    }
    before = user.work()
    for name, change in changes.items():
        change()
        changed = user.work()
        assert changed != before, name
        if name == "the photo":
            expect(user.card(0)).to_contain_text("out of date")
        for button, expected in (("Undo", before), ("Redo", changed), ("Undo", before)):
            user.press(button)
            assert user.work() == expected, name
    expect(user.card(0).locator(".verdict")).not_to_contain_text("out of date")

    user.choose_file("Add a photo", "b.png", square("blue"))
    user.write(user.document, "typed since")
    user.press("Undo")
    assert user.work() == ["typed since", *before[1:]]


def test_an_adapters_questions_are_ready_and_a_near_miss_is_pointed_out(user, server_of_adapters, certified):
    page = user.page
    page.goto(server_of_adapters.url)
    expect(user.field(1, "text")).to_have_value("What came?")
    user.write(user.document, "parcel came late")
    user.ask()
    router = umbel.load(adapter=certified)
    for index, answer in enumerate(router.ask("parcel came late", router.questions).values()):
        assert user.card(index).locator(".badge").all_text_contents() == [
            "sure" if answer.sure else "not sure",
            "trained",
        ]

    user.write(user.field(1, "text"), "What has come?")
    expect(user.card(1)).to_contain_text('nearly the model\'s own question "what", but it has other instructions')
    user.press("Use the model's own")
    expect(user.field(1, "text")).to_have_value("What came?")
    expect(user.card(1).locator(".advice")).to_be_empty()

    user.select(page.locator("#model"), "boxes")
    expect(user.card(0)).to_contain_text("out of date")
    with page.expect_response("**/systemone") as sent:
        user.ask()
    assert sent.value.json()["model"] == "boxes"


def test_mistakes_get_a_message_at_their_field_and_no_request(user, server):
    page = user.page
    user.start(server, " ", "")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    user.press("Ask")
    expect(page.locator("#document-problem")).to_contain_text("nothing to ask about")
    expect(user.card(0)).to_contain_text("Write the question")
    expect(user.document).to_be_focused()
    user.write(user.document, "#" * 9000)
    user.write(user.field(0, "text"), "What?")
    user.select(user.field(0, "type"), "One option")
    for options, message in {"a": "at least two options", "a, b, c": "a line of its own", "a\nb\na": "twice"}.items():
        user.write(user.field(0, "options"), options)
        user.press("Ask")
        expect(user.card(0).locator(".problem[data-field=options]")).to_contain_text(message)
        expect(user.field(0, "options")).to_be_focused()
    assert not [url for url in requests if "systemone" in url]

    user.write(user.field(0, "options"), "a\nb")
    user.press("Ask")
    expect(page.locator("#document-problem")).to_contain_text("too long for the model")
    expect(page.locator("#document-problem")).to_be_in_viewport()
    assert not any(word in page.locator("body").inner_text() for word in ("noul", "max_tokens"))


def test_names_stay_as_typed_and_the_export_is_what_label_takes(user, server, model, folder, tmp_path):
    page = user.page
    long_name = "a considerably long department name"
    questions = {
        "10": umbel.Choice("When?", ["10: 30", "10: 45", "2", long_name, MARKUP]),
        "b": umbel.Score("Stars?", ["1", "2", "3", "4", "5"]),
        "2": umbel.Noul(MARKUP),
    }
    user.start(server, MARKUP)
    for index, (name, question) in enumerate(questions.items()):
        user.add_question(index, name, question)
    user.ask()
    expected = model.ask(MARKUP, questions)
    assert [user.field(index, "id").input_value() for index in range(3)] == ["10", "b", "2"]
    labels = user.card(0).locator(".bar > :first-child")
    assert sorted(labels.all_text_contents()) == sorted(questions["10"].criteria)
    assert labels.filter(has_text=long_name).bounding_box()["height"] < 30  # one line
    stars = expected["b"]
    level = stars.legend[max(stars.probabilities, key=stars.probabilities.get)]
    expect(user.card(1).locator(".verdict")).to_have_text(f"{level}mean {stars.score + 1:.2f}")
    assert (page.locator("img").count(), page.title()) == (0, "Umbel playground")

    with page.expect_download() as download:
        user.press("Export questions")
    download.value.save_as(tmp_path / "questions.json")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"text": MARKUP}))
    files = [tmp_path / "rows.jsonl", "--questions", tmp_path / "questions.json", "--out", tmp_path / "out.jsonl"]
    assert main(["label", *map(str, files), "--model", str(folder)]) == 0
    row = json.loads((tmp_path / "out.jsonl").read_text("utf-8"))
    assert [name for name in row if name in questions] == ["10", "b", "2"]
    assert (row["10"], row["b"]) == (expected["10"].choice, stars.score)


def test_only_what_the_model_can_do_is_offered(user, server, vision_server, server_of_adapters):
    page = user.page
    for running, takes_photos in ((server, False), (vision_server, True)):
        user.start(running, TEXT, "Late?")
        expect(page.get_by_role("button", name="Add a photo")).to_have_count(int(takes_photos))
        expect(user.card(0).locator("[value=box]")).to_have_js_property("hidden", True)
        expect(page.locator("#model")).to_be_hidden()
        user.bring_file("drop", "a.png", square("red"))
        if takes_photos:
            expect(page.get_by_role("button", name="Remove a.png")).to_be_visible()
        else:
            expect(page.locator("#document-problem")).to_contain_text("reads text only")

    user.start(server_of_adapters, "", "the square")
    user.select(page.locator("#model"), "boxes")
    user.select(user.field(0, "type"), "A place in the photo")
    user.bring_file("paste", "a.png", square("red", 200))
    expect(page.get_by_role("button", name="Remove a.png")).to_be_visible()
    with page.expect_response("**/systemone") as sent:
        user.ask()
    body, reply = with_images(sent.value.request.post_data_json), sent.value.json()
    assert reply["answers"] == body_for(umbel.load(STORED / "base", adapter=STORED / "format-2-boxes"), body)["answers"]

    found = box_answer([corner_shares(0.25, 0.25, 4, 4), corner_shares(0.875, 0.625, 4, 4)], 4, "pointer")
    reply["answers"] = response_body("", "", umbel.Answers({"q1": found}))["answers"]
    page.route("**/systemone", lambda route: route.fulfill(json=reply))
    user.ask()
    expect(page.locator(".heat")).to_have_count(5)
    photo, box = (page.locator(part).bounding_box() for part in ("figure img", ".box"))
    assert [box["x"] - photo["x"], box["y"] - photo["y"], box["width"], box["height"]] == [50, 50, 125, 75]


def test_documents_are_opened_with_their_pages_and_notes(user, server):
    page = user.page
    user.start(server, "mine", "Is it late?")
    user.choose_file("Open a file", "old.doc", b"\xd0\xcf\x11\xe0")
    expect(page.locator("#document-problem")).to_contain_text("old.doc is an old Office file")
    expect(user.document).to_have_value("mine")
    texts = {"a.docx": docx(paragraph("café")), "b.txt": "café".encode("utf-16"), "c.html": b"<p>caf&eacute;</p>"}
    for name, content in texts.items():
        user.write(user.document, "")
        user.bring_file("drop", name, content)
        expect(user.document).to_have_value(re.compile(r"^café\s*$"))

    sentences = ["a parcel came today.", "it is late.", "the text is a letter."]
    pages = [text_at(20, 200, sentence) for sentence in sentences]
    user.choose_file("Open a file", "terms.pdf", drawn_pdf(*pages[:2], picture(300, 200) + pages[2]))
    expect(page.locator("#notes")).to_have_text("terms.pdf: pictures on page 3 were not read.")
    user.ask()
    shown = user.card(0).locator(".passages li").all_text_contents()
    assert shown and set(shown) <= {f"{text}page {number}" for number, text in enumerate(sentences, 1)}


def test_ask_stays_in_view_with_its_clock_and_can_be_cancelled(user, server):
    page = user.page
    page.goto(server.url)
    user.write(user.document, "a parcel came.\n" * 300)
    held = []
    page.route("**/systemone", lambda route: held.append(route))
    user.press("Ask")
    for height in (0, 9999):
        page.evaluate(f"scrollTo(0, {height})")
        expect(page.get_by_role("button", name="Ask", exact=True)).to_be_in_viewport(ratio=1)
    expect(page.get_by_role("timer")).to_have_text(re.compile(r"^0\.[3-9] s|^[1-9]"))
    with page.expect_event("requestfailed"):
        user.press("Cancel")
    expect(page.locator("#status")).to_contain_text("Cancelled")
    expect(page.locator(".verdict")).to_have_count(0)
    page.unroute("**/systemone")
    page.keyboard.press("Control+Enter")
    expect(page.locator(".verdict")).to_have_count(3)
    marks, text = (page.evaluate(f"{name}.scrollHeight") for name in ("marks", "text"))
    assert marks == text > 300 * 20


def run_copied_code(user, language, folder, key=""):
    user.press(f"Copy as {language}")
    user.page.wait_for_function("async () => await navigator.clipboard.readText() === code.textContent")
    code = user.page.evaluate("navigator.clipboard.readText()")
    command = ["sh" if language == "curl" else sys.executable, "-c", code]
    run = subprocess.run(command, cwd=folder, env=os.environ | {"UMBEL_API_KEY": key}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return code, run.stdout


def test_with_a_key_the_reference_opens_and_the_code_runs_and_holds_no_key(user, locked_server, model, tmp_path):
    page = user.page
    page.goto(locked_server.url)
    for key, message in (("wrong", "needs its API key"), (locked_server.key, "not this server's key")):
        expect(page.locator("#key-problem")).to_contain_text(message)
        user.write(page.get_by_label("API key"), key)
        user.press("Use the key")
    expect(page.get_by_label("API key")).to_be_hidden()
    state = {"9": MARKUP, "1": [None, True, 2**70]}
    user.write(user.document, json.dumps(state).replace("<", "\\/<"))
    state["9"] = MARKUP.replace("<", "/<")
    user.press(page.get_by_label("It is JSON"))
    user.ask()
    expected = model.ask(state, {"q": umbel.Noul("May the tenant keep a cat?")})["q"].noul
    for language in ("curl", "Python"):
        code, printed = run_copied_code(user, language, tmp_path, locked_server.key)
        assert repr(expected) in printed and locked_server.key not in code

    user.press(page.get_by_role("link", name="API reference"))
    page.get_by_text("Answer questions about a state").click()
    expect(page.locator("body")).to_contain_text("I was charged twice for one order.")
    page.go_back()


def test_code_names_a_large_photos_file(user, vision_server, folder_of, tmp_path):
    photo = encoded(noise(0, 1200, 1200))
    Path(tmp_path, "my photo's.png").write_bytes(photo)
    user.start(vision_server, TEXT, "Late?")
    user.choose_file("Add a photo", "my photo's.png", photo)
    body = with_images({"state": TEXT, "images": [base64.b64encode(photo).decode()]})
    expected = umbel.load(folder_of("qwen3_vl")).ask(body["state"], {"q": umbel.Noul("Late?")})["q"].noul
    code, printed = run_copied_code(user, "curl" if user.on_phone else "Python", tmp_path)
    assert len(photo) > 4e6 and len(code) < 1000 and repr(expected) in printed
