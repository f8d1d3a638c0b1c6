"""What callers get back."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

from pydantic import BaseModel, computed_field

Reason = Literal["low_probability", "out_of_scope", "no_claim"]
FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True)
class Alternative:
    """A token that could have come. Where `bytes` are part of a character, `token` escapes them."""

    token: str
    bytes: tuple[int, ...]
    logprob: float


@dataclass(slots=True)
class Logprob:
    """A token that begins at character `offset` of the text. Nothing predicts a prompt's first."""

    token: str
    bytes: tuple[int, ...]
    logprob: float | None
    top_logprobs: list[Alternative]
    offset: int


class ToolCall(BaseModel):
    """`arguments` is a JSON object, as text."""

    name: str
    arguments: str


@dataclass(slots=True)
class CallPiece:
    """More of the arguments of call number `index`. Only its first piece has the `name`."""

    index: int
    name: str
    arguments: str


class Piece(NamedTuple):
    """What some tokens add to a stream."""

    text: str = ""
    reasoning: str = ""
    tool_calls: Sequence[CallPiece] = ()
    logprobs: Sequence[Logprob] = ()


def joined(pieces: Sequence[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    parts = (call for piece in pieces for call in piece.tool_calls)
    calls = [list(same) for _, same in groupby(parts, lambda call: call.index)]
    return Piece(
        "".join(piece.text for piece in pieces),
        "".join(piece.reasoning for piece in pieces),
        [CallPiece(c[0].index, c[0].name, "".join(each.arguments for each in c)) for c in calls],
        [entry for piece in pieces for entry in piece.logprobs],
    )


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int

    @computed_field  # type: ignore[prop-decorator]
    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Steering(BaseModel):
    """The correction that was added: `norm` is its length, `seconds` the time to solve it."""

    bundle: str
    layer: int
    strength: float
    norm: float
    seconds: float


class Token(BaseModel):
    """`level` runs from 0, for a token that the model expected, to 9."""

    text: str
    probability: float
    level: int


class Confidence(BaseModel):
    """The verdict. `probability` estimates the chance that the answer is right."""

    label: Literal["sure", "unsure"]
    probability: float
    threshold: float
    reason: Reason | None
    method: Literal["head", "skeptic"] = "head"
    bundle: str
    seconds: float
    tokens: list[Token]


class Result(BaseModel):
    usage: Usage
    steering: Steering | None
    confidence: Confidence | None


class Answer(Result):
    """`refusal` stands in for a JSON answer that `abstain` withheld."""

    text: str
    finish_reason: FinishReason
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []
    refusal: str | None = None
    logprobs: list[Logprob] | None = None
    cached_tokens: int = 0
    reasoning_tokens: int = 0

    def after(self, pieces: Sequence[Piece]) -> Piece:
        """What a stream of `pieces` still lacks: whatever the verdict held back or added."""
        sent = joined(pieces)
        calls = [CallPiece(n, call.name, call.arguments) for n, call in enumerate(self.tool_calls)]
        return Piece(
            self.text[len(sent.text) :],
            (self.reasoning or "")[len(sent.reasoning) :],
            calls[len(sent.tool_calls) :],
            (self.logprobs or [])[len(sent.logprobs) :],
        )


class Verification(Result):
    """`logprob` sums over the answer's own tokens, with no end-of-turn token."""

    logprob: float
