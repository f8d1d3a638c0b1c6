"""The trained head that turns a second pass into the probability that the answer is right."""

import math

import torch
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from steering.skeptic.evidence import Evidence
from steering.skeptic.levels import BOUNDARIES
from steering.skeptic.support import MEASURES

_DEPTHS = (0.6, 0.7)


class GroundedSettings(BaseModel, extra="forbid"):
    measures: int = Field(default=MEASURES, ge=1, le=MEASURES, description="Of `support`.")
    hidden: PositiveInt = 24
    threshold: float = Field(default=0.5, ge=0, le=1)


class HeadSettings(BaseModel, extra="forbid"):
    layers: tuple[NonNegativeInt, ...] = Field(min_length=1)
    question: str = "Are you sure?"
    opening: str | None = "I am"
    views: int = Field(default=4, ge=1, le=5, description="How many of the evidence's it reads.")
    statistics: int = Field(default=8, ge=1, le=14)
    kinds: NonNegativeInt = Field(
        default=0, description="The kinds of question that it tells apart."
    )
    hidden: PositiveInt = 16
    threshold: float = Field(default=0.5, ge=0, le=1)
    boundaries: tuple[float, ...] = Field(default=BOUNDARIES, min_length=9, max_length=9)
    adjusted: bool = Field(default=False, description="Whether it was calibrated after its fit.")
    grounded: GroundedSettings | None = Field(default=None, description="For a given context.")


def usual_settings(depth: int) -> HeadSettings:
    """For a new head on a model of `depth` blocks. The template's frame adds time, and no skill."""
    layers = tuple(sorted({int(depth * each) for each in _DEPTHS}))
    return HeadSettings(
        layers=layers, question=" Are you sure?", opening=None, views=5, statistics=14
    )


class Network(nn.Module):
    """A linear model with one hidden layer beside it."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.direct = nn.Linear(inputs, 1)
        self.inner = nn.Linear(inputs, hidden)
        self.outer = nn.Linear(hidden, 1, bias=False)

    def log_odds(self, inputs: Tensor) -> Tensor:
        """Of being right."""
        return (self.direct(inputs) + self.outer(self.inner(inputs).tanh()))[..., 0]


class Adjustment(nn.Module):
    """Rescales log-odds and adds a linear reading of the evidence. A new one changes nothing."""

    slope: Tensor
    shift: Tensor
    weights: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("slope", torch.ones(()))
        self.register_buffer("shift", torch.zeros(()))
        self.register_buffer("weights", torch.zeros(size))

    def forward(self, log_odds: Tensor, features: Tensor) -> Tensor:
        return self.slope * log_odds + features @ self.weights + self.shift

    def follow_with(self, later: "Adjustment") -> None:
        self.shift = later.slope * self.shift + later.shift
        self.weights = later.slope * self.weights + later.weights
        self.slope = later.slope * self.slope


class Grounded(Network):
    """Judges an answer by its context: first by their words, and then by the model's evidence."""

    reach: Tensor

    def __init__(self, settings: GroundedSettings, features: int) -> None:
        super().__init__(settings.measures, settings.hidden)
        self.adjustment = Adjustment(features)
        self.register_buffer("reach", torch.ones(()))


class Head(Network):
    """A linear probe on each view, then a small network over their scores and the statistics.

    More probes read the prompt for its kind, since one score means more on some kinds than others.
    """

    centre: Tensor
    spread: Tensor
    probes: Tensor
    kinds: Tensor | None
    reach: Tensor

    def __init__(self, settings: HeadSettings, width: int) -> None:
        super().__init__(settings.views + settings.kinds + settings.statistics, settings.hidden)
        self.settings = settings
        size = (settings.views, len(settings.layers) * width)
        self.register_buffer("centre", torch.zeros(size))
        self.register_buffer("spread", torch.ones(size))
        self.register_buffer("probes", torch.zeros(size))
        self.register_buffer(
            "kinds", torch.zeros(settings.kinds, size[1]) if settings.kinds else None
        )
        self.register_buffer("reach", torch.ones(()))
        features = math.prod(size) + settings.statistics
        self.adjustment = Adjustment(features) if settings.adjusted else None
        self.grounded = Grounded(settings.grounded, features) if settings.grounded else None

    def standardised(self, views: Tensor) -> Tensor:
        return (views - self.centre) / self.spread

    def features(self, seen: Evidence) -> tuple[Tensor, Tensor]:
        """What an adjustment reads, the statistics first; and the states' `distance`."""
        views = self.standardised(seen.views[..., : self.settings.views, :])
        statistics = seen.statistics[..., : self.settings.statistics]
        return torch.cat([statistics, views.flatten(-2)], -1), self.distance(views)

    @staticmethod
    def distance(standardised: Tensor) -> Tensor:
        """How far an answer's states are from the fitted ones; about 1 for those."""
        return standardised.square().mean((-2, -1)).sqrt()

    def forward(self, seen: Evidence) -> tuple[Tensor, Tensor]:
        """The unadjusted probability, and whether the answer is near enough to the fitted ones."""
        views = self.standardised(seen.views[..., : self.settings.views, :])
        statistics = seen.statistics[..., : self.settings.statistics]
        scores = (views * self.probes).sum(-1)
        if self.kinds is not None:
            scores = torch.cat([scores, views[..., 0, :] @ self.kinds.T], -1)
        probability = self.log_odds(torch.cat([scores, statistics], -1)).sigmoid()
        return probability, self.distance(views) <= self.reach
