"""How likely a model finds given continuations, token by token."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from umbel.engine.engine import Engine
from umbel.engine.job import Branch, Outcome
from umbel.tree.ids import Ids


class TokenScores(NamedTuple):
    """What the model makes of one continuation."""

    log_probabilities: list[float]  # of each token, in nats
    is_greedy: bool  # every token was the likeliest


def scoring_branch(continuation: Ids) -> Branch:
    """The branch that reads the row before each token, which predicts it. The first is the stem's last row."""
    return Branch(continuation[:-1], reads=range(-len(continuation), 0))


def read_scores(engine: Engine, continuations: Sequence[Ids], outcomes: Sequence[Outcome]) -> Iterator[TokenScores]:
    """The scores of the continuations whose branches the outcomes hold, in the same order."""
    rows = np.concatenate([rows for outcome in outcomes for rows in outcome.branch_rows])
    predictions = engine.logits(rows, log_softmax=True)
    for continuation in continuations:
        log_probabilities = []
        is_greedy = True
        for token in continuation:
            prediction = next(predictions)
            log_probabilities.append(float(prediction[token]))
            is_greedy = is_greedy and bool(prediction.argmax() == token)
        yield TokenScores(log_probabilities, is_greedy)
