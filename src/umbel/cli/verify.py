"""`umbel verify`: checks the same-bits promise on one model and machine."""

import argparse
import json
from dataclasses import asdict
from functools import partial
from itertools import chain
from typing import Any

from umbel.checks.prompting import check_prompting
from umbel.checks.verify import verify
from umbel.cli.flags import warn_of_ignored
from umbel.cli.model_options import WINDOW_FLAGS, add_command, load_runtime

NOTES = """On the native back end a claim holds only if the bytes are equal. On a torch device it must hold to
rounding, and the report says where it also held bitwise. It also compares the prompt with the model's chat template,
and warns if the model would hardly reply with one of the options. Exits with 1 if a check fails."""


def register(commands: Any) -> None:
    parser = add_command(commands, "verify", run, epilog=NOTES)
    parser.set_defaults(needs_tokenizer=False)
    parser.add_argument("--seed", type=int, default=0, help="of the random paths (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(options: argparse.Namespace) -> int:
    warn_of_ignored(options, WINDOW_FLAGS, "on the checks, whose states are short")
    runtime = load_runtime(options)
    checks = []
    for check in chain(verify(runtime, partial(load_runtime, options), options.seed), check_prompting(runtime)):
        checks.append(check)
        if not options.json:
            print(f"{check.status:<8} {check.claim:<44} {check.detail}", flush=True)
    ok = all(check.status != "FAILED" for check in checks)
    if options.json:
        report = {
            "model": runtime.name,
            "fingerprint": runtime.fingerprint,
            "ok": ok,
            "checks": [asdict(check) for check in checks],
        }
        print(json.dumps(report))
    return 0 if ok else 1
