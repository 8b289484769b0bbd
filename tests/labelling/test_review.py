"""The review and the audit: which rows they hold, and what is read back from them."""

import json
from collections import Counter
from pathlib import Path

import pytest

from support.label_jobs import QUESTIONS, edit, interrupt, records, texts, write_input
from support.pictures import square
from support.skeletons import STORED
from umbel import Choice
from umbel.adapters.seen import text_key
from umbel.cli import main
from umbel.decisions.questions_file import read_questions_file
from umbel.errors import InputError
from umbel.io.tables.table import Row, Table, TableOptions
from umbel.labelling.candidates import Candidate
from umbel.labelling.review import Review
from umbel.labelling.state_columns import StateColumns
from umbel.labelling.task import Entry
from umbel.support.samples import random_sample
from umbel.training.data import read_datasets
from umbel.training.sources import open_source

FORMULAS = ["=2+2", "- a parcel", "+1 late", "@you", " =1", "'=2+2", "''-x", "'quoted'", "plain"]
DISTINCT = [f"parcel {number} {text}" for number, text in enumerate(texts(40))]


def read(*paths, questions="q.json", said=None, **options):
    say = print if said is None else said.append
    return read_datasets(paths, read_questions_file(questions), TableOptions(**options), say)


def column(path, title="text"):
    return [row[title] for row in records(path)]


def test_unsure_and_varied_rows_take_turns(command):
    write_input(DISTINCT + [text.upper() for text in DISTINCT[:5]] + DISTINCT[:9])
    assert main(command("--review r.csv --review-rows 20")) == 0
    answers = {row["text"]: row for row in records()}
    review = records("r.csv")
    assert [row["umbel_why"] for row in review] == ["unsure", "varied"] * 10
    assert len({row["text"].lower() for row in review}) == 20

    def least(text):
        return min(answers[text][f"{name}_confidence"] for name in QUESTIONS)

    unsure = [least(row["text"]) for row in review[::2]]
    left_out = set(DISTINCT) - {row["text"].lower() for row in review}
    assert unsure == sorted(unsure) and unsure[-1] <= min(map(least, left_out))


def test_a_rare_answer_is_reviewed_however_sure_the_model_is(tmp_path):
    rows = [Row(line, [f"text {line}"]) for line in range(500)]
    labels = ["usual"] * 497 + ["rare", "rare", "rarer"]
    pool = [
        Candidate(row, Entry([], row.line / 500, [label, row.line / 500]), text_key(row.cells[0]))
        for row, label in zip(rows, labels, strict=True)
    ]
    states = StateColumns(Table("the rows", "memory", ["text"], lambda: iter(rows)), (0,), None)
    review = Review(tmp_path / "r.csv", 6, states, {"what": Choice(None, ["usual", "rare", "rarer"])})
    review.write(lambda: pool, set(), print)
    assert column(str(tmp_path / "r.csv"), "what") == ["usual", "rarer", "usual", "rare", "usual", "usual"]


def test_a_review_shows_the_runner_up(command):
    Path("q.json").write_text(json.dumps({"what": {"type": "choice", "criteria": ["=a", "-1", "late", "came"]}}))
    assert main(command("--review r.xlsx --probabilities")) == 0
    answers = {row["text"]: row for row in records()}
    for row in records("r.xlsx"):
        ranked = sorted(["=a", "-1", "late", "came"], key=lambda name: -answers[row["text"]][f"what_p_{name}"])
        assert [row["what"], row["what_runner_up"]] == ranked[:2]


def test_a_review_keeps_the_users_columns(command):
    Path("in.csv").write_text("Body,what,text,sum,note\nit came late,old,x,-5.20,=1+1\n")
    assert main(command("--review r.csv --text-column Body")) == 0
    (row,) = records("r.csv")
    kept = {"Body": "it came late", "what_original": "old", "text_original": "x", "sum": "-5.20", "note": "'=1+1"}
    assert row.items() >= kept.items()
    edit("r.csv", umbel_checked="x")
    assert [example.state for example in read("r.csv", text_columns=("note",)).examples] == ["it came late"]


def test_only_checked_rows_are_learnt_from(command, folder):
    write_input(DISTINCT[:8])
    assert main(command("--review r.csv")) == 0
    with pytest.raises(InputError, match="no checked rows: put an x under umbel_checked"):
        read("r.csv")
    edit("r.csv", umbel_checked=["x", "", "no", " Yes", "1.0", "FALSE", "✓", "0"], what="a letter")
    said = []
    data = read("r.csv", said=said)
    assert [example.state for example in data.examples] == [column("r.csv")[index] for index in (0, 3, 4, 6)]
    assert {example.labels["what"].best for example in data.examples} == {0}
    assert "4 of 8 rows are marked" in said[0] and data.origin == "review"
    assert main(["eval", "r.csv", "--questions", "q.json", "--model", str(folder), "--json"]) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"umbel_checked": "?"}, r"line 2: umbel_checked is '\?'"),
        ({"umbel_checked": None}, "no column 'umbel_checked'"),
        ({"text": None}, "no column 'text'"),
        ({"umbel_format": "review 3"}, "upgrade"),
    ],
)
def test_a_review_whose_marks_are_in_doubt_is_refused(command, change, message):
    assert main(command("--review r.csv")) == 0
    edit("r.csv", **change)
    with pytest.raises(InputError, match=message):
        read("r.csv")


@pytest.mark.parametrize(
    ("name", "origin", "rows"),
    [
        ("review-1/review.csv", "review", 4),
        ("review-1/review.xlsx", "review", 4),
        ("worksheets-2/review.csv", "review", 3),
        ("worksheets-2/audit.csv", "audit", 3),
    ],
)
def test_stored_worksheets_are_read(name, origin, rows):
    data = read(STORED / name, questions=str(STORED / "review-1/questions.json"))
    assert data.origin == origin
    assert [list(example.labels) for example in data.examples] == [["late", "what", "how"]] * rows
    assert all(example.state.startswith("parcel ") for example in data.examples)


def test_options_for_the_users_own_table_leave_a_review_beside_it_whole(command):
    assert main(command("--review r.csv --review-rows 3")) == 0
    edit("r.csv", umbel_checked="x")
    Path("own.csv").write_text("Body;what\nunits;-\nmy own;a letter\n")
    data = read("own.csv", "r.csv", text_columns=("Body",), separator=";", skip_rows=1)
    assert [example.state for example in data.examples] == ["my own", *column("r.csv")]


@pytest.mark.parametrize("ending", ["csv", "tsv", "xlsx", "jsonl", "parquet"])
def test_texts_that_look_like_formulas_come_back_unchanged(command, ending):
    write_input(FORMULAS)
    assert main(command(f"--review r.{ending}")) == 0
    rows = open_source(f"r.{ending}", TableOptions(), ()).table.rows()
    assert sorted(row.cells[1] for row in rows) == sorted(FORMULAS)


def test_another_table_keeps_its_quotes(command):
    write_input(FORMULAS)
    assert [row.cells[1] for row in open_source("in.csv", TableOptions(), ()).table.rows()] == FORMULAS


def test_a_folders_review_names_its_files_and_holds_no_formulas(command, folder_of):
    Path("-in").mkdir()
    Path("-in/=a.txt").write_text("=2+2")
    Path("-in/b.png").write_bytes(square("red"))
    assert main(command(f"--review r.csv --model {folder_of('qwen3_vl')}", "./-in")) == 0
    cells = {(row["umbel_file"], row["text"] or "", row["image"] or "") for row in records("r.csv")}
    assert cells == {("'=a.txt", "'=2+2", ""), ("b.png", "", "./-in/b.png")}


@pytest.mark.parametrize("name", ["Image", "umbel checked", "what_runner_up"])
def test_a_question_may_not_be_named_like_a_column_of_the_review(command, capsys, name):
    Path("q.json").write_text(json.dumps(QUESTIONS | {name: QUESTIONS["late"]}))
    assert main(command("--review r.csv")) == 2
    assert "give that question another id" in capsys.readouterr().err


def test_an_audit_has_no_answers_and_no_review_takes_its_rows(command):
    write_input([*DISTINCT, " "])
    assert main(command("--audit a.csv --audit-rows 15 --review r.csv")) == 3
    audited = column("a.csv")
    assert len(audited) == 15 and sorted(audited + column("r.csv")) == sorted(DISTINCT)
    assert {row[name] for row in records("a.csv") for name in QUESTIONS} == {""}

    edit("a.csv", what=["a letter", "", "a parcel"] + [""] * 12)
    labelled = Path("a.csv").read_bytes()
    assert main(command("--audit a.csv --review again.csv")) == 3
    assert Path("a.csv").read_bytes() == labelled and not set(audited) & set(column("again.csv"))
    data = read("a.csv")
    assert (data.origin, len(data.examples), data.skipped_lines[0]) == ("audit", 2, 3)


def test_an_audit_does_not_depend_on_the_answers_or_on_a_stop(command):
    write_input(DISTINCT)
    assert main(command("--audit a.csv --audit-rows 10")) == 0
    other = command("--audit b.csv --audit-rows 10 --layout question-first")
    interrupt(other, 7)
    assert main(other) == 0
    assert Path("a.csv").read_bytes() == Path("b.csv").read_bytes()


def test_every_row_is_as_likely_at_every_place_of_a_sample():
    drawn = Counter(pair for seed in range(2000) for pair in enumerate(random_sample(iter(range(10)), 3, seed)))
    assert len(drawn) == 30 and all(150 < count < 250 for count in drawn.values())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--audit in2.csv", "is no audit"),
        ("--audit r.csv --review r.csv", "a file of its own"),
        ("--audit in.csv", "input"),
    ],
)
def test_an_audit_replaces_nothing(command, capsys, flags, message):
    Path("in2.csv").write_text("text\nmine\n")
    assert main(command(flags)) == 2
    assert message in capsys.readouterr().err


def test_a_jobs_output_is_known_for_the_models_answers(command):
    assert main(command()) == 0
    questions = {"what": read_questions_file("q.json")["what"]}
    said = []
    assert read_datasets(["out.jsonl"], questions, TableOptions(), said.append).origin == "answers"
    assert "out.jsonl has a model's answers" in said[-1]


def test_a_review_keeps_an_image_that_a_data_set_names_and_refuses_those_of_requests(command, folder_of, capsys):
    Path("a.png").write_bytes(square("red"))
    Path("q.json").write_text(json.dumps({"red": "Is it red?"}))
    flags = ["--questions", "q.json", "--model", str(folder_of("qwen3_vl"))]
    Path("set.jsonl").write_text(json.dumps({"text": "a", "image": {"bytes": None, "path": "a.png"}}))
    columns = ["--text-column", "text", "--image-column", "image"]
    assert main(["label", "set.jsonl", *columns, *flags, "--out", "o.jsonl", "--review", "r.jsonl"]) == 0
    assert json.loads(Path("r.jsonl").read_text())["image"] == "a.png"
    Path("requests.jsonl").write_text(json.dumps({"state": "PIC", "assets": {"PIC": {"path": "a.png"}}}))
    assert main(["label", "requests.jsonl", *flags, "--out", "p.jsonl", "--review", "s.jsonl"]) == 2
    assert "cannot hold the images" in capsys.readouterr().err
