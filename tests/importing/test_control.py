"""A control vector steers as llama.cpp and repeng steer with it."""

import gguf
import pytest
import torch

from steering.request import Generation
from tests import tiny
from tests.importing import hooked
from tests.importing.hooked import ANSWER, CHAT

KIND = "control-vector"


def directions(*layers, width=tiny.WIDTH):
    torch.manual_seed(1)
    return {layer: torch.randn(width) for layer in layers}


def write(path, vectors, architecture="controlvector", hint="llama"):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_string("controlvector.model_hint", hint)
    writer.add_uint32("controlvector.layer_count", len(vectors))
    for layer, vector in vectors.items():
        writer.add_tensor(f"direction.{layer}", vector.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_every_direction_is_added_to_its_block_at_every_token(site_for, tmp_path, family, device):
    site, vectors = site_for(tiny.stock(family)), directions(3, 0, 1)
    said = site.run(KIND, write(tmp_path / "v.gguf", vectors), "--scale", 0.5)
    assert "blocks 0-1,3 (of 0-3), at every token" in said
    assert ("it names 'llama'" in said) == (family != "llama")
    expected = hooked.logprob(site.stock, {layer: -each for layer, each in vectors.items()})
    with site.serve(device=device, step_tokens=16) as model:
        plain = model.verify(CHAT, ANSWER, confidence=False).logprob
        got = model.verify(CHAT, ANSWER, confidence=False, strength=-2).logprob
    assert got == pytest.approx(expected, rel=1e-4)
    assert plain == pytest.approx(hooked.logprob(site.stock, {}), rel=1e-4)


def test_layers_and_window_narrow_it_and_what_is_left_out_is_named(site, tmp_path):
    vectors = {layer: each.half() for layer, each in directions(0, 1, 2, 3).items()}
    said = site.run(KIND, write(tmp_path / "v.gguf", vectors), "--layers", "1, 3", "--window", 30)
    assert "Left out, as --layers asks: 0,2." in said
    start = len(hooked.prompt_tokens()) - 30
    expected = hooked.logprob(site.stock, {1: vectors[1], 3: vectors[3]}, start)
    with site.serve() as model:
        got = model.verify(CHAT, ANSWER, confidence=False, steer=True).logprob
    assert got == pytest.approx(expected, rel=1e-4)


def test_it_shares_a_cramped_batch_with_a_flow_and_plain_requests(site, tmp_path, device):
    tiny.bundle(site.stock, layer=2).save(tmp_path / "tiny")
    site.run(KIND, write(tmp_path / "v.gguf", directions(1, 2, 3)), "--keep", tmp_path / "tiny")
    requests = [
        {"prompt": tiny.STORY, "max_tokens": 60, "bundle": bundle, "strength": strength}
        for strength in (1, -1, 0.5)
        for bundle in ("out", "tiny")
    ] + [{"prompt": tiny.STORY, "max_tokens": 60}]
    with site.serve(tmp_path / "tiny", device=device) as model:
        alone = [model.generate(**each).text for each in requests]
    with site.serve(tmp_path / "tiny", device=device, kv_cache_gib=0.0004, step_tokens=24) as model:
        futures = [model.start(Generation.parse(each)) for each in requests]
        assert [future.result().text for future in futures] == alone
    assert len(set(alone[:4] + alone[-1:])) == 5


def test_a_kept_head_judges_plain_answers_as_before(site, tmp_path):
    kept = tiny.bundle(site.stock)
    kept.validation = {"mc1_gain": [0.1, 0.0, 0.2]}
    kept.save(tmp_path / "tiny")
    said = site.run(KIND, write(tmp_path / "v.gguf", directions(1)), "--keep", tmp_path / "tiny")
    assert "Kept the head of tiny" in said
    with site.serve(tmp_path / "tiny") as model:
        new, old = (model.verify(CHAT, ANSWER, bundle=name) for name in ("out", "tiny"))
        assert new.confidence.probability == pytest.approx(old.confidence.probability, abs=1e-5)
        assert not model.served.bundles["out"].validation


@pytest.mark.parametrize(
    ("vectors", "options", "words"),
    [
        (directions(1, width=48), [], ["width of 48", "has 64"]),
        (directions(2, 3, 4), ["--layers", "2"], ["blocks 2-4", "has 0-3"]),
        (directions(1) | directions(2, width=8), [], ["[8] and [64]"]),
        (directions("x"), [], ["direction.x"]),
        ({1: torch.full([64], torch.nan)}, [], ["not finite in direction.1"]),
        ({}, [], ["no tensors"]),
        (directions(1, 2), ["--layers", "0-3"], ["names 0,3", "only 1-2"]),
        (directions(1, 2), ["--layers", "2-1"], ["as in 8,12-20"]),
        (directions(1), ["--scale", "nan"], ["finite"]),
        (directions(1), ["--keep", "shipped"], ["No bundle is shipped"]),
    ],
)
def test_what_does_not_fit_is_refused(site, tmp_path, vectors, options, words):
    message = site.refusal(KIND, write(tmp_path / "v.gguf", vectors), *options)
    assert all(word in message for word in words), message


def test_a_model_or_a_cut_file_is_no_control_vector(site, tmp_path):
    path = write(tmp_path / "v.gguf", directions(1, 2), architecture="llama")
    assert "its architecture is 'llama'" in site.refusal(KIND, path)
    whole = write(path, directions(1, 2)).read_bytes()
    for length in range(0, len(whole), 37):
        path.write_bytes(whole[:length])
        assert str(path) in site.refusal(KIND, path)


def test_a_bundle_is_replaced_only_if_that_is_asked(site, tmp_path):
    tiny.bundle(site.stock).save(site.out)
    path = write(tmp_path / "v.gguf", directions(2))
    assert "--overwrite" in site.refusal(KIND, path)
    site.run(KIND, path, "--keep", site.out, "--overwrite")
    with site.serve() as model:
        answer = model.generate("Who?", max_tokens=3, steer=True, confidence=True)
    assert (answer.steering.layer, answer.confidence.method) == (2, "head")
