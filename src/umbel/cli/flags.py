"""Flags that the environment may set, and a word about those that a command does not heed."""

import argparse
import os
from collections.abc import Iterable, Sequence

from umbel.errors import InputError, UmbelWarning
from umbel.support.notices import warn

TRUTH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def let_environment_set(parser: argparse.ArgumentParser, flags: Iterable[argparse.Action]) -> None:
    """Gives each flag a variable: `UMBEL_MAX_TOKENS` for `--max-tokens`."""
    parser.set_defaults(settable_flags=[*(parser.get_default("settable_flags") or ()), *flags])


def read_environment(options: argparse.Namespace, arguments: Sequence[str]) -> None:
    """Notes which flags were typed, and sets the others from their variables. An empty variable counts as unset."""
    options.typed_flags = {word.partition("=")[0] for word in arguments if word.startswith("--")}
    for flag in options.settable_flags:
        name = flag.option_strings[0]
        variable = "UMBEL_" + name.removeprefix("--").upper().replace("-", "_")
        text = os.environ.get(variable, "").strip()
        if text and name not in options.typed_flags:
            setattr(options, flag.dest, _value(flag, variable, text))


def _value(flag: argparse.Action, variable: str, text: str) -> object:
    if isinstance(flag.default, list):  # the flag may be repeated
        return [part.strip() for part in text.split(",") if part.strip()]
    if isinstance(flag.default, bool):
        if text.lower() not in TRUTH:
            raise InputError(f"{variable} must be 1 or 0, not {text!r}")
        return TRUTH[text.lower()]
    if flag.type is int:
        try:
            return int(text)
        except ValueError:
            raise InputError(f"{variable} must be a whole number, not {text!r}") from None
    if flag.choices and text not in flag.choices:
        raise InputError(f"{variable} must be one of {', '.join(flag.choices)}, not {text!r}")
    return text


def warn_of_ignored(options: argparse.Namespace, flags: Iterable[str], why: str) -> None:
    """Says of each of these flags that was typed that it does nothing. Refusing it would break scripts that pass it."""
    for flag in flags:
        if flag in options.typed_flags:
            warn(UmbelWarning(f"{flag} has no effect {why}"))
