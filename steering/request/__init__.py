"""What callers ask for. Every interface validates through these values."""

from steering.request.fields import Fields, Text, Whole, refusal
from steering.request.generation import (
    AnswerWith,
    Claim,
    Defaults,
    Generation,
    OnUnsure,
    Options,
    Question,
)
from steering.request.messages import Conversation, Message

__all__ = [
    "AnswerWith",
    "Claim",
    "Conversation",
    "Defaults",
    "Fields",
    "Generation",
    "Message",
    "OnUnsure",
    "Options",
    "Question",
    "Text",
    "Whole",
    "refusal",
]
