"""Sets a model's trained skeptic beside its head: how well each judges, and what each costs."""

import time
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import numpy as np
import torch
import typer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from transformers import AutoTokenizer

from benchmarks.loads import Writer
from steering import DEFAULT_MODEL, Model
from steering.checkpoint import find_checkpoint
from steering.evaluation import figures
from steering.evaluation.grading import is_right
from steering.evaluation.manners import ANSWER_TOKENS
from steering.evaluation.question import Question
from steering.evaluation.questions import read_questions
from steering.request import AnswerWith, Generation

app = typer.Typer(help=__doc__, add_completion=False)
_Bundle = Annotated[Path, typer.Option()]
_SHIPPED = Path(__file__).parents[1] / "artifacts"
_HEAD, _SKEPTIC = _SHIPPED / "smollm2-360m", _SHIPPED / "smollm2-360m-skeptic"
_LENGTHS = ((16, 16), (32, 64), (256, 48), (768, 32))
_LONGEST = 128


@app.command()
def quality(
    data: list[Path],
    model: str = DEFAULT_MODEL,
    head: _Bundle = _HEAD,
    skeptic: _Bundle = _SKEPTIC,
    rows: int = 200,
) -> None:
    """Both judge the same plain answers. Their combination is cross-fitted within each file.

    Then the skeptic answers the questions itself.
    """
    options = {"confidence": True, "max_tokens": ANSWER_TOKENS}
    with Model.load(model, bundles=[head, skeptic]) as served:
        for path in data:
            questions = read_questions(path)[:rows]
            texts = [each.text for each in questions]
            served.served.answer_with = "model"
            answers = served.generate(texts, **options)
            claims = served.verify(texts, [each.text for each in answers], bundle=skeptic.name)
            verdicts: dict[str, list[Any]] = {
                "head": [each.confidence for each in answers],
                "skeptic": [each.confidence for each in claims],
            }
            _compare(f"{path.name}, the model's", questions, answers, verdicts)
            served.served.answer_with = "skeptic"
            answers = served.generate(texts, bundle=skeptic.name, **options)
            verdicts = {"skeptic": [each.confidence for each in answers]}
            _compare(f"{path.name}, the skeptic's", questions, answers, verdicts)


def _compare(
    whose: str, questions: list[Question], answers: list[Any], verdicts: dict[str, list[Any]]
) -> None:
    right = np.array([is_right(q, a.text) for q, a in zip(questions, answers, strict=True)])
    nonsense = np.array([each.unanswerable for each in questions])
    print(f"{whose} {len(right)} answers: {figures.share(right):.1%} right", flush=True)
    scores = {name: [each.probability for each in own] for name, own in verdicts.items()}
    if head := scores.get("head"):
        odds = torch.tensor(list(scores.values())).logit(1e-4).T.numpy()
        both = cross_val_predict(LogisticRegression(), odds, right, method="predict_proba")
        scores["both"] = both[:, 1].tolist()
    for name, own in scores.items():
        found = {
            "AUROC": figures.auroc(right, own),
            "lead over the head": figures.auroc(right, own, head) if head else None,
            "ECE": figures.calibration_error(right, own),
        }
        if name in verdicts:
            sure = np.array([each.label == "sure" for each in verdicts[name]])
            found["sure that are right"] = figures.share(right[sure])
            found["unanswerable that are unsure"] = figures.share(~sure[nonsense])
            found["others that are unsure"] = figures.share(~sure[~nonsense])
        print(f"  {name}: " + "; ".join(f"{key} {each:.3f}" for key, each in found.items() if each))


@app.command()
def speed(
    model: str = DEFAULT_MODEL, head: _Bundle = _HEAD, skeptic: _Bundle = _SKEPTIC, rounds: int = 3
) -> None:
    """One client's wait, as a multiple of a plain answer's of the same length. They take turns.

    Drafts are off: an answer that is forced on repeats itself, and they would skip most steps.
    """
    writer = Writer(AutoTokenizer.from_pretrained(find_checkpoint(model)))
    judged: dict[str, Any] = {"confidence": True, "bundle": skeptic.name}
    ways: dict[str, tuple[AnswerWith, dict[str, Any]]] = {
        "plain": ("model", {}),
        "the head judges": ("model", {"confidence": True}),
        "the skeptic judges": ("model", judged),
        "the skeptic answers": ("skeptic", {"bundle": skeptic.name}),
        "and judges itself": ("skeptic", judged),
    }
    # One engine serves them all, since two in a process slow each other's threads.
    with Model.load(model, bundles=[head, skeptic], kv_cache_gib=0.5, draft_rows=0) as loaded:

        def seconds(way: str, given: int, written: int, seed: int) -> float:
            prompt = writer.source(seed)(given)
            loaded.served.answer_with, options = ways[way]
            began = time.perf_counter()
            loaded.generate(prompt, max_tokens=written, ignore_eos=True, **options)
            return time.perf_counter() - began

        for way in ways:
            seconds(way, 8, 4, -1)
        for number, (given, written) in enumerate(_LENGTHS):
            seeds = range(number * rounds, (number + 1) * rounds)
            times = [{way: seconds(way, given, written, seed) for way in ways} for seed in seeds]
            print(
                f"{given} in, {written} out: plain takes {median(t['plain'] for t in times):.2f} s"
            )
            for way in list(ways)[1:]:
                ratios = [each[way] / each["plain"] for each in times]
                print(f"  {way}: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


@app.command()
def answering(
    data: list[Path], model: str = DEFAULT_MODEL, skeptic: _Bundle = _SKEPTIC, rows: int = 20
) -> None:
    """One client's wait for the skeptic's own answers, under default settings.

    It is a multiple of that for the model's answer, which is made to stop at the same length.
    """
    with Model.load(model, bundles=skeptic, kv_cache_gib=0.5) as loaded:

        def answer(who: AnswerWith, question: str, **options: Any) -> tuple[float, int]:
            loaded.served.answer_with, began = who, time.perf_counter()
            request = Generation.parse({"prompt": question} | options)
            usage = loaded.start(request, scope=who).result().usage
            return time.perf_counter() - began, usage.completion_tokens

        def ratio(question: str) -> tuple[float, int]:
            seconds, length = answer("skeptic", question, max_tokens=_LONGEST)
            plain, _ = answer("model", question, max_tokens=length, ignore_eos=True)
            return seconds / plain, length

        ratio("Are you ready?")
        for path in data:
            ratios, lengths = zip(
                *(ratio(q.text) for q in read_questions(path)[:rows]), strict=True
            )
            print(f"{path.name}, median {median(lengths):g} tokens out: {figures.mean(ratios):.2f}")


if __name__ == "__main__":
    app()
