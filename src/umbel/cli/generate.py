"""`umbel generate`: continues prompts."""

import argparse
import json
import sys
from dataclasses import asdict
from typing import Any

from umbel.cli.flags import warn_of_ignored
from umbel.cli.model_options import add_command, load_model, progress
from umbel.cli.request import print_notes
from umbel.errors import InputError
from umbel.io.text import decode, read_bytes, source_name
from umbel.model import DEFAULT_NEW_TOKENS
from umbel.support.terminal import escape_controls

EXAMPLES = """examples:
  umbel generate "Once upon a time" --stop .
  umbel generate --chat "Name a bird." --samples 8 --temperature 0.8 --json
"""
SETTINGS = ("max_tokens", "samples", "temperature", "top_p", "seed", "stop", "chat")  # of `Model.generate`
CUT_SHORT = {"length": "--max-tokens", "context": "the end of the model's context"}  # by finish reason


def register(commands: Any) -> None:
    parser = add_command(commands, "generate", run, epilog=EXAMPLES)
    parser.set_defaults(asks_questions=False)
    parser.add_argument("prompts", nargs="*", metavar="PROMPT")
    parser.add_argument("--file", action="append", default=[], metavar="F", help="a prompt from a file, or - for stdin")
    parser.add_argument("--encoding", help="of the files, such as cp1252 (default: detected)")
    parser.add_argument("--chat", action="store_true", help="send each prompt as a user's message")
    parser.add_argument("--max-tokens", type=int, default=DEFAULT_NEW_TOKENS, help="default: %(default)s")
    parser.add_argument("--samples", type=int, default=1, help="of each prompt (default: %(default)s)")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    parser.add_argument("--top-p", type=float, default=1.0, help="default: 1")
    parser.add_argument("--seed", type=int, default=0, help="sample i uses this plus i (default: %(default)s)")
    parser.add_argument("--stop", action="append", default=[], metavar="TEXT", help="may be repeated")
    parser.add_argument("--json", action="store_true", help="print one JSON line for each sample")


def run(options: argparse.Namespace) -> int:
    if options.temperature == 0:
        warn_of_ignored(options, ["--top-p", "--seed"], "at temperature 0, which always takes the likeliest token")
    prompts = _read_prompts(options)
    model = load_model(options)
    settings = {name: getattr(options, name) for name in SETTINGS}
    if len(prompts) == 1 and options.samples == 1 and not options.json:
        for step in model.stream(prompts, **settings):
            _show(step.text, step.finish_reason)
        return 0
    for index, completion in enumerate(model.generate(prompts, **settings)):
        prompt_index = index // options.samples
        if options.json:
            print(json.dumps({"prompt": prompt_index} | asdict(completion)))
        else:
            print(f"--- prompt {prompt_index}, seed {completion.seed}")
            _show(completion.text, completion.finish_reason)
    return 0


def _read_prompts(options: argparse.Namespace) -> list[str]:
    """The prompts in the arguments and then those in files. With neither, the one that is piped in."""
    paths = options.file
    if not (paths or options.prompts or sys.stdin.isatty()):
        paths = ["-"]
    if not paths:
        warn_of_ignored(options, ["--encoding"], "without a file")
    prompts = list(options.prompts)
    for path in paths:
        decoded = decode(read_bytes(path), source_name(path), options.encoding)
        print_notes(decoded.notes, path)
        prompts.append(decoded.text)
    if not any(prompts):
        raise InputError("no prompt: give it as an argument, with --file F, or on standard input")
    return prompts


def _show(text: str, finish_reason: str | None) -> None:
    """Prints a sample, or a piece of one. A sample that has finished also ends its line."""
    if sys.stdout.isatty():
        text = escape_controls(text, keep="\n\t")
    print(text, end="\n" if finish_reason else "", flush=True)
    if finish_reason in CUT_SHORT:
        progress(f"umbel: stopped at {CUT_SHORT[finish_reason]}")
