"""A `tokenizer.json`, in two moods: markup, which may hold control tokens, and text, which never does."""

import json
from typing import Any

import tokenizers

from umbel.errors import ContextError, InputError, ModelError

SAMPLE_LETTERS = 1 << 17


class Tokenizer:
    def __init__(self, definition: str, vocabulary: int) -> None:
        try:
            self._markup = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises no narrower type
            raise ModelError(f"tokenizer.json cannot be read: {error}") from error
        self._vocabulary = vocabulary
        self._markup.no_truncation()
        self._markup.no_padding()
        # Chat models also mark up with added tokens that are not flagged special (<think>), so text gets none.
        self._text = tokenizers.Tokenizer(self._markup.model)
        pipeline = tokenizers.Tokenizer(tokenizers.models.BPE())
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(self._markup, step) is not None:
                setattr(pipeline, step, getattr(self._markup, step))
        pipeline = tokenizers.Tokenizer.from_str(json.dumps(json.loads(pipeline.to_str(), object_hook=_mid_sentence)))
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(pipeline, step) is not None:
                setattr(self._text, step, getattr(pipeline, step))
        sample = self._markup.encode("a")
        self.start: list[int] = sample.ids[: [*sample.special_tokens_mask, 0].index(0)]  # put before a raw text
        added = self._markup.get_added_tokens_decoder()
        self._control = {
            token for token, entry in added.items() if entry.special and "unk" not in entry.content.lower()
        }

    def markup(self, text: str) -> list[int]:
        return self._known(self._markup.encode(text, add_special_tokens=False).ids)

    def text(self, text: str, limit: int | None = None) -> list[int]:
        """Ids that continue a prompt: no start token or leading space is added.

        Tokenising takes a hundred times the text's memory, so a text far above `limit` tokens is refused early.
        """
        letters = SAMPLE_LETTERS
        while limit is not None and letters < len(text):
            if (count := len(self._text_ids(text[:letters]))) > limit + 256:
                raise ContextError(count * len(text) // letters, limit, estimated=True)
            letters *= 2
        return self._known(self._text_ids(text))

    def _known(self, ids: list[int]) -> list[int]:
        if max(ids, default=0) >= self._vocabulary:
            raise ModelError(f"the tokenizer gives id {max(ids)}, but the model has only {self._vocabulary} tokens")
        return ids

    def _text_ids(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text holds a lone surrogate, U+{ord(text[error.start]):X}") from error
        encoding = self._text.encode_batch([text], add_special_tokens=False)[0]  # the batch call frees the GIL
        ids: list[int] = encoding.ids
        if self._control.isdisjoint(ids):
            return ids
        # Some vocabularies can also reach a control token by merging, so spell those out.
        spelled = []
        for token, (start, end) in zip(ids, encoding.offsets, strict=True):
            if token in self._control:
                spelled += [part for letter in text[start:end] for part in self._text.encode(letter).ids]
            else:
                spelled.append(token)
        return spelled

    def decode(self, ids: list[int]) -> str:
        return str(self._markup.decode(ids, skip_special_tokens=False))


def _mid_sentence(step: dict[str, Any]) -> dict[str, Any]:
    """Turns off each way in which a pipeline puts a space before its input."""
    if step.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    off = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: off.get(key, value) for key, value in step.items()}
