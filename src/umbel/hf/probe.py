"""Tree attention fails silently on some models, so each is tried on a tiny tree first."""

import random
from typing import Any

import torch

from umbel.errors import InputError, UnsupportedError
from umbel.hf.attention import ATTENTION, KEYWORD, Tree

ROUNDING = {torch.float32: 1e-3, torch.float64: 1e-3}  # of the logits' spread; other types get the next
COARSE_ROUNDING = 0.1


def probe_paths(model: Any) -> list[list[int]]:
    draw, ids = random.Random(0), range(model.get_input_embeddings().num_embeddings)
    stem = draw.choices(ids, k=5)
    return [stem + draw.choices(ids, k=length) for length in (3, 4, 1)]


def require_close(found: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype, problem: str) -> None:
    error = float((found - expected).abs().max() / (expected.max() - expected.min()))
    if not error <= ROUNDING.get(dtype, COARSE_ROUNDING):
        raise UnsupportedError(f"{problem} (by {error:.1e} of the logits' range)")


def probe(model: Any) -> int:
    """Refuses a causal language model whose tree differs from separate rows. It leaves the model as it was.

    Returns the longest path for which that check stands: some models keep a window in their mask alone, or choose
    their positions' scale by the longest path.
    """
    config, paths = model.config.get_text_config(), probe_paths(model)
    before, training = model.config._attn_implementation, model.training
    tree, others = Tree(paths, model.device), Tree([paths[2][:-1] + paths[1][-1:] * 7, paths[2]], model.device)
    try:
        with torch.no_grad():
            model.eval().set_attn_implementation("eager")
            expected = torch.cat(
                [model(torch.tensor([path], device=model.device), use_cache=False).logits[:, -1] for path in paths]
            )
            model.set_attn_implementation(ATTENTION)
            found, among_others = (model(**each.inputs).logits[0, each.ends].float() for each in (tree, others))
    except (InputError, TypeError) as error:
        raise UnsupportedError(f"the model does not pass a tree on to its attention ({error})") from error
    finally:
        model.train(training).set_attn_implementation(before)
    windows, layers = tree.inputs[KEYWORD].windows, config.num_hidden_layers
    if not windows:
        raise UnsupportedError("the model ignores transformers' registry of attention functions, or has no attention")
    if len(windows) != layers:
        raise UnsupportedError(
            f"only {len(windows)} of the model's {layers} layers attend, and siblings would leak through the rest"
        )
    require_close(among_others[1], found[2], model.dtype, "siblings leak into each other in this model")
    require_close(found, expected.float(), model.dtype, "in this model a tree differs from separate rows")
    return _reach(config, any(windows))


def _reach(config: Any, has_windows: bool) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    limits = [
        getattr(config, "max_position_embeddings", None),
        getattr(config, "attention_chunk_size", None),
        not has_windows and "sliding_attention" in kinds and getattr(config, "sliding_window", None),
        rope.get("rope_type") == "longrope" and rope.get("original_max_position_embeddings"),
    ]
    return int(min(filter(None, limits), default=2048))
