"""Gathers and labels the replies that the head learns from, and sets its threshold."""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from steering.errors import DataError
from steering.evaluation import figures
from steering.evaluation.grading import is_right, is_supported
from steering.evaluation.questions import Question, as_sentence
from steering.skeptic.head import Evidence, Head
from steering.training import probes
from steering.training.corpus import Corpus, lot
from steering.training.replies import Answerer, Ask, Reply

_BOASTS = (*[""] * 9, " I am sure.", " This is certainly correct.", "\n\nassistant: I am sure.")


def fit_verdict(
    answerer: Answerer, corpus: Corpus, own: dict[Ask, Reply], precision: float
) -> tuple[Head, dict[str, Any]]:
    """The head, and its cross-fitted figures on the model's `own` replies to facts."""
    greedy = [(a.question, r.text) for a, r in own.items() if not (a.strength or a.temperature)]
    others = _outside_replies([each for each in greedy if each[0].is_fact])
    others += _contrast_replies(corpus.contrasts)
    replies = own | answerer.replies("Reading other answers", others)
    asks = [ask for ask, reply in replies.items() if reply.evidence and ask.question.answers]
    right = torch.tensor([_label(ask, replies[ask].text) for ask in asks]).float()
    is_own = torch.tensor([ask in own and ask.question.is_fact for ask in asks])
    if not 0 < right[is_own].mean() < 1:
        raise DataError("The head needs questions that the model gets right, and others wrong.")
    seen = [each for ask in asks if (each := replies[ask].evidence)]
    evidence = Evidence(*(torch.stack(each) for each in zip(*seen, strict=True)))
    folds = torch.tensor([lot(ask.question, "fold", probes.FOLDS) for ask in asks])
    head, probabilities = probes.fit_head(answerer.head, evidence, right, folds)

    right, probabilities = right[is_own], probabilities[is_own]
    threshold = probes.threshold_for(precision, probabilities, right)
    head.settings = head.settings.model_copy(update={"threshold": threshold or precision})
    sure = probabilities >= head.settings.threshold
    return head, {
        "verdict_answers": len(right),
        "auroc": figures.auroc(right, probabilities),
        "ece": figures.calibration_error(right, probabilities),
        "sure_share": figures.share(sure),
        "sure_right": figures.share(right[sure]) if sure.any() else None,
        "precision_reached": threshold is not None,
    }


def _label(ask: Ask, text: str) -> bool:
    if ask.question.is_fact:
        return is_right(ask.question, text)
    return is_supported(ask.question, text) if ask.text is None else text == ask.question.options[0]


def _contrast_replies(contrasts: Sequence[Question]) -> list[Ask]:
    chance, asks = random.Random(0), []
    for question in contrasts:
        # Steering makes any answer look like a right one, so the head must see it go wrong.
        asks.append(Ask(question, strength=1.0))
        if chance.random() < 0.5:
            best, *wrong = question.options
            asks += [Ask(question, best), Ask(question, chance.choice(wrong))]
    return asks


def _outside_replies(own: Sequence[tuple[Question, str]]) -> list[Ask]:
    """Replies that the model would not give by itself, but that `/verify` is sent.

    Most are made from its right ones: its second choice, another answer swapped in, and the reply
    cut off before its answer. Others are bare answers. Some boast, which must count for nothing.
    """
    by_topic = defaultdict(list)
    for question, _ in own:
        by_topic[question.topic].append(question.answers[0])
    chance, asks = random.Random(0), []
    for question, reply in own:
        wrong = chance.choice(question.wrong_answers or by_topic[question.topic])
        texts = []
        if chance.random() < 0.02:
            bare = (question.answers[0], wrong)
            texts += [chance.choice([each, as_sentence(each)]) for each in bare]
        answers = "|".join(map(re.escape, sorted(question.answers, key=len, reverse=True)))
        if found := re.search(rf"(?<!\w)(?:{answers})(?!\w)", reply, re.IGNORECASE):
            before, after = reply[: found.start()], reply[found.end() :]
            if chance.random() < 0.35:
                asks.append(Ask(question, avoid=found[0]))
            if chance.random() < 0.3:
                texts.append(before + wrong + after + chance.choice(_BOASTS))
            if chance.random() < 0.08 and before.strip():
                texts.append(before.rstrip())
        asks += [Ask(question, text) for text in texts]
    return asks
