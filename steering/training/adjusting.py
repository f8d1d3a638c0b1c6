"""Fits an adjustment to log-odds that exist already, leaning on them as far as rows are few."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from steering.skeptic.head import Adjustment

_COMPONENTS = 192
_PENALTIES = ((math.inf, math.inf), (30.0, math.inf), (30.0, 8.0), (30.0, 2.0), (30.0, 0.6))
"""On the statistics and on the states, strictest first. The first only rescales."""
_RESCALING_PENALTY = 0.5
_STEPS = 30


class Adjusted(NamedTuple):
    adjustment: Adjustment
    log_odds: Tensor  # for each row, from an adjustment that never saw its fold


def fit_adjustment(
    log_odds: Tensor, features: Tensor, statistics: int, right: Tensor, folds: Tensor
) -> Adjusted:
    """Logistic regression. The first `statistics` of the `features` are no hidden states.

    A looser penalty is taken only if it does better on held-out folds by a standard error.
    """
    mean = features.mean(0)
    basis = _basis(features - mean, statistics) if len(mean) else torch.empty(0, 0)
    columns = [torch.ones_like(log_odds), log_odds, *((features - mean) @ basis).T]
    inputs, counts = torch.stack(columns, 1), (2, statistics, basis.shape[1] - statistics)
    best: tuple[Tensor, Tensor, Tensor] | None = None
    for pair in _PENALTIES:
        penalties = torch.tensor([_RESCALING_PENALTY, *pair]).repeat_interleave(
            torch.tensor(counts)
        )
        scores = log_odds.clone()
        for held in (folds == fold for fold in folds.unique()):
            scores[held] += inputs[held] @ _solve(inputs[~held], right[~held], penalties)
        losses = binary_cross_entropy_with_logits(scores, right, reduction="none")
        if best is None or (gain := best[0] - losses).mean() > gain.std() / math.sqrt(len(gain)):
            best = losses, scores, penalties
    assert best
    solved, adjustment = _solve(inputs, right, best[2]), Adjustment(features.shape[1])
    adjustment.weights = basis @ solved[2:]
    adjustment.slope, adjustment.shift = 1 + solved[1], solved[0] - mean @ adjustment.weights
    return Adjusted(adjustment, best[1])


def _basis(centred: Tensor, statistics: int) -> Tensor:
    """Scales each statistic to a variance of 1, and the states' main components to 1 in all."""
    torch.manual_seed(0)
    states, spread = centred[:, statistics:], centred[:, :statistics].std(0)
    _, sizes, directions = torch.svd_lowrank(states, min(_COMPONENTS, *states.shape))
    total = (sizes.square().sum() / len(states)).sqrt().clamp(min=1e-6)
    return torch.block_diag(torch.where(spread > 1e-3, 1 / spread, 0).diag(), directions / total)


def _solve(inputs: Tensor, right: Tensor, penalties: Tensor) -> Tensor:
    """The weights of what to add to the log-odds, which are the second input."""
    used = penalties.isfinite()
    some, penalty = inputs[:, used].double(), penalties[used].double()
    weights = torch.zeros_like(penalty)
    weights[1] = -1  # Newton's method can overshoot from a start that is confidently wrong
    for _ in range(_STEPS):
        chances = (some[:, 1] + some @ weights).sigmoid()
        curvature = some.T @ (some * (chances * (1 - chances))[:, None]) + penalty.diag()
        step = torch.linalg.solve(curvature, some.T @ (right - chances) - penalty * weights)
        weights += step
        if step.abs().max() < 1e-4:
            break
    return torch.zeros_like(penalties).masked_scatter(used, weights.float())
