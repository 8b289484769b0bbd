"""Runs the examples of the page on clients against a real server, and compares them with the library's answers."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from support.pages import blocks
from umbel.server.body import parse_body
from umbel.server.settings import Limits

pytestmark = pytest.mark.torch  # it needs none, but these clients are installed only beside it
ADDRESS = "http://127.0.0.1:8000"


@pytest.fixture
def run_example(server, model, monkeypatch, tmp_path):
    """Runs the example that names a package. Returns its variables, and the library's answers to what it sent."""
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path))
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "true")  # or DSPy fetches a list of prices

    def run(package):
        (text,) = [text for text in blocks("clients.md", "python") if package in text]
        assert ADDRESS in text  # or it would call the hosted service
        names = {"__name__": "example"}
        with recording_proxy(server) as (url, bodies):
            exec(text.replace(ADDRESS, url), names)
        (body,) = bodies
        return names, model.ask(body["state"], body["questions"])

    return run


@contextmanager
def recording_proxy(server):
    """Yields the URL of a stand-in for the server, and the list of the bodies that it passes on."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            content = self.rfile.read(int(self.headers["content-length"]))
            headers = {name: self.headers[name] for name in ("content-type", "content-encoding") if self.headers[name]}
            bodies.append(parse_body(content, headers, Limits()).value)
            reply = server.client.post(self.path, content=content, headers=headers)
            self.send_response_only(reply.status_code)
            for header in reply.headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(reply.content)

    with HTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}", bodies
        finally:
            proxy.shutdown()


def test_the_official_client(run_example):
    names, expected = run_example("typesafe_sdk")
    assert names["refund"] == expected["refund"].noul


@pytest.mark.parametrize(("package", "variable"), [("pydantic_ai", "triage"), ("dspy", "routed")])
def test_typed_outputs(run_example, package, variable):
    names, expected = run_example(package)
    assert (names[variable].urgent, names[variable].team) == (expected["urgent"].noul > 0.5, expected["team"].choice)


def test_langchain(run_example):
    names, expected = run_example("langchain_typesafe")
    assert names["classified"].choices["team"].probabilities == expected["team"].probabilities
