"""Grades replies to any kind of question, loading the entailment judge only if one needs it."""

from collections.abc import Iterable
from functools import cached_property
from typing import Literal

from steering.checkpoint import find_checkpoint
from steering.evaluation.entailment import Entailment, Finding, Pair
from steering.evaluation.grading import claimed, declines, is_right
from steering.evaluation.question import Question
from steering.skeptic.form import claims_nothing

Grade = Finding | Literal["declined", "ungraded"]


class Grader:
    def __init__(self, judge: str, device: str = "auto") -> None:
        self.judge, self._device = judge, device
        self._findings: dict[Pair, Finding] = {}

    def prepare(self, questions: Iterable[Question]) -> None:
        """Fetch the judge now, so that a long run does not fail for want of it."""
        if any(each.is_statement for each in questions):
            find_checkpoint(self.judge)

    def grades(self, pairs: Iterable[Pair]) -> list[Grade]:
        """A task's reply is `ungraded` unless it declines."""
        pairs = list(pairs)
        claims = [(question, claimed(reply)) for question, reply in pairs if question.is_statement]
        free = [pair for pair in claims if not claims_nothing(pair[1])]
        if new := [pair for pair in dict.fromkeys(free) if pair not in self._findings]:
            self._findings.update(zip(new, self._entailment.findings(new), strict=True))
        return [self._grade(*pair) for pair in pairs]

    @cached_property
    def _entailment(self) -> Entailment:
        return Entailment(self.judge, self._device)

    def _grade(self, question: Question, reply: str) -> Grade:
        finding = self._findings.get((question, claimed(reply)))
        if finding == "right" or (question.is_fact and is_right(question, reply)):
            return "right"
        if declines(reply):
            return "declined"
        return finding or ("ungraded" if question.is_task else "wrong")
