"""`--method head`: one pass over the states, then a linear head for each fixed question on their pooled rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from umbel.adapters.adapter import Adapter
from umbel.adapters.readers import head_tensors
from umbel.decisions.questions import Question
from umbel.decisions.readers import Head
from umbel.engine.engine import Branch, Job
from umbel.engine.snapshot import START
from umbel.errors import ModelError
from umbel.model import Model
from umbel.models.decoder import Decoder
from umbel.models.views import Pooled
from umbel.ops.interface import Floats
from umbel.training.data import Dataset, Example, Say, at_line
from umbel.training.evaluation import batches
from umbel.training.labels import option_names
from umbel.training.linear import Fit, Ridge
from umbel.training.prediction import Prediction
from umbel.training.progress import Progress
from umbel.training.recipe import by_state

TAPS = 5
DEEPEST_SHARE = 0.8  # the last layers serve the next token more than the text
WORTH_DEPTH = 1.02  # a deeper, slower head must beat the loss by this factor
FOREST_ROWS, FOREST_TOKENS = 128, 2048


def usual_depth(decoder: Decoder) -> int:
    return max(1, round(DEEPEST_SHARE * len(decoder.blocks)))


def taps_up_to(depth: int) -> tuple[int, ...]:
    return tuple(sorted({round(depth * step / (TAPS - 1)) for step in range(TAPS)}))


def _pooled_rows(model: Model, taps: Sequence[int], examples: Sequence[Example], source: str, say: Say) -> Floats:
    """[states, mean and largest, taps, width]"""
    prompts, decoder = model._decider.prompts, model._engine.decoder
    engine, states = model._engine.view(Pooled(decoder, taps, len(prompts.opening))), []
    for example in examples:
        with at_line(source, example.line):
            engine.check(Job(stem := prompts.stem(example.state)))
        states.append(stem[len(prompts.opening) :])
    opening, sizes = engine.run([Job(prompts.opening, start=START)])[0].snapshot, [*map(len, states)]
    features, progress = (
        np.empty((len(states), 2, len(taps), decoder.width), np.float32),
        Progress("reading", sum(sizes), say),
    )
    for batch in batches(range(len(states)), sizes, FOREST_ROWS, FOREST_TOKENS):
        (outcome,) = engine.run([Job(opening.ids, [Branch(states[index]) for index in batch], opening)])
        features[batch] = np.concatenate(outcome.rows).reshape(len(batch), *features.shape[1:])
        progress.advance(sum(sizes[index] for index in batch))
    if not np.isfinite(features).all():
        raise ModelError("the model's rows are not finite; its weights may be damaged")
    return features


def _fit_all(
    features: Floats, groups: list[list[Example]], questions: Mapping[str, Question]
) -> dict[str, tuple[list[int], Fit]]:
    """For each question, the states that have its label, and its fit."""
    by_rows, fits = defaultdict(list), {}
    for name in questions:
        by_rows[tuple(i for i, group in enumerate(groups) if any(name in each.labels for each in group))].append(name)
    for rows, names in by_rows.items():
        ridge = Ridge(features[list(rows)])
        for name in names:
            targets = [
                np.mean([each.labels[name].target for each in groups[i] if name in each.labels], 0) for i in rows
            ]
            fits[name] = list(rows), ridge.fit(np.array(targets))
    return {name: fits[name] for name in questions}


def fit_heads(model: Model, data: Dataset, say: Say) -> tuple[Adapter, list[Prediction]]:
    """Also returns each row's prediction by a head that has not seen its text."""
    questions, groups, deepest = data.fixed_questions(), by_state(data.examples), usual_depth(model._engine.decoder)
    for name, question in questions.items():
        shares = np.sum([each.labels[name].target for each in data.examples if name in each.labels], 0)
        if unseen := [option for option, share in zip(option_names(question), shares, strict=True) if not share]:
            say(f"{name!r} has no row for {', '.join(map(repr, unseen))}, so its head cannot learn when that is right")
    choices = sorted({taps_up_to(max(1, deepest * thirds // 3)) for thirds in (1, 2, 3)}, key=max)
    every_tap = sorted({tap for taps in choices for tap in taps})
    features = _pooled_rows(model, every_tap, [group[0] for group in groups], data.source, say)

    def columns(taps: Sequence[int]) -> Floats:
        return features[:, :, [every_tap.index(tap) for tap in taps]].reshape(len(features), -1)

    trials = []
    for taps in choices:
        fits = _fit_all(columns(taps), groups, questions)
        loss = sum(fit.loss for _, fit in fits.values()) / sum(len(rows) for rows, _ in fits.values())
        say(f"layers {', '.join(map(str, taps))}: held-out loss {loss:.4f}")
        trials.append((loss, taps, fits))
    _, taps, fits = next(trial for trial in trials if trial[0] <= WORTH_DEPTH * min(loss for loss, _, _ in trials))

    centre, heads, predictions = columns(taps).mean(0), [], []
    for name, (rows, fit) in fits.items():
        heads.append(
            Head(questions[name], fit.weight.astype(np.float32), (fit.bias + fit.weight @ centre).astype(np.float32))
        )
        for row, p in zip(rows, np.exp(fit.held_out).tolist(), strict=True):
            predictions += [Prediction(each, name, p) for each in groups[row] if name in each.labels]
    base = *model._folder.origin, model._loaded.digest
    return Adapter(
        "", *base, readout="head", tensors=head_tensors(centre, heads), taps=taps, questions=questions
    ), predictions
