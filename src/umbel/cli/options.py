"""What the commands share."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

from umbel.model import DEFAULT_MODEL, Model, load
from umbel.ops import PRECISIONS

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_command(
    commands: Any,
    name: str,
    summary: str,
    run: Callable[[argparse.Namespace], int],
    epilog: str = "",
    model: str = DEFAULT_MODEL,
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # a new flag must never break a script that shortened an old one
    )
    parser.set_defaults(run=run)
    group = parser.add_argument_group("model")
    group.add_argument("--model", default=model, help="hub name or folder (default: %(default)s)")
    group.add_argument("--revision", help="branch, tag or commit on the hub")
    group.add_argument("--precision", default="fp32", help=f"{' or '.join(PRECISIONS)} (default: %(default)s)")
    group.add_argument("--device", default="cpu", help="cpu (native, the default), torch, or a torch device")
    group.add_argument("--threads", type=int, help="default: the cores that this process may use")
    group.add_argument("--adapter", help=argparse.SUPPRESS)  # refused by name, with what to do instead
    return parser


def load_model(options: argparse.Namespace, **overrides: Any) -> Model:
    settings = {name: getattr(options, name) for name in ("revision", "precision", "device", "threads", "adapter")}
    return load(options.model, **settings | overrides)


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
