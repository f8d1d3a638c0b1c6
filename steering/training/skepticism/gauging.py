"""What training needs from the engine: levels, gold answers' probabilities, and verdicts.

Each function takes a shard of rows and returns plain values, to be kept on disk.
"""

import math
import uuid
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, TypeVar

import torch

from steering.engine import sequence as engine
from steering.engine.engine import Engine, Move, Step
from steering.engine.sampling import Sampler
from steering.engine.sequence import Readout, Run
from steering.evaluation.grader import Grade, Grader
from steering.evaluation.manners import ANSWER_TOKENS, Manner
from steering.evaluation.question import Question
from steering.job import Served
from steering.prompt import Prompt
from steering.skeptic.leveled import LeveledTurn
from steering.skeptic.levels import BOUNDARIES, interleaved
from steering.skeptic.reader import Reader
from steering.skeptic.trained import SkepticSettings
from steering.turn import Reading, Turn

T = TypeVar("T")
Program = Generator[Step, Readout, T]


class Gold(NamedTuple):
    """A question and its right answer, as the model that is to be tuned reads them."""

    prompt: list[int]
    answer: list[int]  # empty if the question has none
    probability: float
    known: bool  # whether that model would give this answer itself
    start: int = 0  # where in the prompt an adapter begins


class Own(NamedTuple):
    """The served model's greedy reply."""

    tokens: list[int]
    logprobs: list[float]
    ended: bool
    grade: Grade


def run_all(on: Engine, rows: Iterable[Any], program: Callable[[Any, str], Program[T]]) -> list[T]:
    """Together and in a new scope, so that no earlier work changes how the results round.

    Each program first moves to a sequence of its own.
    """
    scope = uuid.uuid4().hex
    work = ((engine.Sequence([0], scope=scope), program(row, scope)) for row in rows)
    futures = on.submit_together(work)
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


def level_texts(served: Served, length: int, texts: list[str]) -> list[list[int]]:
    """Pieces of up to `length` tokens, each but the very first followed by its level."""
    chat = served.chat
    lead = chat.tokenizer.encode("").ids[:1]
    pieces = [
        lead + tokens[first : first + length]
        for tokens in (chat.answer(Prompt([], 0), text) for text in texts)
        for first in range(0, len(tokens) - 1, length)
    ]

    def program(tokens: list[int], scope: str) -> Program[list[int]]:
        yield Move(served.engine, engine.Sequence(list(tokens), scored=True, scope=scope))
        scores = yield Run(0, len(tokens) - 1)
        return tokens[:1] + interleaved(tokens[1:], scores.logprobs, BOUNDARIES)

    return run_all(served.engine, pieces, program)


def golds(
    served: Served,
    settings: SkepticSettings,
    reader: Reader | None,
    leveled: bool,
    questions: list[Question],
) -> list[tuple[Any, ...]]:
    """As `reader`'s weights score them, or with none, the plain model's."""

    def opening(prompt: Prompt, scope: str) -> Program[list[int]]:
        assert reader
        return reader.spelt(prompt, [], (yield from reader.scores(prompt, [], scope)).logprobs)

    def program(row: tuple[Question, Prompt, list[int]], scope: str) -> Program[tuple[Any, ...]]:
        question, prompt, spelt = row
        start = settings.start(prompt)
        if not question.answers:
            return tuple(Gold(spelt, [], 0.0, False, start))
        if reader:
            sequence = reader.sequence(prompt, list(spelt), scope)
        else:
            sequence = engine.Sequence(list(spelt), scored=True, scope=scope)
        sequence.ranked = 1
        yield Move(writer, sequence)
        options = dict.fromkeys([question.answers[0], *question.choices])
        totals = []
        for option in reversed(options):  # the right one last, to be left in the sequence
            answer = served.chat.answer(prompt, option)
            sequence.rewind(len(spelt), [] if leveled else answer)
            if reader and leveled:
                scores = yield from reader.feed(sequence, answer)
            else:
                scores = yield Run(len(spelt) - 1, len(answer))
            totals.append(sum(scores.logprobs))
        # No sentence is likely word for word, so one is judged by its average token.
        probability = math.exp(totals[-1] / (len(answer) if question.is_statement else 1))
        known = [ranking[0][0] for ranking in scores.likeliest] == answer
        if len(options) > 1:
            probability = torch.tensor(totals).softmax(0)[-1].item()
            known = totals[-1] == max(totals)
        return tuple(Gold(spelt, sequence.tokens[len(spelt) :], probability, known, start))

    writer = reader.engine if reader else served.engine
    prompts = [Manner().prompt(served, each) for each in questions]
    spelt = run_all(served.engine, prompts, opening) if leveled else [p.tokens for p in prompts]
    return run_all(writer, zip(questions, prompts, spelt, strict=True), program)


def own_replies(served: Served, grader: Grader, questions: list[Question]) -> list[tuple[Any, ...]]:
    def program(question: Question, scope: str) -> Program[Reading]:
        turn = Turn(served.engine, served.chat, Manner().prompt(served, question), scope=scope)
        turn.sequence.scored = True
        yield Move(served.engine, turn.sequence)
        return (yield from written(served, turn))

    readings = run_all(served.engine, questions, program)
    grades = grader.grades(zip(questions, (each.text for each in readings), strict=True))
    return [
        tuple(Own(each.tokens, each.logprobs, not each.cut, grade))
        for each, grade in zip(readings, grades, strict=True)
    ]


def verdicts(
    served: Served, reader: Reader, grader: Grader, questions: list[Question]
) -> list[list[tuple[float, Grade]]]:
    """Its log-odds and the grade, for the served model's reply and then for its own."""

    def judging(row: tuple[Question, Own], scope: str) -> Program[float]:
        prompt, own = Manner().prompt(served, row[0]), row[1]
        return (yield from reader.log_odds(prompt, own.tokens, own.logprobs, scope))

    def writing(question: Question, scope: str) -> Program[tuple[str, float]]:
        turn = LeveledTurn(reader, Manner().prompt(served, question), scope=scope)
        return (yield from written(served, turn)).text, (yield from turn.log_odds())

    replies = [Own(*each) for each in own_replies(served, grader, questions)]
    judged = run_all(served.engine, zip(questions, replies, strict=True), judging)
    texts, odds = zip(*run_all(served.engine, questions, writing), strict=True)
    grades = grader.grades(zip(questions, texts, strict=True))
    return [
        [(first, reply.grade), (second, grade)]
        for first, reply, second, grade in zip(judged, replies, odds, grades, strict=True)
    ]


def written(served: Served, turn: Turn, limit: int = ANSWER_TOKENS) -> Program[Reading]:
    yield from turn.begin([])
    answer = yield from turn.write(Sampler(len(turn.prompt.tokens)), limit, served.end_tokens)
    return (yield from turn.read(answer.text, []))
