"""Turns generated tokens into text as they come."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from umbel.text.tokenizer import Tokenizer
from umbel.tree.ids import Ids
from umbel.tree.tokens import is_image

CONTEXT_TOKENS = 4  # some tokenizers decode a token differently at the start of a text
BROKEN_LETTER = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """The text of one sample. It holds back an incomplete letter, and text that may be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Ids, stops: Sequence[str]) -> None:
        last = prompt[-CONTEXT_TOKENS:]
        context = last[~is_image(last)].tolist()
        if tokenizer.decode(context).endswith(BROKEN_LETTER):
            context = []  # the stream would repeat the prompt's text
        self._tokenizer = tokenizer
        self._stops = stops
        self._stream = DecodeStream(context, skip_special_tokens=False)
        self._undecoded: list[int] = []  # tokens for which the stream has given no text yet
        self._held = ""
        self.stopped = False

    def add(self, tokens: list[int], last: bool) -> str:
        """Returns the text that `tokens` settle. With `last`, nothing is held back."""
        text = self._held + "".join(self._decode(token) for token in tokens)
        if last:
            text += self._restart()
        stop_start = self._stop_start(text)
        if stop_start is not None:
            self.stopped = True
            return text[:stop_start]
        settled = len(text) if last else self._possible_stop_start(text)
        self._held = text[settled:]
        return text[:settled]

    def _decode(self, token: int) -> str:
        self._undecoded.append(token)
        try:
            text = self._tokenizer.decode_step(self._stream, token)
        except Exception:  # the library's only type; a stray byte has changed text that the stream gave before
            return self._restart()
        if text is None:
            return ""
        self._undecoded = []
        return text

    def _restart(self) -> str:
        """Returns the text of the undecoded tokens as it stands, and starts a new stream after them."""
        tokens = self._undecoded
        self._undecoded = []
        self._stream = DecodeStream(tokens, skip_special_tokens=False)
        return self._tokenizer.decode(tokens)

    def _stop_start(self, text: str) -> int | None:
        """Finds the stop string that is complete first, so that how the text was cut into tokens plays no part."""
        spans = [(text.index(stop) + len(stop), text.index(stop)) for stop in self._stops if stop in text]
        if not spans:
            return None
        _, start = min(spans)
        return start

    def _possible_stop_start(self, text: str) -> int:
        """Finds where the longest ending starts that could grow into a stop string, or else the text's end."""
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
