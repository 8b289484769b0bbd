"""A loaded decoder, with an adapter and prompt options, and the parts that work on it."""

from __future__ import annotations

from functools import cached_property

import PIL

from umbel.adapters.adapter import Adapter
from umbel.decisions.decider import DecoderSide
from umbel.decisions.encoder import ContentEncoder
from umbel.decisions.kinds import KINDS
from umbel.decisions.prompt_options import FIRST_PROMPT_FORMAT, STATE_FIRST, PromptOptions
from umbel.decisions.prompts import Prompts
from umbel.decisions.readouts import READOUTS, make_readouts, make_scorer
from umbel.decisions.readouts.base import UNTRAINED, ReadoutParts
from umbel.decisions.style import PLAIN, STYLES
from umbel.decisions.windows import MAX_TOKENS
from umbel.engine.engine import Engine
from umbel.engine.fingerprints import answer_fingerprint
from umbel.errors import InputError
from umbel.generation.generator import Generator
from umbel.generation.ranking import LikelihoodRanker, Ranker, TemplateRanker
from umbel.images.cutting import DEFAULT_DETAIL
from umbel.looping.halting import stored
from umbel.looping.looper import Looper, checked_shape
from umbel.looping.view import Looped
from umbel.models.loader import Loaded
from umbel.support.version import VERSION
from umbel.text.chat import read_end_tokens
from umbel.text.framing import read_first_framing, read_framing
from umbel.text.sentence_encoder import SentenceEncoder
from umbel.weights.folder import Folder

FIRST_FORMAT_VERSIONS = ("0.1.", "0.2.")  # they knew no other prompt format


class LanguageModel:
    """All of a `Runtime` that needs the decoder's weights. `sentence_encoder` is for heads that read both."""

    def __init__(
        self,
        source: Folder,
        adapter: Adapter,
        loaded: Loaded,
        engine: Engine,
        options: PromptOptions,
        sentence_encoder: SentenceEncoder | None,
    ) -> None:
        self.source = source
        self.adapter = adapter
        self.loaded = loaded
        self.engine = engine
        self.decoder = engine.decoder
        self.options = options
        self.name = adapter.name or source.name
        self.layout = options.layout or STATE_FIRST
        self.window_tokens = options.window_tokens(self.decoder.context)
        detail = options.detail or DEFAULT_DETAIL
        is_first_format = options.prompt_format == FIRST_PROMPT_FORMAT
        self.framing = read_first_framing(source) if is_first_format else read_framing(source, adapter.text_files)
        self.frame = self.framing.frame
        self.encoder = ContentEncoder(self.name, self.decoder, self.framing, detail)
        is_as_published = not (is_first_format or loaded.changed or adapter.format)
        self.style = STYLES.get(loaded.digest, PLAIN) if is_as_published else PLAIN
        self._end_tokens = read_end_tokens(source)
        self._sentence_encoder = sentence_encoder
        # Pillow decodes and resizes images, so its version decides their pixels.
        self.version = f"{VERSION} Pillow {PIL.__version__}" if self.decoder.tower else VERSION

        self.scorer = None  # of the adapter's read-out, if that points
        if adapter.readout in READOUTS and READOUTS[adapter.readout].make_scorer:
            self.scorer = make_scorer(self.decoder, adapter.readout, adapter.tensors)
        self.looper = None  # if the adapter was trained to loop
        if adapter.loop:
            shape = checked_shape(self.decoder, **adapter.loop)
            self.looper = Looper(self.decoder, shape, stored(adapter.loop_tensors))
        if adapter.readout != UNTRAINED:
            _ = self.side  # a damaged read-out is refused now, not at the first question

    def with_other(self, adapter: Adapter | None = None, options: PromptOptions | None = None) -> LanguageModel:
        """Another on the same weights."""
        adapter = adapter or self.adapter
        options = (options or self.options).under(adapter.name, adapter.options)
        return LanguageModel(self.source, adapter, self.loaded, self.engine, options, self._sentence_encoder)

    def fingerprint_in(self, version: str) -> str:
        """The fingerprint that the same files and options have in that version of Umbel."""
        detail = self.encoder.detail if self.decoder.tower else None
        framing = read_first_framing(self.source) if version.startswith(FIRST_FORMAT_VERSIONS) else self.framing
        prompting = [*framing.fingerprint_parts(), f"{detail} {self.layout} {self.window_tokens}"]
        if self.style != PLAIN and not version.startswith(FIRST_FORMAT_VERSIONS):
            prompting.append(repr(self.style))
        if self.options.window_by_evidence:
            prompting.append("window by evidence")
        if self._sentence_encoder:
            prompting.append(self._sentence_encoder.ops.arithmetic)
        return answer_fingerprint(version, self.engine.weights_fingerprint, self.adapter.readout_digest(), prompting)

    def settings(self) -> dict[str, str]:
        """The settings that decide its answers, in words for people."""
        ops = self.decoder.ops
        settings = {
            "precision": ops.precision,
            "device": "native" if ops.bitwise else "torch",
            "layout": self.layout,
            "windows": f"of {self.window_tokens:,} tokens" if self.window_tokens else "off",
        }
        if self.options.window_by_evidence:
            settings["windows"] += ", chosen by evidence"
        return settings | {"detail": self.encoder.detail} if self.decoder.tower else settings

    @cached_property
    def prompts(self) -> Prompts:
        if self.framing.ranking:
            raise InputError(f"{self.name} is a reranker, so it answers no questions; use `rank` or /v1/rerank")
        max_tokens = MAX_TOKENS if self.window_tokens else self.decoder.context
        if self.adapter.format:
            return self.adapter.format.prompts(self.encoder, max_tokens, self.layout)
        return Prompts(self.encoder, self.frame, max_tokens, self.layout)

    @cached_property
    def side(self) -> DecoderSide:
        """What a `Decider` needs of it."""
        adapter = self.adapter
        parts = ReadoutParts(
            name=adapter.readout,
            engine=self.engine,
            prompts=self.prompts,
            adapter_name=adapter.name,
            tensors=adapter.tensors,
            taps=adapter.taps,
            questions=adapter.questions,
            pools_questions=adapter.pools_questions,
            # An adapter has a temperature for each kind of question that it was trained on.
            knows_images=any(kind.points_into_image for name, kind in KINDS.items() if name in adapter.temperatures),
            scorer=self.scorer,
            looped=Looped(self.looper) if self.looper else None,
            sentence_encoder=self._sentence_encoder,
            kernel_gamma=adapter.kernel_gamma,
            style=self.style,
        )
        readouts = adapter.format.readouts(parts) if adapter.format else make_readouts(parts)
        return DecoderSide(
            engine=self.engine,
            prompts=self.prompts,
            readouts=readouts,
            temperatures=adapter.temperatures,
            style=self.style,
            window_tokens=self.window_tokens,
            window_by_evidence=self.options.window_by_evidence,
        )

    @cached_property
    def generator(self) -> Generator:
        return Generator(self.engine, self.encoder, self.frame, self._end_tokens)

    @cached_property
    def ranker(self) -> Ranker:
        if self.framing.ranking:
            return TemplateRanker(self.engine, self.encoder.tokenizer, self.framing.ranking)
        # Not `prompts`, which an adapter may have replaced with its own.
        return LikelihoodRanker(self.engine, Prompts(self.encoder, self.frame, self.decoder.context))
