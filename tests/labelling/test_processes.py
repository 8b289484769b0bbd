"""Label jobs in processes that are stopped, killed, or spread over a Ray cluster."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.label_jobs import QUESTIONS, answered, records, texts, write_input
from umbel.cli import main

pytestmark = pytest.mark.slow

WAITS_AFTER_A_FOREST = """
import signal
from umbel.labelling import answering, journal

signal.signal(signal.SIGINT, signal.default_int_handler)
answering.FOREST_ROWS = 16
append = journal.Journal.append

def append_and_wait(self, entries):
    append(self, entries)
    print("waiting", flush=True)
    sys.stdin.read()

journal.Journal.append = append_and_wait
"""
KILLS_A_WORKER_ONCE = """
import os, pathlib, signal
from umbel.labelling import ray

mark = pathlib.Path("killed").absolute()

class Mortal(ray.Worker):
    def __call__(self, batch):
        if batch["item"][0] == 3 and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__call__(batch)

ray.Worker = Mortal
"""


def start(preparation, arguments, **options):
    """Starts the command in a process that first runs the code in `preparation`."""
    code = f"import sys\n{preparation}\nfrom umbel.cli import main\nsys.exit(main())"
    return subprocess.Popen([sys.executable, "-c", code, *arguments], stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.posix
def test_after_ctrl_c_a_kill_and_a_full_disk_the_result_is_that_of_an_unbroken_run(command, folder_of, capsys):
    write_input(rows := texts(300))
    assert main(command("--out whole.csv")) == 0
    arguments = command("--out out.csv")
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        with start(WAITS_AFTER_A_FOREST, arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            assert process.stdout.readline() == "waiting\n"
            assert main(arguments) == 2 and "another run" in capsys.readouterr().err
            process.send_signal(number)
            assert process.wait() == status
    room = Path("out.csv.partial").stat().st_size + 5001
    resource = pytest.importorskip("resource")
    process = start("", arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)))
    assert "cannot write out.csv.partial" in process.communicate()[1] and not Path("out.csv").exists()

    Path("other.json").write_text(json.dumps({"late": QUESTIONS["late"]}))
    for line, part in (
        ("--questions other.json", "questions"),
        (f"--model {folder_of('qwen2')}", "model"),
        ("--probabilities", "columns"),
    ):
        assert main([*arguments, *line.split()]) == 2 and f"whose {part}" in capsys.readouterr().err
    write_input([*rows[:-1], "changed"])
    assert main(arguments) == 2 and "whose input differed" in capsys.readouterr().err
    write_input(rows)
    assert main([*arguments, "--limit", "2"]) == 0 and answered() > 2
    assert main(arguments) == 0 and "going on after" in capsys.readouterr().err
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()
    assert sorted(path.name for path in Path().glob("out*")) == ["out.csv", "out.old-1.csv"]
    assert len(records("out.old-1.csv")) == 2  # the trial


@pytest.mark.posix
def test_on_a_ray_cluster_that_loses_a_worker(command):
    write_input([*texts(200), ""])
    assert main(command("--out whole.csv")) == 3
    # Without this file in its home folder, Ray asks the clouds' metadata addresses where it runs.
    Path("ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | {"HOME": os.getcwd()}
    process = start(KILLS_A_WORKER_ONCE, command("--out out.csv --ray local"), env=environment)
    try:
        assert "1 row(s) could not" in process.communicate()[1]
    finally:
        process.terminate()
    assert Path("killed").exists()
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()
