"""What the engine runs: a token sequence, driven by a program that asks for readouts."""

import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from steering.engine.adapters import Adapter
from steering.engine.sampling import Sampler

SHORT_SPAN = 8
"""A span up to this long is decoding: it is never split or made to wait for a prompt."""

Ranking = list[tuple[int, float]]
"""Tokens with their log-probabilities, the likeliest first."""


@dataclass(eq=False)
class Addition:
    """A vector added to block `layer`'s output at positions `start` up to `stop`.

    The vector is `scale * solve(state)`, where `state` is the output at `source` of the block
    `lag` before that one. For several `blocks` from `layer` on, it is their vectors end to end.
    """

    layer: int
    start: int
    source: int
    solve: Callable[[Tensor], Tensor]
    scale: float
    lag: int = 0
    blocks: int = 1
    stop: int = sys.maxsize
    vector: Tensor | None = None
    norm: float = 0.0
    seconds: float = 0.0


class Run(NamedTuple):
    """Run every token of the sequence, and read out the positions from `start` on.

    The first `predictions` of those positions, `stride` apart, also predict their next token: it
    is drawn by `sampler`, or without one it is the sequence's own, which is then only scored.
    A `rival` token is scored beside it.
    """

    start: int
    predictions: int = 0
    sampler: Sampler | None = None
    stride: int = 1
    rival: int | None = None


@dataclass
class Readout:
    """The answer to a `Run`. Each state is one position's [tapped layers, width], on the CPU."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    likeliest: list[Ranking] = field(default_factory=list)
    states: list[Tensor] = field(default_factory=list)
    rivals: list[float] = field(default_factory=list)


@dataclass(eq=False)
class Sequence:
    """Tokens, the cache pages that hold the first `cached` of them, and the run in hand."""

    tokens: list[int]
    addition: Addition | None = None
    taps: tuple[int, ...] = ()
    scored: bool = False
    scope: str = ""
    adapter: Adapter | None = None
    adapter_start: int = 0  # the positions before it are the plain model's, and shared with it
    ranked: int = 0  # how many of the likeliest tokens to read out with each score
    run: Run = field(default_factory=lambda: Run(0))
    readout: Readout = field(default_factory=Readout)
    pages: list[int] = field(default_factory=list)
    cached: int = 0
    reused: int | None = None
    seat: int = 0
    fixed: int = field(init=False)

    def __post_init__(self) -> None:
        self.fixed = len(self.tokens) - 1

    @property
    def sharers(self) -> Hashable:
        """Sequences share cached prefixes only if this is equal."""
        return self.scope, self.adapter.key if self.adapter and not self.adapter_start else None

    def rewind(self, position: int, tokens: list[int]) -> None:
        """Replace the tokens from `position` on."""
        assert position > self.fixed, "other sequences may share the prompt's pages"
        self.tokens[position:] = tokens
        self.cached = min(self.cached, position)

    def plain(self, length: int) -> int:
        """How many of the first `length` positions are as every sharer would compute them."""
        length = min(length, self.adapter_start or length)
        return min(length, self.addition.start) if self.addition else length


class Span(NamedTuple):
    """The positions of one sequence that a step computes."""

    sequence: Sequence
    start: int
    stop: int
