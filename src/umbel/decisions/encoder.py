"""Turns texts and images into one model's token ids."""

from functools import cached_property

from umbel.errors import ModelError, NoVisionError
from umbel.images.cutting import replayed
from umbel.images.image import Edges, Image
from umbel.models.interface import WholeDecoder
from umbel.models.vision.tower import Tower
from umbel.text.framing import Framing
from umbel.text.messages import Messages, roles_and_contents
from umbel.text.tokenizer import Tokenizer
from umbel.tree.pictures import ImageTile
from umbel.tree.tokens import cell_tokens

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


class ContentEncoder:
    """A model's tokenizer and its way of cutting images. Either may be missing, which shows only when it is needed."""

    def __init__(self, model_name: str, decoder: WholeDecoder, framing: Framing, detail: str) -> None:
        self._model_name = model_name
        self._decoder = decoder
        self._keeps_added_words = framing.keeps_added_words
        self._template = framing.template
        self.tokenizer_json = framing.tokenizer_json
        self.detail = detail

    @property
    def has_tokenizer(self) -> bool:
        return self.tokenizer_json is not None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self.tokenizer_json is None:
            raise ModelError(f"{self._model_name} has no tokenizer.json, so it takes token ids only")
        return Tokenizer(self.tokenizer_json, self._decoder.vocabulary, self._keeps_added_words)

    def message_ids(self, messages: Messages) -> list[int]:
        """The ids of a conversation, up to where the model's reply begins or goes on."""
        roles, contents = roles_and_contents(messages)
        blanks = self._template.conversation(roles)
        return self.tokenizer.filled(blanks.markup, blanks.texts(contents), self._decoder.context)

    def require_vision(self, what: str = "an image") -> Tower:
        """The vision tower. Without one, the error says that there is `what`."""
        if not self._decoder.tower:
            raise NoVisionError(
                f"there is {what}, but images are not supported by {self._model_name}, which reads text only; "
                f"use a vision model such as {VISION_MODEL}"
            )
        return self._decoder.tower

    def image_ids(self, image: Image, region: Edges | None = None) -> list[int]:
        """The ids of an image's cells, between the tokens that frame them. With `region`, only the cells in it."""
        pieces = self.require_vision().cutter.pieces(image, self.detail)
        ids = []
        for piece in replayed(pieces, region) if region else pieces:
            if isinstance(piece, ImageTile):
                ids += cell_tokens(piece)
            elif isinstance(piece, str):
                ids += self.tokenizer.markup(piece)
            else:
                ids.append(piece)
        return ids
