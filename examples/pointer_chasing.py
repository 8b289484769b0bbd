"""Pointer chasing: follow a table of rules for N steps, one loop for each step. Needs the `torch` extra.

Trains a small looped model from scratch, and an unlooped control with the same parameters and steps. Then it tests
both on unseen tables, far past the trained depths. With --base it starts from a pretrained model instead.
"""

import argparse
import json
import random
import string
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

import umbel
from umbel.nn import LoopedModule

TEST_TABLES = 200  # for each depth
FEWEST_RULES, MOSTLY = 3, 0.85
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "block_auto_adjust_ff_dim": False,
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "full_attention"],  # the prelude, the block and the coda
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
    "initializer_range": 0.1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}


@dataclass(frozen=True)
class Puzzle:
    rules: dict[str, str]
    start: str
    steps: int

    def text(self, with_steps: bool) -> str:
        rules = "".join(f" ( {letter}, {target})" for letter, target in self.rules.items())
        return f"Rules:{rules}\nStart: {self.start}" + f"\nSteps: {self.steps}" * with_steps + "\nAnswer:"

    def hops(self) -> list[str]:
        path = [self.start]
        while len(path) <= self.steps:
            path.append(self.rules[path[-1]])
        return path[1:]


def draw_puzzle(draw: random.Random, letters: Sequence[str], steps: int, split: str) -> Puzzle:
    """The start's path has no letter twice. A table's own content decides its split, so none is in both."""
    while True:
        path = draw.sample(letters, steps + 1)
        rules = {letter: draw.choice(letters) for letter in letters} | dict(pairwise(path))
        if ("train", "test")[zlib.crc32(repr(sorted(rules.items())).encode()) % 4 == 0] == split:
            return Puzzle({letter: rules[letter] for letter in draw.sample(letters, len(letters))}, path[0], steps)


def training_batch(draw: random.Random, options: argparse.Namespace, size: int) -> list[Puzzle]:
    """Tables of `size` rules, as many as make up --tables whole ones. Further starts share a table's tokens."""
    batch, deepest = [], min(options.depth, size - 1)
    for _ in range(options.tables * len(options.letters) // size):
        letters = draw.sample(options.letters, size)
        batch.append(puzzle := draw_puzzle(draw, letters, draw.randint(1, deepest), "train"))
        others = draw.sample(letters, (options.starts - 1) * size // len(options.letters))
        batch += [replace(puzzle, start=letter, steps=draw.randint(1, deepest)) for letter in others]
    return batch


def write_base(folder: Path, letters: str, seed: int) -> Path:
    words = [
        "?",
        "Rules: (",
        ") (",
        ",",
        ")\nStart:",
        "\nSteps: ",
        "\nAnswer:",
        *string.digits,
        *(f" {c}" for c in letters),
    ]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([(word, -1.0) for word in words], 0))
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model("lfm2", vocab_size=len(words), **SHAPE)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # a part that all tokens share holds the convolution's gates open from the start
        model.model.embed_tokens.weight += 0.15 * torch.randn(config.hidden_size)
        model.model.layers[0].conv.conv.weight.normal_(0, 0.6)
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


class Task:
    """With the gru and countdown heads the model never sees the count of steps, so its block cannot count."""

    def __init__(self, model: umbel.Model, letters: str, halting: str | None) -> None:
        self._encode, self._halting, self.letters = model.encode, halting, letters
        self.tokens = [token for letter in letters for token in model.encode(f" {letter}")]
        if len(self.tokens) != len(letters):
            sys.exit("each letter, after a space, must be one token of this model")

    def inputs(self, batch: list[Puzzle]) -> dict[str, Any]:
        hint = {"gru": lambda p: p.text(True), "countdown": lambda p: str(p.steps)}.get(str(self._halting))
        paths = [self._encode(puzzle.text(with_steps=not hint)) for puzzle in batch]
        return {"paths": paths, "tokens": self.tokens, "hints": hint and [self._encode(hint(p)) for p in batch]}

    def labels(self, puzzle: Puzzle, loops: int) -> list[int]:
        hops = [*map(self.letters.index, puzzle.hops())]
        return hops[-1:] if loops == 1 else hops + [-1] * (loops - len(hops))


def train(options: argparse.Namespace, base: str | Path, loops: int, out: Path, sizes: list[int]) -> float:
    """Looking a letter up is far easier to learn among few, so tables grow whenever the first hop is mostly right.

    The looped run fills `sizes` with each step's, and the control follows them.
    """
    start, model = time.monotonic(), umbel.load(base, device=options.device, threads=options.threads)
    halting = options.halting if loops > 1 else None
    trainable, block = ("block", None) if options.base else ("all", (1, 2))
    module = LoopedModule(
        model, loops, block=block, trainable=trainable, halting=halting, classes=len(options.letters), seed=options.seed
    ).train()
    task, draw = Task(model, options.letters, halting), random.Random(options.seed)
    rate = options.learning_rate or (2e-5 if options.base else 3e-3)
    groups = [
        {
            "params": [p for name, p in module.named_parameters() if p.requires_grad and (".halting." in name) == own],
            "lr": own_rate,
        }
        for own, own_rate in ((False, rate), (True, 2e-2 if halting == "countdown" else 3e-3))
    ]
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0, fused=True)
    shape: Callable[[int], float] = lambda step: min((step + 1) / 50, 1, 2 * (1 - step / options.steps))  # noqa: E731
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, shape)
    for step in range(options.steps):
        batch = training_batch(draw, options, sizes[step])
        count = min(loops, sizes[step] - 1)
        found = module(loops=count, **task.inputs(batch))
        labels = torch.tensor([task.labels(puzzle, count) for puzzle in batch])
        if len(sizes) == step + 1:
            is_easy = (found.margins(labels)[:, 0] > 0).float().mean() > MOSTLY or step > options.steps // 2
            sizes.append(min(len(options.letters), sizes[-1] + bool(is_easy)))
        loss = found.loss(labels, balanced=True)
        optimiser.zero_grad()
        loss.backward()
        module.clip_gradients()
        optimiser.step()
        schedule.step()
        if (step + 1) % 100 == 0:
            place = f"{loops} loop(s), step {step + 1}, {sizes[step]} rules"
            print(f"{place}: loss {loss.item():.3f}, {time.monotonic() - start:.0f} s", file=sys.stderr)
    module.eval().save(out)
    return time.monotonic() - start


def test(options: argparse.Namespace) -> list[dict[str, float]]:
    device = "cpu" if options.device == "torch" else options.device
    looped, control = (
        umbel.load(options.out / name, device=device, threads=options.threads) for name in ("looped", "control")
    )
    task, plain, rows = Task(looped, options.letters, options.halting), Task(control, options.letters, None), []
    for depth in range(1, len(options.letters)):
        draw = random.Random(depth)
        batch = [draw_puzzle(draw, options.letters, depth, "test") for _ in range(options.tests)]
        right = [options.letters.index(puzzle.hops()[-1]) for puzzle in batch]
        runs = {
            "looped": looped.loop(loops=depth, halt=False, **task.inputs(batch)),
            "halted": looped.loop(loops=depth + 1, **task.inputs(batch)),
            "control": control.loop(**plain.inputs(batch)),
        }
        hits = {
            name: [loops[-1].margin(own) > 0 for loops, own in zip(runs[name], right, strict=True)]
            for name in ("looped", "control")
        }
        hits["halting"] = [len(loops) == depth for loops in runs["halted"]]
        rows.append({"depth": depth} | {name: sum(own) / len(own) for name, own in hits.items()})
    return rows


def plot(rows: list[dict[str, float]], trained: int, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 3.2), layout="constrained")
    axes.axvspan(0.5, trained + 0.5, color="0.92", label="trained depths")
    names = {
        "looped": "looped: right letter",
        "halting": "looped: stops at the right loop",
        "control": "unlooped control: right letter",
    }
    for (name, label), style in zip(names.items(), ("o-", "x--", "s-"), strict=True):
        axes.plot([row["depth"] for row in rows], [row[name] for row in rows], style, label=label, markersize=4)
    axes.set(xlabel="steps", ylabel="share of unseen tables", ylim=(-0.03, 1.03))
    axes.legend(loc="center right")
    figure.savefig(path, metadata={"Date": None})


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the models and results.json")
    parser.add_argument("--base", help="a pretrained model, whose middle half is trained")
    parser.add_argument("--device", default="torch", help="torch (the CPU), or a device such as cuda")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--halting", choices=["mlp", "gru", "countdown"], default="countdown")
    parser.add_argument("--letters", default=string.ascii_uppercase, help="the alphabet")
    parser.add_argument("--depth", type=int, default=8, help="the deepest that is trained")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--tables", type=int, default=6, help="in a step")
    parser.add_argument("--starts", type=int, default=16, help="on each table")
    parser.add_argument("--tests", type=int, default=TEST_TABLES, help="tables for each depth")
    parser.add_argument("--learning-rate", type=float, help="by default 3e-3 from scratch, or 2e-5 with --base")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, help="draw accuracy against depth; needs matplotlib")
    options = parser.parse_args(arguments)
    if not (1 < options.depth < len(options.letters) and options.starts > 0):
        parser.error("--depth must be from 2 to one below the number of letters, and --starts above 0")
    transformers.logging.disable_progress_bar()
    base = options.base or write_base(options.out / "base", options.letters, options.seed)
    sizes = [FEWEST_RULES]
    seconds = {
        name: train(options, base, loops, options.out / name, sizes)
        for name, loops in (("looped", options.depth), ("control", 1))
    }
    rows = test(options)
    (options.out / "results.json").write_text(json.dumps({"seconds": seconds, "depths": rows}, indent=1))
    print("depth  looped  halting  control")
    for row in rows:
        print("{depth:5}  {looped:6.3f}  {halting:7.3f}  {control:7.3f}".format(**row))
    if options.plot:
        plot(rows, options.depth, options.plot)


if __name__ == "__main__":
    main()
