"""The small vector field that Sextus fits."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from steering.flow.solver import midpoint


class Field(nn.Module):
    """The velocity at a point of the basis, at a time from 0 to 1, for a prompt's code."""

    def __init__(self, code: int, rank: int, hidden: int) -> None:
        super().__init__()
        self.code = nn.Linear(code, hidden)
        self.point = nn.Linear(rank, hidden, bias=False)
        self.time = nn.Parameter(torch.randn(hidden) * 0.1)
        self.middle = nn.Linear(hidden, hidden)
        self.out = nn.Linear(hidden, rank)

    def velocity(self, point: Tensor, time: Tensor | float, condition: Tensor) -> Tensor:
        """`condition` is `self.code(code)`, which does not change along a path."""
        return self.out(silu(self.middle(silu(self.point(point) + condition + time * self.time))))

    def solve(self, point: Tensor, code: Tensor, steps: int) -> Tensor:
        return midpoint(partial(self.velocity, condition=self.code(code)), point, steps)
