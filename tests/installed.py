"""Run by the Python of a fresh install: `umbel ask` and `umbel serve` agree on a tiny model, without torch."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

REQUEST = json.dumps({"state": "a parcel came", "questions": {"late": {"type": "noul", "instructions": "Late?"}}})
UMBEL, MODEL = [sys.executable, "-m", "umbel"], ["--model", str(Path(__file__).parent / "stored/base")]


def check():
    asked = subprocess.run(
        [*UMBEL, "ask", *MODEL, "-", "--json"], input=REQUEST.encode(), stdout=subprocess.PIPE, check=True
    )
    with subprocess.Popen([*UMBEL, "serve", *MODEL, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
            request = Request(f"{url}/v1/systemone", REQUEST.encode(), {"content-type": "application/json"})
            served = json.load(build_opener(ProxyHandler({})).open(request, timeout=60))
        finally:
            server.terminate()
    assert served["answers"] == json.loads(asked.stdout)["answers"]
    return served["answers"]["late"]["noul"]


if __name__ == "__main__":
    assert not find_spec("torch")
    print(sys.version.split()[0], check())
