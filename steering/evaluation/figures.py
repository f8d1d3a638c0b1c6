"""Figures with 95% intervals: Wilson's for a share, and the bootstrap's for the rest."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Statistic = Callable[[Floats], Floats]
"""From how often each resample holds each row, [resamples, rows], to each resample's value."""

BINS = 10
_Z = 1.96


class Figure(NamedTuple):
    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def share(outcomes: ArrayLike) -> Figure | None:
    """None when there are no outcomes."""
    if not (count := np.size(outcomes)):
        return None
    value, widening = np.asarray(outcomes, float).mean(), _Z**2 / count
    centre = (value + widening / 2) / (1 + widening)
    half = np.sqrt(value * (1 - value) * widening + widening**2 / 4) / (1 + widening)
    return _rounded(value, centre - half, centre + half)


def mean(values: ArrayLike) -> Figure:
    column = np.asarray(values, float)
    return _bootstrap(lambda counts: counts @ column / len(column), len(column))


def gain(before: ArrayLike, after: ArrayLike) -> Figure:
    """The paired difference between two sets of outcomes on the same questions."""
    return mean(np.asarray(after, float) - np.asarray(before, float))


def difference(first: Figure, second: Figure, statistics: list[Statistic], rows: int) -> Figure:
    """The second less the first, where the two `statistics` give them on the same rows.

    The interval joins their own by their correlation over resamples (Zou's MOVER). The resamples'
    differences would take a share of five in five as certain.
    """
    values = np.array([_resampled(each, rows) for each in statistics])
    values = values[:, np.isfinite(values).all(0)]
    tie = np.corrcoef(values)[0, 1] if values.size and np.ptp(values, axis=1).all() else 0

    def reach(one: float, other: float) -> float:
        return float(np.sqrt(max(one**2 + other**2 - 2 * tie * one * other, 0)))

    gap = second.value - first.value
    below = reach(second.value - second.low, first.high - first.value)
    above = reach(second.high - second.value, first.value - first.low)
    return _rounded(gap, gap - below, gap + above)


def auroc(right: ArrayLike, scores: ArrayLike, rival: ArrayLike | None = None) -> Figure | None:
    """With `rival` scores, the paired lead over them. None unless there are both outcomes."""
    if len(np.unique(right)) < 2:
        return None
    own, other = roc_area(right, scores), None if rival is None else roc_area(right, rival)
    return _bootstrap(lambda counts: own(counts) - (other(counts) if other else 0), np.size(right))


def average_precision(right: ArrayLike, scores: ArrayLike) -> Figure | None:
    return _bootstrap(precision_area(right, scores), np.size(right)) if np.any(right) else None


def calibration_error(right: ArrayLike, probabilities: ArrayLike) -> Figure:
    """ECE over bins of equal width. Resampling inflates it, so its interval is moved back."""
    error = _bootstrap(calibration_gap(right, probabilities), np.size(right), recentred=True)
    return error._replace(low=max(error.low, 0.0))


def roc_area(right: ArrayLike, scores: ArrayLike) -> Statistic:
    def area(hits: Floats, misses: Floats) -> Floats:
        beaten = misses.sum(1, keepdims=True) - misses.cumsum(1) + misses / 2
        return (hits * beaten).sum(1) / (hits.sum(1) * misses.sum(1))

    return _ranked(area, right, scores)


def precision_area(right: ArrayLike, scores: ArrayLike) -> Statistic:
    def area(hits: Floats, misses: Floats) -> Floats:
        precision = hits.cumsum(1) / np.maximum((hits + misses).cumsum(1), 1)
        return (hits * precision).sum(1) / hits.sum(1)

    return _ranked(area, right, scores)


def calibration_gap(right: ArrayLike, probabilities: ArrayLike) -> Statistic:
    errors = np.asarray(right, float) - np.asarray(probabilities, float)
    by_bin = np.eye(BINS)[bins(probabilities)] * errors[:, None]
    return lambda counts: np.abs(counts @ by_bin).sum(1) / len(errors)


def share_among(outcomes: NDArray[np.bool_], chosen: NDArray[np.bool_]) -> Statistic:
    return lambda counts: (counts @ (outcomes & chosen)) / (counts @ chosen)


def bins(probabilities: ArrayLike) -> NDArray[np.int64]:
    return np.minimum(np.asarray(probabilities, float) * BINS, BINS - 1).astype(np.int64)


def _ranked(
    area: Callable[[Floats, Floats], Floats], right: ArrayLike, scores: ArrayLike
) -> Statistic:
    """`area` takes the right and the wrong rows' counts at each score, from the highest down."""
    falling = -np.asarray(scores, float)
    order = np.argsort(falling)
    starts, hit = np.unique(falling[order], return_index=True)[1], np.asarray(right, float)[order]
    return lambda counts: area(
        *(np.add.reduceat(counts[:, order] * each, starts, 1) for each in (hit, 1 - hit))
    )


def _bootstrap(statistic: Statistic, rows: int, recentred: bool = False) -> Figure:
    value = statistic(np.ones((1, rows)))[0]
    low, middle, high = np.nanpercentile(_resampled(statistic, rows), [2.5, 50, 97.5])
    shift = value - middle if recentred else 0
    return _rounded(value, low + shift, high + shift)


def _resampled(statistic: Statistic, rows: int) -> Floats:
    """Its value on each resample. The same number of rows always gets the same resamples."""
    random, even = np.random.default_rng(0), np.full(rows, 1 / rows)
    with np.errstate(invalid="ignore"):  # a resample can lack one outcome
        values = [statistic(random.multinomial(rows, even, 50).astype(float)) for _ in range(20)]
    return np.concatenate(values)


def _rounded(*values: float) -> Figure:
    return Figure(*(round(float(each), 4) + 0.0 for each in values))
