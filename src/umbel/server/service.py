"""What all requests share: the models, the queue, and the threads."""

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from umbel.engine.engine import Engine
from umbel.engine.job import Job, Outcome
from umbel.server.body import Uploads
from umbel.server.catalogue import Catalogue
from umbel.server.image_work import ImageWork, uncached_tiles
from umbel.server.replies import overloaded
from umbel.server.scheduler import Scheduler
from umbel.server.settings import Limits

T = TypeVar("T")

HELPER_THREADS = 4  # that parse, tokenise and read out, beside the one that runs the model
MAX_RETRY_SECONDS = 10  # the official client gives up at once on a wait that would pass its 30 s


class Work(NamedTuple):
    """What answering a request took, for its headers and the log. It holds none of the request's text."""

    model: str
    readouts: Sequence[str]
    input_tokens: int
    state_tokens: int  # with the prompt's opening
    reused_tokens: int  # of those


class Served(NamedTuple):
    """A response's body, and the work behind it."""

    body: dict[str, Any]
    work: Work


class Service:
    """What the routes call. Its own fields change on the event loop's thread only.

    A request takes its model from `catalogue` once, so one that is under way during a reload ends on the old model.
    """

    def __init__(self, catalogue: Catalogue, limits: Limits, tokens_per_second: float) -> None:
        self.catalogue = catalogue
        self.limits = limits
        self.uploads = Uploads(limits.max_body_bytes, "--max-body-bytes", limits.upload_seconds)
        self.scheduler = Scheduler()
        self.image_work = ImageWork()
        self.accepted = 0  # requests that are not yet answered
        self.reused_tokens = 0
        self._tokens_per_second = tokens_per_second
        self._helpers = ThreadPoolExecutor(HELPER_THREADS, "helper")
        self._loading = ThreadPoolExecutor(1, "loading")

    @contextmanager
    def place_in_queue(self) -> Iterator[None]:
        """Counts a request as accepted within the block, or refuses it if the queue is full."""
        if self.accepted >= self.limits.max_queue:
            seconds_until_half_empty = math.ceil(self.scheduler.tokens_left / self._tokens_per_second / 2)
            message = f"the queue is full: its limit is {self.limits.max_queue:,} (--max-queue)"
            raise overloaded(message, min(max(seconds_until_half_empty, 1), MAX_RETRY_SECONDS))
        self.accepted += 1
        try:
            yield
        finally:
            self.accepted -= 1

    async def off_loop(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls the function on a helper thread."""
        return await asyncio.get_running_loop().run_in_executor(self._helpers, function, *arguments)

    async def load(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function that loads models. Those take turns on one thread, so a download holds up no helper."""
        return await asyncio.get_running_loop().run_in_executor(self._loading, function, *arguments)

    async def run(self, engine: Engine, jobs: list[Job]) -> dict[Job, Outcome]:
        """Has the scheduler compute the jobs."""
        tiles = await self.off_loop(uncached_tiles, engine, jobs) if engine.decoder.tower else []
        async with self.image_work.pixels_ready(engine, tiles):
            return await asyncio.wrap_future(self.scheduler.submit(engine, jobs))
