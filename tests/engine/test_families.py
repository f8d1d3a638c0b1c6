"""Every accepted family against its stock forward, on each device; the others are refused."""

import pytest
import torch
from accelerate import dispatch_model

from steering import LoadError, Model
from steering.engine import devices, linear
from tests import reference, tiny
from tests.conftest import needs_gpu

PROMPTS = [
    "Who lit the lamp?",
    tiny.STORY * 3,
    [{"role": "system", "content": tiny.STORY * 2}, {"role": "user", "content": "And then what?"}],
]


def assert_equals_stock(stock, fitted, folder, **limits):
    with tiny.serve(stock, fitted, folder, **limits) as model:
        for strength in (0, 1):
            options = {"strength": strength} if strength else {}
            expected = [
                reference.generate(stock, tiny.tokenizer(), each, fitted.flow, strength, 40)
                for each in PROMPTS
            ]
            for _ in ("cold", "warm"):
                answers = model.generate(PROMPTS, max_tokens=40, **options)
                assert list(map(reference.written, answers)) == expected
            assert (
                reference.written(model.generate(PROMPTS[1], max_tokens=40, **options))
                == expected[1]
            )


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_plain_and_steered_answers_equal_the_stock_models(family, device, tmp_path):
    stock = tiny.stock(family, device)
    assert_equals_stock(stock, tiny.bundle(stock), tmp_path, step_tokens=50)


@pytest.mark.parametrize("layer", [0, tiny.LAYERS - 1])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_bundle_on_the_first_or_last_block_works(family, layer, device, tmp_path):
    stock = tiny.stock(family, device)
    assert_equals_stock(stock, tiny.bundle(stock, layer), tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_a_float32_bundle_on_a_half_precision_model_is_within_rounding(
    family, dtype, device, tmp_path
):
    exact = tiny.stock(family, device)
    fitted, text = tiny.bundle(exact), "The ships knew where the rocks were."
    with tiny.serve(tiny.stock(family, device).to(dtype), fitted, tmp_path) as model:
        for prompt in PROMPTS:
            expected = reference.logprob(exact, tiny.tokenizer(), prompt, text, fitted.flow, 1)
            assert model.verify(prompt, text, steer=True).logprob == pytest.approx(
                expected, rel=0.02
            )
        assert model.generate(PROMPTS[0], max_tokens=9, steer=True, confidence=True).confidence


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_8_bit_weights_stay_close_and_are_refused_without_the_instructions(family, tmp_path):
    stock, text = tiny.stock(family), "The ships knew where the rocks were."
    fitted = tiny.bundle(stock)
    if not linear.has_native_int8():
        with pytest.raises(LoadError, match="VNNI"):
            tiny.serve(stock, fitted, tmp_path, quantize="int8")
        return
    with tiny.serve(stock, fitted, tmp_path, quantize="int8") as model:
        results = model.verify(PROMPTS, [text] * len(PROMPTS), steer=True)
    for prompt, result in zip(PROMPTS, results, strict=True):
        expected = reference.logprob(stock, tiny.tokenizer(), prompt, text, fitted.flow, 1)
        assert result.logprob == pytest.approx(expected, rel=0.02)
        assert result.logprob != pytest.approx(expected, rel=1e-5)


def test_a_cpu_without_onednn_gives_the_same_answers(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    assert not linear.has_native_bfloat16()
    assert type(linear.pack(torch.ones(4, 4), None)) is linear.Linear
    stock = tiny.stock()
    assert_equals_stock(stock, tiny.bundle(stock), tmp_path)


@needs_gpu
@pytest.mark.parametrize("family", ["qwen2", "gpt_oss"])
def test_plain_attention_on_a_gpu_gives_the_same_answers(family, monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "runs_triton", lambda _: False)
    stock = tiny.stock(family, "cuda")
    assert_equals_stock(stock, tiny.bundle(stock), tmp_path)


@needs_gpu
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_layers_on_two_devices_give_the_same_answers(family, tmp_path):
    whole, split = tiny.stock(family), tiny.stock(family)
    places = {f"model.layers.{n}": 0 if n in (1, 2) else "cpu" for n in range(tiny.LAYERS)}
    ends = ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"]
    dispatch_model(split, places | dict.fromkeys(ends, "cpu"), main_device="cpu")
    fitted = tiny.bundle(whole)
    with tiny.serve(split, fitted, tmp_path) as model:
        assert {each.type for each in model.served.engine.devices} == {"cpu", "cuda"}
        for prompt in PROMPTS:
            answer = model.generate(prompt, max_tokens=20, steer=True, confidence=True)
            expected = reference.generate(whole, tiny.tokenizer(), prompt, fitted.flow, 1, 20)
            assert reference.written(answer) == expected


@needs_gpu
@pytest.mark.parametrize("placement", [{}, {"device_map": "auto"}])
def test_a_gpu_is_picked_by_default(placement, tmp_path):
    with Model.load(tiny.save(tiny.stock(), tmp_path), kv_cache_gib=0.1, **placement) as model:
        assert model.served.engine.devices[0].type == "cuda"
        assert model.generate("Hi", max_tokens=5, ignore_eos=True).usage.completion_tokens == 5


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"] * 2}, "conv layers"),
        ("bloom", {}, "attention cannot be replaced"),
        ("granite", {"logits_scaling": 4.0}, "logits differ"),
    ],
)
def test_a_model_that_the_engine_would_get_wrong_is_refused(family, changes, reason):
    with pytest.raises(LoadError, match=reason):
        Model.load(tiny.stock(family, **changes), tiny.tokenizer())


def test_longrope_is_served_only_below_its_switch():
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.5, **factors}
    stock = tiny.stock("phi3", rope_parameters=rope, original_max_position_embeddings=128)
    with Model.load(stock, tiny.tokenizer()) as model:
        assert model.served.engine.context == 128
