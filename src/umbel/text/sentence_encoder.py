"""A *sentence encoder* turns a text into one row of unit length, so that texts with a like meaning lie close."""

import json
import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
import xxhash

from umbel.errors import ContextError, ModelError
from umbel.models.bert import Bert
from umbel.ops.interface import Floats, Ops
from umbel.support.batching import batches
from umbel.text.sentence_layout import SentenceLayout, read_layout
from umbel.text.tokenizer import check_encodable, control_names, read_tokenizer
from umbel.tree.ids import Ids, join
from umbel.weights.checkpoint import Checkpoint
from umbel.weights.config import Config
from umbel.weights.folder import Folder
from umbel.weights.patch import WeightPatch
from umbel.weights.rehearsal import stand_in_weights
from umbel.weights.scope import Weights

Pieces: TypeAlias = Sequence[Ids]  # one text, in parts that each fit the network and have its framing tokens

BLOCK_LETTERS = 1 << 16  # tokenised at a time, since tokenising takes a hundred times a text's memory
NORM_EPSILON = 1e-24


class EncoderReference(NamedTuple):
    """What an adapter stores to find its encoder again, and to know that it is the same."""

    name: str
    revision: str | None
    digest: str  # of its weights, tokenizer and layout


class SentenceTokenizer:
    """Cuts a text into pieces of about equal length. The name of a control token in it stays text."""

    def __init__(self, definition: str, layout: SentenceLayout, network: Bert) -> None:
        self._tokenizer = read_tokenizer(definition)
        self._tokenizer.encode_special_tokens = True
        if self._tokenizer.get_vocab_size() > network.vocabulary:
            raise ModelError(f"the tokenizer has more than the encoder's {network.vocabulary} tokens")
        self._control_names = control_names(self._tokenizer)
        self._lower_case = layout.lower_case
        frame = self._tokenizer.encode("").ids
        if len(frame) != 2:
            raise ModelError("a sentence encoder's tokenizer must put one token before a text and one after it")
        self._before = join(frame[:1], self._ids(layout.prefix.strip()))
        self._after = join(frame[1:])
        self._piece_tokens = min(layout.max_tokens or network.context, network.context) - len(self._before) - 1
        if self._piece_tokens < 1:
            raise ModelError("the encoder's max_seq_length leaves no room for a text")

    def pieces(self, text: str, limit: float = math.inf) -> Pieces:
        """Refuses a text of more than `limit` tokens, before all of a far longer one is tokenised."""
        text = text.strip()
        ids: list[int] = []
        start = 0
        while start < len(text):
            end = _block_end(text, start)
            ids += self._ids(text[start:end])
            if len(ids) > limit:
                raise ContextError(len(ids) * len(text) // end, int(limit), estimated=end < len(text))
            start = end
        count = max(1, math.ceil(len(ids) / self._piece_tokens))
        edges = [len(ids) * number // count for number in range(count + 1)]
        return [join(self._before, ids[first:end], self._after) for first, end in pairwise(edges)]

    def _ids(self, text: str) -> list[int]:
        check_encodable(text)
        ids = self._plain_ids(text.lower() if self._lower_case else text)
        if self._control_names.keys().isdisjoint(ids):
            return ids
        # Some vocabularies also hold the control tokens as words, so spell those out letter by letter.
        spelled = []
        for token in ids:
            spelled += (
                self._plain_ids(" ".join(self._control_names[token])) if token in self._control_names else [token]
            )
        return spelled

    def _plain_ids(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids  # frees the GIL
        return ids


def _block_end(text: str, start: int) -> int:
    """Where the block that begins at `start` ends: before a space, if it has one, so that no word is parted."""
    end = start + BLOCK_LETTERS
    if end >= len(text):
        return len(text)
    space = text.rfind(" ", start + 1, end)
    return space if space > 0 else end


class SentenceEncoder:
    """A loaded sentence encoder. A text's row has the same bits alone, among any others, and on any thread count."""

    def __init__(self, reference: EncoderReference, tokenizer: SentenceTokenizer, network: Bert) -> None:
        self.reference = reference
        self.tokenizer = tokenizer
        self.ops = network.ops
        self.width = network.width
        self._network = network

    def rows(self, texts: Iterable[str]) -> Floats:
        """Each text's row: [texts, width]."""
        return self.rows_of_pieces([self.tokenizer.pieces(text) for text in texts])

    def rows_of_pieces(self, texts: Sequence[Pieces]) -> Floats:
        """As `rows`, for texts that are tokenised already. A long text's row is the mean direction of its pieces'."""
        if not texts:
            return np.empty((0, self.width), np.float32)
        ops = self.ops
        pieces = [piece for text in texts for piece in text]
        passes = batches(pieces, map(len, pieces), len(pieces), ops.rows_per_pass)
        with ops.inference():
            piece_rows = self._unit(np.concatenate([self._network(batch) for batch in passes]))
            spans = list(pairwise(accumulate(map(len, texts), initial=0)))
            rows = piece_rows[[first for first, _ in spans]]
            for index, (first, end) in enumerate(spans):
                if end - first > 1:
                    rows[index] = self._unit(piece_rows[first:end].cumsum(axis=0)[-1:])  # a running sum has one order
        return rows

    def _unit(self, rows: Floats) -> Floats:
        unit: Floats = self.ops.l2_norm(rows, self.width, NORM_EPSILON, length=1)
        return unit


def load_sentence_encoder(folder: Folder, ops: Ops) -> SentenceEncoder:
    """Loads an encoder in the layout of sentence-transformers. `ops` must be the native back end."""
    layout = read_layout(folder)
    config = Config(folder.json("config.json", required=True))
    definition = folder.text("tokenizer.json")
    if definition is None:
        raise ModelError(f"{folder.name} has no tokenizer.json")
    if folder.awaits_weights():  # so that a setting which is refused costs no download
        Bert(config, stand_in_weights(), layout.pooling)
    checkpoint = Checkpoint(folder.weight_files())
    network = Bert(config, Weights(checkpoint, WeightPatch(), ops), layout.pooling)
    # Adapters store this digest, so its recipe must not change.
    identity = json.dumps([checkpoint.finish(), config.values, definition, list(layout)], sort_keys=True)
    reference = EncoderReference(*folder.origin, xxhash.xxh3_128_hexdigest(identity.encode()))
    return SentenceEncoder(reference, SentenceTokenizer(definition, layout, network), network)
