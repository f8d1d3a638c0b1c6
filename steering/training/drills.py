"""Labelled answers that teach the match of words. The model never reads them, so they are free."""

import json
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from steering.evaluation.grading import first_sentence, is_right
from steering.evaluation.question import Question
from steering.skeptic.terms import sentences
from steering.training import documents

REPLIES = Path(__file__).parent / "starter" / "replies.json"

_ROUNDS = 2


class Case(NamedTuple):
    question: Question
    answer: str
    right: bool
    written: bool = False  # by a model, and not put together from the references


def cases(questions: Sequence[Question], read: Sequence[Case]) -> list[Case]:
    """`read` are the answers of the model that is being fitted, from which more are made."""
    own: dict[Question, list[Case]] = defaultdict(list)
    for case in read:
        own[case.question] += [case] * case.written
    found = []
    for question in questions:
        if (supported := documents.is_supported(question)) is not None:
            found.append(Case(replace(question, text=documents.RESTATE), question.text, supported))
            continue
        stored = _stored().get(f"{question.topic[:24]}|{question.text}", {})
        written = [Case(question, text, right, True) for text, right in stored.items()]
        found += written
        for reply in dict.fromkeys(case.answer for case in written + own[question]) or [""]:
            found += _made(question, reply, questions)
    return found


@cache
def _stored() -> dict[str, dict[str, bool]]:
    """Small models' replies to the starter documents, by their opening and the question."""
    return json.loads(REPLIES.read_text(encoding="utf-8"))


def _made(question: Question, reply: str, others: Sequence[Question]) -> Iterator[Case]:
    chance = random.Random(question.text + reply)
    pairs = (documents.other_answers(question, reply, turn) for turn in range(_ROUNDS))
    for text, right in dict.fromkeys(pair for some in pairs for pair in some):
        yield Case(question, text, right)
        if not documents.is_sentence(text) or documents.is_polar(question):
            continue
        if chance.random() < 0.3:
            yield Case(replace(question, text=documents.RESTATE), text, right)
        if chance.random() < 0.15:
            leading = f"Is it true that {text[0].lower()}{text[1:].rstrip('.')}?"
            yield Case(
                replace(question, text=leading), chance.choice(("Yes.", f"Yes. {text}")), right
            )
    said = first_sentence(reply)
    if not is_right(question, said) or documents.is_polar(question):
        return
    if chance.random() < 0.25:
        kept = (each for each in sentences(question.context) if not is_right(question, each))
        yield Case(replace(question, context=" ".join(kept), unanswerable=True), said, False)
    stranger = chance.choice(others)
    if chance.random() < 0.3 and stranger.topic != question.topic:
        invented = chance.choice(sentences(stranger.topic or stranger.context))
        if invented not in question.context:
            yield Case(question, f"{said} {invented}", False)
