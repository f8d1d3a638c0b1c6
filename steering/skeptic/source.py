"""Finds the context in a conversation: the text that an answer is meant to come from."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from steering.history import is_result
from steering.request import Message
from steering.skeptic.terms import content, sentences

_DOCUMENT_WORDS = 30
_FACT_WORDS = 22
_LONG_DOCUMENT_WORDS = 100
_SHARED_TERMS = 2
_ASKS = re.compile(
    r"\W*(?:question|query|q)\W*:|.*[?？]\W*$|(?:please )?(?:who|what|when|where|which|why|how"
    r"|tell|give|list|name|explain|describe|summari[sz]e)\b(?!\W*:)",
    re.IGNORECASE,
)
_TEXT = r"(?:context|documents?|passages?|text|article|excerpts?|sources?|notes|evidence|facts)"
_POINTS = re.compile(
    rf"^\W*{_TEXT}(?: \w+)?\W*[:>\n]|\b(?:following|provided|given|above) (?:{_TEXT}|information)\b"
    rf"|\b{_TEXT} (?:below|above|provided|says?)\b"
    rf"|\b(?:according to|based on|from|us(?:e|ing)) (?:only )?(?:the|this|these) {_TEXT}\b",
    re.IGNORECASE | re.MULTILINE,
)
_CONDUCT = re.compile(
    r"\b(?:you are|you're|your (?:name|role|job|task|goal|purpose|personality|style)|assistant"
    r"|chatbot|the user|users'|answers?|answering|repl(?:y|ies)|respon(?:d|ses?)|tone|persona"
    r"|markdown|emojis?|knowledge cutoff|(?:current|today's) date)\b",
    re.IGNORECASE,
)
_PERSONAL = re.compile(r"\b(?:I|i'm|[Mm]y|me)\b")
_ORDER = re.compile(
    r"\W*(?:you|your|be|always|never|do|don't|avoid|keep|use|if|when|please|stay|act|speak|write"
    r"|ask|provide|give|help|make|try|only|refuse|decline|remember|think|explain|offer|say|admit"
    r"|follow|focus|maintain|ensure|prefer|treat|greet|end|start|format|include|encourage)\b",
    re.IGNORECASE,
)


class Source(NamedTuple):
    question: str
    context: str


def find_source(messages: Sequence[Message], answer: str) -> Source | None:
    """None unless the messages hold a tool's result, a document, or facts on the subject.

    Instructions, questions and what people say of themselves are not facts, so a persona or a
    chat's history is no context.
    """
    source, texts = _divided(messages)
    if any(map(is_result, messages)) or (texts and _POINTS.search(source.question)):
        return source
    facts = [[each for each in sentences(text) if _is_fact(each)] for text in texts]
    for text, stated in zip(texts, facts, strict=True):
        count = sum(len(each.split()) for each in stated)
        if count >= min(max(_FACT_WORDS, len(text.split()) / 4), _LONG_DOCUMENT_WORDS):
            return source
    if not (stated := [each for some in facts for each in some]):
        return None
    if any(map(_POINTS.search, texts)):
        return source
    asked, held = content(source.question), content(" ".join(stated))
    on_subject = len((asked | content(answer)) & held) >= _SHARED_TERMS or asked <= held
    return source if asked and on_subject else None


def _divided(messages: Sequence[Message]) -> tuple[Source, list[str]]:
    """The question and all else that was given, which is also returned message by message."""
    users = [each for each in messages if each.role == "user"]
    question, texts = "", []
    for message in messages:
        text = message.text
        if users and message is users[-1]:
            question, text = _question(text)
        elif message.role == "user" and len(text.split()) < _DOCUMENT_WORDS:
            text = " ".join(each for each in sentences(text) if not _ASKS.match(each))
        if message.role != "assistant" and text.strip():
            texts.append(text)
    return Source(question, "\n\n".join(texts)), texts


def _question(text: str) -> tuple[str, str]:
    """A message's question, which is near its end or its start, and the rest of it."""
    parts = sentences(text)
    near_ends = [*parts[:-4:-1], *parts[:3]]
    asked = next(filter(_ASKS.match, near_ends), parts[-1] if parts else "")
    start = text.rfind(asked)
    before, after = text[:start], text[start + len(asked) :]
    lead = before.rpartition("\n")[2]
    # "My screen shows E37. What is wrong?" is all question.
    if len(lead.split()) < _DOCUMENT_WORDS and not _POINTS.match(lead):
        before, asked = before.removesuffix(lead), lead + asked
    return asked, before + after


def _is_fact(sentence: str) -> bool:
    """An order or a personal remark is one only if it gives a number, as a manual's steps do."""
    if _CONDUCT.search(sentence) or sentence.endswith(("?", ":")) or len(sentence.split()) < 2:
        return False
    said = sentence.lstrip("0123456789")  # a list's numbering
    return bool(re.search(r"\d", said)) or not (_ORDER.match(said) or _PERSONAL.search(said))
