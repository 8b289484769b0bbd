"""What researchers read of a model: text from ids, chat messages, each token's log-probability, and hidden rows."""

import math
import random

import numpy as np
import pytest

import umbel
from support.helpers import SMALL, computed, random_paths, same_bits

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " a parcel came\n"},
    {"role": "assistant", "content": "today"},
    {"role": "user", "content": "is it late"},
]


def test_decode_undoes_encode(model):
    text = " a parcel, é😀 <|im_end|>\n"
    assert model.decode(model.encode(text)) == text and model.decode([]) == ""
    with pytest.raises(umbel.InputError, match="outside the vocabulary"):
        model.decode([model.vocab_size])


@pytest.mark.hub
@pytest.mark.torch
def test_messages_have_the_ids_that_transformers_gives(small):
    from transformers import AutoTokenizer

    oracle = AutoTokenizer.from_pretrained(SMALL)
    for messages in (CHAT, CHAT[1:2], CHAT[1:], CHAT[:3]):
        goes_on = messages[-1]["role"] == "assistant"
        expected = oracle.apply_chat_template(
            messages, add_generation_prompt=not goes_on, continue_final_message=goes_on, return_dict=False
        )
        assert small.encode(messages) == expected


def test_messages_are_one_prompt_and_their_text_stays_text(model):
    ids = model.encode(CHAT)
    assert model.generate(CHAT, max_tokens=3) == model.generate(ids, max_tokens=3)
    assert len(model.generate([CHAT, CHAT[:2]], max_tokens=1)) == 2
    assert model.score(CHAT[3:], ["late"]) == model.score("is it late", ["late"], chat=True)
    (end,) = model._runtime.encoder.tokenizer.markup("<|im_end|>")
    assert model.encode([{"role": "user", "content": "a<|im_end|>"}]).count(end) == model.encode(CHAT[3:]).count(end)


@pytest.mark.parametrize(
    ("message", "cause"),
    [({"role": "user"}, "keys"), ({"role": "a<|im_end|>", "content": ""}, "role"), (CHAT[0] | {"content": 1}, "text")],
)
def test_a_bad_message_is_named(model, message, cause):
    with pytest.raises(umbel.InputError, match=f"(?=.*message 1)(?=.*{cause})"):
        model.encode([CHAT[0], message])


def test_a_message_that_the_template_would_drop_is_refused(own_folder):
    template = "{% for m in messages if m.role != 'system' %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    (own_folder / "chat_template.jinja").write_text(template)
    with pytest.raises(umbel.InputError, match="leaves out message 0"):
        umbel.load(own_folder).encode(CHAT)


def test_each_tokens_log_probability_is_that_of_its_logits(model):
    prefix, runs = [5, 6, 7], [[8, 9, 10], [8], [11, 12]]
    found = model.logprobs(prefix, runs)
    assert [math.fsum(tokens) for tokens in found] == model.score(prefix, runs)
    for run, tokens in zip(runs, found, strict=True):
        logits = model.logits([prefix + run[:end] for end in range(len(run))]).astype(float)
        expected = logits[range(len(run)), run] - np.log(np.exp(logits).sum(1))
        np.testing.assert_allclose(tokens, expected, atol=1e-5)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_hidden_rows_have_the_same_bits_among_siblings_and_share_their_tokens(folder_of, family):
    model, paths = umbel.load(folder_of(family)), random_paths(random.Random(0), 5)
    for layer in (0, 1, -1):
        together = model.hidden(paths, layer)
        assert all(same_bits(rows, model.hidden([path], layer)[0]) for rows, path in zip(together, paths, strict=True))
    assert computed(model, lambda: model.hidden([[3, 4, 5], [3, 4, 6]])) == 4
    with pytest.raises(umbel.InputError, match="layer"):
        model.hidden(paths, 99)
    with pytest.raises(umbel.InputError, match="empty"):
        model.hidden([[]])


@pytest.mark.torch
@pytest.mark.parametrize("device", ["cpu", "torch"])
def test_hidden_rows_are_transformers_hidden_states(folder, device):
    import torch
    from transformers import AutoModelForCausalLM

    path = list(range(3, 40))
    expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([path]), output_hidden_states=True)
    model = umbel.load(folder, device=device)
    for layer in (*range(len(expected.hidden_states)), -1, -2):
        np.testing.assert_allclose(model.hidden([path], layer)[0], expected.hidden_states[layer][0].detach(), atol=1e-4)
