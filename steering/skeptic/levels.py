"""Skepticism levels: how unexpected a token was, from 0 to 9."""

from collections.abc import Sequence

BOUNDARIES = (0.8, 0.6, 0.4, 0.2, 0.1, 1e-2, 1e-3, 1e-4, 1e-5)


def level(probability: float, boundaries: Sequence[float]) -> int:
    return sum(probability <= boundary for boundary in boundaries)
