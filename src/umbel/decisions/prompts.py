"""The prompt of a state and of each question. They are tokenised apart, so no token spans the join."""

from collections.abc import Iterable, Mapping

from umbel.decisions.content import Content, as_text
from umbel.decisions.questions import Choice, Noul, Question
from umbel.decisions.readout import Readout
from umbel.errors import ModelError
from umbel.text.chat import Frame
from umbel.text.tokenizer import Tokenizer
from umbel.tree.ids import Ids, join

OPENING = 'Text:\n"""\n'
CLOSING = '\n"""\n\n'
NO_STATE = "N/A"


class Prompts:
    def __init__(self, tokenizer: Tokenizer, frame: Frame, context: int) -> None:
        self._tokenizer, self._context = tokenizer, context
        self._before = tokenizer.markup(frame.before) + tokenizer.text(OPENING)
        self._after = tokenizer.markup(frame.after)
        self._end = tokenizer.markup(frame.end_of_reply)
        if not self._end:
            raise ModelError("the tokenizer has no token that ends a reply")
        self.blank_stem = self.stem(NO_STATE)

    def text(self, text: str) -> list[int]:
        return self._tokenizer.text(text, self._context)

    def stem(self, state: Content) -> Ids:
        """Ends with the state's last token, so that a state that grows only adds to it."""
        return self.stem_of_ids(self.text(as_text(state)))

    def stem_of_ids(self, ids: Iterable[int]) -> Ids:
        return join(self._before, ids)

    def turn(self, message: str, reply_start: str = "") -> Ids:
        """What follows a stem: the rest of the user's message, and the first words of the reply."""
        return join(self.text(CLOSING + message), self._after, self.text(reply_start))

    def readout(self, question: Question) -> Readout:
        asked = as_text(question.instructions).strip()
        if isinstance(question, Noul):
            return Readout(self.turn(_noul(asked, question.criteria or {})), self.replies("No", "Yes"), False)
        if isinstance(question, Choice):
            names = sorted(question.criteria)  # so the caller's order changes no bit
            lines = [_described(name, question.criteria[name]) for name in names]
        else:
            names = lines = [as_text(level) for level in question.criteria]
        options = "".join("- " + line.replace("\n", "\n  ") + "\n" for line in lines)
        message = f"Question: {asked or 'Which option fits best?'}\nOptions:\n{options}Answer with one option."
        return Readout(self.turn(message, "Answer:"), self.replies(*(f" {name}" for name in names)), True)

    def replies(self, *texts: str) -> list[list[int]]:
        return [self.text(text) + self._end for text in texts]


def _described(name: str, description: Content) -> str:
    text = as_text(description)
    return f"{name}: {text}" if text else name


def _noul(asked: str, sides: Mapping[str, Content]) -> str:
    meanings = (("Yes", as_text(sides.get("true"))), ("No", as_text(sides.get("false"))))
    lines = [f"{side} means: {meaning}" for side, meaning in meanings if meaning]
    return "\n".join([f"Question: {asked or 'Which is the case?'}", *lines, "Answer Yes or No."])
