"""A command starts without the code of the others."""

import argparse
import subprocess
import sys
from importlib import import_module

from umbel.cli.commands import COMMANDS

SCRIPT = "import sys; from umbel.cli import main; main(['ask', '--no-such-flag']); print(*sys.modules)"


def test_ask_imports_no_other_command():
    printed = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True).stdout
    assert [name for name, command in COMMANDS.items() if f"umbel.cli.{command.module}" in printed.split()] == ["ask"]


def test_each_module_registers_the_command_that_it_is_listed_under():
    commands = argparse.ArgumentParser().add_subparsers()
    for command in COMMANDS.values():
        import_module(f"umbel.cli.{command.module}").register(commands)
    assert list(commands.choices) == list(COMMANDS)
