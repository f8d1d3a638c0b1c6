import json
import subprocess

import pytest
import torch

from steering import DataError, LoadError, Model
from steering.evaluation.choices import choose
from steering.evaluation.grader import Grader
from steering.evaluation.questions import read_questions
from steering.training import corpus, corrections, fit, probes
from steering.training.frozen import Frozen
from steering.training.packs import Example, packs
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
    (pack,), frozen = packs(examples, 2, stock.device), Frozen(stock)
    states = frozen.plain(pack, (layer,))[0][layer]
    logprobs = frozen.steered(pack, layer, states, fitted.flow(states[pack.sources]))
    replies = logprobs.gather(1, pack.targets[:, None]).split(pack.lengths)
    assert [reply[:-1].sum().item() for reply in replies] == pytest.approx(served, rel=1e-4)


def test_the_frozen_models_gradient_is_the_stock_models():
    stock, tokens = tiny.stock(), list(range(10, 30))
    (pack,) = packs([Example(tokens[:12], 0, [tokens[12:]], 0)], 2, stock.device)
    vector = torch.zeros(1, tiny.WIDTH, requires_grad=True)
    with stock.model.layers[1].register_forward_hook(lambda _, __, output: output + vector):
        logprobs = stock(torch.tensor([tokens])).logits[0, 11:].log_softmax(1)
    (expected,) = torch.autograd.grad(logprobs[:, 7].sum(), vector)
    frozen = Frozen(stock)
    logprobs = frozen.steered(pack, 1, frozen.plain(pack, (1,))[0][1], vector)
    (gradient,) = torch.autograd.grad(logprobs[:, 7].sum(), vector)
    torch.testing.assert_close(gradient, expected, rtol=1e-3, atol=1e-3)


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return tiny.save_judge(tmp_path_factory.mktemp("judge"))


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


def test_the_command_makes_a_bundle_that_steers_and_judges(inputs, judge, tmp_path):
    folder, rows = inputs
    line = [
        *SEXTUS,
        "fit",
        folder,
        rows,
        "--out",
        tmp_path / "out",
        "--no-starter",
        f"--judge={judge}",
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
        bundle = model.served.bundles["out"]
        steered = choose(model.served, contrasts, bundle, 1 / bundle.flow.settings.strength)
        plain = choose(model.served, contrasts)
        assert sum(each.mc1 for each in steered) > sum(each.mc1 for each in plain) + 20
        best = min(bundle.validation["trials"], key=lambda trial: trial["loss"])
        assert len(bundle.validation["trials"]) > 2
        assert best.items() - {("loss", best["loss"])} <= dict(bundle.flow.settings).items()
        assert model.generate("Name 3", confidence=True, max_tokens=9).confidence.tokens
        assert model.served.bundles["out"].data == {"rows.jsonl": 180}
    again = subprocess.run(line, capture_output=True, text=True)
    assert (again.returncode, "--overwrite" in again.stderr) == (1, True)


def test_an_interrupted_run_repeats_no_finished_stage(inputs, judge, tmp_path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    recipe = fit.Recipe(epochs=1, starter=False, judge=judge)
    arguments = inputs[0], [inputs[1]], tmp_path / "out", recipe
    with monkeypatch.context() as patch:
        patch.setattr(probes, "fit_head", interrupted)
        with pytest.raises(KeyboardInterrupt):
            fit.fit(*arguments)
    assert not (tmp_path / "out").exists()
    monkeypatch.setattr(Answerer, "_program", None)
    monkeypatch.setattr(corrections, "tuning", None)
    monkeypatch.setattr(Grader, "grades", None)
    assert fit.fit(*arguments).head


@pytest.mark.parametrize("answer", ["lamp", "The old keeper lit the lamp each evening"])
def test_with_only_right_answers_the_models_mistakes_are_the_wrong_ones(
    answer, inputs, judge, tmp_path
):
    rows = [f"Who lit lamp {n}?,{answer}" for n in range(40)]
    rows += [f"Name {n},{';'.join('bcdefghij')}" for n in range(120)]
    (tmp_path / "rows.csv").write_text("\n".join(["Question,Answers", *rows]))
    recipe, said = fit.Recipe(1, 4, 1, precision=1, starter=False, judge=judge), []
    bundle = fit.fit(inputs[0], [tmp_path / "rows.csv"], tmp_path / "out", recipe, say=said.append)
    assert bundle.validation["mc1_questions"] >= 4
    assert (bundle.flow.settings.layer, bundle.flow.settings.rank) == (1, 4)
    assert ("No threshold made 100%" in " ".join(said)) != bundle.validation["precision_reached"]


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


def test_a_kept_bundle_gains_a_verdict_on_contexts_and_loses_nothing(inputs, tmp_path):
    def row(n, thing, **fields):
        context = f"Context: the lamp of tower {n} costs ${n + 100}. Its rope costs ${n + 300}."
        return {"context": context, "question": f"How much is the {thing}?", **fields}

    rows = [row(n, "lamp", answers=[n + 100], wrong_answers=[n + 300]) for n in range(40)]
    rows += [row(n, "rope", answers=[n + 300], wrong_answers=[n + 700]) for n in range(40)]
    rows += [row(n, "bell", unanswerable=True) for n in range(40)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    old, said = tiny.bundle(tiny.stock()), []
    old.save(tmp_path / "old")
    recipe = fit.Recipe(starter=False, keep=tmp_path / "old", context_questions=90)
    new = fit.fit(inputs[0], [tmp_path / "rows.jsonl"], tmp_path / "new", recipe, say=said.append)
    assert any("lacking answers that are unsure" in line for line in said)
    for part in ("flow", "head"):
        kept = getattr(new, part).state_dict()
        assert all(kept[key].equal(each) for key, each in getattr(old, part).state_dict().items())
    with Model.load(inputs[0], bundles=tmp_path / "new") as model:

        def probability(thing, answer):
            prompt = "{context}\n\n{question}".format(**row(77, thing))
            return model.verify(prompt, answer).confidence.probability

        unsupported = [
            probability("lamp", "377"),
            probability("lamp", "9"),
            probability("bell", "177"),
        ]
        assert probability("lamp", "177") > 0.5 > max(unsupported)
    with pytest.raises(LoadError, match="--layer"):
        fit.fit(inputs[0], [], tmp_path / "other", fit.Recipe(layer=1, keep=tmp_path / "old"))


def test_by_default_the_starter_set_adds_a_verdict_on_contexts(judge, tmp_path):
    folder = str(tiny.save(tiny.stock(max_position_embeddings=4096), tmp_path / "model"))
    rows = [f"Name {n},{';'.join('bcdefghij')}" for n in range(60)]  # some come out right
    (tmp_path / "rows.csv").write_text("\n".join(["question,answers", *rows]))
    recipe = fit.Recipe(1, 4, 1, rows=60, judge=judge, dtype="float32")
    bundle = fit.fit(folder, [tmp_path / "rows.csv"], tmp_path / "out", recipe)
    assert bundle.data.keys() > {f"starter/{path.name}" for path in corpus.STARTER}
    assert bundle.head.settings.grounded
    with Model.load(folder, bundles=tmp_path / "out") as model:
        answer = model.generate("Who lit the lamp?", steer=True, confidence=True, max_tokens=9)
    assert answer.steering.bundle == answer.confidence.bundle == "out"
