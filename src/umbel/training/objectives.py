"""Each read-out as a differentiable function of a batch of examples, over the prompts that serve it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from umbel.adapters.adapter import Adapter
from umbel.adapters.readers import head_tensors
from umbel.decisions.boxes import candidates
from umbel.decisions.prompts import Pointed, Prompts
from umbel.decisions.questions import Box, Question, Score, option_keys, wording
from umbel.decisions.readers import Head, corner_places
from umbel.decisions.readout import Readout
from umbel.engine.engine import Branch, Job
from umbel.models.decoder import Decoder
from umbel.models.views import Pooled
from umbel.nn import TreeModule
from umbel.training.data import Example
from umbel.training.labels import Label
from umbel.tree.ids import NO_IDS, Ids

ORDINAL_WEIGHT = 1.0


@dataclass(frozen=True, eq=False)
class Item:
    example: Example  # with each box as two corners
    stem: Ids
    questions: list[Question]
    asked: list[Any]  # the objective's own form of each labelled question
    tokens: int

    def has_boxes(self) -> bool:
        return any(isinstance(question, Box) for question in self.questions)


class Objective(Protocol):
    decoder: Decoder

    def ask(self, question: Question) -> Any: ...

    def branches(self, asked: Any) -> list[Branch]: ...

    def logits(self, items: Sequence[Item]) -> list[Tensor]:
        """Of each label of each item."""

    def completed(self, adapter: Adapter) -> Adapter:
        return adapter


def job_of(objective: Objective, stem: Ids, asked: Sequence[Any]) -> Job:
    return Job(stem, [branch for each in asked for branch in objective.branches(each)])


def loss_of(logits: Tensor, label: Label) -> Tensor:
    """Cross-entropy; for a score also the squared distance of the cumulative shares, which grows with the miss."""
    target, log_p = torch.tensor(label.target, device=logits.device), logits.float().log_softmax(0)
    loss = -(target * log_p).sum()
    if isinstance(label.question, Score):
        loss = loss + ORDINAL_WEIGHT * (log_p.exp() - target).cumsum(0).square().sum()
    return loss


class LabelObjective(Objective):
    def __init__(self, module: TreeModule, prompts: Prompts) -> None:
        self._module, self._prompts, self.decoder = module, prompts, module._decoder

    def ask(self, question: Question) -> Readout:
        return self._prompts.readout(question)

    def branches(self, asked: Readout) -> list[Branch]:
        return asked.branches() or [Branch(NO_IDS)]

    def logits(self, items: Sequence[Item]) -> list[Tensor]:
        rows = self._module._rows(self.decoder, [job_of(self, item.stem, item.asked) for item in items])
        readouts: list[Readout] = [readout for item in items for readout in item.asked]
        tokens = sorted({0, *(token for readout in readouts for _, ways in readout.forks for token in ways)})
        column = {token: place for place, token in enumerate(tokens)}
        forks = iter(self._module._some_logits(rows, tokens))
        results = []
        for readout in readouts:
            total = 0 * next(forks)[0].expand(readout.count) if not readout.forks else rows.new_zeros(readout.count)
            for _, ways in readout.forks:
                shares = next(forks)[[column[token] for token in ways]].log_softmax(0)
                way_of = {member: way for way, members in enumerate(ways.values()) for member in members}
                total = total.index_add(
                    0, torch.tensor(list(way_of), device=rows.device), shares[list(way_of.values())]
                )
            twins = {member: len(members) for members in readout.twins for member in members}
            results.append(total - rows.new_tensor([twins[member] for member in range(readout.count)]).log())
        return results


class PointingObjective(Objective):
    def __init__(self, module: TreeModule, prompts: Prompts, readout: str) -> None:
        self._module, self._prompts, self._scorer = module, prompts, module._scorer(readout)
        self.decoder = self._scorer.decoder

    def ask(self, question: Question) -> Pointed:
        return self._prompts.pointed(question)

    def branches(self, asked: Pointed) -> list[Branch]:
        return asked.branches()

    def logits(self, items: Sequence[Item]) -> list[Tensor]:
        looks = [candidates(item.stem).ravel() if item.has_boxes() else NO_IDS for item in items]
        jobs = [replace(job_of(self, item.stem, item.asked), looks=own) for item, own in zip(items, looks, strict=True)]
        rows, found = self._module._rows(self.decoder, jobs), []
        for item, job, own in zip(items, jobs, rows.split([len(j.branches) + len(j.looks) for j in jobs]), strict=True):
            *by_question, cells = own.split([*(len(pointed.reads) for pointed in item.asked), len(job.looks)])
            for question, pointed, read in zip(item.questions, item.asked, by_question, strict=True):
                if isinstance(question, Box):
                    both, positions = torch.cat([cells, read]), pointed.positions(item.stem, job.looks)
                    found += [self._scorer(both[at], positions[..., at]) for at in corner_places(len(cells))]
                else:
                    found.append(self._scorer(read, pointed.positions(item.stem)))
        return [column[:, 0] for column in found]


class HeadObjective(Objective):
    """Linear heads on pooled rows, which `standardise` first brings to a common scale."""

    def __init__(self, module: TreeModule, decoder: Pooled, questions: Mapping[str, Question]) -> None:
        self._module, self._taps, self._questions, self.decoder = module, decoder.taps, questions, decoder
        self._numbers = {wording(question): number for number, question in enumerate(questions.values())}
        self._counts = [len(option_keys(question)) for question in questions.values()]
        self.linear = torch.nn.Linear(decoder.features, sum(self._counts), device=module._ops.device)
        for parameter in self.linear.parameters():
            torch.nn.init.zeros_(parameter)

    def ask(self, question: Question) -> int:
        return self._numbers[wording(question)]

    def branches(self, asked: int) -> list[Branch]:
        return []

    def features(self, items: Sequence[Item]) -> Tensor:
        return self._module._rows(self.decoder, [Job(item.stem) for item in items])

    def standardise(self, sample: Tensor) -> None:
        spread = sample.std(0)
        self._centre, self._scale = sample.mean(0), 1 / (spread + 0.1 * spread.mean() + 1e-12)

    def logits(self, items: Sequence[Item]) -> list[Tensor]:
        rows = self.linear((self.features(items) - self._centre) * self._scale).float()
        by_head = [row.split(self._counts) for row in rows]
        return [own[number] for item, own in zip(items, by_head, strict=True) for number in item.asked]

    def completed(self, adapter: Adapter) -> Adapter:
        weights, biases = (self.linear.weight * self._scale).split(self._counts), self.linear.bias.split(self._counts)
        numpy, parts = self._module._ops.to_numpy, zip(self._questions.values(), weights, biases, strict=True)
        heads = [Head(question, numpy(weight), numpy(bias)) for question, weight, bias in parts]
        return replace(
            adapter, tensors=head_tensors(numpy(self._centre), heads), taps=self._taps, questions=self._questions
        )
