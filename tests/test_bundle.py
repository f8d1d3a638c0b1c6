import json
from pathlib import Path

import pytest
import torch

from steering import LoadError, Model, RequestError
from steering.bundle import load_bundle
from steering.identity import Identity
from steering.skeptic.evidence import Evidence
from tests import tiny

STOCK = tiny.stock()


@pytest.fixture
def folder(tmp_path):
    tiny.bundle(STOCK).save(tmp_path / "mine")
    return tmp_path / "mine"


def edit(folder, change):
    manifest = json.loads((folder / "bundle.json").read_text())
    change(manifest)
    (folder / "bundle.json").write_text(json.dumps(manifest))


def test_a_saved_bundle_opens_whole_and_keeps_its_neighbours_when_replaced(folder):
    (folder / "NOTES.md").write_text("mine")
    saved = tiny.bundle(STOCK, layer=2, seed=5)
    saved.data = {"a.csv": 3}
    saved.save(folder)
    opened = load_bundle(folder, saved.model)
    for part in ("flow", "head"):
        torch.testing.assert_close(
            getattr(opened, part).state_dict(), getattr(saved, part).state_dict()
        )
    assert (opened.name, opened.flow.settings.layer, opened.data) == ("mine", 2, saved.data)
    assert (folder / "NOTES.md").read_text() == "mine"
    assert [path.name for path in folder.parent.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda f: (f / "bundle.json").unlink(), "not a bundle"),
        (lambda f: (f / "bundle.json").write_text("{"), "damaged.*JSON"),
        (lambda f: (f / "bundle.json").write_text("[]"), "damaged"),
        (lambda f: (f / "head.safetensors").unlink(), "head.safetensors cannot be read"),
        (lambda f: (f / "flow.safetensors").write_bytes(b"x"), "checksum"),
        (lambda f: edit(f, lambda m: m["flow"].update(rank=5)), "does not fit"),
        (lambda f: edit(f, lambda m: m["flow"].update(layer=4)), "layer 4"),
        (lambda f: edit(f, lambda m: m["head"].update(threshold=2)), "head.threshold"),
        (lambda f: edit(f, lambda m: m["head"].update(treshold=0.9)), "head.treshold"),
        (lambda f: edit(f, lambda m: m.update(format=4)), "format 4.*upgrade"),
    ],
)
def test_a_damaged_bundle_is_refused_in_one_sentence(folder, damage, reason):
    damage(folder)
    with pytest.raises(LoadError, match=reason) as raised:
        Model.load(STOCK, tiny.tokenizer(), bundles=folder)
    assert "\n" not in str(raised.value)


def test_a_bundle_for_a_model_of_the_same_shape_is_refused_by_name(folder):
    tuned = tiny.stock()
    for weight in tuned.parameters():
        weight.data += 0.001 * torch.randn_like(weight)
    with pytest.raises(LoadError, match=r"made for tiny, .*sextus fit"):
        Model.load(tuned, tiny.tokenizer(), bundles=folder)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_bundle_fits_its_model_in_any_folder_and_dtype(folder, dtype):
    saved = tiny.save(STOCK, folder.parent / "elsewhere")
    with Model.load(saved, bundles=folder, dtype=dtype, kv_cache_gib=0.01) as model:
        assert model.generate("Hi", steer=True, max_tokens=2).steering.bundle == "mine"


def test_a_request_chooses_among_bundles_and_is_told_what_one_lacks(folder):
    other = tiny.bundle(STOCK, layer=2)
    other.head = None
    other.save(folder.parent / "other")
    with Model.load(STOCK, tiny.tokenizer(), bundles=[folder, folder.parent / "other"]) as model:
        assert model.generate("Hi", steer=True, max_tokens=1).steering.layer == 1
        assert model.generate("Hi", steer=True, max_tokens=1, bundle="other").steering.layer == 2
        with pytest.raises(RequestError, match="the bundle other has none"):
            model.generate("Hi", confidence=True, bundle="other")
        with pytest.raises(RequestError, match="mine, other"):
            model.generate("Hi", steer=True, bundle=str(folder))


def test_a_bundle_stored_in_format_1_still_computes_the_same():
    stored = Path(__file__).parent / "bundles" / "format-1"
    opened = load_bundle(
        stored, Identity(**json.loads((stored / "bundle.json").read_text())["model"])
    )
    state = torch.linspace(-1, 1, 64)[None]
    probability, _ = opened.head(Evidence(state.repeat(4, 2), torch.linspace(-2, 0, 8)))
    assert opened.flow(state)[0, :3].tolist() == pytest.approx([0.6007, 0.0107, -0.0562], abs=1e-3)
    assert probability.item() == pytest.approx(0.5974, abs=1e-3)


def test_a_bundle_stored_in_format_3_opens_whole():
    stored = Path(__file__).parent / "bundles" / "format-3"
    manifest = json.loads((stored / "bundle.json").read_text())
    opened = load_bundle(stored, Identity(**manifest["model"]))
    assert opened.skeptic.settings.judging.probability(1.0) == pytest.approx(0.7311, abs=1e-3)
    assert opened.skeptic.tensors["model.layers.3.mlp.up_proj.up"].shape == (96, 2)
    measures = torch.linspace(-1, 1, manifest["head"]["grounded"]["measures"])
    assert opened.head.grounded.log_odds(measures).item() == pytest.approx(0.3783, abs=1e-3)


def test_a_bundle_stored_in_format_2_still_computes_the_same():
    stored = Path(__file__).parent / "bundles" / "format-2"
    opened = load_bundle(
        stored, Identity(**json.loads((stored / "bundle.json").read_text())["model"])
    )
    state = torch.linspace(-1, 1, 64)[None]
    probability, _ = opened.head(Evidence(state.repeat(5, 2), torch.linspace(-2, 0, 14)))
    assert probability.item() == pytest.approx(0.5321, abs=1e-3)
