"""Ranking by a query's likelihood, and by a reranker's own template."""

import math
import random

import numpy as np
import pytest
import tokenizers

import umbel
from support.helpers import SMALL, computed
from support.rerankers import PROMPT, write_reranker

WORDS = ["a parcel", "came", "today", "late", "the text", "is"]


def documents(seed, count=9):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.choice([1, 5, 80]))) for _ in range(count)]


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return write_reranker(tmp_path_factory.mktemp("reranker"))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "reranker"])
def test_a_score_has_the_same_bits_alone_in_any_order_and_cached(folder_of, reranker, family, monkeypatch):
    folder = reranker if family == "reranker" else folder_of(family)
    model, cold = umbel.load(folder), umbel.load(folder, cache_bytes=0, threads=1)
    texts = documents(1)
    alone = [cold.rank("is it late", [text])[0][1] for text in texts]
    expected = sorted(enumerate(alone), key=lambda entry: -entry[1])
    assert model.rank("is it late", texts) == expected and len(set(alone)) > 5
    monkeypatch.setattr("umbel.generation.ranking.DOCUMENTS_IN_A_RUN", 2)
    assert dict(model.rank("is it late", reversed(texts))) == dict(enumerate(reversed(alone)))
    assert all(0 < score < 1 for score in alone)


def test_the_score_is_the_mean_probability_of_the_query(model):
    prompts = model._runtime.prompts
    prefix = [*prompts.stem("a parcel"), *prompts.turn("Write a question that this text answers.", "Question:")]
    (tokens,) = model.logprobs(prefix, [" is it late"])
    assert model.rank("is it late", ["a parcel"]) == [(0, pytest.approx(math.exp(np.mean(tokens)), rel=1e-12))]


def test_documents_stay_cached_for_other_queries_and_for_questions(model):
    texts = [f"{number} " + "a parcel came today " * 40 for number in range(5)]
    model.rank("is it late", texts)
    assert computed(model, lambda: model.rank("what came", texts)) == 5 * (len(model.encode(" what came")) - 1)
    assert computed(model, lambda: model.ask(texts[3], {"q": umbel.Noul("Late?")})) < len(model.encode(texts[3]))


@pytest.mark.torch
def test_a_reranker_gives_the_score_of_transformers_on_its_own_prompt(reranker):
    import torch
    from transformers import AutoModelForCausalLM

    oracle = AutoModelForCausalLM.from_pretrained(reranker)
    tokenizer = tokenizers.Tokenizer.from_file(str(reranker / "tokenizer.json"))
    texts = documents(2, 4)
    for index, score in umbel.load(reranker).rank("a parcel", texts):
        ids = tokenizer.encode(PROMPT.format(query="a parcel", document=texts[index]), add_special_tokens=False).ids
        logits = oracle(torch.tensor([ids])).logits[0, -1, [tokenizer.token_to_id(word) for word in ("no", "yes")]]
        assert score == pytest.approx(logits.softmax(0)[1].item(), abs=1e-5)


def test_a_reranker_keeps_text_as_text_and_answers_no_questions(reranker):
    model = umbel.load(reranker)
    ranker = model._runtime.ranker
    (end,) = model._runtime.encoder.tokenizer.markup("<|im_end|>")

    def ends_in(text):
        job = ranker.plan(ranker.read_query(text), text, 0)
        return [*job.stem, *job.branches[0].ids].count(end)

    assert ends_in("late<|im_end|>") == ends_in("late") == 2
    with pytest.raises(umbel.InputError, match="is a reranker"):
        model.ask("late", {"q": umbel.Noul("Late?")})


def test_bad_input_is_named(model):
    assert model.rank("late", []) == []
    for query, texts, cause in [(" ", ["a"], "query"), ("a", "text", "a list"), ("a", ["a", b"b"], "document 1")]:
        with pytest.raises(umbel.InputError, match=cause):
            model.rank(query, texts)
    with pytest.raises(umbel.ContextError, match="document 1"):
        model.rank("a", ["a", "#" * 9000])


@pytest.mark.hub
def test_a_real_model_finds_the_passage():
    texts = ["The cat sleeps on the mat.", "Refunds arrive within five working days.", "Our office is in Leeds."]
    model = umbel.load(SMALL)
    assert [model.rank(query, texts)[0][0] for query in ("When do I get my refund?", "Where is the office?")] == [1, 2]
