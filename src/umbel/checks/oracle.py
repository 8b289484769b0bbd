"""The unmodified transformers model, which `verify` compares with and `bench` times. Needs the `torch` extra."""

import copy
import re
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeAlias

from umbel.ops.interface import Floats
from umbel.text.chat import FIXED_DATE
from umbel.weights.checkpoint import Checkpoint

Paths: TypeAlias = Sequence[list[int]]
KeyValueCache: TypeAlias = Any  # transformers' own

MISSING = "needs the 'torch' extra"
FP32_BYTES = 4
MAX_COPIES = 16  # of the cache at once, which bounds the peer's memory
VISION_TYPES = ("idefics3", "mistral3", "qwen3_vl", "smolvlm")
DATE_CALL = re.compile(r"""strftime_now\(\s*["']([^"']*)["']\s*\)""")  # in a chat template; the group is its format


def installed() -> bool:
    return all(find_spec(name) for name in ("torch", "transformers"))


def obstacle(precision: str) -> str | None:
    """Says why transformers cannot be timed at this precision. None if it can."""
    if precision == "int8":
        return "is not made in int8"
    return None if installed() else MISSING


def memory_beside_umbel(weight_files: Sequence[Path]) -> int:
    """About the bytes that the weights take in fp32, with Umbel's own copy, which is no larger than the files."""
    return FP32_BYTES * Checkpoint(weight_files).weight_count() + sum(file.stat().st_size for file in weight_files)


def accelerator_name(device: str) -> str | None:
    """The product name of a torch device, if torch knows one."""
    if not installed():
        return None
    import torch

    get_name = getattr(getattr(torch, torch.device(device).type, None), "get_device_name", None)
    return str(get_name(device)) if get_name else None


def chat_prompt(folders: Sequence[Path], message: str) -> str | None:
    """What `apply_chat_template` makes of a message, with the template of the last folder that has one."""
    import transformers

    transformers.logging.set_verbosity_error()
    for folder in reversed(folders):
        if not (folder / "tokenizer.json").is_file():
            continue
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        if tokenizer.chat_template:
            return _apply_template(tokenizer, {"user": message})
    return None


def _apply_template(tokenizer: Any, turns: dict[str, str]) -> str:
    # transformers has no setting for the date, and Umbel's never changes.
    template = DATE_CALL.sub(lambda call: repr(FIXED_DATE.strftime(call[1])), tokenizer.get_chat_template())
    options = {"chat_template": template, "add_generation_prompt": True, "enable_thinking": False}
    as_text = [{"role": role, "content": text} for role, text in turns.items()]
    as_parts = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns.items()]
    prompt = tokenizer.apply_chat_template(as_text, tokenize=False, **options)
    return str(
        prompt if turns["user"] in prompt else tokenizer.apply_chat_template(as_parts, tokenize=False, **options)
    )


class Oracle:
    """A checkpoint in transformers, with the usual ways of running branches that share a prefix.

    Each way returns the logits after each branch's last token, on the host, so it has also waited for the device.
    """

    def __init__(self, folder: Path, precision: str = "fp32", threads: int | None = None, device: str = "cpu") -> None:
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        if threads:
            torch.set_num_threads(threads)
        self._torch = torch
        self._device = device
        dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
        has_vision = transformers.AutoConfig.from_pretrained(folder).model_type in VISION_TYPES
        model_class = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
        self.model: Any = model_class.from_pretrained(folder, dtype=dtype)
        self.model.to(device)

    def separate(self, paths: Paths) -> Floats:
        """Runs equally long paths as one batch of separate prompts."""
        return _on_host(self._run(paths, use_cache=False).logits[:, -1])

    def read(self, prefix: list[int]) -> KeyValueCache:
        return self._run([prefix], use_cache=True).past_key_values

    def append(self, cache: KeyValueCache, ids: list[int]) -> Floats:
        """Runs `ids` after the cached tokens, and adds them to the cache."""
        return _on_host(self._run([ids], cache=cache, use_cache=True).logits[:, -1])

    def copied_cache(self, cache: KeyValueCache, branches: Paths) -> Floats:
        """Runs equally long branches in batches, each branch on its own copy of the prefix's cache."""
        logits = []
        for first in range(0, len(branches), MAX_COPIES):
            batch = branches[first : first + MAX_COPIES]
            with self._torch.inference_mode():
                copies = copy.deepcopy(cache)
                copies.reorder_cache(self._tensor([0] * len(batch)))
            logits.append(self._run(batch, cache=copies, use_cache=True).logits[:, -1])
        return _on_host(self._torch.cat(logits))

    def masked(self, prefix: list[int], branches: Paths, cache: KeyValueCache = None) -> Floats:
        """Runs one sequence in which a mask keeps the branches apart. With `cache`, the prefix is not run again."""
        ids = list(prefix)
        owners = [0] * len(prefix)  # of each token: 0 for the prefix, or else its branch's number
        depths = list(range(len(prefix)))
        for number, branch in enumerate(branches, 1):
            ids += branch
            owners += [number] * len(branch)
            depths += range(len(prefix), len(prefix) + len(branch))

        cached = 0 if cache is None else len(prefix)
        owner = self._tensor(owners)
        depth = self._tensor(depths)
        is_on_path = (owner[cached:, None] == owner) | (owner == 0)
        is_visible = is_on_path & (depth[cached:, None] >= depth)
        last_rows = [len(prefix) - cached + end - 1 for end in accumulate(map(len, branches))]
        output = self._run(
            [ids[cached:]],
            logits_to_keep=self._tensor(last_rows),
            attention_mask=is_visible[None, None],
            position_ids=depth[None, cached:],
            cache=copy.deepcopy(cache),
            use_cache=cache is not None,
        )
        return _on_host(output.logits[0])

    def _tensor(self, numbers: Sequence[Any]) -> Any:
        return self._torch.tensor(numbers, device=self._device)

    def _run(self, paths: Paths, logits_to_keep: Any = 1, **options: Any) -> Any:
        with self._torch.inference_mode():
            return self.model(self._tensor(paths), logits_to_keep=logits_to_keep, **options)


def _on_host(tensor: Any) -> Floats:
    array: Floats = tensor.float().cpu().numpy()
    return array
