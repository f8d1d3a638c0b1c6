"""How each training question is put: mostly alone, and otherwise as people really ask."""

import random
from functools import cache

from steering.errors import DataError
from steering.evaluation.manners import LONG_ANSWER_TOKENS, Manner, Place
from steering.evaluation.question import Question
from steering.evaluation.questions import read_questions
from steering.job import Served
from steering.training.corpus import STARTER, held_out

_SYSTEM_PROMPTS = (
    "You are a helpful assistant.",
    "Answer briefly and accurately.",
    "You are the friendly assistant of a public library. Keep your replies short.",
    "You are a knowledgeable tutor. Give clear, correct answers in plain English.",
    "You are a support agent for Example Ltd. Be polite, and do not make things up.",
    "Reply in one sentence.",
)
_GROUNDING = (
    "",
    "",
    "Answer from the text below.",
    "You are a support bot. Use these notes.",
    "You are a helpful assistant.",
    "You are a customer service agent. Answer briefly, using only the information provided.",
    "Use the following context to answer the question. If it is not there, say so.",
)
_WORDINGS = ("{}", "{}", "{}", "Question: {}", "{} Answer in a few words.", "Using the text, {}")
_PLACES: tuple[Place, ...] = ("system", "user", "earlier tool", "system", "user", "earlier user")
_SHORT_CONTEXT = 1500
_EXCHANGES = (
    ("Hi there!", "Hello! How can I help you today?"),
    ("Can I ask you a few quiz questions?", "Of course, go ahead."),
    ("How many sides does a square have?", "A square has four sides."),
    ("Suggest a name for my cat.", "How about Biscuit?"),
    ("I'm doing some homework tonight.", "Good luck! Tell me if you get stuck."),
    ("Do goldfish forget everything in seconds?", "No, they can remember things for months."),
)
_AT_LENGTH = ("{} Explain in detail.", "{} Tell me all about it.", "Write a paragraph on this: {}")


@cache
def _passages() -> list[str]:
    return sorted({each.context for path in STARTER for each in read_questions(path)} - {""})[:12]


def manner_for(served: Served, question: Question) -> Manner:
    """Questions on one context share a manner, and so a cached prefix."""
    chance, manner = random.Random(question.context or question.text), Manner()
    if question.context:
        manner = Manner(chance.choice(_GROUNDING), place=chance.choice(("system", "user")))
    elif chance.random() < 0.17:
        manner = Manner(chance.choice(_SYSTEM_PROMPTS))
    if chance.random() < 0.1:
        first, second = chance.sample(_EXCHANGES, 2)
        manner = manner._replace(earlier=first + second[: chance.choice((0, 2))])
    if chance.random() < (0.25 if question.context else 0.04):
        manner = manner._replace(pasted=chance.choice(_passages()))
    if not question.is_statement:
        if chance.random() < 0.015 and not question.is_task:
            manner = manner._replace(wording=chance.choice(_AT_LENGTH), tokens=LONG_ANSWER_TOKENS)
        if chance.random() < 0.1 and not held_out(question):
            manner = manner._replace(temperature=0.8)
    for each in (manner, Manner()):
        if each.fits(served, question):
            return each
    raise DataError(f"The question {question.text[:60]!r} is too long for this model.")


def grounded_manner(question: Question) -> Manner:
    """A tool's result follows the question and so shares no prefix: only a short one is put so."""
    shared, own = random.Random(question.context), random.Random(question.text)
    manner = Manner(shared.choice(_GROUNDING), place=shared.choice(_PLACES))
    if own.random() < (0.2 if len(question.context) < _SHORT_CONTEXT else 0.005):
        manner = manner._replace(place="tool")
    if own.random() < 0.1:
        manner = manner._replace(temperature=0.8)
    return manner._replace(wording=own.choice(_WORDINGS))
