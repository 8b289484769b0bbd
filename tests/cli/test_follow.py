import json
import queue
import signal
import subprocess
import sys
import threading

import pytest

import umbel
from umbel.io.text import decode


def lines_of(stream):
    lines = queue.Queue()
    threading.Thread(target=lambda: [lines.put(line) for line in stream], daemon=True).start()
    return lambda: lines.get(timeout=60)


def heed_ctrl_c():
    """A job that a shell starts in the background ignores it, and so do its children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.posix
def test_follow_answers_each_change_and_outlives_a_bad_one(folder_of, tmp_path):
    folder, log, text = folder_of("qwen3_5_text"), tmp_path / "app.log", "a parcel came today\n" * 50
    model = umbel.load(folder)
    log.write_text(text)
    command = [sys.executable, "-m", "umbel", "ask", "--model", folder, "--follow", log, "--noul", "late=Late?"]
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c
    )
    answer, complaint = lines_of(process.stdout), lines_of(process.stderr)

    def computed_for(state):
        body = json.loads(answer())
        assert body["answers"]["late"]["noul"] == model.ask(state, {"q": umbel.Noul("Late?")})["q"].noul
        return body["x_computed_tokens"]

    def rotate(state):
        (tmp_path / "next").write_text(state)
        (tmp_path / "next").replace(log)

    try:
        assert computed_for(text) > 200
        with log.open("a") as file:
            file.write("it is late\n")
        assert computed_for(text + "it is late\n") == len(model.encode("it is late\n"))
        log.unlink()
        assert "No such file" in complaint()
        rotate("x" * 9000)
        assert "limit is 8,192" in complaint()
        rotate("new\n")
        computed_for("new\n")
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    finally:
        process.kill()


def test_half_a_letter_at_the_end_waits():
    assert decode("café".encode()[:-1], "log", growing=True).text == "caf"
    assert decode("café".encode("utf-16")[:-1], "log", growing=True).text == "caf"
    assert decode("café\n".encode("cp1252"), "log", growing=True).text == "café\n"
