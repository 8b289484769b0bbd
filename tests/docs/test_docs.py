"""Runs the examples in the README and the docs. Python gets the small model, and commands get tiny ones."""

import inspect
import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from operator import attrgetter
from pathlib import Path

import numpy as np
import pandas
import pytest
from PIL import Image
from scipy.special import log_softmax

import umbel
from support.documents import docx, drawn_pdf, paragraph, picture, run, text_at
from support.helpers import SMALL, request, same_bits
from support.pages import PAGES, ROOT, blocks
from support.serving import Server
from support.signatures import written_signature
from umbel import cli, hf, loading, nn
from umbel.checks import bench
from umbel.decisions.encoder import VISION_MODEL
from umbel.models import FAMILIES

pytestmark = pytest.mark.torch

# Other tests run these, at a size that suits a test.
ELSEWHERE = ("scripts/test", "export ", "python examples/pointer_chasing.py", "python -m umbel.lm_eval")


def commands(page):
    lines = []
    for text in blocks(page, "console", "sh"):
        lines += re.findall(r"^\$ (.*)", text, re.M) or text.splitlines()  # the rest of a console is output
    return [line for line in lines if not line.startswith(ELSEWHERE)]


@pytest.fixture(autouse=True)
def users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copy(ROOT / "LICENSE", "LICENSE")
    shutil.copy("examples/tickets.json", "questions.json")
    Path("request.json").write_text(json.dumps(request()))
    table = pandas.read_csv("examples/tickets-train.csv").sample(24, random_state=0)
    table.to_csv("tickets.csv", index=False)
    table.to_csv("test.csv", index=False)
    table.to_excel("tickets.xlsx", index=False)
    Path("questions.yaml").write_text(blocks("labelling.md", "yaml")[0])
    for name in ("ticket.txt", "app.log"):
        Path(name).write_text("It failed.\n")
    pages = [text_at(20, 200, text) for text in ("Terms", "There is no refund.", "Signed")]
    Path("contract.pdf").write_bytes(drawn_pdf(pages[0], pages[1], picture(300, 200) + pages[2]))
    Path("contracts").mkdir()
    shutil.copy("contract.pdf", "contracts/acme.pdf")
    Path("checklist.yaml").write_text(blocks("reviewing.md", "yaml")[0])
    Path("contract.docx").write_bytes(docx(paragraph("The fee is ", run("not ", "<w:strike/>"), "refundable.")))
    Path("letter.txt").write_text("Посылка пришла поздно, и коробка была мокрой.", "cp1251")
    for name in ("photo.jpg", "scene.png"):
        Image.new("RGB", (48, 32), "red").save(name)
    row = json.loads(blocks("training.md", "json")[0])
    requests, scenes = [], []
    for number in range(12):
        row["questions"]["wet"]["label"] = number % 2 == 0
        row["questions"]["haste"]["target"] = {"0": number % 2, "1": 1 - number % 2}
        requests.append(json.dumps(row | {"state": f"Tap {number} drips."}))
        box = {"type": "box", "instructions": "it", "label": [0.1, 0.1, 0.4 + number / 24, 0.9]}
        scenes.append(
            json.dumps({"state": f"PIC {number}", "assets": {"PIC": {"path": "scene.png"}}, "questions": {"q": box}})
        )
    Path("requests.jsonl").write_text("\n".join(requests))
    Path("scenes.jsonl").write_text("\n".join(scenes))


# Each of these gets the variables that a page's Python examples have left, and what they printed.


def check_asking(names, printed):
    answers = names["answers"]
    assert printed == f"{answers['urgent'].noul} {answers['team'].choice} {answers['mood'].score}\n"
    assert 0 < answers["urgent"].noul < 1 and 0 < answers["mood"].score < 2
    assert answers["team"].choice == "billing"


def check_research(names, printed):
    model = names["model"]
    assert names["logits"].shape == (2, model.vocab_size) and names["logits"].dtype == np.float32
    assert same_bits(names["logits"], model.logits([names["a"], names["b"]], names["prefix"]))
    assert names["text"] == "It rains. Wet?" and names["rows"].shape == (len(names["ids"]), 576)
    assert names["fish"] < names["blue"] < 0 and len(names["tokens"]) == len(model.encode("A robin"))
    assert [sample.seed for sample in names["samples"]] == [0, 1]
    assert printed == model.generate("Name a bird.", chat=True, max_tokens=4)[0].text != ""


def check_ranking(names, printed):
    assert names["best"].startswith("Refunds")


def check_readme(names, printed):
    assert printed == f"{names['answers']['urgent'].noul}\n" and 0 < float(printed) < 1


def check_documents(names, printed):
    contract = names["contract"]
    assert contract.notes == ["pictures on page 3 were not read"]
    assert contract.page_of(contract.text.index("refund")) == 2


def check_images(names, printed):
    probabilities = names["answers"]["what"].probabilities
    assert set(probabilities) == {"cat", "coffee", "rocket"} and sum(probabilities.values()) == pytest.approx(1)
    assert 0 < names["answers"]["logo"].noul < 1
    assert names["model"].stats.image_misses == 2  # the photo and its crop


def check_loops(names, printed):
    (loops,) = names["results"]
    assert [loop.number for loop in loops] == list(range(1, 9))
    assert not same_bits(loops[0].logits, loops[-1].logits) and np.isfinite(loops[-1].logits).all()
    assert names["outputs"].logits.shape == (1, 3, 3)
    model = umbel.load("looped")
    (saved,) = model.loop([model.encode("2 + 2 = ")], tokens=model.encode("345"), halt=False)
    np.testing.assert_allclose(saved[-1].logits, names["outputs"].logits[0, -1].detach(), atol=1e-3)


def check_models(names, printed):
    assert umbel.models.FAMILIES["biased_llama"] is names["build"]


def check_router(names, printed):
    assert printed == f"shipping {names['answer'].sure}\n" and names["answer"].sure is not None
    assert names["accuracy"] > 0.8 and min(names["scores"]) > 0.7
    saved = umbel.load(adapter="router")
    assert saved.ask("My parcel is lost.", saved.questions)["team"] == names["answer"]


def check_sessions(names, printed):
    model = names["model"]
    log = "02:00 backup started\n02:04 backup aborted\n"
    assert names["answers"]["failed"] == model.ask(log, {"failed": umbel.Noul("Has it failed?")})["failed"]


def check_torch(names, printed):
    paths = [names["state"] + names["first"], names["state"] + names["second"]]
    untrained = umbel.load(SMALL)
    before = untrained.logits(paths)
    np.testing.assert_allclose(names["logits"].detach(), before, atol=1e-3)  # from the tree in transformers
    after = umbel.load("weather").logits(paths)
    labels = untrained.encode(" Yes No")
    assert log_softmax(after, axis=1)[[0, 1], labels].sum() > log_softmax(before, axis=1)[[0, 1], labels].sum()


PAGE_CHECKS = {
    "README.md": check_readme,
    "asking.md": check_asking,
    "documents.md": check_documents,
    "images.md": check_images,
    "loops.md": check_loops,
    "models.md": check_models,
    "ranking.md": check_ranking,
    "research.md": check_research,
    "router.md": check_router,
    "sessions.md": check_sessions,
    "torch.md": check_torch,
}


def test_every_page_with_python_has_a_check():
    assert {*PAGE_CHECKS, "clients.md"} == {page for page in PAGES if blocks(page, "python")}


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("page", PAGE_CHECKS)
def test_the_python_examples_do_what_they_say(page, small, folder_of, monkeypatch, capsys):
    stand_ins = {None: SMALL, VISION_MODEL: folder_of("idefics3")}
    if page != "router.md":  # which loads only what it has trained
        monkeypatch.setattr(umbel, "load", lambda name=None, **more: loading.load(stand_ins.get(name, name), **more))
    monkeypatch.setattr("umbel.models.FAMILIES", dict(FAMILIES))
    names = {"umbel": umbel, "model": small}
    for text in blocks(page, "python"):
        brief = text.replace("samples=16", "samples=2, max_tokens=4").replace("chat=True", "chat=True, max_tokens=4")
        exec(brief, names)
    PAGE_CHECKS[page](names, capsys.readouterr().out)


def test_the_example_family_is_qwen2(folder_of, monkeypatch):
    expected, names = umbel.load(folder_of("qwen2")).logits([[3, 4]]), {}
    exec(blocks("models.md", "python")[0].split("FAMILIES[")[0], names)
    monkeypatch.setitem(FAMILIES, "qwen2", names["build"])
    assert umbel.load(folder_of("qwen2")).logits([[3, 4]]).tobytes() == expected.tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page) and page != "router.md"])
def test_the_commands_run(page, folder, folder_of, monkeypatch, capsys):
    model = folder_of("idefics3") if page == "images.md" else folder
    for name in bench.WORKLOADS:
        monkeypatch.setitem(bench.WORKLOADS, name, bench.Workload(64, 2, 4))
    if page == "labelling.md":  # it uses the adapter from the page on training
        cli.main([*shlex.split(commands("training.md")[0], comments=True)[1:], "--model", str(model)])
    server = None
    with ExitStack() as servers:
        for line in commands(page):
            program, *words = shlex.split(line, comments=True)
            if program == "curl":
                reply = subprocess.check_output(
                    line.replace(":8000", f":{server.port}") + " -sf --noproxy '*'", shell=True
                )
                route = re.search(r"/v1/(\w+)", line)[1]
                assert json.loads(reply)[{"systemone": "answers", "rerank": "results", "reload": "models"}[route]]
                continue
            assert program in ("umbel", "scripts/umbel"), line
            if words[0] == "serve":
                server = servers.enter_context(Server(model, *words[1:]))
            elif "--follow" in words:
                follow = [sys.executable, "-m", "umbel", *words, "--model", model]
                with subprocess.Popen(follow, stdout=subprocess.PIPE) as process:
                    first = process.stdout.readline()
                    process.kill()
                assert json.loads(first)["answers"]
            else:
                brief = ["--epochs", "1"] if "lora" in words else ["--repeats", "1"] if words == ["bench"] else []
                assert cli.main([*words, *brief, "--model", str(model)]) == 0, (line, capsys.readouterr().err)


def fill_in(worksheet, truth):
    """Does what the person who reviews or audits would."""
    rows = pandas.read_csv(worksheet, dtype=str)
    rows["domain"] = rows["text"].map(truth)
    if "umbel_checked" in rows:
        rows["umbel_checked"] = "x"
    rows.to_csv(worksheet, index=False)


@pytest.mark.hub
@pytest.mark.slow
def test_the_way_to_a_router_ends_with_sure_answers(capsys):
    Path("questions.json").write_text(blocks("router.md", "json")[0])
    kinds = {"Transfer {} euros to my savings account": "banking", "Book a hotel and a flight for {} people": "travel"}
    truth = {text.format(number): domain for text, domain in kinds.items() for number in range(300)}
    pandas.DataFrame({"text": list(truth)}).to_csv("inbox.csv", index=False)
    for line in commands("router.md"):
        words = shlex.split(line)[1:]
        if words[1] in ("review.csv", "audit.csv"):
            fill_in(words[1], truth)
        if words[0] != "serve":
            assert cli.main(words) == 0, (line, capsys.readouterr().err)
    sure = pandas.read_csv("labelled.csv").query("domain_sure")
    assert len(sure) > 500 and (sure["domain"] == sure["text"].map(truth)).all()


def test_the_reference_has_every_public_name(model):
    text = PAGES["reference.md"].read_text("utf-8")
    names = [*umbel.__all__, *(f"nn.{name}" for name in nn.__all__), *(f"hf.{name}" for name in hf.__all__)]
    names += [name for name in dir(model) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"`(Model\.)?{name}[`(]", text)] == []


def test_the_references_signatures_are_the_real_ones():
    written = dict(re.findall(r"`([\w.]+)(\(.*?\))`", PAGES["reference.md"].read_text("utf-8")))
    methods = [
        f"{kind.__name__}.{name}"
        for kind in (umbel.Model, umbel.Session)
        for name, member in vars(kind).items()
        if inspect.isfunction(member) and not name.startswith("_")
    ]
    assert set(methods) <= set(written)
    assert written == {name: written_signature(attrgetter(name)(umbel)) for name in written}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8")):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]
