"""`umbel eval`"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from umbel.cli.model_options import add_command, default_to_vision_model, load_runtime, progress
from umbel.cli.table_options import add_table_options, reading_of
from umbel.decisions.questions_file import read_questions_file
from umbel.errors import InputError
from umbel.io.atomic import check_writable, replace_file, reported
from umbel.runtime import Runtime
from umbel.support.arguments import real_number
from umbel.training.data import Dataset, read_dataset
from umbel.training.evaluation.words import figure_lines

EXAMPLES = """examples:
  umbel eval test.csv --adapter tickets --report report.html
  umbel eval test.jsonl --json
"""


def add_figure_options(parser: argparse.ArgumentParser, rows: str) -> None:
    """`rows` says which rows the figures are about."""
    parser.add_argument(
        "--target-precision",
        type=float,
        default=0.95,
        metavar="P",
        help=f"report how many {rows} reach this accuracy (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def register(commands: Any) -> None:
    parser = add_command(commands, "eval", run, EXAMPLES)
    parser.add_argument(
        "data", metavar="DATA", help="labelled requests as JSONL, or a table with a column for each question"
    )
    add_table_options(parser)
    add_figure_options(parser, "of these rows")
    parser.add_argument(
        "--report", metavar="PAGE.html", type=Path, help="also write plots, confusions and the worst errors"
    )


def target_precision(options: argparse.Namespace) -> float:
    return real_number("--target-precision", options.target_precision, 0, 1)


def print_figures(summary: Mapping[str, Any], as_json: bool) -> None:
    print(json.dumps(summary) if as_json else "\n".join(figure_lines(summary)))


def load_with_data(options: argparse.Namespace) -> tuple[Runtime, Dataset]:
    """The model and the labelled rows. The rows come first, so that their faults need not wait, if that is possible."""
    questions = read_questions_file(options.questions) if options.questions else None
    runtime = None
    if options.adapter and not questions:  # the adapter may know them
        runtime = load_runtime(options)
        questions = dict(runtime.questions)
    data = read_dataset(options.data, questions, reading_of(options), progress)
    default_to_vision_model(options, data.images())
    return runtime or load_runtime(options), data


def run(options: argparse.Namespace) -> int:
    # SciPy is slow to import, and other commands need none of it.
    from umbel.training.evaluation.evaluate import evaluate
    from umbel.training.evaluation.report import render_report

    precision = target_precision(options)
    page = options.report
    if page:
        _check_page(page)

    runtime, data = load_with_data(options)
    evaluation = evaluate(runtime, data, say=progress, target_precision=precision)
    print_figures(evaluation.figures, options.json)
    if page:
        with reported(page):
            replace_file(page, render_report(evaluation).encode(errors="replace"))
    return 0


def _check_page(page: Path) -> None:
    if not page.parent.is_dir() or page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report must be an .html file in a folder that exists, not {page}")
    check_writable(page)
