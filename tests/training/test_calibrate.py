import csv
import json
import random
import subprocess

import pytest
import torch

from steering import DataError, LoadError, Model
from steering.bundle import load_bundle
from steering.evaluation import figures
from steering.skeptic.head import Grounded, GroundedSettings
from steering.skeptic.trained import Calibration
from steering.training.adjusting import fit_adjustment
from steering.training.calibrate import Plan, calibrate
from steering.training.traffic import read_traffic
from tests import tiny
from tests.server.process import SEXTUS

STOCK = tiny.stock()
ANSWERS = ("The old keeper.", "Some ships passed in the night.")


def traffic(count, seed=0, **more):
    """Nine in ten of the first answer are right, and one in ten of the second."""
    chance = random.Random(seed)
    return [
        {
            "question": f"Who lit lamp {seed}{n}?",
            "answer": ANSWERS[n % 2],
            "correct": chance.random() < (0.9, 0.1)[n % 2],
        }
        | more
        for n in range(count)
    ]


def saved(rows, folder):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return [folder / "rows.jsonl"]


def verdicts(folder, rows):
    chats = [row.get("context", "") + "\n\n" * ("context" in row) + row["question"] for row in rows]
    with Model.load(STOCK, tiny.tokenizer(), bundles=folder, kv_cache_gib=0.02) as model:
        return [each.confidence for each in model.verify(chats, [row["answer"] for row in rows])]


def error(found, rows):
    right = [row["correct"] for row in rows]
    return figures.calibration_error(right, [each.probability for each in found]).value


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(tiny.save(STOCK, tmp_path_factory.mktemp("model")))


@pytest.fixture
def old(tmp_path):
    tiny.bundle(STOCK).save(tmp_path / "old")
    return tmp_path / "old"


def test_the_command_keeps_the_flow_and_calibrates_new_rows(model, old, tmp_path):
    data, new, fresh = saved(traffic(200), tmp_path), tmp_path / "new", traffic(300, seed=1)
    line = [*SEXTUS, "calibrate", model, *data, "--bundle", old, "--out", new, "--precision=0.8"]
    printed = subprocess.run(line, capture_output=True, text=True, check=True).stdout
    assert all(word in printed for word in ("before", "after", "precision", "coverage"))
    assert (new / "flow.safetensors").read_bytes() == (old / "flow.safetensors").read_bytes()
    after = verdicts(new, fresh)
    assert error(after, fresh) < 0.07 < error(verdicts(old, fresh), fresh)
    sure = [row["correct"] for row, each in zip(fresh, after, strict=True) if each.label == "sure"]
    assert len(sure) > 100
    assert sum(sure) / len(sure) >= 0.8

    flipped = [row | {"correct": not row["correct"]} for row in fresh]
    calibrate(model, saved(flipped[:200], tmp_path), new, Plan(new), overwrite=True)
    assert error(verdicts(new, flipped[200:]), flipped[200:]) < 0.15


def test_a_raw_skeptic_is_calibrated_and_again_to_the_same(model, tmp_path):
    bundle, rows, said = tiny.bundle(STOCK), traffic(200), []
    bundle.skeptic = tiny.skeptic(STOCK)
    bundle.save(tmp_path / "raw")
    raw = verdicts(tmp_path / "raw", rows)
    middle = sorted(each.probability for each in raw)[60]
    for row, each in zip(rows, raw, strict=True):
        row["correct"] = row["correct"] and each.probability > middle
    data = saved(rows, tmp_path)
    first = calibrate(model, data, tmp_path / "a", Plan(tmp_path / "raw"), say=said.append)
    after = verdicts(tmp_path / "a", rows)
    assert {each.method for each in after} == {"skeptic"}
    assert sum(each.probability for each in after) == pytest.approx(
        sum(row["correct"] for row in rows), abs=3
    )
    assert any(line.split()[:2] == ["ECE", f"{error(raw, rows):.3f}"] for line in said)
    second = calibrate(model, data, tmp_path / "b", Plan(tmp_path / "a"))
    assert dict(second.skeptic.settings.judging) == pytest.approx(
        dict(first.skeptic.settings.judging), abs=0.01
    )


@pytest.mark.parametrize("steer", [False, True])
def test_a_skeptic_that_answers_is_calibrated_on_its_own_answers(steer, model, tmp_path):
    bundle, questions = tiny.bundle(STOCK), [f"Who lit lamp {n}?" for n in range(160)]
    bundle.skeptic = tiny.skeptic(STOCK, judging=Calibration(slope=2))
    bundle.save(tmp_path / "raw")

    def answers(name):
        """But for those with space at an end, which a file's reader trims."""
        loading = {"bundles": tmp_path / name, "answer_with": "skeptic", "dtype": "float32"}
        with Model.load(model, kv_cache_gib=0.02, **loading) as served:
            found = served.generate(questions, max_tokens=4, steer=steer, confidence=True)
        pairs = zip(questions, found, strict=True)
        return {q: each for q, each in pairs if each.text and each.text == each.text.strip()}

    raw, chance = answers("raw"), random.Random(0)
    before = [each.confidence for each in raw.values()]
    high = sorted(each.probability for each in before)[2 * len(raw) // 3]
    rows = [
        {"question": question, "answer": each.text}
        | {"correct": chance.random() < (0.1, 0.9)[each.confidence.probability > high]}
        for question, each in raw.items()
    ]
    line = [*SEXTUS, "calibrate", model, *saved(rows, tmp_path), "--bundle", tmp_path / "raw"]
    line += ["--out", tmp_path / "new", "--answer-with=skeptic", "--dtype=float32"]
    done = subprocess.run(line + ["--steer"] * steer, capture_output=True, text=True, check=True)
    after = [each.confidence for each in answers("new").values()]
    right = sum(row["correct"] for row in rows)
    assert abs(sum(each.probability for each in before) - right) > 10
    assert sum(each.probability for each in after) == pytest.approx(right, abs=3)
    assert f"ECE {error(before, rows):.3f}" in " ".join(done.stdout.split())
    assert load_bundle(tmp_path / "new", bundle.model).skeptic.settings.judging.slope == 2


def test_each_kind_of_answer_calibrates_its_own_verdict(model, tmp_path):
    bundle, said = tiny.bundle(STOCK), []
    head = bundle.head
    head.settings.grounded = GroundedSettings()
    head.grounded = Grounded(head.settings.grounded, head.probes.numel() + head.settings.statistics)
    bundle.save(tmp_path / "old")
    rows, closed = traffic(200, context="Context: the old keeper lit it."), traffic(30)
    data = saved(rows + closed, tmp_path)
    calibrate(model, data, tmp_path / "new", Plan(tmp_path / "old"), say=said.append)
    assert "without a context is left as it was" in said[0]
    assert (
        figures.auroc(
            [row["correct"] for row in rows],
            [v.probability for v in verdicts(tmp_path / "new", rows)],
        ).value
        > 0.8
    )
    before, after = (
        [v.probability for v in verdicts(tmp_path / n, closed)] for n in ("old", "new")
    )
    assert before == pytest.approx(after, abs=1e-4)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "has no rows"),
        (traffic(30), "only 30 different questions"),
        (traffic(30) * 5, "only 30 different questions"),
        (traffic(80, correct=True), "all 80 rows are correct"),
        (traffic(80, correct=False) + traffic(3, 1, correct=True), "only 3 questions have a right"),
        (traffic(80, correct="maybe"), "line 1: `correct` must be true or false"),
        ([*traffic(80), {"question": "Who?", "answer": "Me"}], "line 81: it needs `correct`"),
        ([*traffic(80), *traffic(1, question="~" * 600)], "line 81: .*context length"),
        (traffic(80, messages=[{"role": "robot", "content": "Hi"}]), "line 1: `messages.0.role`"),
    ],
)
def test_unusable_rows_are_refused_in_one_line(rows, message, model, old, tmp_path):
    with pytest.raises(DataError, match=message) as raised:
        calibrate(model, saved(rows, tmp_path), tmp_path / "new", Plan(old))
    assert "\n" not in str(raised.value)
    assert not (tmp_path / "new").exists()


def test_a_bundle_is_needed_and_is_not_overwritten_unasked(model, old, tmp_path):
    data = saved(traffic(80), tmp_path)
    with pytest.raises(LoadError, match="give --bundle"):
        calibrate(model, data, tmp_path / "new", Plan())
    with pytest.raises(DataError, match="--overwrite"):
        calibrate(model, data, old, Plan(old))
    with pytest.raises(LoadError, match="train-skeptic"):
        calibrate(model, data, tmp_path / "new", Plan(old, answer_with="skeptic"))


def test_every_form_of_export_gives_the_same_row(tmp_path):
    asked = [{"role": "user", "content": 'Who\'s "it"?'}]
    answered = [*asked, {"role": "assistant", "content": "Me; you"}]
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [
                ["ID", "Question", "Messages", "Answer", "Correct?"],
                [1, asked[0]["content"], "", "Me; you", "TRUE"],
                [2, "", json.dumps(asked), "Me; you", "yes"],
                [3, "", repr(asked), "Me; you", 1],
                [4, "", json.dumps(answered), "Me; you", "1.0"],
                [5, "", json.dumps(answered), "", "True"],
            ]
        )
    (listed,) = saved([{"messages": asked, "answer": "Me; you", "correct": True}], tmp_path)
    assert read_traffic(tmp_path / "rows.csv", repr) == read_traffic(listed, repr) * 5


@pytest.mark.parametrize("seed", range(3))
def test_an_adjustment_finds_no_skill_in_noise(seed):
    torch.manual_seed(seed)
    truth, noise = 2 * torch.randn(300), torch.randn(300, 500)
    right = truth.sigmoid().bernoulli()
    adjustment, _ = fit_adjustment(3 * truth + 4, noise, 8, right, torch.arange(300) % 5)
    adjusted = adjustment(3 * truth + 4, torch.randn(300, 500))
    assert (adjusted.sigmoid() - truth.sigmoid()).abs().mean() < 0.06
