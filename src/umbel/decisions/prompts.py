"""The prompt of a state and of each question. They are tokenised apart, so no token spans the join."""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

from umbel.decisions.content import Content, as_text
from umbel.decisions.questions import Choice, Noul, Question
from umbel.decisions.readout import Readout
from umbel.engine.engine import Branch
from umbel.errors import ModelError
from umbel.text.chat import Frame
from umbel.text.tokenizer import Tokenizer
from umbel.tree.ids import Ids, join

OPENING = 'Text:\n"""\n'
CLOSING = '\n"""\n\n'
NO_STATE = "N/A"


class Pointed(NamedTuple):
    """A question whose last token decides among the tokens that close its options."""

    prompt: Ids
    ends: list[int]  # in the prompt, in the order of `option_keys`

    def branches(self) -> list[Branch]:
        return [Branch(self.prompt[: end + 1]) for end in self.ends] + [Branch(self.prompt)]

    def positions(self, stem: Ids) -> Ids:
        return join([len(stem) + end for end in (*self.ends, len(self.prompt) - 1)])


class Prompts:
    """Trained adapters rely on these very tokens, so a change here needs a new adapter format."""

    render = staticmethod(as_text)

    def __init__(self, tokenizer: Tokenizer, frame: Frame, context: int) -> None:
        self._tokenizer, self._context = tokenizer, context
        self.opening = join(tokenizer.markup(frame.before), tokenizer.text(OPENING))
        self._after = tokenizer.markup(frame.after)
        self._end = tokenizer.markup(frame.end_of_reply)
        if not self._end:
            raise ModelError("the tokenizer has no token that ends a reply")

    def text(self, text: str) -> list[int]:
        return self._tokenizer.text(text, self._context)

    def stem(self, state: Content) -> Ids:
        """Ends with the state's last token, so that a state that grows only adds to it."""
        return self.stem_of_ids(self.text(self.render(state)))

    def stem_of_ids(self, ids: Iterable[int]) -> Ids:
        return join(self.opening, ids)

    def turn(self, message: str, reply_start: str = "") -> Ids:
        """What follows a stem: the rest of the user's message, and the first words of the reply."""
        return join(self.text(CLOSING + message), self._after, self.text(reply_start))

    def readout(self, question: Question) -> Readout:
        asked = as_text(question.instructions).strip()
        if isinstance(question, Noul):
            return Readout(self.turn(_noul(asked, question.criteria or {})), self.replies("No", "Yes"), False)
        names = sorted(question.criteria) if isinstance(question, Choice) else map(as_text, question.criteria)
        message = f"{_heading(asked)}{''.join(_option_lines(question))}Answer with one option."
        return Readout(self.turn(message, "Answer:"), self.replies(*(f" {name}" for name in names)), True)

    def pointed(self, question: Question) -> Pointed:
        heading = self.text(CLOSING + _heading(as_text(question.instructions).strip()))
        lines = [self.text(line[:-1]) + self.text("\n") for line in _option_lines(question)]
        prompt = join(heading, *lines, self.text("Answer with one option."), self._after, self.text("Answer:"))
        return Pointed(prompt, list(accumulate(map(len, lines), initial=len(heading) - 1))[1:])

    def replies(self, *texts: str) -> list[list[int]]:
        return [self.text(text) + self._end for text in texts]


def _heading(asked: str) -> str:
    return f"Question: {asked or 'Which option fits best?'}\nOptions:\n"


def _option_lines(question: Question) -> list[str]:
    if isinstance(question, Noul):
        sides = question.criteria or {}
        lines = [_described("No", sides.get("false")), _described("Yes", sides.get("true"))]
    elif isinstance(question, Choice):
        lines = [_described(name, question.criteria[name]) for name in sorted(question.criteria)]
    else:
        lines = [as_text(level) for level in question.criteria]
    return ["- " + line.replace("\n", "\n  ") + "\n" for line in lines]


def _described(name: str, description: Content) -> str:
    text = as_text(description)
    return f"{name}: {text}" if text else name


def _noul(asked: str, sides: Mapping[str, Content]) -> str:
    meanings = (("Yes", as_text(sides.get("true"))), ("No", as_text(sides.get("false"))))
    lines = [f"{side} means: {meaning}" for side, meaning in meanings if meaning]
    return "\n".join([f"Question: {asked or 'Which is the case?'}", *lines, "Answer Yes or No."])
