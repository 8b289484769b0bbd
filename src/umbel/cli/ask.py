"""`umbel ask`: answers questions about one state."""

import argparse
import json
import sys
from typing import Any

from umbel.cli.bars import render
from umbel.cli.flags import warn_of_ignored
from umbel.cli.follow import FollowedFile, follow
from umbel.cli.model_options import (
    add_command,
    add_store_flags,
    default_to_vision_model,
    load_runtime,
    say_what_the_store_spared,
)
from umbel.cli.request import NO_QUESTIONS, add_request_options, evidence_of, questions_of, read_request, state_of
from umbel.decisions.questions import images_of
from umbel.decisions.wire import response_body
from umbel.errors import InputError
from umbel.model import Model

EXAMPLES = """examples:
  umbel ask --file ticket.txt --noul "Does this need a reply today?"
  umbel ask --state "I was charged twice." --choice "team=Who owns it?" "billing=charges, refunds" tech
  umbel ask --file review.txt --score "How upset is the writer?" calm annoyed furious --json
  umbel ask --image photo.jpg --choice "What is it?" cat coffee rocket
  umbel ask --file contract.pdf --questions checklist.yaml --evidence 3
  umbel ask request.json
  umbel ask --follow app.log --noul "Has the service failed?"
"""


def register(commands: Any) -> None:
    parser = add_command(commands, "ask", run, EXAMPLES)
    add_request_options(parser)
    parser.add_argument("--evidence", type=int, metavar="N", help="show up to N passages at which the model looked")
    parser.add_argument("--json", action="store_true", help="print a System One response instead of bars")
    add_store_flags(parser)


def run(options: argparse.Namespace) -> int:
    request = read_request(options)
    questions = questions_of(options, request)
    evidence = evidence_of(options, request)
    if options.follow is not None and options.image:
        raise InputError("--follow reads text, so it takes no --image")
    if options.file is None and options.follow is None and (options.state or options.request or options.image):
        warn_of_ignored(options, ["--encoding"], "without --file, --follow or a text on standard input")
    # The files come first: a wrong path must not wait for the model.
    followed = None if options.follow is None else FollowedFile(options.follow, options.encoding)
    state = followed.read() if followed else state_of(options, request)
    default_to_vision_model(options, [state, *map(images_of, questions.values())])
    runtime = load_runtime(options)
    questions = questions or dict(runtime.questions)
    if not questions:
        raise InputError(NO_QUESTIONS)
    if followed:
        follow(runtime, followed, questions, evidence)
        return 0
    answers = Model(runtime).ask(state, questions, evidence=evidence)
    if options.json:
        print(json.dumps(response_body(runtime.name, runtime.fingerprint_for(questions), answers)))
    else:
        print(render(questions, answers, unicode="utf" in (sys.stdout.encoding or "").lower()))
    say_what_the_store_spared(options, runtime.stats)
    return 0
