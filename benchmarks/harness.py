"""Runs a few-shot multiple-choice task through lm-evaluation-harness, on Umbel and on its transformers back end.

The task is the domain of each text of clinc-domains. Its five examples are the same for every text, as in MMLU, or
drawn anew for each. The time is that of the back end's own work, without loading the model or the data.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from lm_eval import simple_evaluate
from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from umbel.lm_eval import UmbelLM
from umbel.runtime.defaults import SMALL_MODEL

SHOTS = 5
SAMPLERS = {"the same": "first_n", "drawn": "default"}


def task_settings(folder: Path, sampler: str) -> dict[str, Any]:
    options = list(json.loads((folder / "questions.json").read_text("utf-8"))["domain"]["criteria"])
    return {
        "task": "domains",
        "dataset_path": "csv",
        "dataset_kwargs": {"data_files": {split: str(folder / f"{split}.csv") for split in ("train", "dev")}},
        "test_split": "dev",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": sampler},
        "num_fewshot": SHOTS,
        "output_type": "multiple_choice",
        "doc_to_text": "Request: {{text}}\nDomain:",
        "doc_to_choice": options,
        "doc_to_target": "domain",
        "metric_list": [{"metric": "acc"}],
    }


def evaluate(back_end: LM, task: dict[str, Any], rows: int) -> tuple[float, float, np.ndarray]:
    """Returns the seconds, the accuracy, and each row's log-likelihoods."""
    seconds = []
    score = back_end.loglikelihood

    def timed(requests: list[Any]) -> Any:
        start = time.perf_counter()
        results = score(requests)
        seconds.append(time.perf_counter() - start)
        return results

    back_end.loglikelihood = timed
    no_others = TaskManager(include_defaults=False)
    report = simple_evaluate(back_end, tasks=[task], task_manager=no_others, limit=rows, bootstrap_iters=0)
    scores = [[value for value, _ in sample["filtered_resps"]] for sample in report["samples"]["domains"]]
    return sum(seconds), report["results"]["domains"]["acc,none"], np.array(scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", type=Path, help="the folder of clinc-domains")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--rows", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=8, help="of transformers")
    options = parser.parse_args()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # the data is local
    for examples, sampler in SAMPLERS.items():
        peer = HFLM(options.model, device="cpu", dtype="float32", batch_size=options.batch_size)
        peer_seconds, peer_accuracy, expected = evaluate(peer, task_settings(options.task, sampler), options.rows)
        seconds, accuracy, scores = evaluate(UmbelLM(options.model), task_settings(options.task, sampler), options.rows)
        line = {
            "examples": examples,
            "seconds": seconds,
            "transformers_seconds": peer_seconds,
            "ratio": peer_seconds / seconds,
            "accuracy": accuracy,
            "transformers_accuracy": peer_accuracy,
            "same_choice": np.mean(scores.argmax(1) == expected.argmax(1)),
            "largest_difference": np.abs(scores - expected).max(),
        }
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
