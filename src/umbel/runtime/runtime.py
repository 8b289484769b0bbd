"""The internal API: all that the public `Model`, the commands, the server, training and the checks may use."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from umbel.adapters import certificate_file, validity
from umbel.adapters.adapter import Adapter
from umbel.decisions.assurance import Assurance
from umbel.decisions.certificate import Conditions
from umbel.decisions.decider import Decider, EncoderSide
from umbel.decisions.encoder import ContentEncoder
from umbel.decisions.evidence.heads import gaze_of
from umbel.decisions.evidence.search import Finder
from umbel.decisions.prompt_options import STATE_FIRST, PromptOptions
from umbel.decisions.prompts import Prompts
from umbel.decisions.questions import Question, Questions, copy_of, read_questions
from umbel.decisions.readouts.base import UNTRAINED, Scorer
from umbel.decisions.readouts.heads import StoredHeads
from umbel.decisions.readouts.sentence_heads import load_sentence_heads
from umbel.engine.engine import Engine
from umbel.engine.fingerprints import answer_fingerprint, extended_fingerprint
from umbel.engine.probe import AttentionProbe
from umbel.engine.store import Store
from umbel.errors import InputError, NoVisionError
from umbel.generation.generator import Generator
from umbel.generation.ranking import Ranker
from umbel.looping.looper import Looper
from umbel.models.interface import WholeDecoder
from umbel.models.loader import Loaded
from umbel.runtime.language_model import LanguageModel
from umbel.runtime.stats import Caches
from umbel.runtime.stats import Stats as Stats
from umbel.support.deferred import Deferred
from umbel.support.version import VERSION
from umbel.text.sentence_encoder import SentenceEncoder
from umbel.weights.folder import Folder


@dataclass(frozen=True, eq=False)
class RuntimeParts:
    """What a loader makes a `Runtime` of."""

    adapter: Adapter  # an empty one if there is none
    language_model: Deferred[LanguageModel]
    sentence_encoder: SentenceEncoder | None
    options: PromptOptions
    caches: Caches
    strict: bool  # refuses a void certificate and an edited question, where otherwise it warns


class Runtime:
    """One loaded model with its adapter and its prompt options, and the parts that work on it.

    If the adapter's heads read only a sentence encoder, the decoder is loaded at the first use of `language_model` or
    of a property below it, or when a question has no head. No part refers back to the runtime, so dropping it frees
    the weights at once.
    """

    def __init__(self, parts: RuntimeParts) -> None:
        self._parts = parts
        self.adapter = parts.adapter
        self.sentence_encoder = parts.sentence_encoder
        self.layout = parts.options.layout or STATE_FIRST
        self.has_windows = parts.options.windows is not False
        self._encoder_side = _encoder_side(self.adapter, self.sentence_encoder)
        if self.sentence_encoder and not self.adapter.reads_decoder:
            self.name = self.adapter.name or self.sentence_encoder.reference.name
            self.precision = self.sentence_encoder.ops.precision
        else:
            self.name = self.language_model.name
            self.precision = self.decoder.ops.precision
        # Whether its own questions may be about images. A sentence encoder takes text only.
        self.sees = self.sentence_encoder is None and self.decoder.tower is not None

        self.certificate = stored = self.adapter.certificate  # None if it is void
        if stored:
            now = self.conditions_for(stored.questions)
            self.certificate = validity.if_valid(
                stored, now, lambda: self._decider(Assurance()), self.name, parts.strict
            )
        self.fingerprint = self.fingerprint_in(self._version(None))

    def with_adapter(self, adapter: Adapter) -> Runtime:
        """Another on the same weights. The adapter must read the same models, and change their weights alike."""
        if not self.adapter.reads_decoder:
            return Runtime(replace(self._parts, adapter=adapter))
        other = self.language_model.with_other(adapter)
        return Runtime(replace(self._parts, adapter=adapter, language_model=Deferred.of(other), options=other.options))

    def with_layout(self, layout: str) -> Runtime:
        """Another on the same weights."""
        options = replace(self._parts.options, layout=layout).under(self.adapter.name, self.adapter.options)
        other = self._parts.language_model.then(lambda model: model.with_other(options=options))
        return Runtime(replace(self._parts, language_model=other, options=options))

    @property
    def questions(self) -> dict[str, Question]:
        """The fixed questions: those that have heads or were certified. They are copies, which a caller may edit."""
        certified = self.adapter.certificate.questions if self.adapter.certificate else {}
        own = {**certified, **self.adapter.questions}
        return {name: copy_of(question) for name, question in own.items()}

    def needs_decoder(self, questions: Questions | None = None) -> bool:
        """Whether any of the questions, by default the adapter's own, is answered with the decoder."""
        if self.adapter.reads_decoder or self._encoder_side is None:
            return True
        return questions is not None and not all(map(self._encoder_side.answers, read_questions(questions).values()))

    def awaits_decoder(self, questions: Questions) -> bool:
        """Whether answering the questions would first have to load the decoder."""
        return self._parts.language_model.if_made is None and self.needs_decoder(questions)

    @property
    def only_ranks(self) -> bool:
        """Whether it is a reranker, which answers no questions."""
        return self.needs_decoder() and self.language_model.framing.ranking is not None

    def gives_evidence(self, question: Question) -> bool:
        """Whether a text's answer to the question can have passages. It may load the decoder that would answer."""
        if not self.needs_decoder({"question": question}):
            return False
        try:
            self.decider.finder.branch(question)
        except InputError:
            return False
        return True

    def require_vision(self, what: str = "an image") -> None:
        """Refuses `what` unless the model can see. It loads no decoder to find that out."""
        if self.sentence_encoder and not self.adapter.reads_decoder:
            raise NoVisionError(
                f"there is {what}, but images are not supported by {self.name}, whose heads read text only"
            )
        self.encoder.require_vision(what)

    def fingerprint_for(self, questions: Questions) -> str:
        """Names all that decides these questions' answers. It equals `fingerprint` unless they need more than that."""
        if self.needs_decoder(questions) == self.needs_decoder():
            return self.fingerprint
        return self.fingerprint_in(self._version(questions), questions)

    def fingerprint_in(self, version: str, questions: Questions | None = None) -> str:
        """The fingerprint that the same files and options have in another version of Umbel."""
        fingerprint = self._uncertified_fingerprint(version, self.needs_decoder(questions))
        if self.certificate:
            return extended_fingerprint(fingerprint, certificate_file.digest_of(self.certificate))
        return fingerprint

    def conditions_for(self, questions: Questions) -> Conditions:
        """What a certificate for these questions rests on."""
        needs_decoder = self.needs_decoder(questions)
        settings = self.language_model.settings() if needs_decoder else {}
        if needs_decoder and not self.adapter.reads_decoder:
            settings["the decoder's precision"] = settings["precision"]
        settings["precision"] = self.precision
        return Conditions(self._version(questions), self._uncertified_fingerprint("", needs_decoder), settings)

    def _version(self, questions: Questions | None) -> str:
        return self.language_model.version if self.needs_decoder(questions) else VERSION

    def _uncertified_fingerprint(self, version: str, with_decoder: bool) -> str:
        if self.adapter.reads_decoder or self.sentence_encoder is None:
            return self.language_model.fingerprint_in(version)
        of_heads = answer_fingerprint(version, self.sentence_encoder.ops.arithmetic, self.adapter.readout_digest(), ())
        return extended_fingerprint(of_heads, self.language_model.fingerprint_in(version)) if with_decoder else of_heads

    @cached_property
    def decider(self) -> Decider:
        if self.adapter.reads_decoder:
            _ = self.language_model.side  # a model that takes token ids only is refused now
        trained = {} if self.adapter.readout == UNTRAINED else self.adapter.questions
        return self._decider(Assurance(trained, self.certificate, self._parts.strict))

    def _decider(self, assurance: Assurance) -> Decider:
        decoder_side = self._parts.language_model.then(lambda model: model.side)
        finder = self._parts.language_model.then(finder_of)
        return Decider(decoder_side, self._encoder_side, finder, assurance, has_windows=self.has_windows)

    @property
    def stats(self) -> Stats:
        return self._parts.caches.stats()

    @property
    def store(self) -> Store | None:
        return self._parts.caches.store

    def clear_cache(self) -> None:
        self._parts.caches.clear()
        if "decider" in vars(self):  # or it has not been made, and remembers nothing
            self.decider.forget()

    # The decoder, and the parts that need it.

    @property
    def language_model(self) -> LanguageModel:
        return self._parts.language_model.get()

    @property
    def source(self) -> Folder:
        return self.language_model.source

    @property
    def loaded(self) -> Loaded:
        return self.language_model.loaded

    @property
    def engine(self) -> Engine:
        return self.language_model.engine

    @property
    def decoder(self) -> WholeDecoder:
        return self.language_model.decoder

    @property
    def encoder(self) -> ContentEncoder:
        return self.language_model.encoder

    @property
    def prompts(self) -> Prompts:
        return self.language_model.prompts

    @property
    def scorer(self) -> Scorer | None:
        return self.language_model.scorer

    @property
    def looper(self) -> Looper | None:
        return self.language_model.looper

    @property
    def generator(self) -> Generator:
        return self.language_model.generator

    @property
    def ranker(self) -> Ranker:
        return self.language_model.ranker


def finder_of(model: LanguageModel) -> Finder:
    """What finds evidence in this model. One that cannot give any is refused."""
    if model.adapter.format:
        raise InputError(f"{model.name} cannot give evidence: it was trained on prompts of its own")
    gaze = gaze_of(model.decoder, model.loaded.digest, model.name)
    return Finder(model.prompts, model.encoder.tokenizer, AttentionProbe(model.decoder, gaze.heads), gaze)


def _encoder_side(adapter: Adapter, encoder: SentenceEncoder | None) -> EncoderSide | None:
    if encoder is None:
        return None
    if adapter.reads_decoder:  # its heads are then among the decoder's read-outs
        return EncoderSide(encoder, (), adapter.temperatures)
    stored = StoredHeads(adapter.name, adapter.tensors, adapter.questions)
    return EncoderSide(encoder, [load_sentence_heads(stored, encoder, adapter.kernel_gamma)], adapter.temperatures)
