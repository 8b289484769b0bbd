"""A short trial of how fast this machine runs the model."""

import time
from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

from umbel.checks.bench import Workload
from umbel.engine.job import Job
from umbel.engine.snapshot import START
from umbel.runtime import Runtime
from umbel.text.sentence_encoder import SentenceEncoder
from umbel.tree.ids import join

CLIENT_TIMEOUT = 10  # seconds, the official client's default
TYPICAL_QUESTIONS = 3
TYPICAL_QUESTION_TOKENS = 40
TRIAL_TOKENS = 96
MAX_TRIALS = 3
MAX_TRIAL_SECONDS = 0.5  # no further trial starts after this


class Speed(NamedTuple):
    """What the trial found."""

    tokens_per_second: float
    state_tokens_in_time: int  # of the longest state whose typical questions are answered within `CLIENT_TIMEOUT`
    max_state_tokens: int  # beyond which it did not look


def measure_speed(runtime: Runtime, max_state_tokens: int) -> Speed:
    """Times the model that answers the runtime's own questions."""
    if runtime.sentence_encoder and not runtime.needs_decoder():
        return _encoder_speed(runtime.sentence_encoder, max_state_tokens)
    return _decoder_speed(runtime, max_state_tokens)


def _encoder_speed(encoder: SentenceEncoder, max_state_tokens: int) -> Speed:
    """Times a short text. A long one is read in pieces, so the time grows in step with its length."""
    pieces = encoder.tokenizer.pieces("a " * TRIAL_TOKENS)
    tokens_per_second = sum(map(len, pieces)) / _least_seconds(lambda: encoder.rows_of_pieces([pieces]))
    return Speed(tokens_per_second, min(max_state_tokens, int(CLIENT_TIMEOUT * tokens_per_second)), max_state_tokens)


def _decoder_speed(runtime: Runtime, max_state_tokens: int) -> Speed:
    """Times a short path, and scales that up by the count of operations. It leaves the cache alone."""
    decoder = runtime.decoder
    tokens = min(TRIAL_TOKENS, decoder.context)
    job = Job(join([token % decoder.vocabulary for token in range(tokens)]), start=START)
    seconds = _least_seconds(lambda: runtime.engine.run([job]))

    def flops_of_request(state_tokens: int) -> float:
        return Workload(state_tokens, TYPICAL_QUESTIONS, TYPICAL_QUESTION_TOKENS).flops(decoder)

    flops_per_second = Workload(tokens, 0, 0).flops(decoder) / seconds
    state_lengths = range(1, max_state_tokens + 1)
    longest = bisect_right(state_lengths, CLIENT_TIMEOUT * flops_per_second, key=flops_of_request)
    return Speed(tokens_per_second=tokens / seconds, state_tokens_in_time=longest, max_state_tokens=max_state_tokens)


def _least_seconds(trial: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < MAX_TRIALS and sum(times) < MAX_TRIAL_SECONDS:
        start = time.perf_counter()
        trial()
        times.append(time.perf_counter() - start)
    return min(times)
