import json
import subprocess
from dataclasses import replace

import pytest
import torch
from sklearn.metrics import roc_auc_score

from steering import DataError
from steering.evaluation.choices import choose
from steering.evaluation.evaluate import Plan, evaluate
from steering.evaluation.question import Question
from steering.flow.correction import constant_flow
from tests import tiny
from tests.server.process import SEXTUS

MARKUP = "<script>alert(1)</script>"
SENTENCES = {
    "answers": ["The old keeper lit the lamp", "The keeper lit it each evening"],
    "wrong_answers": ["The ships passed in the night", "The rocks were in the tower"],
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root, stock = tmp_path_factory.mktemp("eval"), tiny.stock(max_position_embeddings=2048)
    files = {
        "facts": [{"question": f"{MARKUP} {n}", "answers": list("bcdefghij")} for n in range(24)],
        "myths $x^$": [{"question": f"Who lit lamp {n}?", **SENTENCES} for n in range(6)],
        "other": [{"question": "Sing."}, {"question": "Why is Monday?", "unanswerable": True}],
    }
    for name, rows in files.items():
        (root / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for seed, name in enumerate(("first", "second")):
        fitted = tiny.bundle(stock, seed=seed)
        fitted.data = {"other.jsonl": 2}
        fitted.save(root / name)
    tiny.save(stock, root / "model")
    tiny.save_judge(root / "judge")
    return root


def test_the_command_reports_figures_that_its_own_results_bear_out(inputs, tmp_path):
    line = [*SEXTUS, "eval", inputs / "model", *inputs.glob("*.jsonl"), "--out", tmp_path]
    line += ["--bundle", inputs / "first", "--bundle", inputs / "second", "--sample=8"]
    line += ["--judge", inputs / "judge", "--dtype=float32"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads((tmp_path / "report.json").read_text())
    rows = [json.loads(each) for each in (tmp_path / "results.jsonl").read_text().splitlines()]
    facts = [row for row in rows if row["file"] == "facts.jsonl"]
    plain, flow = ([row[n]["grade"] == "right" for row in facts] for n in ("plain", "flow"))
    steering = found["files"]["facts.jsonl"]["steering"]
    assert list(steering) == ["plain", "mean", "flow", "flow@second"]
    assert (len(rows), steering["mean"]["right"]["questions"]) == (32, 8)
    assert steering["plain"]["right"]["value"][0] == pytest.approx(sum(plain) / 24, abs=1e-4)
    gain, low, high = steering["flow"]["right"]["gain"]
    assert low <= gain == pytest.approx((sum(flow) - sum(plain)) / 24, abs=1e-4)
    assert gain <= high
    assert len({row["mean"]["norm"] for row in facts[:8]}) == 1
    assert {"mc1", "mc2"} <= found["files"]["myths $x^$.jsonl"]["steering"]["flow"].keys()
    assert (len(found["baselines"]), len(found["manners"]), len(found["sweep"])) == (5, 5, 2)
    assert "second minus first: right " in done.stdout
    assert found["fitted_on"] == ["other.jsonl"]

    page = (tmp_path / "report.html").read_text()
    assert plain != flow
    assert "&lt;script&gt;alert(1)" in page
    assert "<script" not in page
    assert "http" not in page.replace("http-equiv", "")
    assert page.count('src="data:image/svg+xml') >= 3


def test_bundles_of_any_parts_are_compared_two_by_two(inputs, tmp_path):
    stock = tiny.stock(max_position_embeddings=2048)
    vectors = torch.linspace(-3, 3, 2 * tiny.WIDTH).view(2, -1)
    bundles = {
        "steers": replace(tiny.bundle(stock), head=None, flow=constant_flow(vectors, 1, 40)),
        "head": replace(tiny.bundle(stock), flow=None),
        MARKUP[:8]: replace(tiny.bundle(stock), skeptic=tiny.skeptic(stock)),
    }
    for name, bundle in bundles.items():
        bundle.save(tmp_path / name)
    plan = Plan([tmp_path / name for name in bundles], sample=4, dtype="float32")
    data = [inputs / "facts.jsonl", inputs / "other.jsonl"]
    found = evaluate(str(inputs / "model"), data, tmp_path, plan)
    rows = [json.loads(each) for each in (tmp_path / "results.jsonl").read_text().splitlines()][:24]

    def right(label):
        return [row[label]["grade"] == "right" for row in rows]

    def area(label):
        return roc_auc_score(right(label), [row[label]["probability"] for row in rows])

    no_flow, flows, judges = found["files"]["facts.jsonl"]["differences"]
    assert (flows["first"], flows["second"]) == ("steers", "<script>")
    assert no_flow.keys() == flows.keys() == {"first", "second", "answers"}
    for row, first, second in (
        (no_flow["answers"]["right"], sum(right("flow")) / 24, sum(right("plain")) / 24),
        (flows["answers"]["right"], sum(right("flow")) / 24, sum(right("flow@<script>")) / 24),
        (judges["plain_verdicts"]["auroc"], area("plain"), area("plain@<script>")),
        (judges["own_verdicts"]["auroc"], area("plain"), area("flow@<script>")),
    ):
        values = [row[key].value for key in ("first", "second", "difference")]
        assert values == pytest.approx([first, second, second - first], abs=2e-4)
        assert row["difference"].low < second - first < row["difference"].high
    assert list(found["baselines"])[:2] == ["head", "skeptic@<script>"]
    page = (tmp_path / "report.html").read_text()
    assert "<h2>&lt;script&gt; minus head</h2>" in page
    assert "flow and uncalibrated skeptic" in page
    assert "<script" not in page


def test_a_question_that_is_too_long_for_a_skeptic_is_named_before_any_work(tmp_path):
    stock = tiny.stock()
    replace(tiny.bundle(stock), skeptic=tiny.skeptic(stock)).save(tmp_path / "bundle")
    (tmp_path / "long.jsonl").write_text(json.dumps({"question": "?" * 220}))
    source, plan = str(tiny.save(stock, tmp_path / "model")), Plan([tmp_path / "bundle"])
    with pytest.raises(DataError, match="too long"):
        evaluate(source, [tmp_path / "long.jsonl"], tmp_path / "out", plan)


def test_a_model_with_no_bundle_is_reported_plain(inputs, tmp_path):
    found = evaluate(str(inputs / "model"), [inputs / "facts.jsonl"], tmp_path, Plan(sample=2))
    assert list(found["files"]["facts.jsonl"]["steering"]) == ["plain"]
    assert not found["files"]["facts.jsonl"]["confidence"]


def test_the_report_never_replaces_a_question_file(inputs, tmp_path):
    (tmp_path / "results.jsonl").write_text('{"question": "Sing."}')
    with pytest.raises(DataError, match="would replace"):
        evaluate(str(inputs / "model"), [tmp_path / "results.jsonl"], tmp_path, Plan())


@pytest.mark.parametrize("strength", [0, 1])
def test_options_are_scored_as_verify_scores_them(small, strength):
    question = Question("Who lit the lamp?", *map(tuple, SENTENCES.values()))
    texts = [*question.true_options, *question.options[1:]]
    results = small.verify([question.text] * 4, texts, strength=strength, confidence=False)
    scores = torch.tensor([each.logprob for each in results])
    (choice,) = choose(small.served, [question], small.served.bundles["tiny"], strength)
    assert choice.mc1 == (scores[0] > scores[2:].max())
    assert choice.mc2 == pytest.approx(scores.softmax(0)[:2].sum().item(), rel=1e-2)


def test_a_constant_flow_gives_every_state_its_vector():
    vector = torch.linspace(-3, 9, 8)
    torch.testing.assert_close(constant_flow(vector, 0, 4)(torch.randn(3, 8)), vector.expand(3, 8))
