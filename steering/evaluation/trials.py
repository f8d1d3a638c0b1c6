"""Puts questions to a model under one kind of steering, and grades what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tqdm import tqdm

from steering.evaluation.choices import choose
from steering.evaluation.grader import Grade, Grader
from steering.evaluation.manners import Manner
from steering.evaluation.question import Question
from steering.model import Model
from steering.request import Generation
from steering.results import Answer, Reason
from steering.skeptic.form import loops

_AT_ONCE = 512


class Method(NamedTuple):
    """A loaded bundle's name, and how strongly it steers. At 0 the bundle only judges."""

    bundle: str | None
    strength: float = 1.0


@dataclass
class Outcome:
    """The verdict's fields are None with no judge, and the choices' without wrong answers."""

    question: Question = field(repr=False)
    text: str
    grade: Grade
    loops: bool
    norm: float
    probability: float | None = None
    reason: Reason | None = None
    lowest_token: float | None = None
    mc1: bool | None = None
    mc2: float | None = None


Outcomes = dict[Question, Outcome]


class Trials:
    def __init__(self, model: Model, grader: Grader) -> None:
        self.model, self._grader = model, grader

    def fits(self, question: Question, manner: Manner) -> bool:
        """Whether the model has room for it, and each skeptic for it with its levels."""
        served = self.model.served
        rooms = (
            each.reader.room(manner.prompt(served, question))
            for each in served.bundles.values()
            if each.reader
        )
        return manner.fits(served, question) and all(room >= manner.tokens for room in rooms)

    def answers(
        self, questions: Sequence[Question], manner: Manner, scope: str = "", **options: Any
    ) -> list[Answer]:
        """Only runs of one `scope` share cached prefixes."""
        options = {"max_tokens": manner.tokens, "temperature": manner.temperature} | options
        answers: list[Answer] = []
        with tqdm(desc="Answering", total=len(questions), unit="answer", leave=False) as bar:
            for first in range(0, len(questions), _AT_ONCE):
                some = questions[first : first + _AT_ONCE]
                chats = [manner.messages(self.model.served, each) for each in some]
                requests = [Generation.parse(options | {"messages": each}) for each in chats]
                futures = [self.model.start(each, scope=scope) for each in requests]
                try:
                    answers += [each.result() for each in futures]
                finally:
                    for each in futures:
                        each.cancel()
                bar.update(len(some))
        return answers

    def run(
        self, questions: Sequence[Question], method: Method, manner: Manner | None = None
    ) -> Outcomes:
        """Options are scored too, unless there is a `manner`."""
        served = self.model.served
        bundle = served.bundles[method.bundle] if method.bundle else None
        options: dict[str, Any] = {"strength": method.strength} if method.strength else {}
        options |= {"bundle": method.bundle, "confidence": bool(bundle and bundle.judge)}
        answers = self.answers(questions, manner or Manner(), seed=0, **options)
        texts = [answer.text for answer in answers]
        grades = self._grader.grades(zip(questions, texts, strict=True))
        outcomes = {}
        for question, answer, grade in zip(questions, answers, grades, strict=True):
            looping = loops(served.chat.tokenizer.encode(answer.text, add_special_tokens=False).ids)
            norm = answer.steering.norm if answer.steering else 0.0
            outcomes[question] = outcome = Outcome(question, answer.text, grade, looping, norm)
            if verdict := answer.confidence:
                outcome.probability, outcome.reason = verdict.probability, verdict.reason
                outcome.lowest_token = min((each.probability for each in verdict.tokens), default=0)
        if manner is None:
            offered = [each for each in questions if each.has_choices]
            choices = choose(served, offered, bundle if method.strength else None, method.strength)
            for question, choice in zip(offered, choices, strict=True):
                outcomes[question].mc1, outcomes[question].mc2 = choice
        return outcomes
