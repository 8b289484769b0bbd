"""A conversation as users write it: a list of messages, each with a role and its content."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

from umbel.errors import InputError

Messages: TypeAlias = Sequence[Mapping[str, str]]

ROLE = re.compile(r"[A-Za-z_]+")  # a role is written into the markup, so it must not hold any


def are_messages(value: object) -> TypeGuard[Messages]:
    """Whether it is meant as a conversation. `roles_and_contents` checks the rest."""
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def roles_and_contents(messages: Sequence[Any]) -> tuple[list[str], list[str]]:
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or set(message) != {"role", "content"}:
            raise InputError(f'message {index} must have the keys "role" and "content", and no others')
        if not (isinstance(message["role"], str) and ROLE.fullmatch(message["role"])):
            raise InputError(f"the role of message {index} must be one word, such as system, user or assistant")
        if not isinstance(message["content"], str):
            raise InputError(f"the content of message {index} must be text, not {type(message['content']).__name__}")
    return [message["role"] for message in messages], [message["content"] for message in messages]
