"""Checks that a model is asked as its chat template says, and that it would answer with one of the options."""

import math
from collections.abc import Iterator

from umbel.checks import oracle
from umbel.checks.report import Check
from umbel.decisions.kinds.base import Question
from umbel.decisions.kinds.choice import Choice
from umbel.decisions.kinds.noul import Noul
from umbel.model import Model
from umbel.runtime import Runtime
from umbel.tree.ids import join

STATE = "The parcel came late and the box was wet."
QUESTIONS = {"noul": Noul("Was it late?"), "choice": Choice("What is it about?", ["delivery", "price", "quality"])}
LEAST_MASS = 0.1  # below it, an answer rests on words that the model would hardly write
AS_TEMPLATE = "the prompt agrees with apply_chat_template"
HOLD_MASS = "the options are what the model would write"


def check_prompting(runtime: Runtime) -> Iterator[Check]:
    if not runtime.encoder.has_tokenizer:
        yield from (Check(claim, "skipped", "the model has no tokenizer") for claim in (AS_TEMPLATE, HOLD_MASS))
        return
    yield _against_template(runtime)
    yield _mass_of_options(runtime)


def _against_template(runtime: Runtime) -> Check:
    if runtime.adapter.format:
        return Check(AS_TEMPLATE, "skipped", "the checkpoint has prompts of its own")
    if not oracle.installed():
        return Check(AS_TEMPLATE, "skipped", oracle.MISSING)
    framing = runtime.language_model.framing
    folders = [folder.path for folder in (runtime.source, runtime.adapter.text_files) if folder]
    expected = oracle.chat_prompt(folders, STATE)
    if expected is None:
        return Check(AS_TEMPLATE, "skipped", "transformers finds no chat template")
    frame = framing.frame
    text = frame.before + STATE + frame.after + frame.reply_space
    if not text.startswith(expected):
        return Check(AS_TEMPLATE, "FAILED", f"{text!r} is not {expected!r}")
    tokenizer = runtime.encoder.tokenizer
    ids = tokenizer.markup(frame.before) + tokenizer.text(STATE) + tokenizer.markup(frame.after)
    is_cut_alike = ids == tokenizer.markup(frame.before + STATE + frame.after)
    detail = "same tokens" if is_cut_alike else "same text; a token would span the message's edge"
    added = text.removeprefix(expected)
    return Check(AS_TEMPLATE, "ok", f"{detail}, and then {added!r}" if added else detail)


def _mass_of_options(runtime: Runtime) -> Check:
    """Little mass breaks no promise, and random weights have little, so it only warns."""
    if runtime.scorer or runtime.looper:
        return Check(HOLD_MASS, "skipped", "the adapter points or loops")
    masses = {name: _mass(runtime, question) for name, question in QUESTIONS.items()}
    detail = ", ".join(f"{mass:.2g} of the probability for a {name}" for name, mass in masses.items())
    return Check(HOLD_MASS, "ok" if min(masses.values()) >= LEAST_MASS else "warning", detail)


def _mass(runtime: Runtime, question: Question) -> float:
    """The probability that the reply begins as some option does, up to where they part."""
    prompts = runtime.prompts
    stem = prompts.stem(STATE)
    prompt = prompts.for_reply(question, runtime.language_model.style)
    path = join(prompt.preamble, prompts.state_of(stem) if prompts.question_first else stem, prompt.ids)
    fork = prompt.replies.forks[0]
    beginnings = [[*fork.before.tolist(), token] for token in fork.ways]
    return math.fsum(map(math.exp, Model(runtime).score(path.tolist(), beginnings)))
