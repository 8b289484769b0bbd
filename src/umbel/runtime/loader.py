"""Finds a model and its adapter, reads their weights, and makes a `Runtime` of them."""

import logging
import os
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from umbel.adapters import on_base
from umbel.adapters.adapter import Adapter
from umbel.decisions.prompt_options import PromptOptions
from umbel.engine.cache import PrefixCache, default_budget
from umbel.engine.engine import Engine
from umbel.engine.features import FeatureCache
from umbel.engine.fingerprints import weights_fingerprint
from umbel.engine.store import Store
from umbel.errors import InputError, ModelError, UnsupportedError
from umbel.io.store_folder import DEFAULT_BUDGET, StoreFolder
from umbel.models import ALSO_THROUGH_TRANSFORMERS, FAMILIES, model_type
from umbel.models.loader import Loaded, load_decoder
from umbel.ops import open_ops
from umbel.ops.interface import Ops
from umbel.runtime.defaults import DEFAULT_MODEL, check_memory_for_default, usual_precision
from umbel.runtime.language_model import LanguageModel
from umbel.runtime.locating import ModelChoice as ModelChoice
from umbel.runtime.locating import Source as Source
from umbel.runtime.locating import locate
from umbel.runtime.runtime import Runtime, RuntimeParts
from umbel.runtime.stats import Caches
from umbel.support.arguments import whole_number
from umbel.support.deferred import Deferred
from umbel.text.framing import read_framing
from umbel.text.sentence_encoder import SentenceEncoder, load_sentence_encoder
from umbel.weights.config import Config
from umbel.weights.folder import Folder

log = logging.getLogger("umbel")

DEFAULT_CACHE_BYTES = default_budget()
MAX_THREADS = 1024

# A folder, a patch's digest, a precision, and whether an adapter binds the model to transformers.
EngineKey = tuple[Path, str, str, bool]


@dataclass(frozen=True)
class LoadSettings:
    """How models are to run. `umbel.load` explains each."""

    precision: str | None = None  # None leaves it to the model
    device: str = "cpu"
    threads: int | None = None
    invariant: bool = False
    cache_bytes: int = DEFAULT_CACHE_BYTES
    image_cache_bytes: int | None = None
    store: str | os.PathLike[str] | None = None
    store_bytes: int | None = None
    prompt_options: PromptOptions = field(default_factory=PromptOptions)
    needs_tokenizer: bool = False  # refuses a model that takes token ids only, before its weights are read
    through_transformers: bool = False  # even if the model has a native family
    strict: bool = False  # refuses a void certificate and an edited question, where otherwise it warns


class Loader:
    """Loads models that share a cache budget and counters, and also their weights where those are the same."""

    def __init__(self, settings: LoadSettings) -> None:
        self._settings = settings
        self._threads = None if settings.threads is None else whole_number("threads", settings.threads, 1, MAX_THREADS)
        prefixes = PrefixCache(whole_number("cache_bytes", settings.cache_bytes, 0))
        image_cache_bytes = settings.cache_bytes if settings.image_cache_bytes is None else settings.image_cache_bytes
        features = FeatureCache(whole_number("image_cache_bytes", image_cache_bytes, 0))
        self._caches = Caches(prefixes, features, _open_store(settings))
        self._encoders: dict[tuple[Path, str], SentenceEncoder] = {}  # by the folder and the precision
        self._engines: dict[EngineKey, tuple[Loaded, Engine]] = {}
        self._adapted: set[EngineKey] = set()  # of those whose weights are an adapter's own

    def load(
        self, model: Source | None, revision: str | None = None, adapter: Source | Adapter | None = None
    ) -> Runtime:
        """Without a model or an adapter, it loads the default model. An adapter may be one that is in memory."""
        settings = self._settings
        is_default_model = model is None and adapter is None
        precision = settings.precision
        if precision is None:
            precision = usual_precision(is_default_model, settings.device)
        ops = self._open_ops(settings.device, precision)  # first, so that bad settings are refused before any download
        if is_default_model and settings.device == "cpu":
            check_memory_for_default(precision)
        base, added = locate(model, revision, adapter)
        recorded = recorded_precision(added, settings.device)
        if settings.precision is None and recorded and recorded != precision:
            ops = self._open_ops(settings.device, recorded)
        if isinstance(base, Folder):
            added = on_base(base, added)
        options = settings.prompt_options.under(added.name, added.options)
        encoder = self._encoder_of(added, ops.precision)
        if isinstance(base, Folder):
            language_model = Deferred.of(self._language_model(base, added, options, ops, encoder))
        else:
            language_model = Deferred(partial(self._load_late, base, added.name))
        return Runtime(RuntimeParts(added, language_model, encoder, options, self._caches, settings.strict))

    def forget_adapted(self) -> None:
        """Lets go of the weights that adapters have changed, whose files may be new. Runtimes keep their own."""
        for key in self._adapted:
            del self._engines[key]
        self._adapted.clear()

    def load_encoder(self, name: Source, revision: str | None = None, precision: str | None = None) -> SentenceEncoder:
        """Loads a sentence encoder. It is small, so it runs on the native kernels whatever the device."""
        ops = self._open_ops("cpu", precision or self._settings.precision or "fp32")
        folder = Folder(name, revision)
        key = folder.path.resolve(), ops.precision
        if key not in self._encoders:
            self._encoders[key] = load_sentence_encoder(folder, ops)
        return self._encoders[key]

    def _encoder_of(self, adapter: Adapter, precision: str) -> SentenceEncoder | None:
        if adapter.encoder is None:
            return None
        name, revision, digest = adapter.encoder
        try:
            encoder = self.load_encoder(name, revision, precision)
        except ModelError as error:
            raise type(error)(f"the encoder of {adapter.name}: {error}") from error
        if encoder.reference.digest != digest:
            raise ModelError(f"{adapter.name} is for another encoder: {name} has changed since it was trained")
        return encoder

    def _load_late(self, base: ModelChoice, adapter_name: str) -> LanguageModel:
        """Loads the decoder of an adapter whose heads do not read it, when something else needs it."""
        log.warning(
            "umbel: loading %s, since the heads of %s answer only their own questions",
            base.model or DEFAULT_MODEL,
            adapter_name or "this model",
        )
        return self.load(*base).language_model

    def _language_model(
        self, base: Folder, adapter: Adapter, options: PromptOptions, ops: Ops, encoder: SentenceEncoder | None
    ) -> LanguageModel:
        self._check_prompting(base, adapter)
        # Loading uses the changes up, and the adapter has to stay whole so that it can be saved again.
        to_use_up = replace(adapter, changes=adapter.changes.copy())
        loaded, engine = self._engine_for(adapter.backbone or base, to_use_up, ops)
        if adapter.base_digest not in (None, loaded.digest):
            raise ModelError(
                f"{adapter.name} is for another base model: {base.name} lacks the weights that {adapter.base} had"
            )
        return LanguageModel(base, adapter, loaded, engine, options, encoder)

    def _check_prompting(self, base: Folder, adapter: Adapter) -> None:
        """Refuses a model that could not be prompted, while its weights have cost nothing."""
        framing = read_framing(base, adapter.text_files)
        if self._settings.needs_tokenizer and base.has("config.json") and framing.tokenizer_json is None:
            raise ModelError(f"{base.name} has no tokenizer.json, so it takes token ids only")

    def _open_ops(self, device: str, precision: str) -> Ops:
        ops = open_ops(device, precision, self._threads, self._settings.invariant)
        if self._caches.store and ops.codec is None:
            raise UnsupportedError("a store needs the native back end (device 'cpu'), whose states have the same bits")
        return ops

    def _engine_for(self, folder: Folder, adapter: Adapter, ops: Ops) -> tuple[Loaded, Engine]:
        patch_digest = adapter.changes_digest()
        is_bound = _was_trained_through_transformers(adapter, folder)
        key = folder.path.resolve(), patch_digest, ops.precision, is_bound
        if key not in self._engines:
            if self._settings.through_transformers:
                reason = f"this job began before {_family_of(folder)} was native"
                loaded = self._read_with_transformers(folder, ops.precision, reason)
            elif is_bound:
                reason = f"{adapter.name} was trained on {_family_of(folder)} without a native family"
                loaded = self._read_with_transformers(folder, ops.precision, reason)
            else:
                loaded = self._read_weights(folder, adapter, ops)
            fingerprint = weights_fingerprint(loaded.digest, loaded.config, patch_digest, ops.arithmetic)
            caches = self._caches
            engine = Engine(
                loaded.decoder, fingerprint, caches.prefixes, caches.features, caches.computed_tokens, caches.store
            )
            self._engines[key] = loaded, engine
            if patch_digest or adapter.backbone:
                self._adapted.add(key)
        return self._engines[key]

    def _read_weights(self, folder: Folder, adapter: Adapter, ops: Ops) -> Loaded:
        """Loads the model in its native family, or else through transformers."""
        family = _family_of(folder)
        changes_weights = bool(adapter.changes.left() or adapter.backbone)
        reason = f"{family} has no native family"
        if family in FAMILIES:
            try:
                return self._read_natively(folder, adapter, ops)
            except UnsupportedError as error:
                if family not in ALSO_THROUGH_TRANSFORMERS:
                    raise
                reason = f"this variant of {family} has no native family ({error})"
        if changes_weights:
            raise UnsupportedError(f"{reason}, so no LoRA can be merged into it; merge it with peft")
        return self._read_with_transformers(folder, ops.precision, reason)

    def _read_natively(self, folder: Folder, adapter: Adapter, ops: Ops) -> Loaded:
        # A tower is frozen and takes one tile at a time, so on a CPU the native kernels always serve.
        tower_device = "cpu" if self._settings.device == "torch" else self._settings.device
        tower_ops = partial(open_ops, tower_device, ops.precision, self._threads)
        return load_decoder(folder, ops, tower_ops, adapter.changes, backbone_only=adapter.backbone is not None)

    def _read_with_transformers(self, folder: Folder, precision: str, reason: str) -> Loaded:
        """`reason` says why no native family serves."""
        family = _family_of(folder)
        refusal = reason
        if family not in FAMILIES:
            refusal = f"model_type {family!r} is not supported natively (Umbel has {', '.join(FAMILIES)})"
        if not (find_spec("torch") and find_spec("transformers")):
            raise UnsupportedError(f"{refusal}; with the 'torch' extra it would try transformers")
        from umbel.hf.decoder import load_with_transformers

        device = "torch" if self._settings.device == "cpu" else self._settings.device
        try:
            return load_with_transformers(folder, self._open_ops(device, precision), reason)
        except UnsupportedError as error:
            raise UnsupportedError(f"{refusal}, and it cannot run through transformers: {error}") from error


def _open_store(settings: LoadSettings) -> Store | None:
    if settings.store is None:
        if settings.store_bytes is not None:
            raise InputError("store_bytes is the budget of a store, so it needs one: name its folder")
        return None
    if not isinstance(settings.store, str | os.PathLike) or not os.fspath(settings.store):
        raise InputError(f"store must be a folder's path, not {settings.store!r}")
    budget = DEFAULT_BUDGET if settings.store_bytes is None else whole_number("store_bytes", settings.store_bytes, 1)
    return Store(StoreFolder(settings.store, budget))


def recorded_precision(adapter: Adapter, device: str) -> str | None:
    """The precision in which the adapter was certified, or else trained, if this device has that."""
    certified = adapter.certificate.conditions.settings.get("precision") if adapter.certificate else None
    precision = certified or adapter.precision
    return None if precision == "int8" and device != "cpu" else precision


def once_ran_through_transformers(runtime: Runtime) -> bool:
    """Whether an earlier release had no native family for this model, and so gave it another fingerprint."""
    return (
        not (runtime.adapter.name or runtime.adapter.encoder)
        and _family_of(runtime.source) in ALSO_THROUGH_TRANSFORMERS
    )


def _family_of(folder: Folder) -> str:
    return model_type(Config(folder.json("config.json", required=True)))


def _was_trained_through_transformers(adapter: Adapter, base: Folder) -> bool:
    """Whether the adapter's heads learnt the rows that transformers gives, for a model that has a native family too.

    Those rows differ from the native ones at the last layer, where they have passed the final norm.
    """
    if adapter.base_digest is None or adapter.changes.left() or _family_of(base) not in ALSO_THROUGH_TRANSFORMERS:
        return False
    return adapter.base_digest == base.weight_files_digest()
