"""A real server process, as its clients see it."""

import asyncio
import gzip
import json
import random
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import typesafe_sdk as sdk

import umbel
from support.helpers import SMALL, body_for, random_request, request
from support.serving import Server, wait_until
from umbel.cli import main
from umbel.server.body import zstd
from umbel.server.chunks import SLICE

LONG = request("a parcel came today " * 500)
PACED_SERVER = """
import sys
from umbel.cli import main
from umbel.server.scheduler import Scheduler

run_round = Scheduler.run_round
Scheduler.run_round = lambda self: (sys.stdin.read(1), run_round(self))
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture
def paced(folder, monkeypatch):
    """A server with one place in its queue. It runs a round for each byte on its stdin, and freely once that closes."""

    def start(command, **options):
        arguments = command[command.index("serve") :]
        return subprocess.Popen(
            [sys.executable, "-c", PACED_SERVER, *arguments], stdin=subprocess.PIPE, bufsize=0, **options
        )

    monkeypatch.setattr("support.serving.subprocess", SimpleNamespace(Popen=start))
    with Server(folder, "--max-queue", 1) as server:
        yield server


def refuses_connections(server):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", server.port)) != 0


@pytest.mark.hub
@pytest.mark.slow
def test_jevcompat_gives_full_marks(tmp_path, monkeypatch):
    key = "s3cret"  # without one, it skips its checks of keys
    monkeypatch.setenv("SERVER_KEY", key)
    report, flags = tmp_path / "report.json", ["--key-env", "SERVER_KEY"]
    with Server(SMALL, "--precision", "int8", key=key) as server:
        command = [Path(sys.executable).with_name("jevcompat"), "test", server.url, "--json", report, *flags]
        run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    must, should = (json.loads(report.read_text())["summary"][level] for level in ("MUST", "SHOULD"))
    assert (must["passed"], must["failed"], should["passed"], should["failed"]) == (32, 0, 14, 0)


def test_the_official_client_sync_and_async_with_zstd(locked_server, model):
    body, encodings = request("a parcel came today " * 100), []
    settings = {"base_url": locked_server.url, "api_key": locked_server.key, "compression": "zstd", "timeout": 60}

    async def ask_async():
        async with sdk.AsyncTypeSafeClient(**settings) as client:
            return await client.system_one(**body)

    with sdk.TypeSafeClient(**settings) as client:
        replies = [client.system_one(**body), asyncio.run(ask_async())]
        assert "jev-latest" in [entry.name for entry in client.models.list().models]
        with pytest.raises(sdk.TypeSafeBadRequestError, match="max_tokens_exceeded"):
            client.system_one(**request("x" * 9000))
        with pytest.raises(sdk.TypeSafeBadRequestError, match="images are not supported"):
            client.system_one(**request(sdk.Image(b"\x89PNG\r\n\x1a\n")))
    expected = model.ask(**body)
    for reply in replies:
        encodings.append(reply.raw_http_response.request.headers["content-encoding"])
        assert reply.request_id.startswith("req_") and reply.usage.input_tokens == expected.input_tokens
        assert reply.answers["late"].noul == expected["late"].noul
        assert reply.answers["what"].probabilities == expected["what"].probabilities
        assert reply.answers["how"].score == expected["how"].score
    assert encodings == ["zstd", "zstd"]
    with (
        sdk.TypeSafeClient(**settings | {"api_key": "wrong"}) as client,
        pytest.raises(sdk.TypeSafeAuthenticationError),
    ):
        client.system_one(**body)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_sixteen_clients_get_the_bytes_of_a_lone_request(folder_of, family):
    draw, folder = random.Random(0), folder_of(family)
    bodies = [random_request(draw) for _ in range(40)]
    order = draw.choices(range(len(bodies)), k=96)
    with Server(folder, "--cache-bytes", 0) as lone:
        expected = [lone.post(body).content for body in bodies]
    with Server(folder, "--cache-bytes", 2_000_000) as busy, ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda i: busy.post(bodies[i]).content, order)) == [expected[i] for i in order]
        assert busy.metric("umbel_tokens_reused_total") and busy.metric("umbel_cache_bytes") <= 2_000_000
    model = umbel.load(folder)
    assert [json.loads(content) for content in expected] == [body_for(model, body) for body in bodies]


def test_the_body_is_what_ask_json_prints(server, folder, tmp_path, capsys):
    body = request({"né": ["😀", None, 1.5]}, seed=1, model="jev-1.13.0")
    (tmp_path / "request.json").write_text(json.dumps(body))
    main(["ask", "--model", str(folder), str(tmp_path / "request.json"), "--json"])
    assert server.post(body).text + "\n" == capsys.readouterr().out


@pytest.mark.parametrize(
    ("encoding", "compress"), [("gzip", gzip.compress), ("ZSTD", zstd.compress), ("identity", bytes)]
)
def test_compressed_bodies_in_several_frames_and_with_a_bom(server, encoding, compress):
    plain = json.dumps(request(), indent=1).encode("utf-8-sig")
    reply = server.post(content=compress(plain[:20]) + compress(plain[20:]), headers={"content-encoding": encoding})
    assert reply.json() == server.post(request()).json() and reply.status_code == 200


def test_separate_and_permute(server):
    together = server.post(request()).json()
    rounds = server.metric("umbel_rounds_total")
    assert server.post(request(), "/separate").json()["answers"] == together["answers"]
    assert server.metric("umbel_rounds_total") == rounds + 3

    found = server.post({"request": request(), "question": "what"}, "/permute").json()
    assert len(found["runs"]) == 6 and len({tuple(run["order"]) for run in found["runs"]}) == 2
    assert all(run["probabilities"] == together["answers"]["what"]["probabilities"] for run in found["runs"])
    assert found["argmax_stable"] and found["spread"] == {"a parcel": 0, "a letter": 0}
    for change in ({"question": "late"}, {"question": "none"}, {"n_perm": 65}):
        assert server.post({"request": request(), "question": "what"} | change, "/permute").status_code == 422


def test_headers_and_metrics_count_reuse(server, model):
    state, before = "é7 " + "a parcel came today\n" * 9, server.metric("umbel_tokens_computed_total")
    first = server.post(request(state))
    assert server.metric("umbel_tokens_computed_total") > before + len(model.encode(state))
    reused = server.metric("umbel_tokens_reused_total")
    second = server.post(request(state + "late", x_show_reuse=True))
    assert second.headers["x-umbel-reused-tokens"] == first.headers["x-umbel-state-tokens"]
    assert server.metric("umbel_tokens_reused_total") - reused == int(second.headers["x-umbel-reused-tokens"])
    assert second.json()["x_reuse"] == {"reused_text": state, "computed_text": "late"}
    assert server.metric("umbel_request_seconds_count") >= 2 and server.metric("umbel_queue_requests") == 0


def test_every_reply_has_an_id_and_the_log_has_no_users_text(server):
    replies = [
        server.post(request("PRIVATE"), params={"q": "PRIVATE"}),
        server.post({"state": 1, "questions": {"PRIVATE": {"type": "PRIVATE"}}}),
        server.client.get("/PRIVATE", headers={"x-request-id": "PRIVATE text"}),
        server.client.get("/v1/systemone"),
        server.post(request(), "/"),
        server.post(request(), headers={"host": "PRIVATE.example"}),
        server.post(request(), headers={"x-request-id": "mine-1"}),
    ]
    assert [reply.status_code for reply in replies] == [200, 422, 404, 405, 404, 403, 200]
    assert {reply.headers["content-type"] for reply in replies} == {"application/json"}
    ids = [reply.headers["x-typesafe-request-id"] for reply in replies]
    wait_until(lambda: all(name in server.log for name in ids))
    assert len(set(ids)) == 7 and ids[-1] == "mine-1" and "PRIVATE" not in server.log.upper()


def test_a_client_that_leaves_stops_its_work_and_its_retry_goes_on(paced):
    content = json.dumps(LONG).encode()
    head = b"POST /v1/systemone HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(content)
    with socket.create_connection(("127.0.0.1", paced.port)) as leaver:
        leaver.sendall(head + content)
        paced.process.stdin.write(b"..")
        wait_until(lambda: paced.metric("umbel_tokens_computed_total") > SLICE)
        paid = paced.metric("umbel_tokens_computed_total")
    wait_until(lambda: paced.metric("umbel_queue_requests") == 0)
    paced.process.stdin.close()
    wait_until(lambda: paced.metric("umbel_cache_entries"))
    assert paced.metric("umbel_tokens_computed_total") == paid <= 2 * SLICE
    assert int(paced.post(LONG).headers["x-umbel-reused-tokens"]) == paid


@pytest.mark.posix
def test_a_full_queue_says_429_and_sigterm_finishes_what_was_accepted(paced):
    with ThreadPoolExecutor() as pool:
        accepted = pool.submit(paced.post, LONG)
        paced.process.stdin.write(b".")
        wait_until(lambda: paced.metric("umbel_queue_tokens"))
        refused = paced.post(request())
        assert refused.status_code == 429 and 1 <= int(refused.headers["retry-after"]) <= 10
        paced.process.send_signal(signal.SIGTERM)
        wait_until(lambda: refuses_connections(paced))
        assert not accepted.done()
        paced.process.stdin.close()
        assert accepted.result().json()["answers"].keys() == LONG["questions"].keys()
    assert paced.process.wait() == 0 and "Traceback" not in paced.log
