"""Where features cross: sessions, windows, layouts, heads, images, tables and the server."""

import enum
import gc
import json
import os
import subprocess
import sys
import weakref
from functools import partial

import pytest

import umbel
from support.helpers import computed
from support.pictures import square
from support.serving import Server
from support.skeletons import STORED
from umbel.decisions.prompt_options import LAYOUTS
from umbel.io.documents import read_document
from umbel.server.scheduler import Scheduler

LOG = "a parcel came today\n" * 100
NOUL = {"late": umbel.Noul("Late?")}


def test_a_table_takes_a_choice_with_one_option(model):
    (row,) = model.label(["a"], {"q": umbel.Choice("?", ["only"])})
    assert (row["q"], row["q_confidence"], row["umbel_error"]) == ("only", 1, None)


def test_follow_reads_a_log_longer_than_the_context_in_windows(folder, tmp_path):
    log = tmp_path / "app.log"
    log.write_text("0123456789\n" * 900)
    expected = umbel.load(folder, windows=True).ask(log.read_text(), NOUL)["late"]
    command = [sys.executable, "-m", "umbel", "ask", "--model", folder, "--follow", log, "--noul", "late=Late?"]
    with subprocess.Popen([*command, "--windows"], stdout=subprocess.PIPE) as process:
        line = process.stdout.readline()
        process.kill()
    answer = json.loads(line)["answers"]["late"]
    assert (answer["noul"], answer["x_window"]["count"]) == (expected.noul, 2)


@pytest.mark.parametrize("settings", [{"layout": "question-first"}, {"adapter": STORED / "read-outs" / "head"}])
def test_a_session_reads_only_what_was_appended_and_counts_all_that_it_reads(folder_of, settings):
    model = umbel.load(folder_of("qwen3_5_text"), cache_bytes=0, **settings)
    questions = {"late": model.questions.get("late", NOUL["late"])}
    session, log_tokens = model.session(), len(model.encode(LOG))
    session.update(LOG)
    session.ask(questions)
    assert session.stats.computed_tokens > 2 * log_tokens  # once for the logits, and once for the question

    session.append("it is late\n")
    assert computed(model, lambda: session.ask(questions)) < log_tokens / 4
    assert session.ask(questions) == model.ask(LOG + "it is late\n", questions)


@pytest.mark.parametrize("family", ["llama", "qwen3_vl"])
def test_deleting_a_model_frees_it_at_once(folder_of, family):
    gc.disable()
    try:
        model = umbel.load(folder_of(family))
        model.ask("late", NOUL | {"what": umbel.Choice("What?", ["a", "b"])})
        model.generate("late", max_tokens=1)
        model.session().update("late")
        decoder = model._runtime.decoder
        parts = [weakref.ref(part) for part in (model._runtime.engine.cache, decoder, decoder.ops)]
        del model, decoder
        assert [part() for part in parts] == [None] * 3
    finally:
        gc.enable()


def test_a_read_out_s_vocabulary_columns_are_packed_once(model, monkeypatch):
    ops, packed = model._runtime.decoder.ops, []
    embed = ops.embed
    model.ask("late", NOUL)
    monkeypatch.setattr(ops, "embed", lambda table, ids: packed.append(len(ids)) or embed(table, ids))
    model.ask("early", NOUL)
    assert len(packed) == 1  # the prompt's own tokens


def test_the_server_cuts_windows_to_its_own_limit(folder):
    body = {"state": LOG, "questions": {"late": {"type": "noul", "instructions": "Late?"}}}
    with Server(folder, "--windows", "--max-tokens", 256) as server:
        reply = server.post(body)
    assert reply.status_code == 200
    assert reply.json()["answers"]["late"]["noul"] == umbel.load(folder, windows=256).ask(LOG, NOUL)["late"].noul


FORK_WHILE_DECODING = """
import io, os, signal, threading, time
from PIL import Image as Pillow
import umbel

def png(colour):
    file = io.BytesIO()
    Pillow.new("RGB", (8, 8), colour).save(file, "PNG")
    return file.getvalue()

def slow_open(*arguments, **keywords):
    opening.set()
    time.sleep(0.3)
    return real_open(*arguments, **keywords)

opening, real_open, Pillow.open = threading.Event(), Pillow.open, slow_open
threading.Thread(target=umbel.Image, args=[png("red")]).start()
opening.wait()
if not (child := os.fork()):
    signal.alarm(10)  # ends a child that hangs
    umbel.Image(png("blue"))
    os._exit(0)
raise SystemExit(os.waitpid(child, 0)[1] != 0)
"""


@pytest.mark.posix
@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_child_forked_while_an_image_is_opened_reads_images():
    assert subprocess.run([sys.executable, "-c", FORK_WHILE_DECODING]).returncode == 0


def test_pillow_s_version_is_in_the_fingerprint_of_a_vision_model_only(folder_of, monkeypatch):
    def fingerprints():
        return [umbel.load(folder_of(family)).fingerprint for family in ("llama", "idefics3")]

    text, vision = fingerprints()
    monkeypatch.setattr("PIL.__version__", "99.0.0")
    assert [found == before for found, before in zip(fingerprints(), (text, vision), strict=True)] == [True, False]


PICTURE = umbel.Image(square("red"))
HEADS = STORED / "read-outs" / "head"
QUESTIONS = {
    "late": {"type": "noul", "instructions": "Late?", "criteria": {"true": "after noon"}},  # it has a head in HEADS
    "what": {"type": "choice", "instructions": "What came?", "criteria": {"a parcel": "big", "a text": None}},
    "only": {"type": "choice", "instructions": "?", "criteria": {"only": None}},
}
# Each is a family, an adapter, and the layouts that it can take.
MODELS = {
    "attention": ("llama", None, LAYOUTS),
    "hybrid": ("qwen3_5_text", None, LAYOUTS),
    "heads": ("qwen3_5_text", HEADS, LAYOUTS[:1]),
    "pointer": ("qwen3_5_text", STORED / "read-outs" / "pointer", LAYOUTS[:1]),
    "loops": (None, STORED / "format-2-loops", LAYOUTS[:1]),
    "images": ("qwen3_vl", None, LAYOUTS),
}
CROSSINGS = [
    pytest.param(name, layout, windows, id=f"{name}, {layout}, windows of {windows or 'no'} tokens")
    for name, (_, _, layouts) in MODELS.items()
    for layout in layouts
    for windows in (False, 320)
]


def through_a_session(model, states):
    session = model.session()
    for state in states:
        session.update(state)
        yield session.ask(QUESTIONS)


def through_the_scheduler(model, states):
    decider, scheduler = model._runtime.decider, Scheduler()
    requests = [decider.prepare(decider.prompts.stem(state), QUESTIONS) for state in states]
    results = [scheduler.submit(decider.engine, request.jobs) for request in requests]
    while not all(result.done() for result in results):
        scheduler.run_round()
    return [decider.finish(request, result.result()) for request, result in zip(requests, results, strict=True)]


@pytest.mark.parametrize(("name", "layout", "windows"), CROSSINGS)
def test_sessions_tables_and_the_server_give_the_bits_of_a_cold_ask(folder_of, name, layout, windows):
    family, adapter, _ = MODELS[name]
    base = folder_of(family) if family else STORED / "base"
    load = partial(umbel.load, base, adapter=adapter, layout=layout, windows=windows)
    states = ["late", LOG, LOG + "it is late", "today " + LOG[:900]]
    if name == "images":
        states = [{"seen": PICTURE, "note": text} for text in states]
    cold, model = load(cache_bytes=0), load()
    expected = [cold.ask(state, QUESTIONS) for state in states]
    assert (expected[1]["late"].window is not None) == bool(windows and name != "images")
    assert expected[0]["late"].readout == {"heads": "head", "pointer": "pointer", "loops": "labels"}.get(name, "base")

    assert list(through_a_session(model, states)) == expected
    rows = model.label([{"text": state} for state in states], QUESTIONS, probabilities=True)
    assert [(row["late_p_true"], row["what_p_a text"], row["only"]) for row in rows] == [
        (answers["late"].noul, answers["what"].probabilities["a text"], "only") for answers in expected
    ]
    assert through_the_scheduler(model, states) == expected
    assert [model.ask(state, QUESTIONS) for state in states] == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_session_in_windows_reads_only_the_last_window_again(folder, layout):
    model = umbel.load(folder, windows=200, layout=layout)
    session = model.session()
    session.update(LOG)
    first = computed(model, lambda: session.ask(NOUL))
    session.append("it is late\n")
    assert computed(model, lambda: session.ask(NOUL)) < 0.7 * first


def test_a_session_s_text_keeps_its_images_when_it_is_handed_back(folder_of):
    model = umbel.load(folder_of("qwen3_vl"))
    session = model.session()
    session.update({"seen": PICTURE, "note": "late"})
    assert session.text == f"seen: {PICTURE!r}\nnote: late"
    assert model.ask(session.text, NOUL) == session.ask(NOUL)


def test_text_that_spells_an_image_s_repr_stays_text(folder_of):
    model = umbel.load(folder_of("qwen3_vl"))
    session = model.session()
    session.update([PICTURE, repr(PICTURE)])
    assert sum(token < 0 for token in session.ids) == sum(token < 0 for token in model.encode(PICTURE))


def test_a_document_is_its_text_in_asks_sessions_and_tables(model, tmp_path):
    (tmp_path / "mail.txt").write_text("a parcel came late")
    document = read_document(tmp_path / "mail.txt")
    expected = model.ask(document.text, NOUL)
    session = model.session()
    session.update(document)
    assert model.ask(document, NOUL) == session.ask(NOUL) == expected
    assert model.ask({"mail": document}, NOUL) == model.ask({"mail": document.text}, NOUL)
    assert model.label([document], NOUL, probabilities=True)[0]["late_p_true"] == expected["late"].noul


def test_a_session_keeps_its_readings_within_a_bound(folder, monkeypatch):
    model = umbel.load(folder, layout="question-first")
    questions = {str(number): umbel.Noul(f"Is parcel {number} late?") for number in range(4)}
    session = model.session()
    session.update(LOG)
    monkeypatch.setattr("umbel.decisions.readings.MAX_BYTES", 1)
    assert session.ask(questions) == model.ask(LOG, questions)
    assert 3 < computed(model, lambda: session.ask(questions)) / len(model.encode(LOG)) < 4  # one was kept


def test_no_window_is_read_for_a_question_with_one_option(folder):
    model = umbel.load(folder, windows=200)
    state = " ".join(map(str, range(300)))
    assert computed(model, lambda: model.ask(state, {"q": umbel.Choice("?", ["only"])})) < 20


def test_a_member_of_a_string_enum_is_read_as_its_value(model):
    Word = enum.Enum("Word", {"LATE": "it is late"}, type=str)
    assert model.ask([Word.LATE], NOUL) == model.ask(["it is late"], NOUL)
    assert model.ask(Word.LATE, NOUL) == model.ask("it is late", NOUL)
