"""Tunes the flow through its solver and the frozen model, anchored to the plain model."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor
from tqdm import tqdm

from steering.flow.correction import Flow, FlowSettings
from steering.training.frozen import Frozen
from steering.training.gating import Gate
from steering.training.gradients import backward
from steering.training.matching import match_flow
from steering.training.packs import Pack

_ANCHOR_WEIGHT = 10.0
_FLUENCY_WEIGHT = 1.5
_FREE_TOKENS = 3
_ANCHOR_TOKENS = 32
_PACKS_PER_STEP = 2


@dataclass
class Prepared:
    """A pack with what the plain model makes of it, which no step of tuning changes."""

    pack: Pack
    states: dict[int, Tensor]  # by layer
    likely: Tensor  # each predictor's most likely tokens
    plain: Tensor  # their log-probabilities

    def sources(self, layer: int) -> Tensor:
        return self.states[layer][self.pack.sources].float()


def prepare(frozen: Frozen, packs: Sequence[Pack], layers: tuple[int, ...]) -> list[Prepared]:
    def room(pack: Pack) -> Prepared:
        size = len(pack.nodes.tokens), frozen.model.config.hidden_size
        states = {
            layer: pack.nodes.tokens.new_empty(size, dtype=frozen.model.dtype) for layer in layers
        }
        likely = pack.nodes.tokens.new_empty(len(pack.predictors), _ANCHOR_TOKENS)
        return Prepared(pack, states, likely, likely.float())

    # All at once: kept between each pack's huge temporaries, they would shatter the heap.
    prepared = list(map(room, packs))
    for each in tqdm(prepared, "Reading states", unit="pack"):
        states, logprobs = frozen.plain(each.pack, layers)
        torch.topk(logprobs, _ANCHOR_TOKENS, out=(each.plain, each.likely))
        for layer in layers:
            each.states[layer].copy_(states[layer])
    return prepared


def initial_flow(settings: FlowSettings, prepared: Sequence[Prepared], gate: Gate) -> Flow:
    """A question's target is its right replies' mean state, less its wrong ones'."""
    sources, targets, anchors = [], [], []
    for each in prepared:
        states = each.states[settings.layer][each.pack.predictors]
        replies = iter(states.float().split(each.pack.lengths))
        for example, source in zip(each.pack.examples, each.sources(settings.layer), strict=True):
            means = [reply[1:].mean(0) for reply in islice(replies, len(example.replies))]
            if example.right:
                right, wrong = torch.stack(means[:-1]).tensor_split([example.right])
                sources.append(source)
                targets.append(right.mean(0) - wrong.mean(0))
            else:
                anchors.append(source)
    starts, ends, others = (torch.stack(each).cpu() for each in (sources, targets, anchors))
    return match_flow(settings, starts, ends, others, gate)


def tune(flow: Flow, frozen: Frozen, prepared: Sequence[Prepared], epochs: int) -> None:
    """The gate is held open, so that the field is harmless even where the gate errs."""
    groups = [
        {"params": flow.field.parameters(), "lr": 2e-3, "weight_decay": 0.1},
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
            backward(_loss(flow, frozen, each))
        torch.nn.utils.clip_grad_norm_(flow.parameters(), 1.0, error_if_nonfinite=True)
        optimiser.step()
        schedule.step()


@torch.no_grad()
def mean_loss(flow: Flow, frozen: Frozen, prepared: Sequence[Prepared]) -> float:
    total = sum(_loss(flow, frozen, each).item() for each in prepared)
    return total / sum(len(each.pack.examples) for each in prepared)


def _loss(flow: Flow, frozen: Frozen, prepared: Prepared) -> Tensor:
    pack, layer = prepared.pack, flow.settings.layer
    corrections = flow.ungated(*flow.encode(prepared.sources(layer)))
    logprobs = frozen.steered(pack, layer, prepared.states[layer], corrections)
    picked = logprobs.gather(1, torch.cat([pack.targets[:, None], prepared.likely], 1))
    scores = iter(picked[:, 0].split(pack.lengths))
    drifts = iter(_divergence(prepared.plain, picked[:, 1:]).split(pack.lengths))
    losses = []
    for example in pack.examples:
        replies, drift = (list(islice(each, len(example.replies))) for each in (scores, drifts))
        if example.right:
            # Steering may change how a false answer opens. How it goes on from there stays the
            # model's own, or likelihoods improve while the written answers fall apart.
            onward = drift[-1][0 if example.sound else _FREE_TOKENS :]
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
