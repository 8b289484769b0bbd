"""The prompt of a state and of each question. They are tokenised apart, so no token spans the join."""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from cachetools import LRUCache

from umbel.decisions.content import Content, render
from umbel.decisions.encoder import ContentEncoder
from umbel.decisions.kinds import kind_of
from umbel.decisions.kinds.base import CHOOSE_ONE, Question, Wording, heading
from umbel.decisions.prompt_options import QUESTION_FIRST, STATE_FIRST
from umbel.decisions.reply_trie import ReplyTrie
from umbel.decisions.rich_text import RichText
from umbel.decisions.style import PLAIN, REPLY_START, Style
from umbel.errors import ContextError, ModelError
from umbel.support.locks import leaf_lock
from umbel.text.chat import Frame
from umbel.tree.ids import NO_IDS, Ids, join
from umbel.tree.tokens import with_pool_counts

OPENING = 'Text:\n"""\n'
CLOSING = '\n"""\n\n'
NO_STATE = "N/A"
MAX_REMEMBERED = 256  # prompts of questions: a table asks the same of every row
MAX_REMEMBERED_CHARACTERS = 1 << 14  # of one of them


class ReplyPrompt(NamedTuple):
    """A question that the model answers in words."""

    preamble: Ids  # with the question first, all that comes before the state
    ids: Ids  # all that follows the state, up to the reply
    replies: ReplyTrie
    has_prior: bool
    digest: bytes  # of all the tokens above


class PointingPrompt(NamedTuple):
    """A question whose last token decides among the tokens that close its options.

    A question about a place has no options of its own: each of its corners points into the state's image.
    """

    ids: Ids  # all that follows the state
    reads: list[int]  # indexes in `ids`: of each option in the order of `option_keys`, then the decision; or of corners


class Prompts:
    """Umbel's own prompt format. Adapters rely on these very tokens, so a change needs a new `PROMPT_FORMAT`."""

    def __init__(self, encoder: ContentEncoder, frame: Frame, max_tokens: int, layout: str = STATE_FIRST) -> None:
        """A text that is far longer than `max_tokens` is refused before all of it is tokenised."""
        self._encoder = encoder
        self._tokenizer = encoder.tokenizer
        self._max_tokens = max_tokens
        self.question_first = layout == QUESTION_FIRST
        self._before_message = self._tokenizer.markup(frame.before)
        self._after_message = self._tokenizer.markup(frame.after)
        self._end_of_reply = self._tokenizer.markup(frame.end_of_reply)
        self._reply_space = frame.reply_space
        if not self._end_of_reply:
            raise ModelError("the tokenizer has no token that ends a reply")
        self.opening = join(self._before_message, self._tokenizer.text(OPENING))  # all that comes before a state
        self._remembered: LRUCache[Wording, ReplyPrompt] = LRUCache(MAX_REMEMBERED)
        self._lock = leaf_lock()

    def render(self, content: object) -> RichText:
        """A state as the model reads it."""
        return render(content, self._max_tokens)

    def words(self, text: str) -> list[int]:
        """The ids of plain text."""
        return self._tokenizer.text(text, self._max_tokens)

    def encode(self, *pieces: str | RichText) -> list[int]:
        """The ids of the pieces, which are tokenised as one text."""
        parts = RichText.of(*pieces).parts
        ids: list[int] = []
        for part in parts:
            ids += self.words(part) if isinstance(part, str) else self._encoder.image_ids(part)
            if len(parts) > 1 and len(ids) > 2 * self._max_tokens:  # a short text can name an image very many times
                raise ContextError(len(ids), self._max_tokens, estimated=True)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids))

    def stem(self, state: Content) -> Ids:
        """The opening and the state. It ends with the state's last token, so a state that grows only adds to it."""
        return self.stem_of_ids(self.encode(self.render(state)))

    def stem_of_ids(self, state_ids: Iterable[int]) -> Ids:
        return join(self.opening, state_ids)

    def state_of(self, stem: Ids) -> Ids:
        """The state's own tokens in a stem."""
        return stem[len(self.opening) :]

    def turn(self, message: str | RichText, reply_start: str = "") -> Ids:
        """What follows a stem: the rest of the user's message, and the first words of the reply."""
        return join(self.encode(CLOSING, message), self._after_message, self._first_words(reply_start))

    def _first_words(self, text: str) -> list[int]:
        """The ids with which a reply begins."""
        return self.words(self._reply_space + text) if text else []

    def replies(self, texts: Iterable[str]) -> list[list[int]]:
        """The ids of each text as a whole reply."""
        return [self.words(text) + self._end_of_reply for text in texts]

    def for_reply(self, question: Question, style: Style = PLAIN) -> ReplyPrompt:
        wording = kind_of(question).wording(question, style)
        with self._lock:
            prompt = self._remembered.get(wording)
        prompt = prompt or self._reply_prompt(wording)
        if not wording.message.images and len(wording.message) <= MAX_REMEMBERED_CHARACTERS:
            with self._lock:
                self._remembered[wording] = prompt
        return prompt

    def _reply_prompt(self, wording: Wording) -> ReplyPrompt:
        if self.question_first:
            preamble = join(self._before_message, self.encode(wording.message, "\n", OPENING))
            ids = self.turn(wording.instruction, wording.reply_start)
        else:
            preamble = NO_IDS
            ids = self.turn(RichText.of(wording.message, wording.instruction), wording.reply_start)
        space = "" if wording.reply_start else self._reply_space
        replies = self.replies(space + reply for reply in wording.replies)
        trie = ReplyTrie(replies)
        digest = hashlib.sha256(preamble.tobytes() + b"|" + ids.tobytes() + repr(replies).encode()).digest()
        return ReplyPrompt(preamble, ids, trie, wording.has_prior and bool(trie.forks), digest)

    def for_pointing(self, question: Question) -> PointingPrompt:
        kind = kind_of(question)
        if kind.points_into_image:
            return self._corner_prompt(question)
        head = self.encode(CLOSING, heading(question))
        # Each line break is tokenised by itself, so that every option closes with the same token.
        lines = [self.encode(line) + self.words("\n") for line in kind.option_lines(question)]
        ids = join(head, *lines, self.words(CHOOSE_ONE), self._after_message, self._first_words(REPLY_START))
        return PointingPrompt(ids, [*last_indexes(len(head), lines), len(ids) - 1])

    def _corner_prompt(self, question: Question) -> PointingPrompt:
        wanted = render(question.instructions).strip() or "the main object"
        first_corner = self.turn(RichText.of("Find: ", wanted), "Top left:")
        ids = join(first_corner, self.words(" Bottom right:"))
        return PointingPrompt(ids, [len(first_corner) - 1, len(ids) - 1])

    def for_pooling(self, question: Question) -> Ids:
        """What follows the state for a head that pools the question's own rows."""
        return join(with_pool_counts(self.words(CLOSING + kind_of(question).text_for_heads(question))))


def last_indexes(start: int, runs: Sequence[Sequence[int]]) -> list[int]:
    """The index of each run's last token, if the runs follow one another from index `start`."""
    return [start + end - 1 for end in accumulate(map(len, runs))]
