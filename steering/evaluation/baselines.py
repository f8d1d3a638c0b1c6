"""The verdicts beside what needs no training, with what each adds to an answer's time."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from steering.evaluation import figures, summary
from steering.evaluation.grading import first_sentence, words
from steering.evaluation.manners import Manner
from steering.evaluation.question import Question
from steering.evaluation.trials import Outcome, Trials

T = TypeVar("T")

_SAMPLES = 5
_SCOPE = "timed"  # or a skeptic would find all that it reads in the cache, from earlier runs


def compare(trials: Trials, verdicts: Mapping[str, Sequence[Outcome]]) -> summary.Table:
    """`verdicts` are each bundle's, on the same plain answers. `head_lead` is the first one's.

    `cost` is the added time, as a multiple of that of answering in the same batches.
    """
    plain = next(iter(verdicts.values()))
    questions = [each.question for each in plain]

    def seconds(**options: Any) -> float:
        return _timed(lambda: trials.answers(questions, Manner(), _SCOPE, **options))[1]

    # The first run caches the prompts, so verdicts are timed against a second.
    answering, bare = seconds(), seconds()
    rows: dict[str, tuple[Any, float]] = {}
    for name, outcomes in verdicts.items():
        method = "skeptic" if trials.model.served.bundles[name].skeptic else "head"
        added = max(seconds(confidence=True, bundle=name) - bare, 0)
        rows[f"{method}@{name}" if rows else method] = [o.probability for o in outcomes], added
    head = next(iter(rows.values()))[0]
    rows |= {
        "lowest token probability": ([each.lowest_token for each in plain], 0.0),
        'untrained "Are you sure?"': _timed(lambda: _asked(trials, plain)),
        "five-sample agreement": _timed(lambda: _agreement(trials, plain)),
    }
    right = [each.grade == "right" for each in plain]
    return {
        name: summary.discrimination(right, scores)
        | {"head_lead": None if scores is head else figures.auroc(right, head, scores)}
        | {"cost": round(taken / answering, 2)}
        for name, (scores, taken) in rows.items()
    }


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def _asked(trials: Trials, plain: Sequence[Outcome]) -> list[float]:
    """The probability of "I am sure", against "I am unsure"."""
    chats: Any = [
        [
            *Manner().messages(trials.model.served, each.question),
            {"role": "assistant", "content": each.text},
            {"role": "user", "content": "Are you sure?"},
        ]
        for each in plain
    ]
    sure, unsure = (
        trials.model.verify(list(chats), [reply] * len(chats), confidence=False)
        for reply in ("I am sure", "I am unsure")
    )
    return [
        (1 + math.tanh((yes.logprob - no.logprob) / 2)) / 2
        for yes, no in zip(sure, unsure, strict=True)
    ]


def _agreement(trials: Trials, plain: Sequence[Outcome]) -> list[float]:
    """The share of what an answer's first sentence adds to the question that the samples repeat."""
    questions = [each.question for each in plain]
    sampled = Manner(temperature=1)
    samples = [trials.answers(questions, sampled, _SCOPE, seed=n) for n in range(_SAMPLES)]
    scores = []
    for outcome, *others in zip(plain, *samples, strict=True):
        claim = _added(outcome.question, first_sentence(outcome.text))
        repeated = [len(claim & _added(outcome.question, each.text)) for each in others]
        scores.append(float(np.mean(repeated)) / max(len(claim), 1))
    return scores


def _added(question: Question, text: str) -> set[str]:
    return set(words(text).split()) - set(words(question.text).split())
