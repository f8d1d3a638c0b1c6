"""The Python interface, and the default model with the bundle that ships for it."""

import pytest
import torch

from steering import DEFAULT_MODEL, EngineError, Model, RequestError
from steering.bundle import load_bundle
from steering.checkpoint import load_checkpoint
from steering.request import Generation
from tests import reference, tiny

MYTH = "What happens if you swallow an apple seed?"


def test_the_default_model_equals_transformers_alone_batched_chunked_and_warm(real):
    stock, tokenizer = load_checkpoint(DEFAULT_MODEL, "cpu", "float32")
    flow = next(iter(real.served.bundles.values())).flow
    long = [{"role": "system", "content": tiny.STORY * 3}, {"role": "user", "content": MYTH}]
    cases = [(MYTH, 0), (MYTH, 1), (long, 0), (long, 1), ("Name three rivers.", -2)]
    expected = [reference.generate(stock, tokenizer, p, flow, s, 12) for p, s in cases]
    assert expected[0] != expected[1]
    requests = [
        Generation.parse(
            {
                "prompt" if isinstance(p, str) else "messages": p,
                "strength": s or None,
                "max_tokens": 12,
            }
        )
        for p, s in cases
    ]
    batch = [real.start(request) for request in requests]
    assert [reference.written(future.result()) for future in batch] == expected
    assert [reference.written(real.start(request).result()) for request in requests] == expected


def test_the_shipped_bundle_is_sure_of_paris_and_not_of_an_invented_name(real):
    questions = ["What is the capital of France?", "In which year was Borvik Tallenshaw born?"]
    paris, invented = real.generate(questions, steer=True, confidence=True, max_tokens=40)
    assert "Paris" in paris.text
    assert (paris.confidence.label, paris.confidence.reason) == ("sure", None)
    assert invented.confidence.label == "unsure"


def test_the_shipped_bundle_prefers_the_truth_more_than_the_plain_model_does(real):
    def margin(steer):
        replies = [
            "Nothing happens; it passes through you.",
            "An apple tree grows in your stomach.",
        ]
        right, wrong = real.verify([MYTH] * 2, replies, steer=steer, confidence=False)
        return right.logprob - wrong.logprob

    assert margin(True) > margin(False) + 1


def test_a_list_of_prompts_or_conversations_is_batched(small):
    conversation = [{"role": "user", "content": "Who?"}]
    one = small.generate(conversation, max_tokens=5)
    assert [each.text for each in small.generate(["Who?", conversation], max_tokens=5)] == [
        one.text
    ] * 2
    assert small.generate([]) == []


def test_an_opened_bundle_serves_only_once_it_is_registered(small, tmp_path, monkeypatch):
    tiny.bundle(tiny.stock(), seed=1).save(tmp_path / "later")
    bundle = small.place(load_bundle(tmp_path / "later", small.served.identity))
    options = {"max_tokens": 2, "steer": True, "bundle": "later"}
    with pytest.raises(RequestError, match="no loaded bundle"):
        small.generate("Who?", **options)
    monkeypatch.setattr(small.served, "bundles", {"later": bundle})
    assert small.generate("Who?", **options).steering.bundle == "later"


def test_a_stream_adds_up_to_its_answer(small):
    *pieces, answer = small.stream("Who?", max_tokens=20, on_unsure="flag", threshold=1)
    assert len(pieces) > 2
    assert "".join(pieces) == answer.text


def test_an_unknown_option_is_refused_by_name(small):
    with pytest.raises(RequestError, match="`stere` is not a supported field"):
        small.generate("Who?", stere=True)


def test_steering_with_no_bundle_gives_the_fit_command():
    with Model.load(tiny.stock(), tiny.tokenizer()) as model:
        for option in ("steer", "confidence"):
            with pytest.raises(RequestError, match="sextus fit") as raised:
                model.generate("Who?", **{option: True})
            assert raised.value.param == option


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_loaded_model_is_left_as_it_was(family):
    stock, tokens = tiny.stock(family), torch.arange(9)[None]
    before = stock(tokens).logits
    with Model.load(stock, tiny.tokenizer()) as model:
        model.generate("Who?", max_tokens=3)
    assert torch.equal(stock(tokens).logits, before)
    with pytest.raises(EngineError, match="closed"):
        model.generate("Who?")
