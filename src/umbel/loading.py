"""`umbel.load`: from names and settings to a model."""

import os

from umbel.decisions.prompt_options import PromptOptions
from umbel.model import Model
from umbel.runtime.loader import DEFAULT_CACHE_BYTES, Loader, LoadSettings, Source


def load(
    model: Source | None = None,
    *,
    precision: str | None = None,
    revision: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
    adapter: Source | None = None,
    cache_bytes: int = DEFAULT_CACHE_BYTES,
    invariant: bool = False,
    image_cache_bytes: int | None = None,
    detail: str | None = None,
    layout: str | None = None,
    windows: bool | int = False,
    window_by_evidence: bool = False,
    strict: bool = False,
    store: str | os.PathLike[str] | None = None,
    store_bytes: int | None = None,
) -> Model:
    """Loads a model by its name on the Hugging Face hub, or from a folder. The default is SmolLM3-3B.

    Args:
        precision: `fp32`, `bf16` or `int8`. By default an adapter's own, int8 for the default model, and else fp32.
        revision: A branch, tag or commit on the hub.
        device: `cpu` for the native kernels. `torch`, or a torch device such as `cuda`, needs the `torch` extra.
        threads: By default, the cores that this process may use.
        adapter: A folder from `umbel train`, a PEFT LoRA or a Kev checkpoint. It names its own base model.
        cache_bytes: Bounds the prefix cache: by default a quarter of the memory, at most 16 GiB. 0 turns it off.
        invariant: On a torch device, runs everything in blocks of fixed shape.
        image_cache_bytes: Bounds the cache of images' features. By default it equals `cache_bytes`.
        detail: How finely a vision model sees: `low` (the default, unless an adapter fixes it), `medium` or `high`.
        layout: `state-first` (the default) or `question-first`.
        windows: Reads a state that is too long for the context, or for this many tokens, in windows.
        window_by_evidence: Takes each answer from the window that holds its best passage.
        strict: Refuses a question that has lost its head, and a void certificate. By default each gives a warning.
        store: A folder in which states outlive the process, so that a document is read only once.
        store_bytes: Bounds the store: by default 20 GB.
    """
    settings = LoadSettings(
        precision=precision,
        device=device,
        threads=threads,
        invariant=invariant,
        strict=strict,
        cache_bytes=cache_bytes,
        image_cache_bytes=image_cache_bytes,
        store=store,
        store_bytes=store_bytes,
        prompt_options=PromptOptions(detail, layout, windows, window_by_evidence),
    )
    return Model(Loader(settings).load(model, revision, adapter))
