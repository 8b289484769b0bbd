"""The same job on Ray Data, with one model in each worker. Needs the `ray` extra."""

import json
import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from umbel.errors import ModelError, UmbelError
from umbel.labelling.answering import RowState
from umbel.labelling.task import Entry, Task
from umbel.runtime.loader import Loader, LoadSettings, ModelChoice, Source
from umbel.support.extras import needed

MAX_CHUNK_ROWS = 128
MIN_CHUNKS_FOR_A_WORKER = 8  # so that all finish at about the same time
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_BACKEND_LOG_LEVEL": "fatal"}
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # on every system, despite its name


@dataclass(frozen=True, kw_only=True)
class WorkerPlan:
    """All that a worker needs to give the entries that the job's own process would."""

    task: Task
    choice: ModelChoice
    settings: LoadSettings
    fingerprint: str  # that its model must have
    header: list[str]  # of the table
    notes: bool  # whether there is a column for them

    @property
    def threads(self) -> int:
        return self.settings.threads or 1

    @property
    def gpus(self) -> int:
        return 1 if self.settings.device.startswith("cuda") else 0

    def portable(self) -> "WorkerPlan":
        """The same plan for a process that has another working directory, and must keep to its share of the cores."""
        return replace(
            self,
            task=replace(self.task, path=os.path.abspath(self.task.path)),
            choice=self.choice._replace(model=_absolute(self.choice.model), adapter=_absolute(self.choice.adapter)),
            settings=replace(self.settings, threads=self.threads),
        )


class ChunkSource:
    """Reads the table on the machine that has it, and holds each chunk until its answers are in the journal."""

    def __init__(self, task: Task, first: int, end: int, chunk_rows: int) -> None:
        self._rows = task.row_states(task.states(), first, end)
        self._chunk_rows = chunk_rows
        self._held: dict[int, list[RowState]] = {}
        self._chunks_read = 0

    def chunk(self, number: int) -> list[RowState]:
        while self._chunks_read <= number:
            self._held[self._chunks_read] = list(islice(self._rows, self._chunk_rows))
            self._chunks_read += 1
        return self._held.get(number, [])

    def release(self, number: int) -> None:
        self._held.pop(number, None)


class Worker:
    """Holds a model, and answers the chunks whose numbers it is given. `source` is the handle of a `ChunkSource`."""

    def __init__(self, source: Any, plan: WorkerPlan) -> None:
        self._source = source
        # Ray would start a failing worker again and again, so a problem goes back with the first chunk instead.
        self._problem = ""
        try:
            model = Loader(plan.settings).load(*plan.choice)
            if model.fingerprint_for(plan.task.questions) != plan.fingerprint:
                raise ModelError("its model has another fingerprint; all machines need the same Umbel and weights")
            columns = plan.task.columns(model, plan.header, notes=plan.notes)
            self._answerer = plan.task.answerer(model, columns)
        except UmbelError as error:
            self._problem = f"a worker cannot answer: {error}"

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        number = int(batch["item"][0])
        entries = []
        if not self._problem:
            rows = _library("ray").get(self._source.chunk.remote(number))
            entries = [entry for forest in self._answerer.answer(rows) for entry in forest]
        # As JSON, the cells keep their types on the way through Ray's tables.
        reply = json.dumps({"problem": self._problem, "entries": entries})
        return {"number": [number], "reply": np.array([reply], object)}


def answer_on_cluster(address: str, plan: WorkerPlan, first: int, end: int) -> Iterator[list[Entry]]:
    """The entries of the rows from `first` up to `end`, in order, a chunk at a time."""
    plan = plan.portable()
    with _joined(address) as ray:
        workers = _count_workers(ray, plan)
        even_share = (end - first) // (workers * MIN_CHUNKS_FOR_A_WORKER)
        chunk_rows = max(1, min(MAX_CHUNK_ROWS, even_share))
        chunks = math.ceil((end - first) / chunk_rows)

        node = ray.get_runtime_context().get_node_id()
        on_this_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        source_class = ray.remote(ChunkSource).options(num_cpus=0, scheduling_strategy=on_this_node)
        source = source_class.remote(plan.task, first, end, chunk_rows)

        for number, result in enumerate(_map_chunks(source, plan, chunks, min(workers, chunks))):
            reply = json.loads(result["reply"])
            if reply["problem"]:
                raise ModelError(reply["problem"])
            if result["number"] != number:
                raise ModelError("Ray gave a chunk out of order")
            yield [Entry(*entry) for entry in reply["entries"]]
            source.release.remote(number)


def _library(name: str) -> Any:
    return needed(name, "ray", "--ray")


def _absolute(source: Source | None) -> Source | None:
    """A folder's absolute path. A name on the hub stays as it is."""
    return os.path.abspath(source) if source and os.path.isdir(source) else source


@contextmanager
def _joined(address: str) -> Iterator[Any]:
    """Gives the `ray` module, connected to a cluster. Its failures become one-line errors."""
    is_local = address == "local"
    environment = QUIET | LOOPBACK if is_local else QUIET
    for name, value in environment.items():
        os.environ.setdefault(name, value)  # before Ray is imported
    _library("ray.data")
    ray = _library("ray")
    local_options = {"include_dashboard": False} if is_local else {}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local_options)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UmbelError(f"cannot join Ray at {address}: {error}") from None
    try:
        yield ray
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise UmbelError(f"the cluster failed; the same command goes on from here: {cause}") from None
    finally:
        ray.shutdown()


def _count_workers(ray: Any, plan: WorkerPlan) -> int:
    """How many workers the cluster has room for."""
    resources = ray.cluster_resources()
    workers = int(resources.get("CPU", 0)) // plan.threads
    if plan.gpus:
        workers = min(workers, int(resources.get("GPU", 0)))
    if workers < 1:
        and_gpu = " and a GPU" if plan.gpus else ""
        raise UmbelError(f"the cluster has no room for a worker with {plan.threads} thread(s){and_gpu}")
    return workers


def _map_chunks(source: Any, plan: WorkerPlan, chunks: int, workers: int) -> Iterator[dict[str, Any]]:
    """Hands the chunks' numbers to a pool of workers, and gives their results in order."""
    data = _library("ray.data")
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context = data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    results = data.from_items(list(range(chunks)), override_num_blocks=chunks).map_batches(
        Worker,
        fn_constructor_args=(source, plan),
        compute=data.ActorPoolStrategy(min_size=1, max_size=workers, initial_size=workers),
        batch_size=1,
        num_cpus=plan.threads,
        num_gpus=plan.gpus,
    )
    yield from results.iter_rows()
