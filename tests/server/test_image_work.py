"""Where and how often the server decodes images. Events hold the decoding up, so nothing here depends on time."""

import asyncio
import itertools
import threading
from contextlib import contextmanager

import pytest

import umbel
from support.helpers import body_for, request
from support.pictures import encoded, letters, noise
from umbel.images import decoding
from umbel.server import image_work
from umbel.server.asking import Asking
from umbel.server.body import ParsedBody
from umbel.server.catalogue import Catalogue
from umbel.server.service import HELPER_THREADS, Service
from umbel.server.settings import Limits

GIVE_UP_SECONDS = 120  # only a failing test waits so long
SEEDS = itertools.count(1000)


def new_file():
    """An image that this process has not seen."""
    return encoded(noise(next(SEEDS), 90, 60))


class Decodings:
    """Records the thread of each decoding, and holds it up while `may_run` is clear."""

    def __init__(self, monkeypatch):
        self.threads = []
        self.may_run = threading.Event()
        self.may_run.set()
        self._decode = decoding.decode
        monkeypatch.setattr(decoding, "decode", self)

    def __call__(self, data, name):
        self.threads.append(threading.current_thread().name.partition("_")[0])
        assert self.may_run.wait(GIVE_UP_SECONDS)
        return self._decode(data, name)


@pytest.fixture
def decodings(monkeypatch):
    recorder = Decodings(monkeypatch)
    yield recorder
    recorder.may_run.set()


def service_of(model):
    return Service(Catalogue(model._runtime), Limits(), tokens_per_second=1)


@contextmanager
def scheduling(service):
    thread = threading.Thread(target=service.scheduler.run, name="scheduler")
    thread.start()
    try:
        yield service
    finally:
        service.scheduler.close()
        thread.join()


async def post(service, body):
    served = await asyncio.wait_for(Asking(service).together(ParsedBody(body, {})), GIVE_UP_SECONDS)
    return served.body


def showing(file):
    return request(None, images=[letters(file)])


async def until(condition):
    async with asyncio.timeout(GIVE_UP_SECONDS):
        while not condition():
            await asyncio.sleep(0.001)


@pytest.mark.parametrize(("step", "at_once"), [("image-check", image_work.CHECKING_THREADS), ("image-resize", 1)])
def test_text_is_answered_while_images_wait_to_be_decoded(vision_folder, decodings, step, at_once):
    model = umbel.load(vision_folder)
    files = [new_file() for _ in range(2 * HELPER_THREADS)]
    if step == "image-resize":
        for file in files:
            umbel.Image(file)  # a file that was seen is not checked again
    decodings.threads.clear()
    decodings.may_run.clear()

    async def scenario(service):
        waiting = [asyncio.create_task(post(service, showing(file))) for file in files]
        await until(lambda: len(decodings.threads) >= at_once)
        assert await post(service, request()) == body_for(model, request())
        assert decodings.threads == [step] * at_once and not any(task.done() for task in waiting)
        decodings.may_run.set()
        return await asyncio.gather(*waiting)

    with scheduling(service_of(model)) as service:
        replies = asyncio.run(scenario(service))
    assert set(decodings.threads) <= {"image-check", "image-resize"}
    cold = umbel.load(vision_folder, cache_bytes=0)
    assert replies == [body_for(cold, request(umbel.Image(file))) for file in files]


@pytest.mark.parametrize("detail", ["low", "high"])
@pytest.mark.parametrize("caches", [{"image_cache_bytes": 0}, {"cache_bytes": 0, "image_cache_bytes": 1 << 20}])
def test_either_cache_spares_all_decoding(vision_folder, decodings, caches, detail):
    file = new_file()
    with scheduling(service_of(umbel.load(vision_folder, detail=detail, **caches))) as service:
        for _ in range(2):
            asyncio.run(post(service, showing(file)))
            assert decodings.threads == ["image-check", "image-resize"]


def test_an_image_in_a_question_is_not_decoded_by_the_scheduler(vision_folder, decodings):
    question = {"type": "noul", "instructions": "Is it PIC?"}
    body = request(questions={"q": question}, assets={"PIC": {"data_base64": letters(new_file())}})
    with scheduling(service_of(umbel.load(vision_folder, cache_bytes=0))) as service:
        asyncio.run(post(service, body))
    assert decodings.threads == ["image-check", "image-resize"]


def test_pixels_wait_for_room_and_a_client_that_leaves_frees_its_share(vision_folder, decodings, monkeypatch):
    monkeypatch.setattr(image_work, "MAX_WAITING_BYTES", 1)
    model = umbel.load(vision_folder)
    engine = model._runtime.engine
    work = image_work.ImageWork()
    holders = []

    async def hold_pixels(file):
        prepared = model._runtime.decider.prepare(
            model._runtime.prompts.stem(umbel.Image(file)), request()["questions"]
        )
        async with work.pixels_ready(engine, image_work.uncached_tiles(engine, prepared.jobs)):
            holders.append(file)
            await asyncio.Event().wait()

    async def scenario(files):
        first, second = (asyncio.create_task(hold_pixels(file)) for file in files)
        await until(lambda: holders)
        await asyncio.wrap_future(work._resizer.submit(int))  # whatever was queued there has run
        assert decodings.threads.count("image-resize") == 1
        first.cancel()
        await until(lambda: holders == files)
        second.cancel()

    asyncio.run(scenario([new_file(), new_file()]))
    assert not engine.features._ready_pixels
