"""`umbel train`"""

import argparse
from dataclasses import fields
from typing import Any

from umbel.adapters import umbel_format
from umbel.cli.evaluate import add_figure_options, print_figures, target_precision
from umbel.cli.flags import warn_of_ignored
from umbel.cli.model_options import add_command, load_settings, model_choice, progress
from umbel.cli.table_options import add_table_options, reading_of
from umbel.decisions.content import images_in
from umbel.decisions.questions import images_of
from umbel.decisions.questions_file import read_questions_file
from umbel.decisions.readouts import READOUTS
from umbel.runtime.defaults import DEFAULT_MODEL, SMALL_MODEL
from umbel.support.progress import say_nothing
from umbel.training import launch
from umbel.training.data import read_datasets
from umbel.training.recipe import (
    DEFAULT_ENCODER,
    DEFAULT_RANK,
    DEFAULT_TEACHER_ROWS,
    DEFAULT_VALIDATION,
    LOOP_RANK,
    MAX_UNLABELLED,
    METHODS,
    NO_ENCODER,
    Recipe,
)
from umbel.training.unlabelled import read_unlabelled

EXAMPLES = """examples:
  umbel train tickets.csv --questions questions.json --out tickets
  umbel train --unlabelled inbox.csv --questions questions.json --out router
  umbel train tickets.csv review.csv --unlabelled inbox.csv --questions questions.json --out router
  umbel train requests.jsonl --method lora --out reader
  torchrun --nproc-per-node 4 -m umbel train requests.jsonl --method lora --device cuda --out reader
After a kill, the same command goes on from OUT.partial."""


def register(commands: Any) -> None:
    parser = add_command(commands, "train", run, EXAMPLES, SMALL_MODEL)
    parser.add_argument(
        "data", nargs="*", metavar="DATA", help="labelled requests as JSONL, or tables with a column for each question"
    )
    add_table_options(parser)
    add_figure_options(parser, "held-out rows")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder, or an adapter to replace")
    parser.add_argument("--method", choices=METHODS, default="head", help="head (the default) needs no torch")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    _add_head_flags(parser)
    group = parser.add_argument_group("for lora and full (--precision bf16 turns on autocast)")
    group.add_argument(
        "--readout",
        choices=READOUTS,
        help="default: head, or labels if options vary by row, or pointer for boxes",
    )
    group.add_argument("--epochs", type=int, metavar="N", help="default: 2 to 8, by the data's size")
    group.add_argument(
        "--learning-rate",
        type=float,
        metavar="R",
        help="default: 1e-4 for lora, 2e-5 for full; 5x with heads, boxes or loops",
    )
    group.add_argument(
        "--rank", type=int, metavar="N", help=f"of the LoRA (default: {DEFAULT_RANK}, or {LOOP_RANK} with --loops)"
    )
    group.add_argument(
        "--batch-states", type=int, metavar="N", help="rows in a step (default: 16, or fewer if they are long or few)"
    )
    group.add_argument(
        "--validation", type=float, metavar="SHARE", help=f"of states, held out (default: {DEFAULT_VALIDATION})"
    )
    group.add_argument(
        "--checkpointing", action=argparse.BooleanOptionalAction, help="less memory, more time (default: when needed)"
    )
    group = parser.add_argument_group("looped depth, with lora or full")
    group.add_argument("--loops", type=int, metavar="N", help="run a question's last token N times through the block")
    group.add_argument(
        "--block", type=int, nargs=2, metavar=("FIRST", "END"), help="its layers (default: the middle half)"
    )
    group.add_argument("--supervise", choices=["every", "last"], help="the loops that learn the label (default: every)")
    group.add_argument("--halting", action="store_true", default=None, help="learn to stop early; N is then the cap")


def _add_head_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for heads")
    group.add_argument(
        "--unlabelled", metavar="TABLE", help=f"texts without labels, of which up to {MAX_UNLABELLED:,} are learnt from"
    )
    group.add_argument(
        "--teacher",
        nargs="?",
        const=True,
        metavar="MODEL",
        help=f"have a model label a sample of those texts (default: {DEFAULT_MODEL})",
    )
    group.add_argument("--teacher-rows", type=int, metavar="N", help=f"in it (default: {DEFAULT_TEACHER_ROWS})")
    group.add_argument(
        "--encoder",
        metavar="NAME",
        help=f"a sentence encoder, or {NO_ENCODER} (default: {DEFAULT_ENCODER}, but {NO_ENCODER} with --model)",
    )


def run(options: argparse.Namespace) -> int:
    from umbel.training.train import train  # SciPy is slow to import, and other commands need none of it

    warn_of_ignored(options, ["--strict"], "on training")
    if options.method == "full":
        warn_of_ignored(options, ["--rank"], "on --method full, which adds no LoRA")
    if options.method == "head" and options.device == "cpu":
        warn_of_ignored(options, ["--invariant"], "on the native kernels, which always give the same bits")
    say = progress if launch.is_leader() else say_nothing
    settings = load_settings(options)
    recipe = Recipe(**{field.name: getattr(options, field.name) for field in fields(Recipe)})
    # A bad flag is named before the data is read, which can take long.
    recipe.check(settings.prompt_options)
    precision = target_precision(options)
    out = umbel_format.checked_target(options.out)

    questions = read_questions_file(options.questions) if options.questions else {}
    reading = reading_of(options)
    data = read_datasets(options.data, questions, reading, say)
    unlabelled = None
    if options.unlabelled is not None:
        unlabelled = read_unlabelled(options.unlabelled, questions, reading, say, MAX_UNLABELLED, recipe.seed)
    unlabelled_states = [example.state for example in unlabelled.examples] if unlabelled else []
    if not images_in([data.images(), unlabelled_states, list(map(images_of, questions.values()))]):
        warn_of_ignored(options, ["--detail"], "on data without images")
    base = model_choice(options)._replace(model=options.model)  # the data decides what stands in for no model
    result = train(
        base,
        settings,
        data,
        recipe,
        out,
        questions=questions,
        unlabelled=unlabelled,
        say=say,
        target_precision=precision,
    )
    if result is None:
        return 0
    if result.held_out:
        say(f"wrote {options.out}. These held-out rows also chose its settings, so run `umbel eval` on new ones too.")
    else:
        say(f"wrote {options.out}. Nothing has measured it yet: label a random sample, and run `umbel certify` on it.")
    if result.held_out or options.json:
        print_figures(result.figures, options.json)
    return 0
