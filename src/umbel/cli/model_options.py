"""The flags that every command has for choosing and loading a model."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from umbel.cli.flags import let_environment_set, warn_of_ignored
from umbel.cli.overview import COMMANDS
from umbel.decisions.content import images_in
from umbel.decisions.encoder import VISION_MODEL
from umbel.decisions.prompt_options import LAYOUTS, PromptOptions
from umbel.errors import InputError
from umbel.images.cutting import DEFAULT_DETAIL, DETAILS
from umbel.model import Model
from umbel.ops import PRECISIONS
from umbel.runtime import Runtime
from umbel.runtime.defaults import DEFAULT_MODEL
from umbel.runtime.loader import Loader, LoadSettings, ModelChoice
from umbel.runtime.stats import Stats
from umbel.support.plurals import counted
from umbel.support.progress import Console

WINDOW_FLAGS = ("--windows", "--window-tokens", "--window-by-evidence")
QUESTION_FLAGS = ("--detail", "--layout", *WINDOW_FLAGS)
IMAGE_FLAGS = ("--detail", "--max-images", "--image-cache-bytes")

progress = Console()  # messages and bars, on stderr


def add_command(
    commands: Any,
    name: str,
    run: Callable[[argparse.Namespace], int],
    epilog: str = "",
    model: str | None = None,
    layouts: Sequence[str] = LAYOUTS,
) -> argparse.ArgumentParser:
    """Adds a subcommand that `run` carries out, with the model flags. `model` takes the default model's place."""
    summary = COMMANDS[name].summary
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # a new flag must never break a script that shortened an old one
    )
    parser.set_defaults(
        run=run, usual_model=model, needs_tokenizer=True, asks_questions=True, store=None, store_bytes=None
    )
    _add_model_flags(parser, model or DEFAULT_MODEL, layouts)
    return parser


def _add_model_flags(parser: argparse.ArgumentParser, default_model: str, layouts: Sequence[str]) -> None:
    add = parser.add_argument_group("model (UMBEL_MODEL, UMBEL_THREADS and so on set these too)").add_argument
    flags = [
        add(
            "--model",
            help=f"hub name or folder (default: the adapter's base, or {default_model}; for images, {VISION_MODEL})",
        ),
        add("--revision", help="branch, tag or commit on the hub; main fetches the newest"),
        add("--adapter", action="append", default=[], help="from `umbel train`, a PEFT LoRA, or Kev's"),
        add("--precision", help=f"{', '.join(PRECISIONS)} (default: fp32, but int8 for the default model)"),
        add("--device", default="cpu", help="cpu (native, the default), torch, or a torch device"),
        add("--threads", type=int, help="default: the cores that this process may use"),
        add("--invariant", action="store_true", help="on a torch device, run in blocks of fixed shape"),
        add("--detail", help=f"how finely a vision model sees: {', '.join(DETAILS)} (default: {DEFAULT_DETAIL})"),
        add("--layout", choices=layouts, help="question-first suits short texts and long, fixed questions"),
        add("--windows", action="store_true", help="read a state that is too long in overlapping windows"),
        add("--window-tokens", type=int, metavar="N", help="as --windows, with less than the model's context"),
        add("--window-by-evidence", action="store_true", help="take each answer from the window with its best passage"),
        add("--strict", action="store_true", help="refuse a question that has lost its head, and a void certificate"),
    ]
    let_environment_set(parser, flags)


def add_store_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("store").add_argument
    flags = [
        add("--store", metavar="DIR", help="keep what was read in this folder, for later runs"),
        add("--store-bytes", type=int, metavar="N", help="the most that it may take (default: 20 GB)"),
    ]
    let_environment_set(parser, flags)


def warn_of_flags_idle_in(options: argparse.Namespace, runtimes: Sequence[Runtime]) -> None:
    """Names the model flags that do nothing for this command and the models that it has loaded."""
    if not options.asks_questions:
        warn_of_ignored(options, QUESTION_FLAGS, "on this command, which answers no questions")
    elif all(runtime.only_ranks for runtime in runtimes):
        warn_of_ignored(options, QUESTION_FLAGS, "on a reranker, which answers no questions")
    elif not any(runtime.sees for runtime in runtimes):
        warn_of_ignored(options, IMAGE_FLAGS, "on a model that reads text only")
    if not any(runtime.questions for runtime in runtimes):
        warn_of_ignored(options, ["--strict"], "without trained or certified questions")
    decoders = [runtime.decoder for runtime in runtimes if runtime.needs_decoder()]
    if not decoders:
        warn_of_ignored(options, ["--device", "--invariant", "--layout"], "on heads that read a sentence encoder")
    elif all(decoder.ops.bitwise for decoder in decoders):
        warn_of_ignored(options, ["--invariant"], "on the native kernels, which always give the same bits")


def say_what_the_store_spared(options: argparse.Namespace, stats: Stats) -> None:
    if options.store:
        spared = counted(stats.store_tokens, "token")
        progress(f"store: {spared} came from {options.store}, and {stats.computed_tokens:,} were computed")


def model_choice(options: argparse.Namespace) -> ModelChoice:
    """The files that the flags name. An adapter without `--model` brings its own base model."""
    if len(options.adapter) > 1:
        raise InputError("give one --adapter; only `umbel serve` takes several")
    if options.adapter:
        return ModelChoice(options.model, options.revision, options.adapter[0])
    return ModelChoice(model_name(options), options.revision)


def load_settings(options: argparse.Namespace) -> LoadSettings:
    return LoadSettings(
        precision=options.precision,
        device=options.device,
        threads=options.threads,
        invariant=options.invariant,
        strict=options.strict,
        store=options.store,
        store_bytes=options.store_bytes,
        prompt_options=prompt_options(options),
        needs_tokenizer=options.needs_tokenizer,
    )


def load_runtime(options: argparse.Namespace, **other_settings: Any) -> Runtime:
    """Loads what the flags ask for. `other_settings` replace fields of its `LoadSettings`."""
    runtime = Loader(replace(load_settings(options), **other_settings)).load(*model_choice(options))
    warn_of_flags_idle_in(options, [runtime])
    return runtime


def load_model(options: argparse.Namespace) -> Model:
    return Model(load_runtime(options))


def prompt_options(options: argparse.Namespace) -> PromptOptions:
    windows = options.windows if options.window_tokens is None else options.window_tokens
    return PromptOptions(
        detail=options.detail, layout=options.layout, windows=windows, window_by_evidence=options.window_by_evidence
    )


def default_to_vision_model(options: argparse.Namespace, content: object) -> None:
    """With images in the input, the default model is one that can see them."""
    if images_in(content) and options.model is None and not options.adapter:
        progress(f"the input has images, so {VISION_MODEL} reads it; choose another with --model")
        options.usual_model = VISION_MODEL


def model_name(options: argparse.Namespace) -> str | None:
    """`--model`, or else the command's own default. None stands for the default model."""
    name: str | None = options.usual_model if options.model is None else options.model
    return name
