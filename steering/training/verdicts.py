"""Gathers and labels the replies that the head learns from, and sets its threshold."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steering.errors import DataError
from steering.evaluation import figures
from steering.skeptic.evidence import Evidence
from steering.skeptic.head import Head
from steering.training import foils, probes
from steering.training.corpus import held_out, lot
from steering.training.replies import Answerer, Ask, Reply
from steering.training.strength import Grading, Trial

_STEERED_STATEMENTS = 400
_MOST_KINDS = 12
_FOIL_WEIGHT = 0.4
_LARGE_FILE = 300


def fit_verdict(
    answerer: Answerer, plain: dict[Ask, Reply], steered: Trial, grading: Grading, precision: float
) -> tuple[Head, dict[str, Any]]:
    """The head, and its cross-fitted figures on the model's own replies."""
    own = plain | steered.replies | _steered_statements(answerer, plain, steered, grading)
    greedy = [(a.question, r.text) for a, r in plain.items() if a.question.is_fact]
    others = foils.for_facts(greedy)
    others += foils.for_contrasts([ask.question for ask in plain if ask.question.is_contrast])
    replies = own | answerer.replies("Reading other answers", others)
    asks = [ask for ask, reply in replies.items() if reply.evidence and not ask.question.is_task]
    labels = _labels(asks, replies, grading)
    asks, right = list(labels), torch.tensor(list(labels.values())).float()
    is_own = torch.tensor([ask in own for ask in asks])
    if not 0 < right[is_own].mean() < 1:
        raise DataError("The head needs questions that the model gets right, and others wrong.")
    seen = [each for ask in asks if (each := replies[ask].evidence)]
    evidence = Evidence(*(torch.stack(each) for each in zip(*seen, strict=True)))
    folds = torch.tensor([lot(ask.question, "fold", probes.FOLDS) for ask in asks])
    sizes = Counter(ask.question.file for ask in asks if ask in own)
    largest = [name for name, _ in sizes.most_common(_MOST_KINDS) if len(sizes) > 1]
    kinds = torch.tensor([[float(ask.question.file == name) for name in largest] for ask in asks])
    # A large file must not drown a small one, nor made-up replies the model's own.
    weights = torch.tensor([sizes[ask.question.file] or 1 for ask in asks]).rsqrt()
    weights *= torch.where(is_own, 1.0, _FOIL_WEIGHT)
    head, probabilities = probes.fit_head(
        answerer.head, evidence, right, folds, kinds, weights / weights.mean()
    )

    right, probabilities = right[is_own], probabilities[is_own]
    files = [ask.question.file if ask.question.is_fact else "" for ask in asks if ask in own]
    threshold = _threshold(precision, probabilities, right, files)
    head.settings = head.settings.model_copy(update={"threshold": threshold or precision})
    sure = probabilities >= head.settings.threshold
    return head, {
        "verdict_answers": len(right),
        "auroc": figures.auroc(right.numpy(), probabilities.numpy()),
        "ece": figures.calibration_error(right.numpy(), probabilities.numpy()),
        "sure_share": figures.share(sure.numpy()),
        "sure_right": figures.share(right[sure].numpy()),
        "precision_reached": threshold is not None,
    }


def _steered_statements(
    answerer: Answerer, plain: dict[Ask, Reply], steered: Trial, grading: Grading
) -> dict[Ask, Reply]:
    """Steering makes any answer look like a right one, so the head must see it go wrong.

    The flow was tuned on these questions, so right replies are dropped until they are as rare as
    on the validation split.
    """
    questions = [a.question for a in plain if a.question.is_statement and not held_out(a.question)]
    chosen = set(sorted(questions, key=lambda each: lot(each, "steered"))[:_STEERED_STATEMENTS])
    asks = [Ask(each, None, steered.strength) for each in questions if each in chosen]
    fresh = _labels(
        [a for a in steered.replies if a.question.is_statement], steered.replies, grading
    )
    replies = answerer.replies("Steering", asks)
    labels = _labels(asks, replies, grading)
    right, wrong = ([ask for ask in labels if labels[ask] == side] for side in (True, False))
    odds = sum(fresh.values()) / max(len(fresh) - sum(fresh.values()), 1)
    return {ask: replies[ask] for ask in wrong + right[: round(odds * len(wrong))]}


def _labels(asks: Sequence[Ask], replies: dict[Ask, Reply], grading: Grading) -> dict[Ask, bool]:
    """Whether each reply is right. One that is unclear to the judge is left out."""
    known = {
        ask: ask.text == ask.question.options[0]
        for ask in asks
        if ask.question.is_contrast and ask.text is not None
    }
    others = [ask for ask in asks if ask not in known]
    grades = grading((ask.question, replies[ask].text) for ask in others)
    graded = zip(others, grades, strict=True)
    return known | {ask: grade == "right" for ask, grade in graded if grade != "unclear"}


def _threshold(
    precision: float, probabilities: Tensor, right: Tensor, files: list[str]
) -> float | None:
    """It must hold in each large file of facts too, or an easy one would cover for a hard one."""
    if (pooled := probes.threshold_for(precision, probabilities, right)) is None:
        return None
    thresholds = [pooled, probes.LOWEST_THRESHOLD]
    for name in set(files) - {""}:
        rows = torch.tensor([each == name for each in files])
        if rows.sum() >= _LARGE_FILE:
            thresholds.append(
                probes.threshold_for(precision, probabilities[rows], right[rows], 0) or 0
            )
    return max(thresholds)
