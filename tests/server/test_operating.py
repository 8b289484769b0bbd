"""What an operator uses: the health check, the log as JSON, and reloading adapters."""

import gc
import json
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import umbel
from support.helpers import body_for, request
from support.serving import Server, wait_until
from support.skeletons import STORED
from umbel.runtime.loader import Loader, LoadSettings

BASE = STORED / "base"
ADAPTERS = [STORED / "format-2-question-first", STORED / "format-2-loops"]  # both change the weights


def test_health_has_the_version_and_the_fingerprint(server, model):
    expected = {"status": "ok", "version": umbel.__version__, "fingerprint": model.fingerprint}
    assert server.client.get("/health").json() == expected


def test_a_json_log_has_the_model_the_read_outs_and_the_tokens_and_no_text(folder):
    with Server(folder, "--log-format", "json", "--invariant") as server:
        server.post(request("PRIVATE"))
        reply = server.post(request("PRIVATE"), headers={"x-request-id": "mine"})
        server.post({}, headers={"x-request-id": "bad"})
        wait_until(lambda: '"bad"' in server.log)
        log = server.log
    warning, *_, answered, refused = map(json.loads, log.splitlines())
    assert warning["level"] == "warning" and "--invariant" in warning["message"] and "PRIVATE" not in log
    assert (answered["request_id"], answered["route"], answered["status"]) == ("mine", "/v1/systemone", 200)
    assert (answered["model"], answered["readouts"]) == (str(folder), ["base"])
    assert answered["input_tokens"] == reply.json()["usage"]["input_tokens"]
    assert answered["reused_tokens"] == answered["state_tokens"] > 0
    assert refused["status"] == 422 and "model" not in refused


def test_a_reload_drops_no_request_and_each_is_answered_by_one_adapter(tmp_path):
    live = shutil.copytree(ADAPTERS[0], tmp_path / "live")
    body = request(model="mine")
    old, new = (body_for(umbel.load(BASE, adapter=folder), body) | {"model": "mine"} for folder in ADAPTERS)
    stop = threading.Event()
    replies = []

    def keep_asking(route):
        while not stop.is_set():
            replies.append(server.post(body, route).json())

    with Server(BASE, "--adapter", f"mine={live}") as server, ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_asking, route) for route in ("", "", "/separate")]
        try:
            wait_until(lambda: len(replies) > 5)
            (live / "umbel.json").write_text("{")
            refused = server.client.post("/v1/reload")
            assert refused.status_code == 409 and server.post(body).json() == old
            shutil.rmtree(live)
            shutil.copytree(ADAPTERS[1], live)
            listing = server.client.post("/v1/reload").json()
            assert server.post(body).json() == new and listing["models"][-1]["x_fingerprint"] == new["x_fingerprint"]
            wait_until(lambda: replies[-1].get("x_fingerprint") == new["x_fingerprint"])
        finally:
            stop.set()
        assert [client.exception() for client in clients] == [None] * 3
    answers_of = {each["x_fingerprint"]: each["answers"] for each in (old, new)}
    assert len(answers_of) == 2 and all(reply["answers"] == answers_of[reply["x_fingerprint"]] for reply in replies)


def test_a_replaced_adapters_weights_are_freed_and_the_bases_are_kept():
    loader = Loader(LoadSettings())
    base, adapted = (weakref.ref(loader.load(BASE, adapter=adapter).engine) for adapter in (None, ADAPTERS[0]))
    loader.forget_adapted()
    gc.collect()
    assert adapted() is None and loader.load(BASE).engine is base()
