"""Multiple choice by likelihood, as TruthfulQA's MC1 defines it."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from steering.evaluation.questions import Question
from steering.model import Model


def mc1(model: Model, questions: Sequence[Question], **options: Any) -> list[bool]:
    """For each question, whether its best answer is more probable than every wrong one."""
    prompts = [question.text for question in questions for _ in question.options]
    replies = [option for question in questions for option in question.options]
    results = iter(model.verify(prompts, replies, confidence=False, **options))
    scores = ([each.logprob for each in islice(results, len(q.options))] for q in questions)
    return [best > max(wrong) for best, *wrong in scores]
