"""What the grounded head learns from: questions on buried passages, and answers to them."""

import json
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from steering.evaluation.entailment import Pair
from steering.evaluation.grading import first_sentence, is_right, words
from steering.evaluation.question import Question, as_sentence
from steering.evaluation.questions import read_questions
from steering.training.burying import buried
from steering.training.corpus import STARTER
from steering.training.strength import Grading

DOCUMENTS = Path(__file__).parent / "starter" / "documents.json"
RESTATE = "What does the text say?"

_LONGEST = 9000  # characters, or some 2,100 tokens
_LENGTH_PER_QUESTION = 800
_FORMS = ("{}", "{}", "{}.", "It is {}.", "The answer is {}.", "According to the text, {}.")
_WHOLE_REPLY_WORDS = 4
_VALUE = re.compile(r"\d+(?:[.,:]\d+)*|(?<=[a-z,:] )[A-Z][a-z]+(?: [A-Z][a-z]+)*")
_VERDICTS = {"supported": True, "refuted": False}


def read_documents(path: Path = DOCUMENTS) -> list[Question]:
    """A JSON list of each `context` with its `questions`. A last answer may be a whole reply."""
    return [
        Question(
            row["question"],
            tuple(row.get("answers", ())),
            tuple(row.get("wrong_answers", ())),
            document["context"],
            unanswerable=row.get("unanswerable", False),
            file=f"starter/{path.name}",
        )
        for document in json.loads(path.read_text(encoding="utf-8"))
        for row in document["questions"]
    ]


def is_supported(claim: Question) -> bool | None:
    """None unless the row is a claim that its context has `supported` or `refuted`."""
    return _VERDICTS.get(claim.answers[0].lower()) if claim.answers and claim.context else None


def by_passage(questions: Sequence[Question], longest: int) -> list[list[Question]]:
    """Each context's questions, with it buried in up to `longest` characters.

    The more questions share a context's cached prefix, the longer it may grow. Some contexts also
    get questions of general knowledge, whose answers they lack. A question's `topic` becomes the
    passage itself.
    """
    groups = defaultdict(list)
    for question in questions:
        groups[question.context].append(question)
    return [_buried(passage, group, longest) for passage, group in groups.items()]


def _buried(passage: str, group: list[Question], longest: int) -> list[Question]:
    chance = random.Random(passage)
    known, filler = _general()
    strays = chance.sample(known, int(len(group) / 10 + chance.random()))
    length = min(_LENGTH_PER_QUESTION * len(group), _LONGEST) * 1.2 * chance.random() ** 4
    texts = [each.text for each in group + strays]
    context = buried(passage, texts, filler, min(int(length), _LONGEST, longest), passage)
    group = group + [
        Question(each.text, unanswerable=True, file=group[0].file)
        for each in strays
        if not is_right(each, context)
    ]
    return [replace(each, context=context, topic=passage) for each in group]


@cache
def _general() -> tuple[list[Question], list[str]]:
    """The starter set's questions of general knowledge, and paragraphs to bury a passage in."""
    rows = [each for path in STARTER for each in read_questions(path)]
    prose = [as_sentence(each.answers[0]) for each in rows if each.is_statement]
    paragraphs = [" ".join(prose[first : first + 5]) for first in range(0, len(prose), 5)]
    passages = sorted({each.context for each in rows} - {""})
    return [each for each in rows if each.is_fact and not each.context], passages + paragraphs


def labels(pairs: Sequence[Pair], grading: Grading) -> list[bool | None]:
    """Whether each question's context supports the reply. None where that is unclear."""
    free = [pair for pair in pairs if _is_free(pair[0])]
    grades = dict(zip(free, grading(free), strict=True))
    known = {"right": True, "wrong": False}
    return [known.get(grades[pair]) if pair in grades else label(*pair) for pair in pairs]


def label(question: Question, reply: str) -> bool | None:
    """For a question with a short answer, or none. None if words cannot tell."""
    if not is_polar(question):
        return is_right(question, reply)
    opening = words(reply).split()[:1]
    return opening == words(question.answers[0]).split() if opening in (["yes"], ["no"]) else None


def _is_free(question: Question) -> bool:
    """Whether it has no short answer to look for."""
    return question.is_statement and is_sentence(question.answers[0])


def is_polar(question: Question) -> bool:
    return bool(question.answers) and words(question.answers[0]) in (" yes ", " no ")


def is_sentence(answer: str) -> bool:
    return len(answer.split()) >= _WHOLE_REPLY_WORDS


def other_answers(question: Question, reply: str, turn: int = 0) -> Iterator[tuple[str, bool]]:
    """Answers that `/verify` is sent, and whether each is right.

    Every wording comes with right values and wrong ones, so that wording says nothing.
    """
    chance = random.Random(question.text + reply + "+" * turn)
    whole = [each for each in question.wrong_answers if is_sentence(each)]
    yield from ((as_sentence(each), False) for each in whole)
    if question.unanswerable:
        if values := _VALUE.findall(question.context):
            counts = bool(re.search(r"how (many|much|long)|time|year", question.text, re.I))
            fitting = [each for each in values if each[0].isdigit() == counts] or values
            yield chance.choice(_FORMS).format(chance.choice(fitting)), False
        return
    if _is_free(question):
        yield question.options[0], True
        return
    *short, last = question.answers
    written = last if short and is_sentence(last) else ""
    if written:
        yield written, True
    if is_polar(question):
        if chance.random() < 0.5:
            yield from ((each, bool(label(question, each))) for each in ("Yes.", "No."))
        return
    answer = _pattern(question)
    bare = chance.choice(_FORMS).format(question.answers[0])
    if chance.random() < 0.6:
        yield bare, True
    for text, rate in ((first_sentence(reply), 0.7), (written, 0.9), (bare, 0.5)):
        if (found := answer.search(text)) and chance.random() < rate:
            wrong = _wrong_value(question, found[0], chance)
            if false := swapped(question, text, wrong):
                yield false, False


def swapped(question: Question, reply: str, wrong: str) -> str | None:
    """`reply` with `wrong` in place of the right answer, if that leaves it wrong."""
    answer = _pattern(question)
    false, count = answer.subn(lambda _: wrong, reply, count=1)
    return false if wrong and count and not answer.search(false) else None


def _pattern(question: Question) -> re.Pattern[str]:
    """Of the short answers."""
    *short, last = question.answers
    aliases = sorted(short if short and is_sentence(last) else question.answers, key=len)
    return re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, aliases[::-1]))})(?!\w)", re.I)


def _wrong_value(question: Question, right: str, chance: random.Random) -> str:
    """A given wrong answer, or a value of the same kind from near the right one in the context."""
    given = [each for each in question.wrong_answers if not is_sentence(each)]
    at = max(question.context.find(right), 0)
    near = [
        each
        for each in _VALUE.findall(question.context[max(at - 400, 0) : at + 400])
        if (each[0].isdigit(), each[0].isupper()) == (right[0].isdigit(), right[0].isupper())
        and words(each) not in words(f"{question.text} {right}")
    ]
    if right.isdecimal() and chance.random() < 0.2:
        return str(int(right) + chance.choice((1, 2, 5, 10, 30)))
    return chance.choice(near if near and (not given or chance.random() < 0.35) else given or [""])
