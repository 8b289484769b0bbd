"""`umbel serve` beside `llm2jev --backend hf` and beside the library; overtaking; memory. Linux only.

Needs `pip install llm2jev accelerate` beside the test tools. States are all distinct.
"""

import argparse
import json
import random
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import httpx

import umbel
from steps import seconds
from umbel.checks.bench import WORKLOADS, Workload

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["order", "late", "box", "card", "help", "sent", "paid", "week", "shop", "call", "time", "new", "bill", "wrong"]
CLIENTS = 4
# llm2jev has no flag for its precision, which is bf16.
PEER = """
import functools, sys
from llm2jev import __main__, backends
backends.BACKENDS["hf"] = functools.partial(backends.HF, dtype=sys.argv.pop(1))
__main__.main()
"""

draw = random.Random(0)


def request(workload: Workload) -> dict[str, Any]:
    """One token a word. Each server adds its own prompt around them."""

    def text(tokens: int) -> str:
        return " ".join(draw.choices(WORDS, k=tokens))

    questions = {f"q{i}": {"type": "noul", "instructions": text(workload.length)} for i in range(workload.branches)}
    return {"state": text(workload.prefix), "questions": questions}


@contextmanager
def running(*arguments: str) -> Iterator[tuple[Callable[[Any], None], int]]:
    """A function that posts a request, and the server's process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, *arguments, "--model", MODEL, "--port", str(port)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)

    def post(body: Any) -> None:
        client.post("/v1/systemone", json=body).raise_for_status()

    try:
        while process.poll() is None:
            with suppress(httpx.ConnectError):
                post(request(WORKLOADS["ticket"]))
                break
            time.sleep(0.2)
        else:
            raise SystemExit(f"{command} ended early")
        yield post, process.pid
    finally:
        process.kill()


def ours(*flags: str) -> Any:
    return running("-m", "umbel", "serve", *flags)


def rate(post: Callable[[Any], None], workload: Workload, count: int) -> float:
    bodies = [request(workload) for _ in range(count)]
    time.sleep(0.2)  # lets the other server's threads stop spinning
    with ThreadPoolExecutor(CLIENTS) as pool:
        return count / seconds(lambda: list(pool.map(post, bodies)))


def throughput() -> Iterator[dict[str, Any]]:
    for precision, dtype in {"fp32": "float32", "bf16": "bfloat16"}.items():
        with ours("--precision", precision) as (own, _), running("-c", PEER, dtype, "--backend", "hf") as (peer, _):
            for name, count in {"ticket": 12, "page": 4}.items():
                turns = [[rate(post, WORKLOADS[name], count) for post in (own, peer)] for _ in range(3)]
                a, b = map(max, zip(*turns, strict=True))
                yield {"precision": precision, "workload": name, "umbel_per_s": a, "llm2jev_per_s": b, "ratio": a / b}


def latency() -> Iterator[dict[str, Any]]:
    model, ticket = umbel.load(MODEL), partial(request, WORKLOADS["ticket"])
    with ours() as (post, _), ThreadPoolExecutor() as pool:
        pairs = [
            (seconds(partial(model.ask, **body)), seconds(partial(post, body)))
            for body in (ticket() for _ in range(40))
        ]
        library, idle = map(median, zip(*pairs, strict=True))
        yield {"library_s": library, "server_s": idle, "added": idle / library - 1}
        busy = []
        for _ in range(2):
            contract = pool.submit(post, request(WORKLOADS["contract"]))
            while time.sleep(draw.uniform(0.1, 0.5)) or not contract.done():
                busy.append(seconds(partial(post, ticket())) / idle)
            contract.result()
        yield {"tickets_during_contracts": len(busy), "median_of_idle": median(busy), "worst_of_idle": max(busy)}


def memory() -> Iterator[dict[str, Any]]:
    with ours("--cache-bytes", str(256 << 20)) as (post, pid):
        for done in range(500, 5001, 500):
            with ThreadPoolExecutor(CLIENTS) as pool:
                bodies = [request(Workload(draw.randint(6, 24), 1, 3)) for _ in range(500)]
                for number, body in enumerate(bodies[::10]):  # new choices, whose priors are remembered
                    body["questions"]["q0"] |= {"type": "choice", "criteria": {"no": None, f"{done + number}": None}}
                list(pool.map(post, bodies))
            resident = int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
            yield {"requests": done, "resident_mb": resident * 1024 / 1e6}


def main() -> None:
    parts = {part.__name__: part for part in (throughput, latency, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=parts, help="may be repeated (default: all)")
    for name in parser.parse_args().part or parts:
        for line in parts[name]():
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
