"""`umbel label`"""

import argparse
from pathlib import Path
from typing import Any

from umbel.cli.flags import warn_of_ignored
from umbel.cli.model_options import (
    add_command,
    add_store_flags,
    load_settings,
    model_choice,
    progress,
    say_what_the_store_spared,
    warn_of_flags_idle_in,
)
from umbel.cli.table_options import add_table_options, reading_of
from umbel.decisions.evidence.search import MAX_PASSAGES
from umbel.decisions.prompt_options import LAYOUTS
from umbel.labelling.job import JobOptions, LabelJob
from umbel.labelling.layouts import AUTO
from umbel.labelling.outputs import Outputs
from umbel.support.arguments import whole_number

EXAMPLES = """examples:
  umbel label tickets.xlsx --questions questions.yaml --out trial.xlsx --limit 100
  umbel label tickets.csv --adapter tickets --out labelled.csv --review review.csv --audit audit.csv
  umbel label tickets.csv --questions questions.yaml --out labelled.csv --layout auto
  umbel label contracts/ --questions questions.json --out contracts.csv --windows
  umbel label contracts/ --questions checklist.yaml --out review.xlsx --store read-once --carry review.xlsx

After Ctrl-C, a kill or a full disk, the same command goes on from OUT.partial.
An output that exists is kept beside the new one, as in labelled.old-1.csv.
Exits with 3 if some rows could not be answered."""
ROWS_FAILED = 3  # the exit status


def register(commands: Any) -> None:
    parser = add_command(commands, "label", run, EXAMPLES, layouts=(*LAYOUTS, AUTO))
    parser.add_argument(
        "table",
        metavar="TABLE",
        help="CSV, TSV, JSON, JSONL, Parquet, xlsx, xls or ods, also gzipped; "
        "a folder of documents or images; or - for standard input",
    )
    add_table_options(parser)
    parser.add_argument(
        "--out", required=True, type=Path, help="the table with answers added: .csv, .tsv, .jsonl, .parquet or .xlsx"
    )
    parser.add_argument("--probabilities", action="store_true", help="add a column for each option")
    parser.add_argument(
        "--evidence", type=int, default=0, metavar="N", help="add up to N passages for each answer, and their pages"
    )
    parser.add_argument("--limit", type=int, metavar="N", help="only the first N rows, for a trial")
    parser.add_argument(
        "--review", type=Path, metavar="F", help="also write unsure and varied rows to correct, for `umbel train`"
    )
    parser.add_argument("--review-rows", type=int, default=200, metavar="N", help="default: %(default)s")
    parser.add_argument("--audit", type=Path, metavar="F", help="also write random rows to label, for `umbel certify`")
    parser.add_argument("--audit-rows", type=int, default=300, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--carry", type=Path, metavar="F", help="keep the columns that you added to this earlier output"
    )
    parser.add_argument("--restart", action="store_true", help="drop the answers of an unfinished run")
    parser.add_argument(
        "--ray", metavar="ADDRESS", help="run on a Ray cluster: its address, auto, or local for a new one"
    )
    add_store_flags(parser)


def _job_options(options: argparse.Namespace) -> JobOptions:
    chooses_layout = options.layout == AUTO
    if chooses_layout:
        options.layout = None
    outputs = Outputs(
        table=options.out,
        review=options.review,
        review_rows=whole_number("--review-rows", options.review_rows, 1),
        audit=options.audit,
        audit_rows=whole_number("--audit-rows", options.audit_rows, 1),
    )
    return JobOptions(
        table=options.table,
        reading=reading_of(options),
        questions_file=options.questions,
        outputs=outputs,
        probabilities=options.probabilities,
        evidence=whole_number("--evidence", options.evidence, 0, MAX_PASSAGES),
        limit=None if options.limit is None else whole_number("--limit", options.limit, 1),
        restart=options.restart,
        model=model_choice(options),
        settings=load_settings(options),
        chooses_layout=chooses_layout,
        ray_address=options.ray,
        carry=options.carry,
    )


def run(options: argparse.Namespace) -> int:
    if options.review is None:
        warn_of_ignored(options, ["--review-rows"], "without --review")
    if options.audit is None:
        warn_of_ignored(options, ["--audit-rows"], "without --audit")
    job = LabelJob(_job_options(options), progress)
    warn_of_flags_idle_in(options, [job.runtime])
    try:
        tally = job.run()
    except KeyboardInterrupt:
        progress("stopped; the same command goes on from here")
        raise
    say_what_the_store_spared(options, job.runtime.stats)
    if tally.notes:
        progress(f"{tally.notes:,} file(s) were not read in full; the note column says what is missing")
    if tally.errors:
        progress(f"{tally.errors:,} row(s) could not be answered; the last column says why")
        return ROWS_FAILED
    return 0
