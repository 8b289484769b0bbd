"""Checks the arguments of `generate`, `stream` and `score`, and turns their prompts into jobs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from numbers import Integral
from typing import Any, TypeAlias

from umbel.decisions.encoder import ContentEncoder
from umbel.engine.engine import Engine
from umbel.engine.job import Job
from umbel.engine.prefix import Prefix, snapshot_of
from umbel.errors import ContextError, InputError
from umbel.generation.growing import Sample, Step, grow
from umbel.generation.sampling import Sampler
from umbel.generation.scoring import read_scores, scoring_branch
from umbel.support.arguments import real_number, whole_number
from umbel.text.chat import Frame
from umbel.text.detokenizer import Detokenizer
from umbel.text.messages import Messages, are_messages
from umbel.tree.ids import Ids, checked_ids, join

Prompt: TypeAlias = str | Sequence[int] | Messages | Prefix

MAX_SAMPLES = 1 << 16
MAX_SEED = 2**63 - 1
MAX_TEMPERATURE = 1000


@dataclass(frozen=True)
class GenerationSettings:
    """How each prompt is continued."""

    max_tokens: int
    seeds: range  # one for each sample
    temperature: float
    top_p: float
    stops: Sequence[str]

    @classmethod
    def checked(
        cls, max_tokens: int, samples: int, temperature: float, top_p: float, seed: int, stop: str | Sequence[str]
    ) -> GenerationSettings:
        """Takes the arguments of `Model.generate`."""
        stops = [stop] if isinstance(stop, str) else stop
        if not isinstance(stops, list | tuple) or not all(isinstance(text, str) and text for text in stops):
            raise InputError("stop must be a non-empty text, or a list of them")
        first_seed = whole_number("seed", seed, 0, MAX_SEED)
        return cls(
            max_tokens=whole_number("max_tokens", max_tokens, 1),
            seeds=range(first_seed, first_seed + whole_number("samples", samples, 1, MAX_SAMPLES)),
            temperature=real_number("temperature", temperature, 0, MAX_TEMPERATURE),
            top_p=real_number("top_p", top_p, 0, 1),
            stops=stops,
        )


class Generator:
    """Samples and scores continuations with one model. Without a tokenizer it works on ids alone."""

    def __init__(self, engine: Engine, encoder: ContentEncoder, frame: Frame, end_tokens: set[int]) -> None:
        self._engine = engine
        self._encoder = encoder
        self._frame = frame
        self._end_tokens = frozenset(end_tokens)
        if encoder.has_tokenizer and frame.end_of_reply.strip():
            reply_end = encoder.tokenizer.markup(frame.end_of_reply)
            if len(reply_end) == 1:
                self._end_tokens |= set(reply_end)

    def stream(self, prompts: Prompt | Iterable[Prompt], settings: GenerationSettings, chat: bool) -> Iterator[Step]:
        """The steps of all samples. Bad prompts are refused at once, not at the first step."""
        tokenizer = self._encoder.tokenizer if self._encoder.has_tokenizer or settings.stops else None
        jobs = [self._job(prompt, chat) for prompt in _one_or_many(prompts)]
        samples = (
            Sample(
                index=index,
                seed=seed,
                job=job,
                tokens_left=settings.max_tokens,
                detokenizer=Detokenizer(tokenizer, job.stem, settings.stops) if tokenizer else None,
            )
            for index, (job, seed) in enumerate(product(jobs, settings.seeds))
        )
        sampler = Sampler(self._engine.decoder.ops, settings.temperature, settings.top_p)
        return grow(self._engine, samples, sampler, self._end_tokens)

    def logprobs(self, prefix: Prompt, continuations: Iterable[str | Sequence[int]], chat: bool) -> list[list[float]]:
        """The log-probability of each token of each continuation."""
        job = self._job(prefix, chat)
        if isinstance(continuations, str) or not isinstance(continuations, Iterable):
            raise InputError("continuations must be a list of texts or of lists of token ids")
        runs = [self._ids(continuation) for continuation in continuations]
        for index, run in enumerate(runs):
            if not len(run):
                raise InputError(f"continuation {index} is empty; it needs at least one token")
            self._check_length(len(job.stem) + len(run))
        if not runs:
            return []
        outcomes = self._engine.run([Job(job.stem, list(map(scoring_branch, runs)), start=job.start)])
        return [scores.log_probabilities for scores in read_scores(self._engine, runs, outcomes)]

    def _ids(self, piece: object) -> Ids:
        decoder = self._engine.decoder
        if isinstance(piece, str):
            return join(self._encoder.tokenizer.text(piece, decoder.context))
        return checked_ids(piece, decoder.vocabulary)

    def _job(self, prompt: object, chat: bool) -> Job:
        if chat and not (isinstance(prompt, str) or are_messages(prompt)):
            raise InputError("chat=True needs a prompt that is text")
        if isinstance(prompt, Prefix):
            start = snapshot_of(prompt, self._engine)
            job = Job(start.ids, start=start)
        elif are_messages(prompt):
            job = Job(join(self._encoder.message_ids(prompt)))
        elif chat:
            markup = self._encoder.tokenizer.markup
            job = Job(join(markup(self._frame.before), self._ids(prompt), markup(self._frame.after)))
        elif isinstance(prompt, str):
            job = Job(join(self._encoder.tokenizer.start, self._ids(prompt)))
        else:
            job = Job(self._ids(prompt))
        self._check_length(len(job.stem) + 1)
        self._engine.check(job)
        return job

    def _check_length(self, tokens: int) -> None:
        if tokens > self._engine.decoder.context:
            raise ContextError(tokens, self._engine.decoder.context)


def _one_or_many(prompts: Any) -> list[Any]:
    """A list of prompts. A list of numbers or of messages is one prompt."""
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        return [prompts]
    entries = list(prompts)
    is_one_prompt = not entries or isinstance(entries[0], Integral | float) or are_messages(entries)
    return [entries] if is_one_prompt else entries
