"""Skepticism levels: how unexpected a token was, from 0 to 9."""

import math
from collections.abc import Container, Iterable, Sequence
from itertools import pairwise
from typing import Annotated

from pydantic import AfterValidator

BOUNDARIES = (0.8, 0.6, 0.4, 0.2, 0.1, 1e-2, 1e-3, 1e-4, 1e-5)
LEVELS = tuple(f"<s_{number}>" for number in range(len(BOUNDARIES) + 1))


def _falling(boundaries: tuple[float, ...]) -> tuple[float, ...]:
    falls = all(high > low for high, low in pairwise((1, *boundaries, 0)))
    if len(boundaries) != len(BOUNDARIES) or not falls:
        raise ValueError("the boundaries are nine probabilities, each below the one before")
    return boundaries


Boundaries = Annotated[tuple[float, ...], AfterValidator(_falling)]


def level(probability: float, boundaries: Sequence[float]) -> int:
    return sum(probability <= boundary for boundary in boundaries)


def interleaved(
    tokens: Iterable[int],
    logprobs: Iterable[float],
    boundaries: Sequence[float],
    bare: Container[int] = (),
) -> list[int]:
    """Each token that is not `bare`, followed by its level.

    A level's token is from -10 to -1, outside any vocabulary: no text or draw can yield it.
    """
    spelt = []
    for token, logprob in zip(tokens, logprobs, strict=True):
        spelt.append(token)
        if token not in bare:
            spelt.append(level(math.exp(logprob), boundaries) - len(LEVELS))
    return spelt
