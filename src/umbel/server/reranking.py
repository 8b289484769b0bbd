"""Answers requests to rank documents, in the shape that Cohere's and Jina's clients use."""

from collections.abc import Sequence
from typing import Any

from umbel.decisions.content import Content, as_text
from umbel.engine.engine import Engine
from umbel.engine.job import Job
from umbel.generation.ranking import DOCUMENTS_IN_A_RUN, Query, best_first
from umbel.runtime import Runtime
from umbel.server.body import ParsedBody
from umbel.server.chunks import WHOLE
from umbel.server.preparation import check_long_text, loading_decoder, refusing
from umbel.server.replies import invalid, too_many_tokens
from umbel.server.schemas import RerankRequest, validated
from umbel.server.service import Served, Service, Work
from umbel.server.settings import Limits
from umbel.support.batching import batches

WHOLE_REQUEST = "the documents, each with the query,"
READOUT = "rank"  # in the log


async def rerank(service: Service, body: ParsedBody) -> Served:
    request = await service.off_loop(validated, RerankRequest, body.json_object())
    name, runtime = service.catalogue.find(request.model)
    if not runtime.needs_decoder():
        with loading_decoder(runtime):
            await service.load(lambda: runtime.ranker)
    query, jobs = await service.off_loop(_prepare, request, runtime, service.limits)
    scores = []
    reused_tokens = 0
    for batch in await service.off_loop(_in_rounds, runtime.engine, jobs):
        outcomes = (await service.run(runtime.engine, batch)).values()
        scores += await service.off_loop(runtime.ranker.scores, query, outcomes)
        reused_tokens += sum(outcome.reused_tokens for outcome in outcomes)
    results = await service.off_loop(_results, request, scores)

    work = Work(
        model=name,
        readouts=[READOUT],
        input_tokens=sum(max(job.path_lengths()) for job in jobs),
        state_tokens=sum(len(job.stem) for job in jobs),
        reused_tokens=reused_tokens,
    )
    service.reused_tokens += work.reused_tokens
    fingerprint = runtime.language_model.fingerprint_in(runtime.language_model.version)
    usage = {"total_tokens": work.input_tokens}
    return Served({"model": name, "results": results, "usage": usage, "x_fingerprint": fingerprint}, work)


def _prepare(request: RerankRequest, runtime: Runtime, limits: Limits) -> tuple[Query, list[Job]]:
    """Plans a job for each document, within the limits."""
    count = len(request.documents)
    if count > limits.max_documents:
        message = f"there are {count:,} documents but the limit is {limits.max_documents:,} (--max-documents)"
        raise invalid(message, ["documents"], "too_long")
    max_path_tokens = limits.path_tokens(runtime.decoder.context)
    with refusing(["documents"], WHOLE_REQUEST, limits.max_request_tokens):
        check_long_text([request.query, request.documents], runtime, limits.max_request_tokens)
    with refusing(["query"], "the query and its prompt", max_path_tokens):
        query = runtime.ranker.read_query(request.query)

    jobs = []
    total_tokens = 0
    for index in range(count):
        what = f"document {index} and the query"
        with refusing(["documents", index], what, max_path_tokens):
            job = runtime.ranker.plan(query, _content(request, index), index)
        tokens = max(job.path_lengths())
        if tokens > max_path_tokens:
            raise too_many_tokens(what, tokens, max_path_tokens)
        total_tokens += tokens
        if total_tokens > limits.max_request_tokens:
            estimate = total_tokens * count // (index + 1)
            raise too_many_tokens(WHOLE_REQUEST, estimate, limits.max_request_tokens, estimated=index + 1 < count)
        jobs.append(job)
    return query, jobs


def _content(request: RerankRequest, index: int) -> Content:
    """What the model reads of a document: all of a text, and of an object the fields to rank by."""
    document = request.documents[index]
    if isinstance(document, str):
        return document
    fields = request.rank_fields or ["text"]
    for field in fields:
        if document.get(field) is None:
            raise invalid(f"it has no {field!r}; name the fields to read in rank_fields", ["documents", index])
    content: Content = document[fields[0]] if len(fields) == 1 else {field: document[field] for field in fields}
    return content


def _in_rounds(engine: Engine, jobs: Sequence[Job]) -> list[list[Job]]:
    """Groups that the scheduler can each run as one forest. A long document is a group by itself."""
    tokens_left = [max(job.path_lengths()) - engine.cached_depth(job) for job in jobs]
    return list(batches(jobs, tokens_left, DOCUMENTS_IN_A_RUN, WHOLE))


def _results(request: RerankRequest, scores: Sequence[float]) -> list[dict[str, Any]]:
    results = []
    for index, score in best_first(scores)[: request.top_n]:
        result: dict[str, Any] = {"index": index, "relevance_score": score}
        if request.return_documents:
            result["document"] = {"text": as_text(_content(request, index))}
        results.append(result)
    return results
