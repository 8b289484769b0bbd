"""`/v1/rerank`, as plain HTTP and through Cohere's clients."""

import cohere
import pytest

import umbel
from support.helpers import request
from support.rerankers import write_reranker
from support.serving import Server

TEXTS = ["a parcel came today", "late", "the text is a letter " * 90, "late"]


def rerank(server, **body):
    return server.client.post("/v1/rerank", json={"query": "is it late", "documents": TEXTS} | body)


def ranked(reply):
    return [(result["index"], result["relevance_score"]) for result in reply.json()["results"]]


def test_it_gives_the_bits_of_rank_and_reuses_the_documents(server, model):
    expected = model.rank("is it late", TEXTS)
    first, again = rerank(server), rerank(server, model="jina-reranker-v2", top_n=2, return_documents=True)
    assert ranked(first) == expected and ranked(again) == expected[:2]
    assert [result["document"]["text"] for result in again.json()["results"]] == [TEXTS[i] for i, _ in expected[:2]]
    assert again.headers["x-umbel-reused-tokens"] == again.headers["x-umbel-state-tokens"]
    assert first.json()["x_fingerprint"] == model.fingerprint and first.json()["usage"]["total_tokens"] > 500
    assert ranked(rerank(server, documents=[])) == []


def test_short_documents_share_their_rounds(server):
    before = server.metric("umbel_rounds_total")
    assert len(ranked(rerank(server, documents=[f"parcel {number}" for number in range(100)]))) == 100
    assert server.metric("umbel_rounds_total") - before < 40


def test_objects_are_ranked_by_their_text_or_by_named_fields(server, model):
    objects = [{"text": text, "title": str(index), "id": 7} for index, text in enumerate(TEXTS)]
    assert ranked(rerank(server, documents=objects)) == model.rank("is it late", TEXTS)
    chosen = [{"title": each["title"], "text": each["text"]} for each in objects]
    assert ranked(rerank(server, documents=objects, rank_fields=["title", "text"])) == model.rank("is it late", chosen)


@pytest.mark.parametrize("client", [cohere.Client, cohere.ClientV2])
def test_coheres_clients(locked_server, model, client):
    with client(locked_server.key, base_url=locked_server.url) as connected:
        results = connected.rerank(model="rerank-v3.5", query="is it late", documents=TEXTS, top_n=3).results
    assert [(result.index, result.relevance_score) for result in results] == model.rank("is it late", TEXTS)[:3]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"query": " "}, 422, "not empty"),
        ({"documents": [{"body": "a"}]}, 422, "rank_fields"),
        ({"documents": [{"text": None}]}, 422, "rank_fields"),
        ({"documents": ["a"] * 1001}, 422, "--max-documents"),
        ({"top_n": 0}, 422, "top_n"),
        ({"documents": ["a", "#" * 9000]}, 400, "max_tokens_exceeded: document 1"),
        ({"documents": ["#" * 7000] * 20}, 400, "max_tokens_exceeded: the documents"),
    ],
)
def test_refusals_name_their_cause(server, body, status, cause):
    reply = rerank(server, **body)
    assert reply.status_code == status and cause in reply.text


def test_a_reranker_is_served_and_refuses_questions(tmp_path):
    folder = write_reranker(tmp_path)
    with Server(folder) as server:
        assert ranked(rerank(server)) == umbel.load(folder).rank("is it late", TEXTS)
        refused = server.post(request())
        assert server.client.get("/playground/models").json()["models"][0]["only_ranks"]
    assert refused.status_code == 400 and "/v1/rerank" in refused.text
