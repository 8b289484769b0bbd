"""What a model's and an adapter's files say about turning a message into tokens."""

from typing import NamedTuple

from umbel.text.chat import Blanks, ChatTemplate, Frame
from umbel.weights.folder import Folder

TOKENIZER = "tokenizer.json"
PLAIN_FRAME = Frame(before="", after="\n", end_of_reply="\n")


class Framing(NamedTuple):
    """A frame, and the tokenizer that goes with it."""

    frame: Frame
    tokenizer_json: str | None
    keeps_added_words: bool  # see `Tokenizer`
    template: ChatTemplate
    ranking: Blanks | None = None  # a reranker's prompt; such a model does nothing else

    def fingerprint_parts(self) -> list[str]:
        """Stored label jobs record these, so a frame without a space has only the first four."""
        before, after, end_of_reply, reply_space = self.frame
        parts = [before, after, end_of_reply, self.tokenizer_json or ""]
        if self.ranking:
            parts += self.ranking.markup
        return [*parts, reply_space] if reply_space else parts


def read_framing(base: Folder, adapter: Folder | None = None) -> Framing:
    """An adapter's own template and tokenizer win over the base model's."""
    template = ChatTemplate(base, adapter) if adapter else ChatTemplate(base)
    has_tokenizer = adapter if adapter and adapter.has(TOKENIZER) else base
    ranking = template.ranking()
    frame = PLAIN_FRAME if ranking else template.frame()
    tokenizer_json = has_tokenizer.text(TOKENIZER)
    return Framing(frame, tokenizer_json, keeps_added_words=True, template=template, ranking=ranking)


def read_first_framing(base: Folder) -> Framing:
    """The framing of Umbel 0.2.0, which the adapters that it trained rely on."""
    template = ChatTemplate(base)
    return Framing(template.prompt_frame(), base.text(TOKENIZER), keeps_added_words=False, template=template)
