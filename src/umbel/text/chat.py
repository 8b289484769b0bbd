"""The markup that a model's chat template puts around messages."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from umbel.errors import InputError, ModelError
from umbel.weights.folder import Folder

# Some templates print today's date, which would change every answer overnight.
FIXED_DATE = datetime(2025, 1, 1)
MESSAGE = "0UMBEL-MESSAGE0"  # these two stand in for the user's text and the model's
REPLY = "0UMBEL-REPLY0"
NUMBERED_MESSAGE = re.compile(r"0UMBEL-MESSAGE-(\d+)-0")  # stands in for one of several
FIRST_MARKER = re.compile(r"\s*(<[^<>]+>|\[[^][]+\])")
# What a template may open in spite of `enable_thinking`, and what such models write when they have nothing to think.
EMPTY_THOUGHTS = {"<think>\n": "\n</think>\n\n", "<think>": "</think>", "<|channel>thought\n": "<channel|>"}


class Frame(NamedTuple):
    """The markup around a user's message, and around the reply to it."""

    before: str
    after: str  # up to the first token of the reply
    end_of_reply: str
    reply_space: str = ""  # that the reply's first word begins with


class Blanks(NamedTuple):
    """A rendered template with the messages' texts left out. `markup` has one more piece than there are blanks."""

    markup: list[str]
    messages: list[int]  # for each blank, the index of the message whose text goes there

    def texts(self, contents: Sequence[str]) -> list[str]:
        """What goes into each blank."""
        return [contents[index] for index in self.messages]


class GenerationTag(Extension):
    """`{% generation %}` marks replies for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    """A model's chat template. It is rendered around placeholders, so a user's text never passes through it.

    What a later folder has, such as an adapter's own template, wins. Without a template, frames are plain text.
    """

    def __init__(self, *folders: Folder) -> None:
        self._tokens: dict[str, str] = {}
        self._source = None
        for folder in folders:
            settings = (
                folder.json("chat_template.json")
                | folder.json("special_tokens_map.json")
                | folder.json("tokenizer_config.json")
            )
            self._tokens |= _named_tokens(settings)
            source = folder.text("chat_template.jinja") or _default_template(settings.get("chat_template"))
            if source:
                self._name = folder.name
                self._source = source

    @property
    def exists(self) -> bool:
        return self._source is not None

    @property
    def start_token(self) -> str | None:
        """The token that stands before a text that has no context: the model's first token, or else its last."""
        return self._tokens.get("bos_token") or self._tokens.get("eos_token")

    def conversation(self, roles: Sequence[str]) -> Blanks:
        """The markup around messages with these roles. It ends inside a reply: the last message, or else a new one."""
        if not self.exists:
            raise InputError("this model has no chat template, so it takes text, not messages")
        try:
            blanks = self._blanks(roles)
        except ModelError as error:  # templates refuse roles that they do not know, or in another order
            raise InputError(f"these messages do not suit the model: {error}") from error
        if left_out := sorted(set(range(len(roles))) - set(blanks.messages)):
            raise InputError(f"the model's chat template leaves out message {left_out[0]} ({roles[left_out[0]]!r})")
        ending = "" if roles[-1] == "assistant" else _without_thought(blanks.markup[-1])
        return blanks._replace(markup=[*blanks.markup[:-1], ending])

    def ranking(self) -> Blanks | None:
        """The markup around a query and a document, if this is a reranker's template, which shows nothing else."""
        if not self.exists:
            return None
        with suppress(ModelError):
            if MESSAGE in self._conversation(reply=None):
                return None
        with suppress(ModelError):
            blanks = self._blanks(["query", "document"])
            if set(blanks.messages) == {0, 1}:
                return blanks
        return None

    def frame(self) -> Frame:
        """The frame in which the template itself shows a reply that comes without thinking."""
        prompt = self.prompt_frame()
        if not self.exists:
            return prompt
        after = prompt.after
        end_of_reply = prompt.end_of_reply
        before_reply, after_reply = self._around_reply()
        if before_reply.startswith(after):  # it may go on to say which kind of reply this is
            after = before_reply
        after = _without_thought(after)
        if marker := FIRST_MARKER.match(after_reply):  # any further markers belong to the next turn
            end_of_reply = marker[0]
        elif after_reply.strip(" "):
            end_of_reply = after_reply
        # Tokenizers join a space to the word after it.
        reply_space = " " if after.endswith(" ") else ""
        return Frame(prompt.before, after.removesuffix(reply_space), end_of_reply, reply_space)

    def prompt_frame(self) -> Frame:
        """The template's prompt just as it is, with `eos_token` as the end of a reply. Older adapters rely on it."""
        if not self.exists:
            before = self._tokens.get("bos_token", "")
            return Frame(before=before, after="\n", end_of_reply="\n")
        rendered = self._conversation(reply=None)
        if rendered.count(MESSAGE) != 1:
            raise ModelError(f"the chat template of {self._name} does not show a user's message exactly once")
        before, after = rendered.split(MESSAGE)
        return Frame(before=before, after=after, end_of_reply=self._tokens.get("eos_token", "\n"))

    def _around_reply(self) -> tuple[str, str]:
        """What stands between a message and its reply, and after that. Both are empty if it shows no replies."""
        try:
            _, _, after_message = self._conversation(REPLY).partition(MESSAGE)
        except ModelError:
            return "", ""
        before_reply, reply, after_reply = after_message.partition(REPLY)
        return (before_reply, after_reply) if reply else ("", "")

    def _conversation(self, reply: str | None) -> str:
        replies = [] if reply is None else [("assistant", reply)]
        return self._render_turns([("user", MESSAGE), *replies], MESSAGE)

    def _blanks(self, roles: Sequence[str]) -> Blanks:
        turns = [(role, f"0UMBEL-MESSAGE-{index}-0") for index, role in enumerate(roles)]
        pieces = NUMBERED_MESSAGE.split(self._render_turns(turns, wanted=turns[-1][1]))
        return Blanks(markup=pieces[::2], messages=[int(index) for index in pieces[1::2]])

    def _render_turns(self, turns: Sequence[tuple[str, str]], wanted: str) -> str:
        """Renders roles with their texts, in whichever form makes the template show the text `wanted`."""
        rendered = self._render([{"role": role, "content": text} for role, text in turns])
        if wanted in rendered:
            return rendered
        # A vision model's template may take nothing but lists of parts.
        return self._render([{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns])

    def _render(self, messages: list[dict[str, Any]]) -> str:
        try:
            return self._compiled.render(
                messages=messages,
                add_generation_prompt=messages[-1]["role"] != "assistant",
                enable_thinking=False,
                tools=None,
                documents=None,
                raise_exception=_raise_exception,
                strftime_now=FIXED_DATE.strftime,
                **self._tokens,
            )
        except (TemplateError, TypeError) as error:
            raise ModelError(f"the chat template cannot be rendered: {error}") from error

    @cached_property
    def _compiled(self) -> Template:
        """It runs in a sandbox, with the helpers that transformers gives to templates."""
        assert self._source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", GenerationTag]
        )
        environment.filters["tojson"] = _tojson
        return environment.from_string(self._source)


def read_end_tokens(folder: Folder) -> set[int]:
    """Returns the ids that end a reply, from the first of the model's configs that names any."""
    config = folder.json("config.json")
    for settings in (folder.json("generation_config.json"), config, config.get("text_config") or {}):
        named = settings.get("eos_token_id")
        if named is not None:
            ids = named if isinstance(named, list) else [named]
            return {token for token in ids if isinstance(token, int)}
    return set()


def _without_thought(markup: str) -> str:
    """Closes a thought that the markup leaves open."""
    return markup + next((closing for opening, closing in EMPTY_THOUGHTS.items() if markup.endswith(opening)), "")


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Returns the text of `bos_token`, `eos_token` and their like, which templates use as variables."""
    return {
        key: value.get("content", "") if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }


def _default_template(setting: Any) -> Any:
    """Picks the template from a `chat_template` setting, which is one template or a list of named ones."""
    if isinstance(setting, list):
        return next((entry["template"] for entry in setting if entry.get("name") == "default"), None)
    return setting


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(value: Any, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})
