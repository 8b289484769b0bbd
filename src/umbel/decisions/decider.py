"""Questions about a state become jobs for the engine, and its rows become answers."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from umbel.decisions.answers import Answers, answer
from umbel.decisions.prompts import Prompts
from umbel.decisions.questions import Question, Questions, read_questions
from umbel.decisions.readout import Readout, softmax
from umbel.engine.engine import Branch, Engine, Job
from umbel.engine.snapshot import Snapshot
from umbel.errors import ContextError, InputError
from umbel.ops.interface import Floats
from umbel.tree.ids import Ids

MOST_PRIORS = 4096
PRIOR_WEIGHT = 0.5  # chosen on training data: the whole prior overcorrects


@dataclass(frozen=True, eq=False)
class Inquiry:
    """A checked request. Its first job reads the state; a second one measures the priors that it lacks."""

    questions: dict[str, Question]
    readouts: dict[str, Readout]
    priors: dict[bytes, list[float]]
    unmeasured: list[Readout]
    jobs: list[Job]

    @property
    def input_tokens(self) -> int:
        return len(self.jobs[0].stem) + sum(len(readout.prompt) for readout in self.readouts.values())


class Decider:
    """A question's *prior* is its answer about no state at all. Discounting by it offsets the model's liking for
    some options. It depends on the question alone, so remembering it changes no bit."""

    def __init__(self, engine: Engine, prompts: Prompts) -> None:
        self.engine, self.prompts = engine, prompts
        self._priors: OrderedDict[bytes, list[float]] = OrderedDict()
        self._lock = threading.Lock()

    def ask(self, stem: Ids, questions: Questions, start: Snapshot | None = None) -> Answers:
        inquiry = self.prepare(stem, questions, start)
        return self.finish(inquiry, [outcome.rows for outcome in self.engine.run(inquiry.jobs)])

    def prepare(self, stem: Ids, questions: Questions, start: Snapshot | None = None) -> Inquiry:
        """`stem` comes from `prompts`. A caller that holds a point on it passes that as `start`."""
        checked = read_questions(questions)
        readouts = {name: self._readout(name, question) for name, question in checked.items()}
        wanting = {readout.digest: readout for readout in readouts.values() if readout.wants_prior}
        with self._lock:
            priors = {digest: self._priors[digest] for digest in wanting if digest in self._priors}
        unmeasured = [readout for digest, readout in wanting.items() if digest not in priors]
        jobs = [Job(stem, _branches(readouts.values()), start)]
        if unmeasured:
            jobs.append(Job(self.prompts.blank_stem, _branches(unmeasured)))
        # The blank state counts whether or not its prior is known, so a refusal never depends on the cache.
        for job in (jobs[0], Job(self.prompts.blank_stem, _branches(wanting.values()))):
            self.engine.check(job)
        return Inquiry(checked, readouts, priors, unmeasured, jobs)

    def finish(self, inquiry: Inquiry, rows: Sequence[Sequence[Floats]]) -> Answers:
        """`rows` are those of each job's branches."""
        every_row = [row for job_rows in rows for row in job_rows]
        logits = self.engine.logits(np.concatenate(every_row)) if every_row else iter(())
        scores = {name: readout.log_probabilities(logits) for name, readout in inquiry.readouts.items()}
        priors = inquiry.priors | {readout.digest: readout.log_probabilities(logits) for readout in inquiry.unmeasured}
        self._remember(priors)
        answers = Answers(input_tokens=inquiry.input_tokens)
        for name, readout in inquiry.readouts.items():
            prior = priors[readout.digest] if readout.wants_prior else [0.0] * readout.count
            corrected = [score - PRIOR_WEIGHT * bias for score, bias in zip(scores[name], prior, strict=True)]
            answers[name] = answer(inquiry.questions[name], softmax(corrected))
        return answers

    def forget(self) -> None:
        with self._lock:
            self._priors.clear()

    def _readout(self, name: str, question: Question) -> Readout:
        try:
            return self.prompts.readout(question)
        except ContextError:
            raise
        except InputError as error:
            raise InputError(f"question {name!r}: {error}") from None

    def _remember(self, priors: dict[bytes, list[float]]) -> None:
        with self._lock:
            for digest, prior in priors.items():
                self._priors[digest] = prior
                self._priors.move_to_end(digest)
            while len(self._priors) > (MOST_PRIORS if self.engine.cache.budget else 0):
                self._priors.popitem(last=False)


def _branches(readouts: Iterable[Readout]) -> list[Branch]:
    return [branch for readout in readouts for branch in readout.branches()]
