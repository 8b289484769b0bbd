"""Several decisions along one path of token ids."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from umbel.arguments import whole_number
from umbel.decisions.readers import point
from umbel.engine.engine import Branch, Engine, Job
from umbel.errors import InputError
from umbel.models.scorers import Scorer
from umbel.tree.ids import Ids, checked_ids, join

# The index of the deciding token, and its options: indexes of earlier tokens or, for label logits, token ids.
Round: TypeAlias = tuple[int, Sequence[int]]


def checked_rounds(rounds: object, length: int, vocabulary: int | None) -> list[tuple[Ids, Ids]]:
    """For each round, the indexes of the rows that it reads, and its options. Label logits pass `vocabulary`."""
    listed = list(rounds) if isinstance(rounds, Iterable) else []
    if not listed or not all(isinstance(each, tuple | list) and len(each) == 2 for each in listed):
        raise InputError("rounds must be a non-empty list of pairs: a token's index, and its options")
    checked = []
    for at, options in listed:
        at = whole_number("a round's index", at, 0, length - 1)
        if vocabulary is None and isinstance(options, Iterable):
            options = [whole_number("an option's index", option, 0, at) for option in options]
        if not len(options := checked_ids(options, vocabulary or length)):
            raise InputError("a round needs at least one option")
        checked.append((join([at]) if vocabulary else join(options, [at]), options))
    return checked


def round_scores(engine: Engine, ids: Ids, rounds: object, scorer: Scorer | None) -> list[list[float]]:
    """All before the first row that is read may come from the cache."""
    checked = checked_rounds(rounds, len(ids), None if scorer else engine.decoder.vocabulary)
    first = min(int(reads.min()) for reads, _ in checked) + 1
    job = Job(ids[:first], [Branch(ids[first : index + 1]) for reads, _ in checked for index in reads])
    rows = iter((engine.view(scorer.decoder) if scorer else engine).run([job])[0].rows)
    if scorer:
        return [point(scorer, [next(rows) for _ in reads], reads) for reads, _ in checked]
    return [next(engine.logits(next(rows)))[options].tolist() for _, options in checked]
