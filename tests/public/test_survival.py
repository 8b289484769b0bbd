"""Forks, Ctrl-C and a refusal of memory leave a model that gives the same bits."""

import multiprocessing
import random
import subprocess
import sys
import threading
import time

import pytest

from support.helpers import same_bits, tokens


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_while_other_threads_work(model):
    path, stop = tokens(random.Random(0), 200), threading.Event()
    expected = model.logits([path])

    def work(seed):
        draw = random.Random(seed)
        while not stop.is_set():
            model.logits([tokens(draw, 100)])
            with model._runtime.engine.cache._lock:  # so that forks fall inside it
                time.sleep(0.005)

    workers = [threading.Thread(target=work, args=(seed,)) for seed in range(2)]
    [worker.start() for worker in workers]
    try:
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(
                target=lambda: sys.exit(0 if same_bits(model.logits([path]), expected) else 1), daemon=True
            )
            child.start()
            child.join(60)
            assert child.exitcode == 0
    finally:
        stop.set()
        [worker.join() for worker in workers]


def test_ctrl_c_in_the_middle_of_a_run(model, monkeypatch):
    draw = random.Random(1)
    paths = [tokens(draw, 900) for _ in range(20)]
    expected = model.logits(paths[:2])
    before = model.stats
    decoder = model._runtime.decoder
    run, pass_sizes = decoder.run, []

    def interrupt_the_third_pass(layers, rows, *rest):
        if len(pass_sizes) == 2:
            raise KeyboardInterrupt
        pass_sizes.append(len(rows))
        return run(layers, rows, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(decoder, "run", interrupt_the_third_pass)
        model.logits(paths)
    assert model.stats.computed_tokens == before.computed_tokens + sum(pass_sizes)
    assert model.stats.cache_bytes == before.cache_bytes
    assert same_bits(model.logits(paths[:2]), expected)


STARVED = """
import resource, sys, umbel
model = umbel.load(sys.argv[1], threads=2)
expected, held = model.logits([[5, 6, 7] * 100]).tobytes(), []
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (40 << 20), resource.RLIM_INFINITY))
for make in (lambda: model.read([len(held) % 300, len(held) // 300] * 400), lambda: umbel.load(sys.argv[1])):
    try:
        while True:
            held.append(make())
    except MemoryError as error:
        held.clear()
        model.clear_cache()
        print(error)
resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
print(model.logits([[5, 6, 7] * 100]).tobytes() == expected)
"""


@pytest.mark.linux
@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space as Linux does")
def test_running_out_of_memory(folder):
    done = subprocess.run([sys.executable, "-c", STARVED, folder], capture_output=True, text=True, timeout=120)
    *errors, same = done.stdout.splitlines()
    assert done.returncode == 0 and same == "True", done.stderr
    assert len(errors) == 2 and "memory" in errors[1]
