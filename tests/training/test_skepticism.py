import gzip
import json
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from server.cli import app
from steering import DataError, Model
from steering.checkpoint import Checkpoint
from steering.evaluation.question import Question
from steering.skeptic.levels import BOUNDARIES, LEVELS, level
from steering.skeptic.trained import Skeptic, SkepticSettings
from steering.training.gradients import backward
from steering.training.skepticism import gauging
from steering.training.skepticism.examples import Dialogues, text_example
from steering.training.skepticism.recipe import Recipe, Schedule
from steering.training.skepticism.student import Branch, Student
from steering.training.skepticism.texts import read_texts
from steering.training.skepticism.train import train_skeptic
from tests import tiny
from tests.server.process import SEXTUS, eventually

OPTIONS = ["--threshold=1e-12", "--tune-batch=8", "--tune-rate=5e-3", "--length=24"]
OPTIONS += ["--checkpoint-steps=2", "--dtype=float32"]
RECIPE = Recipe(threshold=1e-12, length=24, dtype="float32", device="cpu")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Any reply is right for a lamp, and none for a ship."""
    root = tmp_path_factory.mktemp("skeptic")
    stock = tiny.stock(max_position_embeddings=1024)
    tiny.save(stock, root / "model")
    tiny.bundle(stock).save(root / "flow")
    (root / "text.txt").write_text("\n\n".join(f"{n}. {tiny.STORY}" for n in range(12)))
    with Model.load(root / "model", dtype="float32") as model:
        lamps = [f"Who lit the lamp {n}" for n in range(70)]
        replies = model.generate(lamps, max_tokens=48)
    rows = [
        {"question": question, "answers": ["the", *reply.text.split()]}
        for question, reply in zip(lamps, replies, strict=True)
    ]
    rows += [{"question": f"{n} ships?", "answers": ["Zanzibar"]} for n in range(70)]
    (root / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return root


def command(inputs, out, *launcher):
    files = ["--text", inputs / "text.txt", "--questions", inputs / "rows.jsonl", "--out", out]
    line = [*(launcher or SEXTUS), "train-skeptic", inputs / "model", *files, *OPTIONS]
    return [*map(str, line), "--device", "cpu", "--bundle", str(inputs / "flow")]


def trained(inputs, out, recipe=RECIPE, flow=None):
    data = [inputs / "text.txt"], [inputs / "rows.jsonl"]
    train_skeptic(str(inputs / "model"), *data, out, recipe, flow)
    return Model.load(inputs / "model", bundles=out, dtype="float32", answer_with="skeptic")


def sureness(inputs, out):
    with Model.load(inputs / "model", bundles=out, dtype="float32") as model:
        answers = model.verify(["Who lit the lamp 99", "99 ships?"], ["the", "Zanzibar"])
    return [each.confidence.probability for each in answers]


@pytest.fixture(scope="module")
def whole_run(inputs):
    run = subprocess.run(command(inputs, inputs / "one"), capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run


def test_the_command_makes_a_calibrated_bundle_that_steers_and_judges(inputs, whole_run):
    assert all(stage in whole_run.stderr for stage in ("Pre-training", "Fine-tuning", "loss="))
    assert not (inputs / "one.stages").exists()
    with Model.load(inputs / "model", bundles=inputs / "one") as model:
        answer = model.generate("Who?", steer=True, confidence=True, max_tokens=3)
        assert (answer.confidence.method, answer.steering.bundle) == ("skeptic", "one")
        assert model.served.bundles["one"].skeptic.settings.judging
    lamp, ship = sureness(inputs, inputs / "one")
    assert lamp > 0.5 > ship


def test_a_run_killed_in_each_stage_ends_with_the_same_bundle(inputs, whole_run):
    line = command(inputs, inputs / "killed")
    for stage in ("pre-training", "fine-tuning"):
        with subprocess.Popen(line, stderr=subprocess.DEVNULL) as run:
            found = f"killed.stages/{stage}*.checkpoints/[0-9]*"
            eventually(lambda found=found: any(inputs.glob(found)), seconds=300)
            run.kill()
        assert run.returncode == -signal.SIGKILL
    subprocess.run(line, check=True)
    manifests = [(inputs / name / "bundle.json").read_text() for name in ("one", "killed")]
    assert manifests[0] == manifests[1]


def test_threads_do_not_change_how_a_long_packs_gradient_rounds():
    model = Checkpoint(tiny.stock(max_position_embeddings=1024), tiny.tokenizer())
    student, gradients = Student(model, 2, torch.float32), set()
    pack = [Branch(row, [1.0] * 99) for row in torch.randint(-10, 20, (16, 99)).tolist()]
    for _ in range(12):
        student.zero_grad()
        backward(student(pack))
        gradients.add(student.levels.grad.numpy().tobytes())
    assert len(gradients) == 1
    assert not torch.are_deterministic_algorithms_enabled()


def test_two_processes_learn_what_one_does(inputs, whole_run):
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu"]
    launcher += ["--num_processes", "2", "--main_process_port", "0", "-m", "server"]
    run = subprocess.run(command(inputs, inputs / "two", *launcher), capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("Wrote") == 1
    assert sureness(inputs, inputs / "two") == pytest.approx(
        sureness(inputs, inputs / "one"), abs=0.03
    )


def test_full_training_writes_a_model_folder_that_answers(inputs, tmp_path):
    recipe = replace(RECIPE, rank=None, rows=30, tuning=Schedule(1e-5, 8))
    with trained(inputs, tmp_path / "full", recipe) as model:
        answer = model.generate("Who lit the lamp 99", confidence=True, max_tokens=8)
    assert "<s_" not in answer.text
    before, after = (
        AutoModelForCausalLM.from_pretrained(folder).model.layers[0].mlp.up_proj.weight
        for folder in (inputs / "model", tmp_path / "full" / "skeptic")
    )
    assert not before.equal(after)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
def test_a_saved_model_predicts_text_and_levels_as_it_did_in_training(family, tmp_path):
    student = Student(Checkpoint(tiny.stock(family), tiny.tokenizer()), None, torch.float32)
    the, old = tiny.tokenizer().encode("The old")
    loss = student([Branch([the, 6 - len(LEVELS), old, -len(LEVELS)], [0, 1, 1, 1])]).item()
    student.save_model(tmp_path)
    tokens = AutoTokenizer.from_pretrained(tmp_path)("The<s_6> old<s_0>", return_tensors="pt")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert 3 * stock(**tokens, labels=tokens.input_ids).loss.item() == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_training_sees_what_the_engine_serves(family, tmp_path):
    torch.manual_seed(0)
    student = Student(Checkpoint(tiny.stock(family), tiny.tokenizer()), 2, torch.float32)
    for weight in student.learnt().values():
        weight.data = (0.1 * torch.randn_like(weight)).bfloat16().float()
    bundle = tiny.bundle(stock := tiny.stock(family))
    settings = SkepticSettings(window=20, plain_prefix=True)
    bundle.skeptic = Skeptic(settings, student.adapter())
    questions = [Question(text, ("The old ships",)) for text in ("Who?", tiny.STORY)]
    with tiny.serve(stock, bundle, tmp_path) as model:
        reader = model.served.bundles["tiny"].reader
        rows = gauging.golds(model.served, settings, reader, True, questions)
    golds = [gauging.Gold(*each) for each in rows]
    branches = [
        Branch(g.prompt + g.answer, [0] * len(g.prompt) + [t >= 0 for t in g.answer], g.start)
        for g in golds
    ]
    expected = -torch.tensor([gold.probability for gold in golds], dtype=torch.float64).log().sum()
    assert student(branches).item() == pytest.approx(expected.item(), rel=2e-3)


def test_each_text_token_is_followed_by_the_level_of_its_probability(small):
    (piece,) = gauging.level_texts(small.served, 99, ["The ships<|im_end|> passed"])
    tokens = [piece[0], *piece[1::2]]
    assert tiny.tokenizer().decode(tokens, skip_special_tokens=True) == "The ships<|im_end|> passed"
    chances = tiny.stock()(torch.tensor([tokens])).logits[0].softmax(1)
    levels = [level(chances[at, token].item(), BOUNDARIES) for at, token in enumerate(tokens[1:])]
    assert [each + len(LEVELS) for each in piece[2::2]] == levels


@given(st.floats(0, 1), st.integers(1, 200))
def test_replay_leaves_its_share_of_the_pieces_plain(replay, count):
    examples = [text_example(replay, [5, 6, -3], number)[0] for number in range(1, count + 1)]
    assert sum(each.tokens == [5, 6] for each in examples) == int(count * replay)


@pytest.mark.parametrize(
    ("threshold", "chance", "known", "word"),
    [(0.5, 0.6, False, "sure"), (0.5, 0.4, True, "unsure"), (None, 0.1, True, "sure")],
)
def test_the_reply_follows_the_gold_answers_probability(small, threshold, chance, known, word):
    row = (gauging.Gold([40], [41], chance, known), None)
    ((tokens, weights, _),) = Dialogues(small.served.chat, threshold).example(row, 1)
    decode = tiny.tokenizer().decode
    assert "based on your internal knowledge?" in decode(tokens)
    taught = [token for token, weight in zip(tokens, weights, strict=True) if weight]
    assert decode(taught) == f"{decode([41])}<|im_end|>I am {word}."


@given(st.floats(0, 1), st.sampled_from([0.2, 0.4, 0.8]), st.integers(1, 300))
def test_a_twin_is_as_sure_as_its_worst_level_says(small, chance, threshold, number):
    row = (gauging.Gold([40], [41, -5, 42, -5], chance, False), None)
    _, sure, unsure = Dialogues(small.served.chat, threshold, twins=True).example(row, number)
    for (tokens, weights, _), word in ((sure, "sure"), (unsure, "unsure")):
        assert (tokens[:2], tokens[3], any(weights[:6])) == ([40, 41], 42, False)
        assert tiny.tokenizer().decode(tokens[5:]).endswith(f"I am {word}.")
    odds = max(sure.weights) / max(unsure.weights) * threshold / (1 - threshold)
    assert sure.tokens[:5] == unsure.tokens[:5]
    assert max(sure.tokens[2:5:2]) + len(LEVELS) == level(odds / (1 + odds), BOUNDARIES)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '\ufeff{"Text": "One, two."}\r\n\r\n{"text": "Three.", "id": 2}'),
        ("a.JSONL.gz", '{"text": "One, two."}\n{"text": "Three."}\n'),
        ("a.txt", "\nOne, two.\r\n \r\n\r\nThree."),
        ("a.csv", "My corpus\nid;TEXT\n1;One, two.\n\n2;Three.\n"),
        ("a.json", '[{"text": "One, two."}, {"text": "Three."}]'),
    ],
)
def test_a_corpus_reads_the_same_however_it_was_saved(name, content, tmp_path):
    (tmp_path / name).write_bytes((gzip.compress if "gz" in name else bytes)(content.encode()))
    assert list(read_texts(tmp_path / name)) == ["One, two.", "Three."]
    assert list(read_texts(tmp_path / name, 1)) == ["One, two."]


def test_bad_rows_are_named_before_any_model_is_loaded(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"body": "b"}\n{\n{"text": "\\ud800"}')
    with pytest.raises(DataError, match=r"3 unusable.*line 2: it has no `text`; line 3: .*line 4"):
        train_skeptic("no such model", [tmp_path / "a.jsonl"], [], tmp_path / "out", RECIPE)
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]


def test_the_recipe_for_qwen_is_one_that_accelerate_and_the_command_take(tmp_path):
    """Its launch needs GPUs, so the command is given its arguments directly."""
    script = Path(__file__).parents[2] / "recipes" / "qwen2-7b" / "train.sh"
    assert (
        load_config_from_file(str(script.with_name("accelerate.yaml"))).distributed_type == "FSDP"
    )
    words = script.read_text().replace("\\\n", "").split()
    arguments = [*words[words.index("train-skeptic") : -1], "--out", str(tmp_path / "out")]
    with pytest.raises(DataError, match=r"absent\.txt cannot be read"):
        app([*arguments, "--text", "absent.txt", "--questions", "none"], standalone_mode=False)
