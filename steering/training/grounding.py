"""Fits the grounded part of a head, which judges answers that should come from a context."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from steering.evaluation import figures
from steering.evaluation.question import Question
from steering.skeptic.form import claims_nothing
from steering.skeptic.head import Grounded, GroundedSettings, Head
from steering.skeptic.source import Source
from steering.skeptic.support import support
from steering.training import documents, drills, probes
from steering.training.adjusting import fit_adjustment
from steering.training.asking import grounded_manner
from steering.training.corpus import lot
from steering.training.drills import Case
from steering.training.replies import Answerer, Ask, Reply
from steering.training.strength import Grading

_SHARD = 128
_STEERED_PERCENT = 12
_DRILL_WEIGHT = 0.4
_FEWEST = 20
_UNSURE_SHARES = {"contradicted": 0.93, "lacking": 0.95}
"""Above nine in ten, so that new documents reach that too. Some lacking answers here are easy."""


class Sample(NamedTuple):
    """An answer that the model has read."""

    case: Case
    reply: Reply


def ground(
    head: Head,
    answerer: Answerer,
    questions: Sequence[Question],
    grading: Grading,
    precision: float,
    most: int,
) -> dict[str, Any] | None:
    """Adds the part to `head`, and returns its cross-fitted figures; None for too few questions.

    The model answers up to `most` of the `questions`. All of them teach the match of words.
    """
    claims = [each for each in questions if documents.is_supported(each) is not None]
    others = [each for each in questions if documents.is_supported(each) is None]
    groups = documents.by_passage(others, answerer.served.engine.context * 2)
    read = [each for shard in _shards(groups, most) for each in _samples(answerer, shard, grading)]
    cases = list(dict.fromkeys([each.case for each in read]))
    right = torch.tensor([case.right for case in cases]).float()
    if min(right.sum(), (1 - right).sum()) < _FEWEST or len(set(map(_fold, cases))) < 2:
        return None
    seen = {each.case: each.reply.evidence for each in read}
    features, distances = (
        torch.stack(column)
        for column in zip(*(head.features(e) for e in seen.values() if e), strict=True)
    )
    settings = GroundedSettings()
    part = Grounded(settings, features.shape[1])
    drilled = drills.cases([*chain.from_iterable(groups), *claims], cases)
    by_words = _fit_words(part, list(dict.fromkeys(cases + drilled)))[: len(cases)]
    folds = torch.tensor(list(map(_fold, cases)))
    part.adjustment, log_odds = fit_adjustment(
        by_words, features, head.settings.statistics, right, folds
    )
    part.reach = torch.maximum(head.reach, probes.reach_of(distances))
    settings.threshold, found = _validate(cases, log_odds.sigmoid(), right, precision)
    head.grounded = part.requires_grad_(False)
    head.settings = head.settings.model_copy(update={"grounded": settings})
    return found


def _shards(groups: list[list[Question]], most: int) -> Iterator[list[Question]]:
    """Few enough contexts to stay in the cache, each one's first question before any second."""
    shard: list[list[Question]] = []
    for group in groups:
        shard.append(group[:most])
        most -= len(shard[-1])
        if sum(map(len, shard)) >= _SHARD or not most or group is groups[-1]:
            yield [each for each in chain.from_iterable(zip_longest(*shard)) if each]
            shard = []
        if not most:
            return


def _samples(answerer: Answerer, questions: list[Question], grading: Grading) -> list[Sample]:
    """The model's own replies and others made from them, but for those that claim nothing."""
    asks = []
    for question in questions:
        steered = lot(replace(question, context=""), "steered") < _STEERED_PERCENT
        if (manner := grounded_manner(question)).fits(answerer.served, question):
            asks.append(Ask(question, None, answerer.strength * steered, manner=manner))
    own = answerer.replies("Answering from contexts", asks)
    labels = documents.labels([(ask.question, each.text) for ask, each in own.items()], grading)
    samples = [
        Sample(Case(ask.question, reply.text, right, written=True), reply)
        for (ask, reply), right in zip(own.items(), labels, strict=True)
        if right is not None
    ]
    given = {
        ask._replace(text=text, strength=0.0): right
        for ask, reply in own.items()
        for text, right in documents.other_answers(ask.question, reply.text)
    }
    for ask, reply in answerer.replies("Reading other answers", given).items():
        samples.append(Sample(Case(ask.question, reply.text, given[ask]), reply))
    return [each for each in samples if each.reply.evidence and not claims_nothing(each.reply.text)]


def _fold(case: Case) -> int:
    return lot(Question(case.question.topic or case.question.context), "fold", probes.FOLDS)


def _fit_words(part: Grounded, cases: list[Case]) -> Tensor:
    """Returns held-out log-odds."""
    measures = [
        support(Source(case.question.text, case.question.context), case.answer)
        for case in tqdm(cases, "Matching words", unit="answer")
    ]
    right = torch.tensor([case.right for case in cases]).float()
    weights = torch.tensor([1.0 if case.written else _DRILL_WEIGHT for case in cases])
    folds = torch.tensor(list(map(_fold, cases)))
    return probes.fit_network(part, torch.tensor(measures), right, folds, weights / weights.mean())


def _validate(
    cases: list[Case], probabilities: Tensor, right: Tensor, precision: float
) -> tuple[float, dict[str, Any]]:
    """The lowest threshold that reaches `precision` and leaves unsupported answers unsure."""
    own = torch.tensor([case.written for case in cases])
    lacking = torch.tensor([case.question.unanswerable for case in cases])
    kinds = {"contradicted": (right == 0) & ~lacking, "lacking": lacking}
    precise = probes.threshold_for(precision, probabilities[own], right[own])
    floors = [
        probabilities[rows].quantile(_UNSURE_SHARES[name]).item()
        for name, kind in kinds.items()
        for rows in (kind, kind & own)
        if rows.sum() >= _FEWEST
    ]
    threshold = round(max(0.5, precise or precision, *floors), 3)
    sure = probabilities >= threshold
    return threshold, {
        "verdict_answers": int(own.sum()),
        "auroc": figures.auroc(right[own].numpy(), probabilities[own].numpy()),
        "supported_sure": figures.share(sure[own & (right == 1)].numpy()),
        **{f"{name}_unsure": figures.share(~sure[rows].numpy()) for name, rows in kinds.items()},
    }
