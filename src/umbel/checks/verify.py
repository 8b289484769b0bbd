"""Checks each claim of the same-bits promise on seeded random paths."""

import os
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import TypeAlias
from unittest.mock import patch

import numpy as np
from PIL import Image as Pillow

from umbel.checks import oracle
from umbel.checks.report import Check
from umbel.decisions.kinds.choice import Choice
from umbel.decisions.kinds.noul import Noul
from umbel.engine.engine import Run
from umbel.engine.job import Branch, Job
from umbel.errors import AuditError
from umbel.images.image import Image
from umbel.model import Model
from umbel.ops.interface import Floats
from umbel.ops.native.machine import usable_memory
from umbel.runtime import Runtime
from umbel.tree.ids import join
from umbel.weights import cache_folder

LoadAgain: TypeAlias = Callable[..., Runtime]  # loads the same model anew, with the given settings replaced

# The largest difference that counts as rounding, as a share of the largest logit.
ROUNDING = {"fp32": 1e-4, "bf16": 0.1, "int8": 0.1}
STEM_TOKENS = 70  # past one page of keys
BRANCH_TOKENS = (1, 2, 7, 13)
SMALL_PASS_ROWS = 17  # a prime, so that passes end inside tiles and pages
GENERIC_TOKENS = 3  # the generic instruction set can be a hundred times slower than the others
IMAGE_WIDTH = 48
IMAGE_HEIGHT = 32


def compare(claim: str, actual: Floats, expected: Floats, tolerance: float | None = None) -> Check:
    """Checks that two results agree. Without a tolerance, only equal bytes pass."""
    if not np.isfinite(actual).all():
        return Check(claim, "FAILED", "the result is not finite")
    if actual.tobytes() == expected.tobytes():
        return Check(claim, "ok", "same bits")
    difference = float(np.abs(actual - expected).max())
    is_close = tolerance is not None and difference <= tolerance * float(np.abs(expected).max())
    return Check(claim, "ok" if is_close else "FAILED", f"largest difference {difference:.1e}")


def verify(runtime: Runtime, load_again: LoadAgain, seed: int) -> Iterator[Check]:
    """Runs every check that applies to the model and its back end, and yields each as it ends."""
    return _Verifier(runtime, load_again, seed).checks()


class _Verifier:
    """Draws a small tree, computes each of its paths alone, and compares all other ways to those paths with that."""

    def __init__(self, runtime: Runtime, load_again: LoadAgain, seed: int) -> None:
        self._runtime = runtime
        self._model = Model(runtime)
        self._ops = runtime.decoder.ops
        self._load_again = load_again
        self._draw = random.Random(seed)
        self._tolerance = None if self._ops.bitwise else ROUNDING[self._ops.precision]

        room_for_stem = runtime.decoder.context - max(BRANCH_TOKENS)
        self._stem = self._random_ids(max(2, min(STEM_TOKENS, room_for_stem)))
        self._branches = [self._random_ids(length) for length in BRANCH_TOKENS]
        self._branches.append(self._branches[-1][:5] + self._random_ids(3))  # a fork inside a branch
        self._paths = [self._stem + branch for branch in self._branches]
        self._expected = self._alone(self._paths)

    def checks(self) -> Iterator[Check]:
        yield from self._among_siblings()
        yield from self._in_pieces()
        yield self._in_small_passes()
        yield self._on_other_threads()
        yield from self._on_other_instruction_sets()
        yield from self._in_sessions()
        if self._ops.bitwise:  # an audit compares bytes, and rounding may tip a sample's draw
            yield self._in_an_audited_session()
            yield self._among_samples()
        yield self._among_questions()
        if self._runtime.decoder.tower and self._runtime.encoder.has_tokenizer:
            yield from self._with_images()
        yield self._control()
        yield self._against_transformers()

    def _random_ids(self, count: int) -> list[int]:
        return self._draw.choices(range(self._model.vocab_size), k=count)

    def _cold(self, paths: list[list[int]]) -> Floats:
        """The logits of paths that are computed together, from an empty cache."""
        self._model.clear_cache()
        return self._model.logits(paths)

    def _alone(self, paths: list[list[int]]) -> Floats:
        """The logits of paths that are computed one by one, each from an empty cache."""
        return np.concatenate([self._cold([path]) for path in paths])

    def _loaded_anew(self, paths: list[list[int]], **settings: int) -> Floats:
        """The logits from a second copy of the model, which is freed at once so that there is never a third."""
        return Model(self._load_again(**settings)).logits(paths)

    def _agrees(self, claim: str, actual: Floats, expected: Floats) -> Check:
        return compare(claim, actual, expected, self._tolerance)

    def _among_siblings(self) -> Iterator[Check]:
        paths = self._paths
        yield self._agrees("among siblings", self._cold(paths), self._expected)

        hits_before = self._model.stats.cache_hits
        cached = self._model.logits(paths)
        if self._model.stats.cache_hits > hits_before:
            yield self._agrees("cached", cached, self._expected)
        else:
            yield Check("cached", "FAILED", "the cache was not used")

        expected = np.concatenate([self._expected[::-1], self._expected])
        yield self._agrees("reordered and duplicated", self._cold(paths[::-1] + paths), expected)

    def _in_pieces(self) -> Iterator[Check]:
        model = self._model
        stem = self._stem
        cut = self._draw.randrange(1, len(stem))
        logits = model.logits([path[cut:] for path in self._paths], model.read(stem[:cut]))
        yield self._agrees("split elsewhere", logits, self._expected)

        model.clear_cache()
        cuts = {self._draw.randrange(1, len(stem)) for _ in range(5)}
        prefix = model.read(stem[:1])
        for start, stop in pairwise(sorted({1, *cuts, len(stem)})):
            prefix = prefix.extend(stem[start:stop])
        yield self._agrees("appended in pieces", model.logits(self._branches, prefix), self._expected)

        with ThreadPoolExecutor(len(self._branches)) as pool:
            by_branch = list(pool.map(lambda branch: model.logits([branch], prefix), self._branches))
        yield self._agrees("under concurrent load", np.concatenate(by_branch), self._expected)

    def _in_small_passes(self) -> Check:
        engine = self._runtime.engine
        self._model.clear_cache()
        job = Job(join(self._stem), [Branch(join(branch)) for branch in self._branches])
        (outcome,) = Run(engine, [job], max_rows=SMALL_PASS_ROWS).finish()
        return self._agrees("in small chunks", engine.all_logits(outcome.branch_rows), self._expected)

    def _on_other_threads(self) -> Check:
        threads = 1 if self._ops.threads > 1 else 3
        logits = self._loaded_anew(self._paths, threads=threads)
        return self._agrees(f"on {threads} thread(s), not {self._ops.threads}", logits, self._expected)

    def _on_other_instruction_sets(self) -> Iterator[Check]:
        for name in self._ops.equivalent_variants():
            path = self._paths[-1][:GENERIC_TOKENS] if name == "generic" else self._paths[-1]
            # Each set packs the weights in its own way. Kept on disk, those would push out the ones that are in use.
            with patch.dict(os.environ, {"UMBEL_ISA": name, cache_folder.FOLDER_VARIABLE: cache_folder.OFF}):
                logits = self._loaded_anew([path])
            yield compare(f"on {name}, not {self._ops.name}", logits, self._cold([path]))

    def _in_sessions(self) -> Iterator[Check]:
        paths = self._paths
        session = self._model.session()
        session.update(paths[0][:-2])
        for token in paths[0][-2:]:
            logits = session.append([token])
        yield self._agrees("in a session, token by token", logits, self._expected[0])

        fork = session.fork()
        edited = self._draw.randrange(len(paths[0]))
        fork.edit(edited, edited + 1, self._random_ids(2))
        fork.shorten(edited + 1)
        logits = np.array([fork.update(paths[-2]), fork.update(paths[-1]), session.update(paths[1])])
        yield self._agrees("in a session, edited and forked", logits, self._expected[[-2, -1, 1]])

    def _in_an_audited_session(self) -> Check:
        claim = "in a session, every layer and row"
        cut = self._draw.randint(1, len(self._paths[0]))
        session = self._model.session(audit=True)
        try:
            session.update(self._paths[0][:cut])
            session.update(self._paths[-1])
        except AuditError as error:
            return Check(claim, "FAILED", f"layer {error.layer}, row {error.row}")
        return Check(claim, "ok", "same bits")

    def _among_samples(self) -> Check:
        samples = self._model.generate(self._paths[:2], max_tokens=4, samples=3, temperature=1)
        among = samples[2]  # the first path's last
        (alone,) = self._model.generate(self._paths[0], max_tokens=4, temperature=1, seed=among.seed)
        return compare("a sample among other samples", np.array(among.ids), np.array(alone.ids))

    def _among_questions(self) -> Check:
        claim = "an answer with other questions and order"
        if not self._runtime.encoder.has_tokenizer:
            return Check(claim, "skipped", "the model has no tokenizer")
        state = "The parcel came late and the box was wet."
        options = ["delivery", "price", "quality"]
        foreign = self._runtime.adapter.format
        other_order = options if foreign and foreign.keeps_option_order else options[::-1]
        alone = self._model.ask(state, {"a": Choice("What is it about?", options)})["a"]
        among = self._model.ask(state, {"b": Noul("Was it late?"), "c": Choice("What is it about?", other_order)})["c"]
        actual = np.array([among.probabilities[name] for name in options])
        expected = np.array([alone.probabilities[name] for name in options])
        return self._agrees(claim, actual, expected)

    def _random_image_ids(self) -> list[int]:
        pixels = self._draw.randbytes(IMAGE_WIDTH * IMAGE_HEIGHT * 3)
        return self._model.encode(Image(Pillow.frombytes("RGB", (IMAGE_WIDTH, IMAGE_HEIGHT), pixels)))

    def _with_images(self) -> Iterator[Check]:
        model = self._model
        first = self._random_image_ids()
        second = self._random_image_ids()
        paths = [[*first, 0], [*second, 0], [*first, *second, 0]]
        expected = self._alone(paths)
        yield self._agrees("an image among other images", self._cold(paths[::-1]), expected[::-1])

        cut = len(first) // 2
        logits = model.logits([paths[2][cut:]], model.read(first[:cut]))
        yield self._agrees("split inside an image", logits, expected[2:])

        session = model.session()
        logits = np.array([session.update(path) for path in paths])
        yield self._agrees("an image swapped in a session", logits, expected)

        logits = self._loaded_anew(paths[:1], threads=1)
        yield self._agrees("an image on one thread", logits, expected[:1])

    def _control(self) -> Check:
        """Shows that a comparison can fail at all."""
        claim = "control: another first token is noticed"
        changed_paths = [[(path[0] + 1) % self._model.vocab_size, *path[1:]] for path in self._paths]
        is_noticed = compare(claim, self._cold(changed_paths), self._expected).status == "FAILED"
        return Check(claim, "ok" if is_noticed else "FAILED", "the bits must differ")

    def _against_transformers(self) -> Check:
        """Compares with transformers on the CPU, whatever the model's own device."""
        claim = "agrees with transformers in fp32"
        source = self._runtime.source
        if not oracle.installed():
            return Check(claim, "skipped", oracle.MISSING)
        if "ssm_cfg" in source.json("config.json"):
            return Check(claim, "skipped", "transformers has no Mamba-3")
        if self._runtime.loaded.changed:
            return Check(claim, "skipped", "the adapter changes the weights")
        needed = oracle.memory_beside_umbel(source.weight_files())
        memory = usable_memory()
        if memory is not None and memory < needed:
            return Check(claim, "skipped", f"needs {needed / 1e9:.1f} GB of memory, and there are {memory / 1e9:.1f}")
        reference = oracle.Oracle(source.path)
        reference_logits = np.concatenate([reference.separate([path]) for path in self._paths])
        return compare(claim, self._expected, reference_logits, ROUNDING[self._ops.precision])
