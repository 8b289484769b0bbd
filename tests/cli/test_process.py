"""`umbel` as a process: a full stdout, and Ctrl-C at chosen moments."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import umbel
from umbel.cli import main

ASK = ["ask", "--state", "late", "--noul", "Late?"]
needs_dev_full = pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no /dev/full")

LAUNCHERS = {
    "script": "from umbel.cli import main; sys.exit(main())",
    "module": "import runpy; runpy.run_module('umbel', run_name='__main__')",
}
PRELUDE = """
import atexit, signal, sys

signal.signal(signal.SIGINT, signal.default_int_handler)  # the tests may have been started with it ignored

def press_ctrl_c(*_):
    signal.raise_signal(signal.SIGINT)

def on_event(wanted, name_end, action):
    def hook(event, arguments):
        if event == wanted and str(arguments[0]).endswith(name_end):
            action()
    sys.addaudithook(hook)

class Finalised:
    __del__ = press_ctrl_c
"""
MOMENTS = {
    "the first slow import": "on_event('import', 'numpy', press_ctrl_c)",
    "the command": "on_event('open', 'config.json', press_ctrl_c)",
    "a finaliser": "on_event('open', 'config.json', Finalised)",
    "the exit": "atexit.register(press_ctrl_c)",
}


def run_python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


@pytest.mark.linux
@needs_dev_full
@pytest.mark.parametrize("buffering", [1, -1], ids=["line by line", "at the end"])
@pytest.mark.parametrize(
    "arguments",
    [["--help"], ["--version"], ["ask", "--help"], ASK, [*ASK, "--json"], ["generate", "a", "--max-tokens", "2"]],
    ids=" ".join,
)
def test_a_full_stdout_gives_one_line(arguments, buffering, folder, capsys, monkeypatch):
    with open("/dev/full", "w", buffering) as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        status = main([*arguments, "--model", str(folder)])
    assert (status, capsys.readouterr().err) == (1, "umbel: cannot write the output: No space left on device\n")


@pytest.mark.linux
@needs_dev_full
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_python_adds_nothing_about_a_full_stdout_at_exit(unbuffered):
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "umbel", "--help"]
        result = subprocess.run(command, env=environment, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (1, "umbel: cannot write the output: No space left on device\n")


@pytest.mark.posix
@pytest.mark.parametrize(
    ("launcher", "moment"), [("module", "the first slow import"), *(("script", moment) for moment in MOMENTS)]
)
def test_ctrl_c_exits_quietly(launcher, moment, folder):
    result = run_python("\n".join([PRELUDE, MOMENTS[moment], LAUNCHERS[launcher]]), *ASK, "--model", folder)
    assert (result.returncode, result.stderr) == (130, "")


def test_ctrl_c_that_an_import_wraps_is_still_ctrl_c(folder, monkeypatch, capsys):
    def interrupted_import(*_):
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt as interrupt:
            raise ImportError("initialization failed") from interrupt

    monkeypatch.setattr("umbel.runtime.loader.open_ops", interrupted_import)
    assert (main([*ASK, "--model", str(folder)]), capsys.readouterr().err) == (130, "")


def test_nothing_slow_is_imported_before_ctrl_c_is_handled():
    code = "import sys; before = set(sys.modules); import umbel.cli; print(*set(sys.modules) - before)"
    imported = run_python(code).stdout.split()
    beyond_python = {name for name in imported if name.partition(".")[0] not in sys.stdlib_module_names}
    assert beyond_python == {"umbel", "umbel.cli", "umbel.support", "umbel.support.version"}


@pytest.mark.parametrize("first_use", ["import umbel; print(*dir(umbel))", "from umbel import *; print(*dir())"])
def test_the_public_names_are_there_on_first_use(first_use):
    assert set(run_python(first_use).stdout.split()) >= {"load", "Model", *umbel.__all__}
