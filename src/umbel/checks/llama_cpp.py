"""llama.cpp as a peer, on the same weights written as GGUF. Needs the `llama-cpp` extra."""

import tempfile
import weakref
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from umbel.errors import UmbelError
from umbel.models.layers.attention import head_dim_of
from umbel.models.layers.rope import read_rope, rope_settings, rope_type
from umbel.ops.interface import Floats
from umbel.weights.checkpoint import Checkpoint
from umbel.weights.config import Config
from umbel.weights.folder import Folder

FORMATS = {"fp32": "F32", "bf16": "BF16", "int8": "Q8_0"}  # its nearest to each of Umbel's precisions
CACHE_PAGE = 256  # the size of its cache is a multiple of this many tokens
QUANTISATION_BLOCK = 32  # a matrix whose rows are no multiple of this stays F32
PREFIX_SEQUENCE = 0  # branches are the sequences from 1


def obstacle(folder: Folder) -> str | None:
    """Says why llama.cpp cannot be timed on this model. None if it can."""
    if not (find_spec("llama_cpp") and find_spec("gguf")):
        return "needs the 'llama-cpp' extra"
    config = Config(folder.json("config.json"))
    if config.values.get("model_type") != "llama" or rope_type(rope_settings(config)) != "default":
        return "is for Llama models with plain RoPE only"
    return None


def write_gguf(folder: Folder, precision: str, path: Path) -> None:
    """Writes a Llama checkpoint as a GGUF file without a tokenizer."""
    import gguf

    config = Config(folder.json("config.json"))
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    _add_settings(writer, config)

    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.size("num_hidden_layers"))
    checkpoint = Checkpoint(folder.weight_files())
    for name in checkpoint.unread():
        gguf_name = gguf_names.get_name(name, (".weight", ".bias"))
        if not gguf_name:
            continue
        tensor = checkpoint.take(name, checkpoint.shape(name) or ()).astype(np.float32)
        if ".q_proj." in name or ".k_proj." in name:
            tensor = _interleave_halves(tensor, head_dim_of(config))
        can_quantise = tensor.ndim == 2 and tensor.shape[1] % QUANTISATION_BLOCK == 0
        number_format = gguf.GGMLQuantizationType[FORMATS[precision] if can_quantise else "F32"]
        writer.add_tensor(gguf_name, gguf.quantize(tensor, number_format), raw_dtype=number_format)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_settings(writer: Any, config: Config) -> None:
    heads = config.size("num_attention_heads")
    head_dim = head_dim_of(config)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.size("vocab_size"))
    writer.add_block_count(config.size("num_hidden_layers"))
    writer.add_context_length(config.size("max_position_embeddings"))
    writer.add_embedding_length(config.size("hidden_size"))
    writer.add_feed_forward_length(config.size("intermediate_size"))
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.size("num_key_value_heads", heads))
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    # The second frequency is base ** (-2 / head_dim).
    writer.add_rope_freq_base(read_rope(config, head_dim).frequencies[1] ** (-head_dim / 2))
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", float, 1e-6))


def _interleave_halves(tensor: Floats, head_dim: int) -> Floats:
    """Reorders each head's channels: RoPE pairs a head's two halves here, and adjacent channels in llama.cpp."""
    halves = tensor.reshape(-1, 2, head_dim // 2, *tensor.shape[1:])
    return halves.swapaxes(1, 2).reshape(tensor.shape)


class LlamaCpp:
    """A model in llama.cpp, with flash attention and one cache in which branches share the prefix.

    Keys and values are fp16, which is its default.
    """

    def __init__(self, folder: Folder, precision: str, *, threads: int, max_tokens: int, max_branches: int) -> None:
        import llama_cpp

        api: Any = llama_cpp
        api.llama_log_set(_silent_logger(), None)
        api.llama_backend_init()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            path = Path(scratch, "model.gguf")
            write_gguf(folder, precision, path)
            model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())

        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = (max_tokens // CACHE_PAGE + 1) * CACHE_PAGE
        settings.n_seq_max = max_branches + 1
        settings.kv_unified = True
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._context = api.llama_init_from_model(model, settings) if model else None
        if not self._context:
            raise UmbelError(f"llama.cpp cannot run {folder.name}")

        self._api = api
        self._memory = api.llama_get_memory(self._context)
        self._batch = api.llama_batch_init(settings.n_ctx, 0, 1)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self._depth = 0  # the prefix's length
        weakref.finalize(self, _free, api, self._batch, self._context, model)

    def read(self, prefix: Sequence[int]) -> None:
        """Empties the cache, and runs a new prefix."""
        self._api.llama_memory_clear(self._memory, False)
        self._depth = 0
        self.append(prefix)

    def append(self, ids: Sequence[int]) -> Floats:
        """Makes the prefix longer."""
        logits = self._decode({PREFIX_SEQUENCE: ids})
        self._depth += len(ids)
        return logits

    def branch(self, branches: Sequence[Sequence[int]]) -> Floats:
        """Runs branches from the prefix, and forgets them again."""
        runs = dict(enumerate(branches, 1))
        for sequence in runs:
            self._api.llama_memory_seq_cp(self._memory, PREFIX_SEQUENCE, sequence, -1, -1)
        logits = self._decode(runs)
        for sequence in runs:
            self._api.llama_memory_seq_rm(self._memory, sequence, -1, -1)
        return logits

    def _decode(self, runs: dict[int, Sequence[int]]) -> Floats:
        """Runs each sequence's ids after the prefix, in one batch. Returns the logits after each one's last."""
        batch = self._batch
        row = 0
        last_rows = []
        for sequence, ids in runs.items():
            for offset, token in enumerate(ids):
                batch.token[row] = token
                batch.pos[row] = self._depth + offset
                batch.n_seq_id[row] = 1
                batch.seq_id[row][0] = sequence
                batch.logits[row] = offset == len(ids) - 1
                row += 1
            last_rows.append(row - 1)
        batch.n_tokens = row
        if status := self._api.llama_decode(self._context, batch):
            raise UmbelError(f"llama.cpp failed with status {status}")
        pointers = [self._api.llama_get_logits_ith(self._context, last) for last in last_rows]
        return np.array([np.ctypeslib.as_array(pointer, (self._vocabulary,)) for pointer in pointers])


@cache  # keeps it alive, since the library holds only a pointer to it
def _silent_logger() -> Any:
    import llama_cpp

    return llama_cpp.llama_log_callback(lambda *_: None)


def _free(api: Any, batch: Any, context: Any, model: Any) -> None:
    api.llama_batch_free(batch)
    api.llama_free(context)
    api.llama_model_free(model)
