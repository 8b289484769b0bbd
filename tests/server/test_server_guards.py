"""What the server refuses, and that it goes on serving."""

import gzip
import json
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

import umbel
from support.helpers import body_for, request
from support.serving import Server, wait_until
from umbel.cli import main
from umbel.server.body import zstd

QUESTIONS = json.dumps(request()["questions"])
PICTURE = "data:image/png;base64,iVBORw0KGgo="
UNFINISHED_HEADERS = b"POST /v1/systemone HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer k\r\n"
UNFINISHED_BODY = UNFINISHED_HEADERS + b"Content-Length: 99\r\n\r\n{"


def with_state(text):
    return f'{{"state": {text}, "questions": {QUESTIONS}}}'.encode()


def asking(question):
    return json.dumps(request(questions={"q": question})).encode()


BAD_BODIES = {
    "empty": (b"", 422, "line 1, column 1"),
    "cut off": (with_state(1)[:-1], 422, "broken JSON"),
    "an array": (b"[1]", 422, "JSON object"),
    "no state": (b'{"questions": %s}' % QUESTIONS.encode(), 422, '"state"'),
    "no questions": (b'{"state": "a", "questions": {}}', 422, "at least 1"),
    "a repeated key": (b'{"state": "a", "state": "b"}', 422, "duplicate key"),
    "deep": (with_state("[" * 100_000 + "]" * 100_000), 422, "more than 32 levels"),
    "NaN": (with_state("NaN"), 422, "NaN"),
    "overflow": (with_state("1e999"), 422, "inf"),
    "a long number": (with_state("9" * 5000), 422, "digits"),
    "Latin-1": (with_state('"é"').decode().encode("latin-1"), 422, "not UTF-8"),
    "UTF-16": (with_state(1).decode().encode("utf-16"), 422, "not UTF-8"),
    "a surrogate": (with_state('"\\ud800"'), 422, "surrogate"),
    "a surrogate in a name": (asking({"type": "choice", "criteria": {"\ud800": None, "b": None}}), 422, "surrogate"),
    "an empty noul": (asking({"type": "noul"}), 422, "needs instructions"),
    "256 options": (asking({"type": "choice", "criteria": dict.fromkeys(map(str, range(256)))}), 422, "255"),
    "257 questions": (
        json.dumps(request(questions={i: request()["questions"]["late"] for i in range(257)})),
        422,
        "257",
    ),
    "a huge state": (with_state(json.dumps("word " * 800_000)), 400, "max_tokens_exceeded"),
    "a huge body": (with_state(json.dumps("word " * 2_000_000)), 413, "4,194,304"),
    "a million values": (with_state("[" + "[]," * 1_000_000 + "1]"), 413, "JSON values"),
    "endless quotes": (b'"' + b'\\"' * 1_000_000, 422, "broken JSON"),
    "assets": (json.dumps(request(assets={"P": {"type": "image"}})), 400, "'assets'"),
    "images": (json.dumps(request(images=[PICTURE])), 400, "'images'"),
    "image parts": (
        json.dumps(request([{"content": [{"type": "image_url", "image_url": PICTURE}]}])),
        400,
        "image_url",
    ),
    "a screenshot": (json.dumps(request({"screenshot": PICTURE})), 400, "'screenshot'"),
    "a box": (asking({"type": "box"}), 400, "'box'"),
}


@pytest.mark.parametrize("case", BAD_BODIES)
def test_a_bad_body_is_refused_by_its_cause(server, case):
    content, status, cause = BAD_BODIES[case]
    reply = server.post(content=content)
    assert reply.status_code == status and cause in reply.text and len(reply.text) < 2000
    detail = reply.json()["detail"]
    assert detail[0]["loc"][0] == "body" if status == 422 else detail.keys() == {"error_type", "message"}


def test_brackets_in_text_are_not_nesting(server):
    assert server.post(request('\\"' + "[{" * 100)).status_code == 200


@pytest.mark.linux
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_bombs_and_damaged_compression(server):
    before = server.peak_megabytes()
    for encoding, compress in {"gzip": gzip.compress, "zstd": zstd.compress}.items():
        bomb, good = compress(bytes(1 << 24)) * 128, compress(with_state(1))
        statuses = [
            server.post(content=b, headers={"content-encoding": encoding}).status_code for b in (bomb, good[:-9], b"{}")
        ]
        assert statuses == [413, 400, 400]
    assert server.post(content=(bytes(1 << 20) for _ in range(300))).status_code == 413  # no length is declared
    assert server.post(request(), headers={"content-encoding": "br"}).status_code == 415
    assert server.peak_megabytes() < before + 100


def nested_lines(count):
    """JSON whose every line break grows to 49 characters when it is rendered."""
    value = "\n" * count
    for _ in range(24):
        value = [value]
    return value


@pytest.fixture(scope="module")
def windowed(folder):
    with Server(folder, "--windows", "--max-tokens", 200) as running:
        yield running


INFLATING_BODIES = {
    "a state": lambda: request(nested_lines(4_000_000)),
    "a state just within what is rendered": lambda: request(nested_lines(600_000)),
    "a noul": lambda: request(questions={"q": {"type": "noul", "instructions": nested_lines(4_000_000)}}),
    "many options": lambda: request(
        questions={"q": {"type": "choice", "criteria": dict.fromkeys("abcdefghij", nested_lines(400_000))}}
    ),
    "many questions": lambda: request(
        questions={str(i): {"type": "noul", "instructions": nested_lines(15_000)} for i in range(256)}
    ),
}


@pytest.mark.linux
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("case", INFLATING_BODIES)
def test_json_that_rendering_would_inflate_is_refused_in_little_memory(server, windowed, case):
    content = gzip.compress(json.dumps(INFLATING_BODIES[case]()).encode())
    for running in (server, windowed):
        before = running.peak_megabytes()
        reply = running.post(content=content, headers={"content-encoding": "gzip"})
        assert (reply.status_code, reply.json()["detail"]["error_type"]) == (400, "max_tokens_exceeded")
        assert running.peak_megabytes() < before + 200


def test_windows_are_cut_to_the_limit_on_tokens(windowed, folder):
    body = request("a parcel came today " * 100)
    reply = windowed.post(body).json()
    assert reply == body_for(umbel.load(folder, windows=200), body)
    assert reply["answers"]["late"]["x_window"]["count"] > 1


def test_the_page_has_its_headers_and_only_its_own_files(server):
    for path, media_type in {"/": "html", "/playground/main.js": "javascript", "/playground/style.css": "css"}.items():
        headers = server.client.get(path).headers
        assert headers["content-type"] == f"text/{media_type}; charset=utf-8"
        assert headers["cache-control"] == "no-cache" and "default-src 'self'" in headers["content-security-policy"]
    assert {server.client.get(path).status_code for path in ("/playground", "/playground/index.html")} == {404}


@pytest.fixture(scope="module")
def strict(folder):
    flags = "--max-tokens 400 --max-request-tokens 700 --upload-seconds 3600 --max-body-bytes 20000"
    with Server(
        folder, *flags.split(), "--allow-host", "Proxy.test", "--cors-origin", "https://app.test/", key="k"
    ) as running:
        yield running


def test_a_state_at_the_limit_is_read_whole_and_one_token_more_is_refused(strict, server, model):
    questions = {"q": {"type": "noul", "instructions": "Late?"}}
    for running, limit in ((strict, 400), (server, 8192)):
        state = "#" * (limit - model.ask("", questions).input_tokens)
        found = running.post(request(state, questions=questions)).json()
        assert (found["usage"]["input_tokens"], found["answers"]["q"]["noul"]) == (
            limit,
            model.ask(state, questions)["q"].noul,
        )
        refused = running.post(request(state + "#", questions=questions))
        assert (refused.status_code, refused.json()["detail"]["error_type"]) == (400, "max_tokens_exceeded")
        assert f"{limit + 1} tokens but the limit is {limit}" in refused.text
    for route in ("", "/separate"):
        assert (
            "the limit is 700"
            in strict.post(request(questions=dict.fromkeys("abcdefghijklmnopqrstuvwxyz", questions["q"])), route).text
        )


def stalled(server, data):
    """A connection that has sent the start of a request."""
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=120)
    connection.sendall(data)
    return connection


def test_stalled_uploads_take_no_place_in_the_queue(strict):
    with ExitStack() as connections:
        for _ in range(70):  # more than the queue holds
            connections.enter_context(stalled(strict, UNFINISHED_BODY))
        assert strict.post(request()).status_code == 200
        assert strict.metric("umbel_queue_requests") == 0


@pytest.mark.slow
def test_stalled_uploads_are_dropped(folder):
    with Server(folder, "--upload-seconds", 2) as server:
        for sent, reply in [(b"", b""), (UNFINISHED_HEADERS, b""), (UNFINISHED_BODY, b"HTTP/1.1 408")]:
            with stalled(server, sent) as connection:
                assert connection.recv(12) == reply


def test_the_key_guards_all_but_health_and_the_pages(locked_server):
    def status(path, authorization=None):
        headers = {"authorization": authorization} if authorization else {}
        return httpx.get(locked_server.url + path, headers=headers, trust_env=False).status_code

    assert {status(path) for path in ("/", "/health", "/playground/main.js", "/docs", "/openapi.json")} == {200}
    guarded = ["/v1/models", "/metrics", "/playground/models"]
    assert {status(path, "bearer s3cret") for path in guarded} == {200}
    for wrong in (None, "Bearer s3cre", "Bearer s3cret1", "Basic s3cret", "s3cret", "Bearer é".encode()):
        others = ["/v1/systemone", "/v1/rerank", "/v1/reload", "/playground/document", "/playground/other"]
        assert {status(path, wrong) for path in (*guarded, *others)} == {401}
    assert "s3cret" not in locked_server.log


@pytest.mark.parametrize(
    ("headers", "usual", "allowed"),
    [
        ({"host": "localhost:1", "origin": "http://localhost:1"}, 200, 200),
        ({"host": "[::1]:1"}, 200, 200),
        ({"host": "other.test"}, 403, 403),
        ({"host": "127.0.0.1.other.test"}, 403, 403),
        ({"host": "proxy.test:443", "origin": "https://proxy.test"}, 403, 200),
        ({"origin": "https://app.test"}, 403, 200),
        ({"origin": "http://localhost:3000"}, 403, 403),
        ({"origin": "null"}, 403, 403),
    ],
)
def test_foreign_hosts_and_origins(server, strict, headers, usual, allowed):
    assert [running.post(request(), headers=headers).status_code for running in (server, strict)] == [usual, allowed]


def test_cors_only_when_asked(server, strict):
    headers = {
        "origin": "https://app.test",
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    replies = [
        httpx.options(f"{running.url}/v1/systemone", headers=headers, trust_env=False) for running in (server, strict)
    ]
    assert [reply.headers.get("access-control-allow-origin") for reply in replies] == [None, "https://app.test"]


def test_a_wide_address_without_a_key_gets_a_warning(folder, server):
    with Server(folder, "--host", "0.0.0.0") as wide:
        wait_until(lambda: "warning" in wide.log)
        assert wide.post(request(), headers={"host": "its.name.test"}).status_code == 200
    assert "warning" not in server.log and "http://127.0.0.1:" in server.log


def test_what_cannot_start_says_why_in_one_line(server, folder, tmp_path, capsys):
    cases = {
        "already in use": ["--port", server.port],
        "no config.json": ["--port", 0, "--model", tmp_path],
        "--port must": ["--port", 70000],
        "--max-queue must": ["--max-queue", 0],
        "API key": ["--api-key", ""],
        "--cors-origin": ["--cors-origin", "app.test"],
        "with --windows, --max-tokens must be at least 64": ["--port", 0, "--windows", "--max-tokens", 63],
        "with --window-tokens, --max-tokens": ["--port", 0, "--window-tokens", 100, "--max-tokens", 63],
    }
    for cause, flags in cases.items():
        assert main(["serve", "--model", str(folder), *map(str, flags)]) != 0
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_and_no_undescribed_reply(server, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--url", server.url]
    options = ["--checks", checks, "--max-examples", "60", "--seed", "0", "--request-timeout", "120"]
    run = subprocess.run(
        [*command, *options, "--suppress-health-check", "all"], capture_output=True, text=True, cwd=tmp_path
    )
    assert run.returncode == 0, run.stdout
    assert "Traceback" not in server.log and "failed with" not in server.log
