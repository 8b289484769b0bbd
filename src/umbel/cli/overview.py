"""The commands, in the groups in which `umbel --help` lists them."""

from typing import NamedTuple


class Command(NamedTuple):
    module: str  # of this package, which registers it
    summary: str


GROUPS = {
    "get answers": {
        "ask": Command("ask", "answer questions about a text, a file or images"),
        "label": Command("label", "answer questions about every row of a table, or every file in a folder"),
    },
    "make them better": {
        "train": Command("train", "learn from rows with labels or without, and write an adapter"),
        "eval": Command("evaluate", "measure a model or an adapter on labelled rows"),
        "certify": Command("certify", "find the answers that are right at a stated rate"),
    },
    "answer other programs": {
        "serve": Command("serve", "serve the System One API, ranking and a playground"),
        "mcp": Command("mcp", "be a tool for agents, over the Model Context Protocol"),
    },
    "study a model": {
        "generate": Command("generate", "continue one or more prompts"),
        "verify": Command("verify", "check the same-bits promise, and agreement with transformers"),
        "bench": Command("bench", "time the standard workloads, beside the peers that are installed"),
    },
}
COMMANDS = {name: command for group in GROUPS.values() for name, command in group.items()}


def overview() -> str:
    paragraphs = [
        "\n".join([f"{title}:", *(f"  {name:<10}{command.summary}" for name, command in group.items())])
        for title, group in GROUPS.items()
    ]
    return "\n\n".join([*paragraphs, "`umbel COMMAND --help` gives a command's flags, with examples."])
