"""A random model with the shape of Qwen3.5-0.8B: its speed beside transformers, and its memory. Linux only."""

import argparse
import json
import subprocess
import sys
import tempfile
from typing import Any

import umbel
from measuring import peak_megabytes, reset_peak, resident_megabytes
from umbel.checks.bench import WORKLOADS, benchmark
from umbel.engine.prefix import snapshot_of
from umbel.model import runtime_of
from umbel.support.progress import Console

SHAPE = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}


def write_model(folder: str, layers: int) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_5_text", num_hidden_layers=layers, **SHAPE)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def branch_memory(folder: str) -> dict[str, float]:
    """What *contract*'s branches add to memory, beside what a copy of the state for each branch would take."""
    model = umbel.load(folder, cache_bytes=0)
    engine = runtime_of(model).engine
    prefix_ids, branches = WORKLOADS["contract"].tokens(model.vocab_size)
    prefix = model.read(prefix_ids)
    reset_peak()
    before_mb = resident_megabytes()
    logits = model.logits(branches, prefix)
    added_mb = peak_megabytes() - before_mb
    state_bytes = sum(snapshot_of(prefix, engine).storage().values())
    return {
        "branches_add_mb": added_mb,
        "of_which_result_mb": logits.nbytes / 1e6,
        "copies_of_the_state_mb": len(branches) * state_bytes / 1e6,
        "of_which_recurrent_mb": len(branches) * engine.checkpoint_bytes(engine.decoder) / 1e6,
    }


def speed(folder: str, repeats: int) -> dict[str, Any]:
    model = umbel.load(folder)
    names = ["page", "contract"]
    return benchmark([runtime_of(model)], names, device="cpu", repeats=repeats, with_peers=True, say=Console())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", metavar="FOLDER", help="a hybrid model to measure instead of the random one")
    parser.add_argument("--layers", type=int, default=24, help="of the random model")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--memory-of", metavar="FOLDER", help="measure only this model's memory, in this process")
    options = parser.parse_args()
    if options.memory_of:
        print(json.dumps(branch_memory(options.memory_of)))
        return
    with tempfile.TemporaryDirectory() as scratch:
        if not options.model:
            write_model(scratch, options.layers)
        folder = options.model or scratch
        subprocess.run([sys.executable, __file__, "--memory-of", folder], check=True)
        print(json.dumps(speed(folder, options.repeats)))


if __name__ == "__main__":
    main()
