"""Turns a trained skeptic's log-odds into the chance that an answer is right."""

from collections.abc import Sequence

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from steering.skeptic.trained import Calibration
from steering.training.probes import served_threshold


def fit_calibration(
    log_odds: Sequence[float] | Tensor, right: Sequence[bool] | Tensor, precision: float
) -> Calibration:
    """Platt scaling."""
    scores = torch.as_tensor(log_odds, dtype=torch.float64)
    labels = torch.as_tensor(right, dtype=torch.float64)
    spread = scores.std().clamp(min=1e-6)
    fitted = LogisticRegression().fit((scores / spread)[:, None].numpy(), labels.numpy())
    slope, shift = float(fitted.coef_[0, 0] / spread), float(fitted.intercept_[0])
    threshold, _ = served_threshold(precision, (slope * scores + shift).sigmoid(), labels)
    return Calibration(slope=slope, shift=shift, threshold=threshold)
