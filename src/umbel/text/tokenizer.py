"""A `tokenizer.json`, used in two ways: for markup, which may hold control tokens, and for text, which never does."""

import json
import re
from collections.abc import Sequence
from typing import Any

import tokenizers
from tokenizers.decoders import DecodeStream

from umbel.errors import ContextError, InputError, ModelError

SAMPLE_LETTERS = 1 << 17  # a longer text is measured by its start before it is tokenised whole
SAMPLE_SLACK_TOKENS = 256  # a sample's last word may take more tokens than it does in the whole text
HTML_ELEMENTS = (
    "a|b|bbox|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|s|span|strong|sub|sup"
    "|table|tbody|td|tfoot|th|thead|tr|u|ul"
)
# Added tokens that are plain vocabulary: white space, words, and Gemma's HTML tags. Any other may be a chat model's
# markup, even if it is not flagged special, as <think> is not.
ADDED_WORD = re.compile(rf"[\s▁]+|[^\W_]+|</?({HTML_ELEMENTS})>")


class Tokenizer:
    """A model's tokenizer. `definition` is the text of its tokenizer.json, and `vocabulary` the model's size.

    Without `keeps_added_words`, text is cut as if the tokenizer had no added tokens. Older adapters rely on that.
    """

    def __init__(self, definition: str, vocabulary: int, keeps_added_words: bool = False) -> None:
        self._markup = read_tokenizer(definition)
        self._vocabulary = vocabulary
        self._text = _text_tokenizer(self._markup)
        self._renumbered = _add_words(self._markup, self._text) if keeps_added_words else {}
        self._added_tokens = set(self._markup.get_added_tokens_decoder())
        self._control_tokens = set(control_names(self._markup))
        self.start = _start_tokens(self._markup)  # they go before a raw text

    def markup(self, text: str) -> list[int]:
        """Tokenises a template's own text, in which the name of a control token stands for that token."""
        return self._checked(self._markup.encode(text, add_special_tokens=False).ids)

    def text(self, text: str, limit: int | None = None) -> list[int]:
        """Tokenises a user's text so that it continues a prompt: no start token or leading space is added."""
        if limit is not None:
            self._refuse_if_far_above(text, limit)
        return self._checked(self._text_ids(text))

    def filled(self, markup: Sequence[str], texts: Sequence[str], limit: int | None = None) -> list[int]:
        """Tokenises markup with a user's text between each two of its pieces.

        The markup's plain words are joined to the texts beside them, so the ids are those of the whole string, except
        that a text gives no control token.
        """
        ids: list[int] = []
        plain = ""  # since the last added token
        for piece, text in zip(markup, [*texts, ""], strict=True):
            encoding = self._markup.encode(piece, add_special_tokens=False)
            added = [index for index, token in enumerate(encoding.ids) if token in self._added_tokens]
            if added:
                first, last = added[0], added[-1]
                ids += self.text(plain + piece[: encoding.offsets[first][0]], limit)
                ids += self._checked(encoding.ids[first : last + 1])
                plain = piece[encoding.offsets[last][1] :]
            else:
                plain += piece
            plain += text
        return ids + self.text(plain, limit)

    def token_ends(self, text: str) -> list[int]:
        """For each id that `text()` gives, the offset in the text after the last letter that it has a part in."""
        encoding = self._text.encode_batch([text], add_special_tokens=False)[0]
        ends = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if self._renumbered.get(token, token) in self._control_tokens:  # it is spelled out
                ends += [index + 1 for index in range(start, end) for _ in self._text.encode(text[index]).ids]
            else:
                ends.append(end)
        return ends

    def decode(self, ids: list[int]) -> str:
        return str(self._markup.decode(ids, skip_special_tokens=False))

    def decode_step(self, stream: DecodeStream, token: int) -> str | None:
        """Feeds `token` to `stream`. Returns the new text, or None while there is no whole letter to give."""
        text: str | None = stream.step(self._markup, token)
        return text

    def _refuse_if_far_above(self, text: str, limit: int) -> None:
        """Tries ever longer starts of the text, since tokenising takes a hundred times a text's memory."""
        letters = SAMPLE_LETTERS
        while letters < len(text):
            count = len(self._text_ids(text[:letters]))
            if count > limit + SAMPLE_SLACK_TOKENS:
                raise ContextError(count * len(text) // letters, limit, estimated=True)
            letters *= 2

    def _checked(self, ids: list[int]) -> list[int]:
        if max(ids, default=0) >= self._vocabulary:
            raise ModelError(f"the tokenizer gives id {max(ids)}, but the model has only {self._vocabulary} tokens")
        return ids

    def _text_ids(self, text: str) -> list[int]:
        check_encodable(text)
        encoding = self._text.encode_batch([text], add_special_tokens=False)[0]  # the batch call frees the GIL
        ids: list[int] = encoding.ids
        if self._renumbered:
            ids = [self._renumbered.get(token, token) for token in ids]
        if self._control_tokens.isdisjoint(ids):
            return ids
        # Some vocabularies can also reach a control token by merging, so spell those out letter by letter.
        spelled = []
        for token, (start, end) in zip(ids, encoding.offsets, strict=True):
            if token in self._control_tokens:
                spelled += [part for letter in text[start:end] for part in self._text.encode(letter).ids]
            else:
                spelled.append(token)
        return spelled


def _text_tokenizer(markup: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Returns a tokenizer with the same vocabulary that adds no leading space and knows no added token."""
    # The steps are edited as JSON, in a tokenizer with no vocabulary, whose JSON is small.
    steps = tokenizers.Tokenizer(tokenizers.models.BPE())
    _copy_steps(markup, steps)
    edited = json.loads(steps.to_str(), object_hook=_without_leading_space)
    text = tokenizers.Tokenizer(markup.model)
    _copy_steps(tokenizers.Tokenizer.from_str(json.dumps(edited)), text)
    return text


def _add_words(markup: tokenizers.Tokenizer, text: tokenizers.Tokenizer) -> dict[int, int]:
    """Gives `text` the added tokens that are plain vocabulary. Returns the true id for each that it numbers anew."""
    added = markup.get_added_tokens_decoder()
    words = {token: word for token, word in added.items() if not word.special and ADDED_WORD.fullmatch(word.content)}
    text.add_tokens(list(words.values()))
    true_ids = {text.token_to_id(word.content): token for token, word in words.items()}
    return {new: token for new, token in true_ids.items() if new is not None and new != token}


def _copy_steps(source: tokenizers.Tokenizer, target: tokenizers.Tokenizer) -> None:
    """Copies the steps that come before the vocabulary."""
    if source.normalizer is not None:
        target.normalizer = source.normalizer
    if source.pre_tokenizer is not None:
        target.pre_tokenizer = source.pre_tokenizer


def _without_leading_space(step: dict[str, Any]) -> dict[str, Any]:
    """Turns off each way in which a step puts a space before its input."""
    if step.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    turned_off = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: turned_off.get(key, value) for key, value in step.items()}


def read_tokenizer(definition: str) -> tokenizers.Tokenizer:
    """Takes the text of a tokenizer.json. The tokenizer neither cuts nor pads, whatever that says."""
    try:
        tokenizer = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises no narrower type
        raise ModelError(f"tokenizer.json cannot be read: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def check_encodable(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text holds a lone surrogate, U+{ord(text[error.start]):X}") from error


def control_names(tokenizer: tokenizers.Tokenizer) -> dict[int, str]:
    """Returns the special tokens' names by their ids, except the one for an unknown letter, which text may give."""
    added = tokenizer.get_added_tokens_decoder()
    special = {token: entry.content for token, entry in added.items() if entry.special}
    return {token: name for token, name in special.items() if "unk" not in name.lower()}


def _start_tokens(markup: tokenizers.Tokenizer) -> list[int]:
    """Returns the special tokens that the tokenizer puts before a text."""
    sample = markup.encode("a")
    first_plain = [*sample.special_tokens_mask, 0].index(0)
    return list(sample.ids[:first_plain])
