"""Parses a command line, runs its command, and turns each expected failure into one line and an exit status."""

import argparse
import errno
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from umbel.cli import INTERRUPTED
from umbel.cli.flags import read_environment
from umbel.cli.model_options import progress
from umbel.cli.overview import COMMANDS, overview
from umbel.errors import InputError, UmbelError
from umbel.support.notices import showing_warnings
from umbel.support.version import VERSION

DESCRIPTION = "Read a long text once, and answer many questions about it with probabilities."
FAILED = 1
BAD_INPUT = 2
BROKEN_PIPE = 141  # the status that a shell gives a program ended by SIGPIPE
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class CommandParser(argparse.ArgumentParser):
    """An argument parser that raises its errors, also those of writing the help, which argparse's own hides."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")

    def print_help(self, file: Any = None) -> None:
        print(self.format_help(), end="", file=file, flush=True)


class PrintVersion(argparse.Action):
    """The action of `--version`. Unlike argparse's own, it fails if the line cannot be written."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"umbel {VERSION}", flush=True)
        parser.exit()


def run_command(arguments: Sequence[str] | None) -> int:
    """Runs the command that `arguments` name, by default those of the process, and returns its exit status."""
    try:
        return _parse_and_run(arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if _comes_from_interrupt(error):
            return INTERRUPTED
        if not isinstance(error, UmbelError | MemoryError | OSError):
            raise
        return _report(error)
    finally:
        _drop_unwritable_output()


def _parse_and_run(arguments: Sequence[str] | None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = CommandParser(
        prog="umbel",
        usage="umbel [-h] [--version] COMMAND ...",
        description=f"{DESCRIPTION}\n\n{overview()}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=PrintVersion, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(prog="umbel", metavar="COMMAND", help=argparse.SUPPRESS)
    for module in _modules_needed(arguments):
        import_module(f"umbel.cli.{module}").register(subparsers)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

    options = parser.parse_args(arguments)
    if "run" not in options:
        parser.print_help(sys.stderr)
        return BAD_INPUT
    read_environment(options, arguments)
    with showing_warnings(lambda warning: progress(f"umbel: warning: {warning}")):
        status = int(options.run(options))
    print(end="", flush=True)  # success is reported only once the output is written
    return status


def _modules_needed(arguments: Sequence[str]) -> list[str]:
    """Only the module of the command that is named, since importing the others would slow its start."""
    if arguments and arguments[0] in COMMANDS:
        return [COMMANDS[arguments[0]].module]
    return [command.module for command in COMMANDS.values()]


def _comes_from_interrupt(error: BaseException | None) -> bool:
    """Ctrl-C during a late import, such as torch's, may come out wrapped in another error."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _report(error: UmbelError | MemoryError | OSError) -> int:
    """Says in one line what went wrong, and returns the exit status for it."""
    if isinstance(error, BrokenPipeError):
        return BROKEN_PIPE  # the reader has all that it wanted, as `head` does
    message = " ".join(str(error).splitlines())
    if isinstance(error, MemoryError):
        message = "out of memory; try a smaller model or a shorter state"
    elif isinstance(error, OSError) and error.errno in NO_ROOM:
        message = f"cannot write {error.filename or 'the output'}: {error.strerror}"
    print(f"umbel: {message}", file=sys.stderr)
    return BAD_INPUT if isinstance(error, InputError) else FAILED


def _drop_unwritable_output() -> None:
    """Discards what stdout holds but cannot write. Python would try it again at exit, and print that failure."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
