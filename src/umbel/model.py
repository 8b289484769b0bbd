"""The model that `umbel.load` returns: the public face of a `Runtime`."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from umbel.adapters import certificate_file, umbel_format
from umbel.decisions.answers import Answers
from umbel.decisions.content import Content
from umbel.decisions.probability import softmax
from umbel.decisions.questions import Question, Questions
from umbel.decisions.readings import DEFAULT_CHECKPOINT_BYTES
from umbel.decisions.readouts import make_scorer
from umbel.decisions.rounds import Round, round_logits
from umbel.engine.job import Branch, Job
from umbel.engine.prefix import Prefix, snapshot_of
from umbel.engine.stems import shared_stem_lengths
from umbel.errors import InputError, UnsupportedError
from umbel.generation.generator import GenerationSettings, Prompt
from umbel.generation.growing import Completion, Step, gather
from umbel.generation.hidden import hidden_rows
from umbel.images.image import Image, read_edges
from umbel.labelling.frames import label_rows
from umbel.looping.looper import Looper, checked_shape
from umbel.looping.prompts import Loop, LoopRun
from umbel.looping.request import checked_request
from umbel.ops.interface import Floats
from umbel.runtime.display import model_html
from umbel.runtime.runtime import Runtime, Stats
from umbel.session import Session, SessionSettings
from umbel.support.arguments import whole_number
from umbel.text.messages import Messages, are_messages
from umbel.tree.ids import NO_IDS, checked_ids, checked_paths
from umbel.tree.tokens import is_image

DEFAULT_NEW_TOKENS = 128


class Model:
    """A loaded model. `umbel.load` and `umbel.train` make one, and any number of threads may use it at once."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.name = runtime.name
        self.precision = runtime.precision
        self.fingerprint = runtime.fingerprint

    def __repr__(self) -> str:
        return f"<umbel.Model {self.name} {self.precision}>"

    def _repr_html_(self) -> str:
        return model_html(self._runtime)

    # A model whose heads read only a sentence encoder loads its language model for these two.

    @property
    def vocab_size(self) -> int:
        return self._runtime.decoder.vocabulary

    @property
    def context_length(self) -> int:
        return self._runtime.decoder.context

    def ask(self, state: Content, questions: Questions, *, evidence: int = 0) -> Answers:
        """Reads `state` (text, JSON or images) once and answers each question as if it were the only one.

        With `evidence`, each answer also has up to that many passages at which the model looked. No answer changes.
        """
        return self._runtime.decider.ask(state, questions, evidence)

    def rank(self, query: str, documents: Iterable[Content]) -> list[tuple[int, float]]:
        """Each document's index and its score from 0 to 1, with the one that best answers `query` first.

        A score depends on the query and that document alone. Compare scores for one query, not between queries.
        """
        return self._runtime.ranker.rank(query, documents)

    def label(
        self,
        rows: Any,
        questions: Questions | None = None,
        *,
        text_column: str | Sequence[str] | None = None,
        image_column: str | None = None,
        probabilities: bool = False,
        evidence: int = 0,
    ) -> Any:
        """A pandas, Polars or Arrow table with a column for each answer added, and one for its confidence.

        A list gives a list of dicts, and any other iterable gives them lazily; its items are dicts or states. Several
        `text_column`s are read as one JSON object. A row that cannot be answered says why under `umbel_error`.
        With `evidence`, each answer also gets a column of up to that many passages, and one of their pages.
        """
        asked = self.questions if questions is None else questions
        return label_rows(self._runtime.decider, rows, asked, text_column, image_column, probabilities, evidence)

    @property
    def questions(self) -> dict[str, Question]:
        """The fixed questions that it was trained or certified for, by their ids. Empty without any."""
        return self._runtime.questions

    @property
    def certificate(self) -> dict[str, Any] | None:
        """What `umbel certify --json` prints: each guarantee, and what its audit found. None without a valid one."""
        certificate = self._runtime.certificate
        return None if certificate is None else certificate_file.as_record(certificate)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes what was trained and certified, for `umbel.load(adapter=folder)` and `--adapter`.

        The folder is a new one, or holds an adapter to replace. It is written whole or not at all.
        """
        adapter = self._runtime.adapter
        if adapter.format or not (adapter.base_digest or adapter.encoder):
            raise InputError(f"Umbel has not trained {self.name}, so it has no adapter of its own to save")
        umbel_format.write(adapter, folder)

    def encode(
        self, text: str | Image | Messages, *, region: Sequence[float] | Mapping[str, float] | None = None
    ) -> list[int]:
        """The ids of plain text. No control token is added, and none that the text spells is taken for one.

        Messages, each a dict of `role` and `content`, go into the chat template, which then ends inside a reply.
        An image gives its framing tokens, and a negative id for each cell that may stand in any list of ids. With
        `region`, only the cells that it touches, to show them again without encoding anything anew.
        """
        encoder = self._runtime.encoder
        if isinstance(text, Image):
            return encoder.image_ids(text, None if region is None else read_edges("region", region))
        if region is not None:
            raise InputError("a region needs an Image")
        if are_messages(text):
            return encoder.message_ids(text)
        if not isinstance(text, str):
            raise InputError(f"expected text, not {type(text).__name__}")
        return encoder.tokenizer.text(text)

    def decode(self, ids: Sequence[int]) -> str:
        """The text that `ids` spell, with control tokens by their names."""
        checked = checked_ids(ids, self.vocab_size)
        if is_image(checked).any():
            raise InputError("the cells of an image have no text")
        return self._runtime.encoder.tokenizer.decode(checked.tolist())

    def read(self, ids: Sequence[int]) -> Prefix:
        """Runs `ids` once, so that any number of branches can go on from them."""
        engine = self._runtime.engine
        (outcome,) = engine.run([Job(checked_ids(ids, self.vocab_size))])
        return Prefix(engine, outcome.snapshot)

    def logits(self, paths: Iterable[Sequence[int]], prefix: Prefix | None = None) -> Floats:
        """[paths, vocabulary]: the logits after each path's last token. Shared tokens are computed once."""
        engine = self._runtime.engine
        runs = checked_paths(paths, self.vocab_size)
        if prefix is None:
            shared_lengths = zip(runs, shared_stem_lengths(runs), strict=True)
            jobs = [Job(run, [Branch(NO_IDS)], reusable_tokens=shared) for run, shared in shared_lengths]
        else:
            start = snapshot_of(prefix, engine)
            jobs = [Job(start.ids, [Branch(run) for run in runs], start=start)]
        return engine.all_logits([rows for outcome in engine.run(jobs) for rows in outcome.branch_rows])

    def hidden(self, paths: Iterable[Sequence[int]], layer: int = -1) -> list[Floats]:
        """For each path, [tokens, width]: the rows after `layer` layers. Shared tokens are computed once.

        As in transformers' `hidden_states`, 0 is the embedding, and the last, -1, has passed the final norm.
        """
        return hidden_rows(self._runtime.engine, checked_paths(paths, self.vocab_size), layer)

    def decide(self, ids: Sequence[int], rounds: Iterable[Round], *, readout: str = "labels") -> list[list[float]]:
        """Each round's probabilities. A round is the index in `ids` of a deciding token, and its options.

        For `labels` the options are token ids. For `pointer`, `qk-mean`, `qk-concat`, `qk-merged` and `qk-layers`
        they are the indexes of the tokens that close them. An adapter's own read-out has its temperature.
        """
        runtime = self._runtime
        is_trained = readout == runtime.adapter.readout
        scorer = runtime.scorer if is_trained else None
        if scorer is None and readout != "labels":
            scorer = make_scorer(runtime.decoder, readout, {})
        temperature = runtime.adapter.temperatures.get("choice", 1) if is_trained else 1
        by_round = round_logits(runtime.engine, checked_ids(ids, self.vocab_size), rounds, scorer)
        return [softmax([logit / temperature for logit in logits]) for logits in by_round]

    def loop(
        self,
        paths: Iterable[Sequence[int]],
        loops: int | None = None,
        *,
        block: tuple[int, int] | None = None,
        tokens: Sequence[int] | None = None,
        every_loop: bool = False,
        halt: bool = True,
        threshold: float | None = None,
        hints: Iterable[Sequence[int]] | None = None,
        stop: Callable[[Loop], bool] | None = None,
        watch: Callable[[Loop], object] | None = None,
        mode: str = "fast",
    ) -> list[list[Loop]]:
        """For each path, the loops that its last token took through the layers of `block`.

        An adapter that was trained to loop knows its block and its `loops`, which cap any halting. Logits are those
        of `tokens` or of the whole vocabulary, after the last loop or `every_loop`. Unless `halt` is False or there
        is a `stop` rule, a halting head stops a path at `threshold` (0.5). `watch` sees each loop as it ends.
        """
        runtime = self._runtime
        looper = runtime.looper
        if looper is None:  # without a trained loop, the caller has to say how many
            looper = Looper(runtime.decoder, checked_shape(runtime.decoder, block, loops), None)
        elif block is not None and checked_shape(runtime.decoder, block).block != looper.shape.block:
            raise InputError(f"{self.name} was trained to loop the block {looper.shape.block}")
        request = checked_request(
            runtime.engine,
            looper,
            checked_paths(paths, self.vocab_size),
            loops=loops,
            every_loop=every_loop,
            mode=mode,
            tokens=tokens,
            hints=hints,
            halt=halt and not stop,
            threshold=threshold,
        )
        return LoopRun(runtime.engine, looper, request, stop, watch).run()

    def session(
        self, *, max_tokens: int | None = None, checkpoint_bytes: int = DEFAULT_CHECKPOINT_BYTES, audit: bool = False
    ) -> Session:
        """An empty document that can grow and be edited.

        `max_tokens` defaults to the model's context. `checkpoint_bytes` bounds the recurrent states that are saved
        along each reading of the document. With `audit`, each change is also computed from scratch and compared.
        """
        if audit and not self._runtime.decoder.ops.bitwise:
            raise UnsupportedError("an audit compares bytes, so it needs the native back end (device 'cpu')")
        context = self.context_length
        settings = SessionSettings(
            max_tokens=context if max_tokens is None else whole_number("max_tokens", max_tokens, 1, context),
            checkpoint_bytes=whole_number("checkpoint_bytes", checkpoint_bytes, 0),
            audit=audit,
        )
        return Session(self._runtime, settings)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        max_tokens: int = DEFAULT_NEW_TOKENS,
        samples: int = 1,
        temperature: float = 0,
        top_p: float = 1,
        seed: int = 0,
        stop: str | Sequence[str] = (),
        chat: bool = False,
    ) -> list[Completion]:
        """`samples` continuations of each prompt (text, messages, ids or a prefix), prompt after prompt.

        Temperature 0 is greedy. A prompt's i-th sample uses `seed + i`, and depends on that and its own path only.
        With `chat`, a text is a user's message in the model's chat template.
        """
        settings = GenerationSettings.checked(max_tokens, samples, temperature, top_p, seed, stop)
        return gather(self._runtime.generator.stream(prompts, settings, chat), settings.seeds)

    def stream(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        max_tokens: int = DEFAULT_NEW_TOKENS,
        samples: int = 1,
        temperature: float = 0,
        top_p: float = 1,
        seed: int = 0,
        stop: str | Sequence[str] = (),
        chat: bool = False,
    ) -> Iterator[Step]:
        """As `generate`, token by token. Work stops when you stop reading."""
        settings = GenerationSettings.checked(max_tokens, samples, temperature, top_p, seed, stop)
        return self._runtime.generator.stream(prompts, settings, chat)

    def score(self, prefix: Prompt, continuations: Iterable[str | Sequence[int]], *, chat: bool = False) -> list[float]:
        """Each continuation's log-likelihood after `prefix`, in nats. Texts are tokenised one by one."""
        return [math.fsum(tokens) for tokens in self.logprobs(prefix, continuations, chat=chat)]

    def logprobs(
        self, prefix: Prompt, continuations: Iterable[str | Sequence[int]], *, chat: bool = False
    ) -> list[list[float]]:
        """As `score`, with each token's log-probability in place of their sum."""
        return self._runtime.generator.logprobs(prefix, continuations, chat)

    @property
    def stats(self) -> Stats:
        """Counts of tokens, and of the caches' use."""
        return self._runtime.stats

    def clear_cache(self) -> None:
        """Frees the caches of prefixes and of image features. No answer changes."""
        self._runtime.clear_cache()


def runtime_of(model: Model) -> Runtime:
    """Opens a caller's model. It is a function, so that `Model` shows users nothing of the inside."""
    return model._runtime  # noqa: SLF001
