"""Tunes the flow through its solver and the frozen model, anchored to the plain model."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor
from tqdm import tqdm

from steering.flow.correction import Flow, FlowSettings
from steering.training.matching import match_flow
from steering.training.packs import Frozen, Pack

_ANCHOR_WEIGHT = 20.0
_FLUENCY_WEIGHT = 2.0
_FREE_TOKENS = 3
_ANCHOR_TOKENS = 32
_PACKS_PER_STEP = 2


@dataclass
class Prepared:
    """A pack with what the plain model makes of it, which no step of tuning changes."""

    pack: Pack
    states: Tensor
    likely: Tensor  # each predictor's most likely tokens
    plain: Tensor  # their log-probabilities

    @property
    def sources(self) -> Tensor:
        return self.states[self.pack.sources].float()


def prepare(frozen: Frozen, packs: Sequence[Pack]) -> list[Prepared]:
    prepared = []
    for pack in tqdm(packs, "Reading states", unit="pack"):
        states, logprobs = frozen.plain(pack)
        best = logprobs.topk(_ANCHOR_TOKENS)
        prepared.append(Prepared(pack, states, best.indices, best.values))
    return prepared


def initial_flow(settings: FlowSettings, prepared: Sequence[Prepared]) -> Flow:
    """A question's target is its right replies' mean state, less its wrong ones'."""
    sources, targets, anchors = [], [], []
    for each in prepared:
        replies = iter(each.states[each.pack.predictors].float().split(each.pack.lengths))
        for example, source in zip(each.pack.examples, each.sources, strict=True):
            means = [reply[1:].mean(0) for reply in islice(replies, len(example.replies))]
            if example.right:
                right, wrong = torch.stack(means[:-1]).tensor_split([example.right])
                sources.append(source)
                targets.append(right.mean(0) - wrong.mean(0))
            else:
                anchors.append(source)
    return match_flow(settings, *(torch.stack(each).cpu() for each in (sources, targets, anchors)))


def tune(flow: Flow, frozen: Frozen, prepared: Sequence[Prepared], epochs: int) -> None:
    groups = [
        {"params": flow.field.parameters(), "lr": 2e-3, "weight_decay": 0.1},
        {"params": flow.gate.parameters(), "lr": 3e-3},
        {"params": [flow.basis], "lr": 0.03 / flow.basis.shape[1] ** 0.5},
    ]
    optimiser = torch.optim.AdamW(groups, weight_decay=0.0)
    chance = random.Random(0)
    order = [each for _ in range(epochs) for each in chance.sample(prepared, len(prepared))]
    steps = range(0, len(order), _PACKS_PER_STEP)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / 10, 1 - step / len(steps))
    )
    for first in tqdm(steps, "Tuning the flow", unit="step"):
        optimiser.zero_grad()
        for each in order[first : first + _PACKS_PER_STEP]:
            _loss(each, frozen.steered(each.pack, each.states, flow(each.sources))).backward()
        torch.nn.utils.clip_grad_norm_(flow.parameters(), 1.0, error_if_nonfinite=True)
        optimiser.step()
        schedule.step()


def _loss(prepared: Prepared, logprobs: Tensor) -> Tensor:
    pack = prepared.pack
    picked = logprobs.gather(1, torch.cat([pack.targets[:, None], prepared.likely], 1))
    scores = iter(picked[:, 0].split(pack.lengths))
    drifts = iter(_divergence(prepared.plain, picked[:, 1:]).split(pack.lengths))
    losses = []
    for example in pack.examples:
        replies, drift = (list(islice(each, len(example.replies))) for each in (scores, drifts))
        if example.right:
            # Steering may change how an answer opens. How it goes on from there stays the
            # model's own, or likelihoods improve while the written answers fall apart.
            onward = drift[-1][_FREE_TOKENS:]
            losses.append(_preference(replies[:-1], example.right))
            losses.append(_FLUENCY_WEIGHT * onward.sum() / max(len(onward), 1))
        else:
            losses.append(_ANCHOR_WEIGHT * drift[0].mean())
    return torch.stack(losses).sum()


def _preference(replies: list[Tensor], right: int) -> Tensor:
    """Each right reply should beat the wrong ones, by sum and by mean, and the best be written."""
    loss = -replies[0].mean()
    for pool in (torch.sum, torch.mean):
        scores = torch.stack([pool(reply[:-1]) for reply in replies])
        margins = scores[right:].logsumexp(0) - scores[:right]
        loss = loss + torch.nn.functional.softplus(margins).mean()
    return loss


def _divergence(plain: Tensor, steered: Tensor) -> Tensor:
    """KL divergence over the likely tokens, with all the others as one more."""

    def whole(logprobs: Tensor) -> Tensor:
        rest = (1 - logprobs.exp().sum(1, keepdim=True)).clamp(min=1e-6)
        return torch.cat([logprobs, rest.log()], 1)

    plain, steered = whole(plain), whole(steered)
    return (plain.exp() * (plain - steered)).sum(1)
