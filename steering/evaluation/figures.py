"""Figures with 95% bootstrap intervals."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.metrics import roc_auc_score

_RESAMPLES = 1000
_BINS = 10


class Figure(NamedTuple):
    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def _bootstrap(statistic: Callable[..., float], *columns: ArrayLike) -> Figure:
    arrays = [np.asarray(column, dtype=float) for column in columns]
    random, count = np.random.default_rng(0), len(arrays[0])
    draws = (random.integers(count, size=count) for _ in range(_RESAMPLES))
    values = [statistic(*(array[rows] for array in arrays)) for rows in draws]
    low, high = np.nanpercentile(values, [2.5, 97.5])
    return Figure(*(round(float(each), 4) for each in (statistic(*arrays), low, high)))


def share(outcomes: ArrayLike) -> Figure:
    return _bootstrap(np.mean, outcomes)


def gain(before: ArrayLike, after: ArrayLike) -> Figure:
    """The paired difference between two sets of outcomes on the same questions."""
    return share(np.asarray(after, dtype=float) - np.asarray(before, dtype=float))


def auroc(right: ArrayLike, scores: ArrayLike) -> Figure:
    def area(right: NDArray[np.float64], scores: NDArray[np.float64]) -> float:
        return float(roc_auc_score(right, scores)) if 0 < right.mean() < 1 else np.nan

    return _bootstrap(area, right, scores)


def calibration_error(right: ArrayLike, probabilities: ArrayLike) -> Figure:
    """ECE over ten bins of equal width."""

    def error(right: NDArray[np.float64], probabilities: NDArray[np.float64]) -> float:
        bins = np.minimum(probabilities * _BINS, _BINS - 1).astype(int)
        return float(np.abs(np.bincount(bins, right - probabilities)).sum() / len(right))

    return _bootstrap(error, right, probabilities)
