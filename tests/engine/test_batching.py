"""A request's answer does not depend on what else the engine is doing."""

import threading

import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from steering import EngineError, RequestError
from steering.request import Generation
from tests import reference, tiny

SYSTEM = {"role": "system", "content": tiny.STORY * 2}


def chat(question):
    return [SYSTEM, {"role": "user", "content": question}]


def together(model, requests):
    futures = [model.start(Generation.parse(request)) for request in requests]
    return [future.result() for future in futures]


@pytest.fixture(scope="module")
def stock(device):
    return tiny.stock(device=device)


@pytest.fixture
def serve(stock, tmp_path):
    models = []

    def start(**limits):
        models.append(tiny.serve(stock, tiny.bundle(stock), tmp_path, **limits))
        return models[-1]

    yield start
    for model in models:
        model.close()


def test_strength_zero_after_a_steered_request_is_the_plain_answer(serve):
    plain = serve().generate("Who lit it?", max_tokens=20)
    model = serve()
    assert model.generate("Who lit it?", max_tokens=20, strength=2).text != plain.text
    assert model.generate("Who lit it?", max_tokens=20, strength=0).text == plain.text


@pytest.mark.parametrize("order", [(True, False), (False, True)])
def test_steered_and_plain_requests_that_share_a_prefix_equal_a_fresh_servers(serve, order):
    model = serve()
    for steer in order * 2:
        options = {"max_tokens": 20, "steer": steer}
        fresh = serve().generate(chat(tiny.STORY), **options)
        assert model.generate(chat(tiny.STORY), **options).text == fresh.text


def test_each_row_of_a_batch_gets_the_correction_that_it_gets_alone(serve):
    requests = [
        {"prompt": prompt, "max_tokens": 20, **options}
        for prompt in ("Who?", tiny.STORY * 4)
        for options in ({"strength": 2}, {"strength": -2}, {})
    ]
    batch = together(serve(step_tokens=64), requests)
    assert len({answer.text for answer in batch}) == len(requests)
    for request, answer in zip(requests, batch, strict=True):
        alone = serve().generate(**request)
        assert answer.text == alone.text
        if answer.steering:
            assert answer.steering.norm == pytest.approx(alone.steering.norm, rel=1e-4)


def test_a_prompt_wholly_in_the_cache_is_corrected_from_its_own_last_token(serve, stock):
    model = serve()
    model.generate(tiny.STORY * 3, max_tokens=5)
    flow = tiny.bundle(stock).flow
    expected = reference.generate(stock, tiny.tokenizer(), tiny.STORY * 3, flow, 1, 20)
    assert reference.written(model.generate(tiny.STORY * 3, max_tokens=20, steer=True)) == expected


def test_decoding_from_the_cache_scores_as_one_full_forward_does(serve, stock):
    model, ids = serve(), tiny.tokenizer()(" the old keeper").input_ids
    bias = dict.fromkeys(ids, 30)  # whole words, which tokenize back to themselves
    answer = model.generate("Who?", max_tokens=30, steer=True, confidence=True, logit_bias=bias)
    flow = tiny.bundle(stock).flow
    expected = reference.logprob(stock, tiny.tokenizer(), "Who?", answer.text, flow, 1)
    chances = torch.tensor([token.probability for token in answer.confidence.tokens])
    assert chances.log().sum().item() == pytest.approx(expected, rel=1e-4)


@pytest.fixture(scope="module")
def cramped_and_roomy(stock, tmp_path_factory):
    folder, fitted = tmp_path_factory.mktemp("cramped"), tiny.bundle(stock)
    with (
        tiny.serve(stock, fitted, folder, kv_cache_gib=0.0003, step_tokens=24) as cramped,
        tiny.serve(stock, fitted, folder, draft_rows=0) as roomy,
    ):
        yield cramped, roomy


@hypothesis_settings(max_examples=15)
@given(
    st.lists(
        st.fixed_dictionaries(
            {
                "messages": st.sampled_from(["Who?", "Who lit it?", tiny.STORY[:90]]).map(chat),
                "max_tokens": st.integers(1, 50),
                "steer": st.booleans(),
                "confidence": st.booleans(),
                "temperature": st.sampled_from([0, 0.3, 1]),
                "top_p": st.sampled_from([1, 0.7]),
                "seed": st.integers(0, 3),
            }
        ),
        min_size=1,
        max_size=8,
    )
)
def test_waiting_preemption_and_drafts_change_no_answer(cramped_and_roomy, requests):
    cramped, roomy = cramped_and_roomy
    for request, answer in zip(requests, together(cramped, requests), strict=True):
        alone = together(roomy, [request])[0]
        assert (answer.text, answer.usage) == (alone.text, alone.usage)
        if alone.confidence:
            expected = pytest.approx(alone.confidence.probability, abs=1e-3)
            assert answer.confidence.probability == expected
    assert cramped.served.engine.load == (0, 0, 0)


def test_drafts_save_steps_on_a_repetitive_answer(serve, monkeypatch):
    model, steps = serve(), []
    runner = model.served.engine._runner
    monkeypatch.setattr(
        runner, "forward", lambda s, real=runner.forward: steps.append(1) or real(s)
    )
    answer = model.generate("Who?", max_tokens=60, logit_bias={300: 100})
    assert answer.usage.completion_tokens == 60
    assert len(steps) < 20


def test_a_row_that_turns_nan_fails_alone_and_leaves_its_pages_clean(device, tmp_path):
    stock = tiny.stock(device=device)
    fitted = tiny.bundle(stock)
    stock.model.embed_tokens.weight.data[tiny.tokenizer().encode("~")[0]] = torch.nan
    with tiny.serve(stock, fitted, tmp_path, kv_cache_gib=0.0003) as model:
        expected = reference.generate(stock, tiny.tokenizer(), "Who?", fitted.flow, 1, 30)
        options = {"max_tokens": 30, "steer": True}
        for _ in range(3):
            good = model.start(Generation(prompt="Who?", **options))
            bad = model.start(Generation(prompt="Who?~" + tiny.STORY * 3, **options))
            with pytest.raises(EngineError, match="NaN"):
                bad.result()
            assert reference.written(good.result()) == expected


def test_a_step_that_runs_out_of_memory_fails_its_requests_and_the_next_is_served(
    serve, monkeypatch
):
    model = serve()
    expected = model.generate("Who?", max_tokens=5).text

    def exhausted(_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(model.served.engine._runner, "forward", exhausted)
        with pytest.raises(EngineError, match="OutOfMemoryError"):
            model.generate("Who?", max_tokens=5)
    assert model.generate("Who?", max_tokens=5).text == expected


def test_a_cancelled_request_stops_within_a_step_running_or_queued(serve):
    model, heard = serve(max_running=1, draft_rows=0), []
    started, cancelled = threading.Event(), threading.Event()

    def listener(text):
        heard.append(text)
        started.set()
        cancelled.wait()

    request = Generation(prompt="Who?", ignore_eos=True)
    futures = [model.start(request, listener=listener) for _ in range(2)]
    started.wait()
    assert all(future.cancel() for future in futures)
    cancelled.set()
    model.generate("Who?", max_tokens=2)
    assert len(heard) == 1
    assert model.served.engine.load == (0, 0, 0)


def test_a_request_that_could_never_fit_the_cache_is_refused_at_once(serve):
    model = serve(kv_cache_gib=0.0002)
    with pytest.raises(RequestError, match="maximum context length is"):
        model.generate("Who?", max_tokens=400)
    answer = model.generate("Who?", ignore_eos=True)
    assert answer.usage.total_tokens == model.served.engine.cache_tokens
