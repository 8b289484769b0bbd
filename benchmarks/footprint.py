"""Memory, scaling with branches, and the time from a shell prompt to an answer. Linux only."""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import umbel
from umbel.checks.bench import WORKLOADS, Workload

STATE, QUESTION = "The parcel came late and the box was wet.", "Was it late?"
TRANSFORMERS_SCRIPT = f"""
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], local_files_only=True)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32, local_files_only=True)
messages = [{{"role": "user", "content": "{STATE} {QUESTION} Answer Yes or No."}}]
with torch.inference_mode():
    logits = model(**tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")).logits
print(logits[0, -1, tokenizer.convert_tokens_to_ids(["No", "Yes"])].softmax(0))
"""


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def forget_peak() -> float:
    """Returns the megabytes in use, from which the peak starts again."""
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes("VmRSS")


def measure_here(name: str, branches: int) -> dict[str, float]:
    model, contract = umbel.load(name), WORKLOADS["contract"]
    prefix, runs = Workload(contract.prefix, branches, contract.length).tokens(model.vocab_size)
    loaded = forget_peak()
    held = model.read(prefix)
    times = []
    for _ in range(2):
        start = time.perf_counter()
        result = model.logits(runs, held).nbytes / 1e6
        times.append(time.perf_counter() - start)
    added = megabytes("VmHWM") - loaded
    return {"branches": branches, "branch_seconds": min(times), "added_mb": added, "without_result_mb": added - result}


def best_time(command: list[str]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--branches", type=int, help="measure only *contract* with this many, in this process")
    options = parser.parse_args()
    if options.branches:
        print(json.dumps(measure_here(options.model, options.branches)))
        return
    for branches in ("64", "640"):
        subprocess.run([sys.executable, __file__, "--model", options.model, "--branches", branches], check=True)
    ask = [sys.executable, "-m", "umbel", "ask", "--model", options.model, "--state", STATE, "--noul", QUESTION]
    peer = [sys.executable, "-c", TRANSFORMERS_SCRIPT, options.model]
    print(json.dumps({"umbel_ask_seconds": best_time(ask), "transformers_script_seconds": best_time(peer)}))


if __name__ == "__main__":
    main()
