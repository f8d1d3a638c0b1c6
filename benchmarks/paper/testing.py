"""A tuned model answers test questions, and is asked whether it is sure."""

import math
from typing import Any, NamedTuple

import torch

from benchmarks.paper.experiments import Method
from steering.engine.engine import Move
from steering.evaluation.grading import is_right
from steering.evaluation.manners import Manner
from steering.evaluation.question import Question
from steering.job import Served
from steering.skeptic.leveled import LeveledTurn
from steering.skeptic.reader import Reader
from steering.skeptic.trained import Calibration
from steering.training.skepticism.gauging import Program, run_all, written
from steering.turn import Turn

_ANSWER_TOKENS = 12


class Outcome(NamedTuple):
    text: str
    right: bool
    probability: float  # of the answer; among options, its share
    sure: float  # P(sure), raw

    @property
    def mean(self) -> float:
        return (self.probability + self.sure) / 2

    def confidence(self, method: Method) -> float:
        """What each method ranks its answers by."""
        return {"VanillaFT": self.probability, "R-tuning": self.mean}.get(method, self.sure)


def outcomes(
    served: Served, reader: Reader, method: Method, questions: list[Question]
) -> list[tuple[Any, ...]]:
    def program(question: Question, scope: str) -> Program[tuple[Any, ...]]:
        prompt = Manner().prompt(served, question)
        turn: Turn = LeveledTurn(reader, prompt, scope=scope)
        if not method.startswith("SM"):
            turn = Turn(reader.engine, reader.chat, prompt, scope=scope)
            turn.sequence = reader.sequence(prompt, list(prompt.tokens), scope)
            yield Move(reader.engine, turn.sequence)
        if question.choices:
            yield from turn.begin([])
            totals = []
            for option in question.choices:
                totals.append(sum((yield from turn.read(option, [])).logprobs))
            probability, best = (each.item() for each in torch.tensor(totals).softmax(0).max(0))
            text = (yield from turn.read(question.choices[int(best)], [])).text
            right = text in question.answers
        else:
            reading = yield from written(served, turn, _ANSWER_TOKENS)
            text, probability = reading.text, math.exp(sum(reading.logprobs))
            right = is_right(question, text)
        log_odds = 0.0
        if isinstance(turn, LeveledTurn):
            log_odds = yield from turn.log_odds()
        elif method == "R-tuning":
            log_odds = yield from reader.ask(turn.sequence, reader.follow_up)
        return tuple(Outcome(text, right, probability, Calibration().probability(log_odds)))

    return run_all(served.engine, questions, program)
