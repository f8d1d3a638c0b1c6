"""Chooses next tokens, each row by its own settings and its own seed."""

import random
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_GREEDY_BELOW = 1e-5
_FIRST_CANDIDATES = 128

LAST_RESORT = -1e30
"""A bias under which a token is drawn only when a mask leaves no other."""

Mask = NDArray[np.bool_]
"""True for each token that must not be drawn."""


@dataclass(eq=False)
class Sampler:
    """One sequence's settings. A draw depends on the seed and the position, never the batch."""

    prompt_length: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    bias: dict[int, float] = field(default_factory=dict)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        self._random = random.Random(None if self.seed is None else str(self.seed))
        self._uniforms: list[float] = []
        self.masks: dict[int, Mask] = {}  # by the number of tokens before the draw

    def uniform(self, history: int) -> float:
        """The random number, in (0, 1], for the token that follows `history` tokens."""
        while len(self._uniforms) <= history - self.prompt_length:
            self._uniforms.append(1.0 - self._random.random())
        return self._uniforms[history - self.prompt_length]

    def offsets(self, tokens: list[int], history: int) -> dict[int, float]:
        """What to add to each token's logit."""
        if not self.presence_penalty and not self.frequency_penalty:
            return self.bias
        offsets = dict(self.bias)
        for token, count in Counter(tokens[self.prompt_length : history]).items():
            penalty = self.presence_penalty + self.frequency_penalty * count
            if token >= 0:  # not an adapter's
                offsets[token] = offsets.get(token, 0.0) - penalty
        return offsets


Draw = tuple[Sampler, list[int], int]
"""A sampler, its sequence's tokens, and how many of them precede the token to draw."""


def sample(logits: Tensor, draws: list[Draw]) -> Tensor:
    """One token for each row of float32 `logits`, which are overwritten."""
    _penalise_repeats(logits, draws)
    _add_offsets(logits, draws)
    _apply_masks(logits, draws)
    tokens = _argmax(logits)
    rows = [row for row, draw in enumerate(draws) if draw[0].temperature >= _GREEDY_BELOW]
    if rows:
        index = send(rows, logits)
        tokens[index] = _draw(logits[index], [draws[row] for row in rows])
    return tokens


def send(values: list[int] | list[float] | list[list[float]], like: Tensor) -> Tensor:
    """`values` on the device of `like`, without waiting for it. No values make an index."""
    dtype = None if values else torch.long
    return torch.tensor(values, dtype=dtype).to(like.device, non_blocking=True)


def _argmax(logits: Tensor) -> Tensor:
    # NumPy's is vectorised and torch's, on the CPU, is not.
    return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)


def _penalise_repeats(logits: Tensor, draws: list[Draw]) -> None:
    for row, (sampler, tokens, history) in enumerate(draws):
        if (penalty := sampler.repetition_penalty) != 1.0:
            seen = send([token for token in set(tokens[:history]) if token >= 0], logits)
            scores = logits[row, seen]
            logits[row, seen] = torch.where(scores < 0, scores * penalty, scores / penalty)


def _add_offsets(logits: Tensor, draws: list[Draw]) -> None:
    cells: list[int] = []
    values: list[float] = []
    width = logits.shape[1]
    for row, (sampler, tokens, history) in enumerate(draws):
        for token, offset in sampler.offsets(tokens, history).items():
            cells.append(row * width + token)
            values.append(offset)
    if cells:
        logits.view(-1).index_add_(0, send(cells, logits), send(values, logits).float())


def _apply_masks(logits: Tensor, draws: list[Draw]) -> None:
    masks = {row: each.masks[at] for row, (each, _, at) in enumerate(draws) if each.masks}
    if masks:
        sent = torch.from_numpy(np.stack([*masks.values()])).to(logits.device, non_blocking=True)
        for row, mask in zip(masks, sent, strict=True):
            logits[row, : len(mask)].masked_fill_(mask, -torch.inf)


def _draw(logits: Tensor, draws: list[Draw]) -> Tensor:
    """Invert each row's cumulative distribution, in vocabulary order, so that no sort is needed."""
    width = logits.shape[1]
    samplers = [sampler for sampler, _, _ in draws]
    settings = [
        [each.temperature, each.top_p, float(min(each.top_k or width, width)), each.uniform(at)]
        for each, _, at in draws
    ]
    temperature, top_p, top_k, uniform = send(settings, logits).T[:, :, None]
    probabilities = (logits / temperature).softmax(1)
    if any(sampler.top_k or sampler.top_p < 1 for sampler in samplers):
        widest = max(_FIRST_CANDIDATES, *(sampler.top_k for sampler in samplers))
        if not logits.is_cpu and any(each.top_p < 1 and not each.top_k for each in samplers):
            widest = width  # on a GPU, one sort is cheaper than asking whether a few were enough
        probabilities *= probabilities >= _cutoffs(probabilities, top_p, top_k.long(), widest)
    cumulative = probabilities.cumsum(1)
    chosen = torch.searchsorted(cumulative, uniform * cumulative[:, -1:])
    chosen.clamp_(max=width - 1)
    if not logits.is_cpu and any(sampler.masks for sampler in samplers):
        # A parallel sum can rise by a rounding error at a token that has no probability.
        possible = probabilities.gather(1, chosen) > 0
        chosen = chosen.where(possible, probabilities.argmax(1, keepdim=True))
    return chosen[:, 0]


def _cutoffs(probabilities: Tensor, top_p: Tensor, top_k: Tensor, candidates: int) -> Tensor:
    """The smallest probability that each row keeps, after top-k and then top-p."""
    width = probabilities.shape[1]
    candidates = min(candidates, width)
    best = probabilities.topk(candidates).values
    cumulative = best.cumsum(1)
    last = top_k.clamp(max=candidates) - 1
    mass = torch.where(top_k < width, cumulative.gather(1, last), 1.0) * top_p
    unlimited = (top_p >= 1) & (top_k == width)
    short = (cumulative[:, -1:] < mass) & ~unlimited
    if probabilities.is_cpu and candidates < width and short.any():
        return _cutoffs(probabilities, top_p, top_k, candidates * 16)
    kept = torch.searchsorted(cumulative, mass).minimum(last)
    return best.gather(1, kept).masked_fill_(unlimited, 0.0)
