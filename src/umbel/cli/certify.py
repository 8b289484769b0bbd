"""`umbel certify`"""

import argparse
import json
from pathlib import Path
from typing import Any

from umbel.adapters import certificate_file, holds_adapter, umbel_format
from umbel.cli.evaluate import load_with_data
from umbel.cli.model_options import add_command, model_choice, progress
from umbel.cli.table_options import add_table_options
from umbel.decisions.certificate_words import certificate_lines
from umbel.errors import InputError
from umbel.io.atomic import check_writable, replace_file, reported
from umbel.weights.folder import Folder

EXAMPLES = """examples:
  umbel certify audit.csv --adapter tickets --accuracy 0.9
  umbel certify audit.csv --questions questions.json --out untrained

Afterwards ask, label and serve say whether each answer is sure.
Exits with 3 if some question has no sure answers."""
NOTHING_SURE = 3  # the exit status


def register(commands: Any) -> None:
    parser = add_command(commands, "certify", run, EXAMPLES)
    parser.add_argument("data", metavar="AUDIT", help="a random sample of the rows to be answered, labelled by people")
    add_table_options(parser)
    parser.add_argument(
        "--accuracy", type=float, default=0.95, metavar="P", help="the least share of sure answers that is right (0.95)"
    )
    parser.add_argument(
        "--confidence", type=float, default=0.95, metavar="P", help="the share of audits whose claim is true (0.95)"
    )
    parser.add_argument("--out", metavar="DIR", help="for an untrained model: a new adapter, to hold the certificate")
    parser.add_argument("--json", action="store_true", help="print the certificate as JSON")


def run(options: argparse.Namespace) -> int:
    from umbel.training.evaluation.certify import certify, checked_target  # SciPy is slow to import

    target = checked_target(options.accuracy, options.confidence)
    folder = _folder_to_write(options)
    runtime, audit = load_with_data(options)
    if options.out and runtime.adapter.name:
        raise InputError(f"{runtime.name} is an adapter; give it as --adapter, and leave out --out")
    certified = certify(runtime, audit, accuracy=target.accuracy, confidence=target.confidence, say=progress)
    certificate = certified.certificate
    assert certificate is not None

    path = folder / certificate_file.FILE
    if options.out:
        umbel_format.write(certified.adapter, folder)
    else:
        with reported(path):
            replace_file(path, certificate_file.as_file(certificate))
    if options.json:
        print(json.dumps(certificate_file.as_record(certificate)))
    else:
        print("\n".join(certificate_lines(certificate)))
    progress(f"wrote {path}")
    return 0 if all(guarantee.marks_any for guarantee in certificate.guarantees.values()) else NOTHING_SURE


def _folder_to_write(options: argparse.Namespace) -> Path:
    """The adapter's folder, or the new one. It is checked before the work."""
    adapter = model_choice(options).adapter
    if bool(adapter) == bool(options.out):
        raise InputError("give either --adapter DIR, or for an untrained model --questions Q and --out DIR")
    if not adapter:
        new_folder = umbel_format.checked_target(options.out)
        if (new_folder / umbel_format.MANIFEST).exists():  # it may hold hours of training
            raise InputError(f"{options.out} holds an adapter; certify that with --adapter, or choose another --out")
        return new_folder
    folder = Path(adapter).expanduser()
    if not folder.is_dir() or not holds_adapter(Folder(folder)):
        raise InputError(
            f"{adapter} is not an adapter's folder on this machine, where the certificate is kept; "
            "for an untrained model, give --out in place of --adapter"
        )
    check_writable(folder / certificate_file.FILE)
    return folder
