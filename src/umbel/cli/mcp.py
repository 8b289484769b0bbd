"""`umbel mcp`"""

import argparse
from functools import partial
from typing import Any

from umbel.cli.model_options import add_command, add_store_flags, load_runtime
from umbel.mcp.folders import AllowedFolders
from umbel.support.deferred import Deferred
from umbel.support.extras import needed

NOTES = """It speaks on standard input and output, so an agent's program starts it. In that program's settings:
  {"mcpServers": {"umbel": {"command": "umbel", "args": ["mcp", "--allow", "/path/to/contracts"]}}}"""


def register(commands: Any) -> None:
    parser = add_command(commands, "mcp", run, NOTES)
    parser.add_argument(
        "--allow", action="append", default=[], metavar="DIR", help="let agents ask about its files (repeat freely)"
    )
    add_store_flags(parser)


def run(options: argparse.Namespace) -> int:
    needed("mcp.server.mcpserver", "mcp", "`umbel mcp`")
    from umbel.mcp.tools import serve

    serve(Deferred(partial(load_runtime, options)), AllowedFolders(options.allow))
    return 0
