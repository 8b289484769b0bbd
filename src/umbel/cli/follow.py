"""`umbel ask --follow`: answers again whenever a file changes."""

import json
import os
import time
from collections.abc import Iterator
from typing import Any

from umbel.cli.model_options import progress
from umbel.cli.request import print_notes
from umbel.decisions.content import render
from umbel.decisions.questions import Questions
from umbel.decisions.readings import LOOSE_TOKENS, Readings
from umbel.decisions.windows import MAX_TOKENS
from umbel.decisions.wire import response_body
from umbel.errors import InputError
from umbel.io.documents.states import parse_state
from umbel.io.text import decode, read_bytes
from umbel.runtime import Runtime

POLL_SECONDS = 0.1
# A file system may give two quick writes one time stamp, so a young file is read even if it looks unchanged.
SETTLING_SECONDS = 3


class FollowedFile:
    """A text file that another program may be writing."""

    def __init__(self, path: str, encoding: str | None) -> None:
        self._path = path
        self._encoding = encoding
        self._printed_notes: set[str] = set()

    def read(self) -> Any:
        """The state that it holds now. Each note on its encoding is printed once."""
        path = self._path
        if not os.path.isfile(path) and (path == "-" or os.path.exists(path)):
            raise InputError(f"--follow needs a regular file, and {path} is not one")
        decoded = decode(read_bytes(path), path, self._encoding, growing=True)
        print_notes([note for note in decoded.notes if note not in self._printed_notes], path)
        self._printed_notes.update(decoded.notes)
        return parse_state(decoded.text, path)

    def possible_changes(self) -> Iterator[None]:
        """Yields at once, and then whenever the file may have changed."""
        last_stamp: object = ()
        while True:
            try:
                status = os.stat(self._path)
            except OSError:
                stamp = None
                is_young = False
            else:
                stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
                is_young = time.time() - status.st_ctime < SETTLING_SECONDS
            if stamp != last_stamp or is_young:
                last_stamp = stamp
                yield
            time.sleep(POLL_SECONDS)


def follow(runtime: Runtime, file: FollowedFile, questions: Questions, evidence: int) -> None:
    """Runs until interrupted. After the first answer, a file that cannot be used is reported and waited out."""
    decider = runtime.decider
    assignment = decider.assign(questions, evidence)
    readings = Readings()
    has_answered = False
    last_text = None
    last_problem = None
    for _ in file.possible_changes():
        try:
            state = file.read()
            text = render(state, MAX_TOKENS)
            if text == last_text:
                continue
            last_text = text
            request = decider.prepare(state, assignment)
            answers, readings = readings.answer(decider, request, LOOSE_TOKENS)
        except InputError as error:
            if not has_answered:
                raise
            if str(error) != last_problem:
                progress(f"umbel: {error} (still following)")
            last_problem = str(error)
            continue
        has_answered = True
        last_problem = None
        counts = {"x_computed_tokens": readings.computed_tokens, "x_reused_tokens": readings.reused_tokens}
        print(json.dumps(response_body(runtime.name, runtime.fingerprint_for(questions), answers) | counts), flush=True)
