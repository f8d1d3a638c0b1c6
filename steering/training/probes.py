"""The numerical side of the head: its probes, the calibrated combiner, and a threshold."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from tqdm import tqdm

from steering.skeptic.evidence import Evidence
from steering.skeptic.head import Head, HeadSettings, Network

FOLDS = 5
LOWEST_THRESHOLD = 0.5
_RIDGES = (1.0, 4.0)
_DECAY = 8.0
_REACH_MARGIN = 1.25
_FEWEST_SURE = 20


class Fitted(NamedTuple):
    head: Head
    probabilities: Tensor  # for each reply, from a head that never saw its question


def fit_head(
    settings: HeadSettings,
    seen: Evidence,
    right: Tensor,
    folds: Tensor,
    kinds: Tensor,
    weights: Tensor,
) -> Fitted:
    """`folds` keeps a question's replies together, and `kinds` is [replies, kinds], one-hot.

    `weights` say how much each reply counts in the calibration.
    """
    settings = settings.model_copy(update={"kinds": kinds.shape[1]})
    head = Head(settings, seen.views.shape[2] // len(settings.layers))
    scores = torch.empty(len(right), settings.views + settings.kinds)
    for view in tqdm(range(settings.views), "Fitting the head", unit="probe"):
        states = seen.views[:, view].float()
        head.centre[view], head.spread[view] = states.mean(0), states.std(0).clamp(min=1e-6)
        states.sub_(head.centre[view]).div_(head.spread[view])
        head.probes[view, None], scores[:, view, None] = _probe(states, right[:, None], folds)
        if view == 0 and head.kinds is not None:
            head.kinds[:], scores[:, settings.views :] = _probe(states, kinds, folds)
    distances = [head.distance(head.standardised(some)) for some in seen.views.split(1024)]
    head.reach.copy_(reach_of(torch.cat(distances)))

    # The combiner learns from held-out scores, which is what makes its output calibrated.
    log_odds = fit_network(head, torch.cat([scores, seen.statistics], 1), right, folds, weights)
    return Fitted(head.requires_grad_(False), log_odds.sigmoid())


def fit_network(
    network: Network, inputs: Tensor, right: Tensor, folds: Tensor, weights: Tensor
) -> Tensor:
    """Fits it on every row. Returns each row's log-odds from a fit without that row's fold."""
    log_odds = torch.empty(len(right))
    for held in (folds == fold for fold in range(FOLDS)):
        _train(network, inputs[~held], right[~held], weights[~held])
        log_odds[held] = network.log_odds(inputs[held]).detach()
    _train(network, inputs, right, weights)
    return log_odds


def reach_of(distances: Tensor) -> Tensor:
    """How far an answer's states may be, given those of the fitted answers."""
    return distances.quantile(0.999) * _REACH_MARGIN


def threshold_for(
    precision: float, probabilities: Tensor, right: Tensor, margin: float = 1.0
) -> float | None:
    """The lowest at which `sure` answers are right that often, by `margin` standard errors."""
    ordered, order = probabilities.sort(descending=True)
    counts = torch.arange(1, len(order) + 1)
    reached = (
        right[order].cumsum(0) / counts - margin * (precision * (1 - precision) / counts).sqrt()
    )
    enough = (reached >= precision) & (counts >= _FEWEST_SURE)
    return round(float(ordered[enough][-1]), 3) if enough.any() else None


def served_threshold(precision: float, probabilities: Tensor, right: Tensor) -> tuple[float, bool]:
    """Also whether it reaches `precision`. Where none does, that is the threshold itself."""
    found = threshold_for(precision, probabilities, right)
    return max(precision if found is None else found, LOWEST_THRESHOLD), found is not None


def _probe(states: Tensor, labels: Tensor, folds: Tensor) -> tuple[Tensor, Tensor]:
    """Ridge regression with the penalty that does best held out: its weights and those scores."""
    size, labels = states.shape[1], labels - labels.mean(0)

    def solve(gram: Tensor, moment: Tensor, ridge: float) -> Tensor:
        factor = torch.linalg.cholesky(gram + torch.eye(size) * (ridge * size))
        return torch.cholesky_solve(moment, factor)

    masks = [folds == fold for fold in range(FOLDS)]
    grams = [states[held].T @ states[held] for held in masks]
    gram, scores = sum(grams, torch.zeros(())), torch.empty(len(_RIDGES), *labels.shape)
    for held, own in zip(masks, grams, strict=True):
        for index, ridge in enumerate(_RIDGES):
            moment = states.T @ (labels * ~held[:, None])
            scores[index, held] = states[held] @ solve(gram - own, moment, ridge)
    best = int((scores - labels).square().mean((1, 2)).argmin())
    return solve(gram, states.T @ labels, _RIDGES[best]).T, scores[best]


def _train(network: Network, inputs: Tensor, right: Tensor, weights: Tensor) -> None:
    mean, spread = inputs.mean(0), inputs.std(0)
    spread[spread < 1e-6] = math.inf  # an input that never varied gets no weight
    standard = (inputs - mean) / spread
    torch.manual_seed(0)
    for layer in (network.direct, network.inner, network.outer):
        layer.reset_parameters()
    optimiser = torch.optim.LBFGS(network.parameters(), max_iter=150, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        error = binary_cross_entropy_with_logits(network.log_odds(standard), right, weights)
        size = network.inner.weight.square().sum() + network.outer.weight.square().sum()
        total = error + (_DECAY * size + network.direct.weight.square().sum()) / len(right)
        total.backward()
        return total.detach()

    optimiser.step(loss)
    with torch.no_grad():
        for layer in (network.direct, network.inner):
            layer.weight /= spread
            layer.bias.sub_(layer.weight @ mean)
