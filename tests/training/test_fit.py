import json
import subprocess

import pytest
import torch

from steering import DataError, Model
from steering.evaluation.choices import mc1
from steering.evaluation.questions import read_questions
from steering.training import corrections, fit, probes
from steering.training.packs import Example, Frozen, packs
from steering.training.replies import Answerer
from tests import reference, tiny
from tests.server.process import SEXTUS


@pytest.mark.parametrize("layer", [0, tiny.LAYERS - 1])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_tuning_sees_what_the_engine_serves(family, layer, tmp_path):
    stock, tokenizer = tiny.stock(family), tiny.tokenizer()
    fitted, prompts, texts = (
        tiny.bundle(stock, layer),
        ["Who?", tiny.STORY * 2],
        ["The keeper", "The old ships"],
    )
    with tiny.serve(stock, fitted, tmp_path) as model:
        served = [model.verify(p, text, steer=True).logprob for p in prompts for text in texts]
    examples = []
    for tokens, start in (reference.encode(tokenizer, prompt) for prompt in prompts):
        examples.append(
            Example(tokens, max(start, len(tokens) - 40), tokenizer(texts).input_ids, 1)
        )
    (pack,), frozen = packs(examples, 2, stock.device), Frozen(stock, layer)
    states, _ = frozen.plain(pack)
    logprobs = frozen.steered(pack, states, fitted.flow(states[pack.sources]))
    replies = logprobs.gather(1, pack.targets[:, None]).split(pack.lengths)
    assert [reply[:-1].sum().item() for reply in replies] == pytest.approx(served, rel=1e-4)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A tiny model, and questions whose wrong answers it finds likelier, being shorter."""
    root = tmp_path_factory.mktemp("fit")
    sentences = {
        "answers": ["The old keeper lit the lamp each evening"],
        "wrong_answers": ["The ships passed in the night"],
    }
    rows = [{"question": f"Who lit lamp {n}?", **sentences} for n in range(60)]
    rows += [{"question": f"Name {n}", "answers": list("bcdefghij")} for n in range(120)]
    (root / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(tiny.save(tiny.stock(), root / "model")), root / "rows.jsonl"


def test_the_command_makes_a_bundle_that_steers_and_judges(inputs, tmp_path):
    folder, rows = inputs
    line = [
        *SEXTUS,
        "fit",
        folder,
        rows,
        "--out",
        tmp_path / "out",
        "--no-starter",
        "--epochs",
        "8",
        "--dtype=float32",  # in which the batch's timing cannot tip a reply
    ]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "Tuning the flow" in done.stderr
    assert "AUROC" in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    contrasts = [each for each in read_questions(rows) if each.is_contrast]
    with Model.load(folder, bundles=tmp_path / "out") as model:
        # A random model is right by chance, so the harm check's choice of strength is arbitrary.
        tuned = 1 / model.served.bundles["out"].flow.settings.strength
        assert sum(mc1(model, contrasts, strength=tuned)) > sum(mc1(model, contrasts)) + 20
        assert model.generate("Name 3", confidence=True, max_tokens=9).confidence.tokens
        assert model.served.bundles["out"].data == {"rows.jsonl": 180}
    again = subprocess.run(line, capture_output=True, text=True)
    assert (again.returncode, "--overwrite" in again.stderr) == (1, True)


def test_an_interrupted_run_repeats_no_finished_stage(inputs, tmp_path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    arguments = inputs[0], [inputs[1]], tmp_path / "out", fit.Recipe(epochs=1, starter=False)
    with monkeypatch.context() as patch:
        patch.setattr(probes, "fit_head", interrupted)
        with pytest.raises(KeyboardInterrupt):
            fit.fit(*arguments)
    assert not (tmp_path / "out").exists()
    monkeypatch.setattr(Answerer, "_program", None)
    monkeypatch.setattr(corrections, "tuning", None)
    assert fit.fit(*arguments).head


def test_too_little_data_or_a_folder_in_use_is_refused(inputs, tmp_path):
    (tmp_path / "few.csv").write_text("question,answer\nWho?,Me")
    with pytest.raises(DataError, match="Too little data"):
        fit.fit(inputs[0], [tmp_path / "few.csv"], tmp_path / "out", fit.Recipe(starter=False))
    with pytest.raises(DataError, match="not a bundle"):
        fit.fit(inputs[0], [], tmp_path, fit.Recipe(), overwrite=True)


def test_the_threshold_reaches_its_precision_or_is_none():
    torch.manual_seed(0)
    chances = torch.rand(20_000)
    right = chances.bernoulli()
    assert probes.threshold_for(0.8, chances, right) == pytest.approx(0.6, abs=0.03)
    assert probes.threshold_for(0.8, chances, right * torch.rand(20_000).round()) is None
