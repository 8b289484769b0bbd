"""`umbel.train`, `evaluate`, `certify` and `Model.save`, on tables in memory."""

import json
import subprocess
import sys
from pathlib import Path

import lxml.html
import pandas
import polars
import pytest

import umbel
from support.sentence_encoders import write_encoder
from umbel.cli import main

pytestmark = pytest.mark.usefixtures("tiny_default")

QUESTIONS = {
    "what": {"type": "choice", "instructions": "What came?", "criteria": {"parcel": "a parcel", "letter": None}},
    "late": {"type": "noul", "instructions": "Is it late?"},
    "stars": {"type": "score", "instructions": "How good?", "criteria": ["bad", "good"]},
}
WHAT = {"what": QUESTIONS["what"]}
TABLES = {"pandas": pandas.DataFrame, "polars": polars.DataFrame, "dicts": list}


def rows(first, count):
    """Rows that a tiny random encoder can tell apart."""
    made = []
    for number in range(first, first + count):
        what = "parcel" if number % 2 else "letter"
        late = number % 4 < 2
        text = f"{what} " * 6 + ("late " if late else "today ") * 6 + str(number)
        made.append({"text": text, "what": what, "late": late, "stars": int(not late)})
    return made


TRAINING = rows(100, 24)
AUDIT = rows(200, 60)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def router(encoder, tiny_default):
    return umbel.train(TRAINING, QUESTIONS, encoder=encoder, threads=1, progress=False)


@pytest.fixture(scope="module")
def certified(router):
    return umbel.certify(router, AUDIT, accuracy=0.8, progress=False)


@pytest.fixture
def files(tmp_path, monkeypatch):
    """In a folder with the same rows and questions as files."""
    monkeypatch.chdir(tmp_path)
    Path("q.json").write_text(json.dumps(QUESTIONS))
    pandas.DataFrame(TRAINING).to_csv("training.csv", index=False)
    pandas.DataFrame(AUDIT).to_csv("audit.csv", index=False)


def answers(model):
    return model.ask(AUDIT[0]["text"], model.questions)


def shown(thing):
    """What a notebook shows, as a tree."""
    return lxml.html.fromstring(thing._repr_html_())


@pytest.mark.parametrize("make", TABLES.values(), ids=TABLES)
def test_python_and_the_commands_make_the_same_router(make, encoder, files, capsys):
    assert main(f"train training.csv --questions q.json --encoder {encoder} --out made".split()) == 0
    assert main(["certify", "audit.csv", "--adapter", "made", "--accuracy", "0.8"]) == 0
    capsys.readouterr()
    assert main(["eval", "audit.csv", "--adapter", "made", "--json"]) == 0
    expected = json.loads(capsys.readouterr().out)

    router = umbel.certify(umbel.train(make(TRAINING), "q.json", encoder=encoder), make(AUDIT), accuracy=0.8)
    assert "at least 80% of its sure answers are right" in capsys.readouterr().err
    figures = umbel.evaluate(router, make(AUDIT))
    assert figures.keys() == expected.keys() and figures["fingerprint"] == expected["fingerprint"]
    assert json.loads(json.dumps(figures.questions)) == expected["questions"]
    assert figures.overall["accuracy"] > 0.9


@pytest.mark.posix
def test_certifying_leaves_the_first_model_as_it_was(router, certified):
    assert [answer.sure for answer in answers(router).values()] == [None] * 3 and router.certificate is None
    assert all(isinstance(answer.sure, bool) for answer in answers(certified).values())
    assert answers(certified)["what"].probabilities == answers(router)["what"].probabilities
    assert polars.DataFrame(certified.label(AUDIT))["what_umbel_sure"].mean() > 0.5


def test_a_saved_model_gives_the_same_answers(certified, tmp_path):
    certified.save(tmp_path / "router")
    loaded = umbel.load(adapter=tmp_path / "router")
    assert (loaded.fingerprint, loaded.certificate) == (certified.fingerprint, certified.certificate)
    assert answers(loaded) == answers(certified)
    with pytest.warns(umbel.UmbelWarning, match="24 of the 24 rows"):
        umbel.evaluate(loaded, TRAINING, progress=False)
    loaded.save(tmp_path / "router")
    assert umbel.load(adapter=tmp_path / "router").fingerprint == certified.fingerprint


def test_an_untrained_model_is_saved_only_once_it_is_certified(model, tmp_path):
    with pytest.raises(umbel.InputError, match="no adapter of its own"):
        model.save(tmp_path / "untrained")
    certified = umbel.certify(model, AUDIT[:8], WHAT, progress=False)
    certified.save(tmp_path / "untrained")
    assert answers(umbel.load(adapter=tmp_path / "untrained")) == answers(certified)
    assert answers(certified)["what"].sure is False


def test_unlabelled_texts_may_be_a_list_a_series_or_a_frame(encoder):
    texts = [row["text"] for row in AUDIT]
    tables = [texts, pandas.Series(texts, name="body"), polars.Series(texts), polars.DataFrame(AUDIT).select("text")]
    routers = [umbel.train(None, WHAT, unlabelled=table, encoder=encoder, progress=False) for table in tables]
    from_names = umbel.train(questions=WHAT, encoder=encoder, progress=False)
    assert len({router.fingerprint for router in routers}) == 1 and routers[0].fingerprint != from_names.fingerprint


@pytest.mark.parametrize("read", [pandas.read_csv, polars.read_csv])
def test_a_review_in_a_frame_counts_for_its_checked_rows_only(read, router, encoder, files):
    router.save("router")
    assert main(["label", "audit.csv", "--adapter", "router", "--out", "out.csv", "--review", "review.csv"]) == 0
    review = pandas.read_csv("review.csv", dtype=str)
    review.loc[:4, "umbel_checked"] = "x"
    review.to_csv("review.csv", index=False)
    again = umbel.train(["training.csv", read("review.csv")], QUESTIONS, encoder=encoder, progress=False)
    with pytest.warns(umbel.UmbelWarning, match="5 of the 60 rows"):
        umbel.evaluate(again, AUDIT, progress=False)
    with pytest.raises(umbel.InputError, match="is a review"):
        umbel.certify(router, read("review.csv"), progress=False)


def test_heads_on_a_language_model_are_trained_and_saved(folder, tmp_path):
    router = umbel.train(TRAINING, WHAT, model=folder, progress=False)
    router.save(tmp_path / "router")
    assert answers(umbel.load(adapter=tmp_path / "router")) == answers(router)
    assert answers(router)["what"].readout == "head"


@pytest.mark.torch
def test_a_lora_is_trained_and_saved(folder, model, tmp_path):
    tuned = umbel.train(TRAINING[:12], WHAT, model=folder, method="lora", progress=False)
    tuned.save(tmp_path / "tuned")
    assert answers(umbel.load(adapter=tmp_path / "tuned")) == answers(tuned)
    umbel.load(adapter=tmp_path / "tuned").save(tmp_path / "copy")
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        assert (tmp_path / "copy" / name).read_bytes() == (tmp_path / "tuned" / name).read_bytes()
    assert tuned.logits([[3, 4]]).tobytes() != model.logits([[3, 4]]).tobytes()


def test_without_progress_nothing_is_printed(encoder, capsys):
    router = umbel.train(TRAINING, WHAT, encoder=encoder, progress=False)
    umbel.evaluate(umbel.certify(router, AUDIT, progress=False), AUDIT, progress=False)
    assert capsys.readouterr() == ("", "")


def test_answers_become_plain_dicts(certified):
    given = answers(certified)
    plain = json.loads(json.dumps(given.to_dict()))
    assert plain["what"].items() >= {"type": "choice", "choice": "letter", "sure": given["what"].sure}.items()
    assert plain["what"]["probabilities"] == given["what"].probabilities
    assert (plain["late"]["noul"], plain["stars"]["score"]) == (given["late"].noul, given["stars"].score)


def test_a_notebook_shows_the_model_its_answers_and_its_figures(certified):
    assert "at least 80% of its sure answers" in shown(certified).text_content()
    assert [cell.text for cell in shown(certified).xpath("//tbody/tr[1]/td")][:2] == ["what", "What came?"]
    given = answers(certified)
    assert float(shown(given).xpath("//meter/@value")[0]) == round(given["what"].probabilities["letter"], 3)
    figures = umbel.evaluate(certified, AUDIT, progress=False)
    for text in (shown(figures).text_content(), repr(figures)):
        assert f"accuracy{figures.questions['late']['accuracy']:.3f}" in text.replace(" ", "")


def test_a_notebook_shows_users_text_as_text(encoder):
    markup = "<img src=x>"
    table = [{"text": row["text"], markup: markup if row["late"] else "no"} for row in TRAINING + AUDIT]
    router = umbel.train(table[:24], {markup: umbel.Choice(markup, [markup, "no"])}, encoder=encoder, progress=False)
    router = umbel.certify(router, table[24:], progress=False)
    for thing in (router, answers(router), umbel.evaluate(router, table[24:], progress=False)):
        assert markup in shown(thing).text_content() and not shown(thing).xpath("//img")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "nothing to learn"),
        ({"rows": TRAINING}, "needs `questions`"),
        ({"rows": QUESTIONS}, "not dict"),
        ({"rows": [], "questions": WHAT}, "list of rows is empty"),
        ({"rows": polars.LazyFrame(TRAINING), "questions": WHAT}, "not LazyFrame"),
        ({"rows": [*TRAINING, {"text": "a", "what": "box"}], "questions": WHAT}, "line 25, 'what'"),
        ({"rows": TRAINING, "questions": WHAT, "method": "heads"}, "method must be"),
        ({"rows": TRAINING, "questions": WHAT, "teacher": 3}, "teacher must be"),
        ({"questions": WHAT, "unlabelled": ["training.csv", "audit.csv"]}, "one table"),
    ],
)
def test_bad_arguments_are_named(arguments, message, encoder, files):
    with pytest.raises(umbel.InputError, match=message):
        umbel.train(**arguments, encoder=encoder, progress=False)


@pytest.mark.parametrize("function", [umbel.evaluate, umbel.certify])
def test_the_model_comes_first(function, router):
    with pytest.raises(umbel.InputError, match="first argument is a model"):
        function(AUDIT, router)


@pytest.mark.slow
def test_none_of_it_imports_torch(encoder, folder, files):
    script = f"""
import sys, umbel
router = umbel.train("training.csv", "q.json", encoder={str(encoder)!r}, model={str(folder)!r}, unlabelled="audit.csv")
umbel.certify(router, "audit.csv").save("router")
umbel.evaluate(umbel.load(adapter="router"), "audit.csv")._repr_html_()
assert not {{"torch", "transformers", "sklearn", "pandas"}} & sys.modules.keys()
umbel.sklearn.UmbelClassifier(encoder={str(encoder)!r}).fit(["a", "b"], [0, 1]).predict(["a"])
assert not {{"torch", "transformers"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
