"""TruthFlow's vector field: a U-Net of residual linear blocks over the whole state."""

from itertools import pairwise

import torch
from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor, nn

_SLOWEST = 10_000


class UNetSettings(BaseModel, extra="forbid"):
    widths: tuple[PositiveInt, ...] = Field(min_length=1, description="After each block down.")
    clock: int = Field(gt=0, multiple_of=2, description="The size of the time's embedding.")


class Block(nn.Module):
    """Its batch norms are folded in, and `entry` stacks the first layer on the shortcut."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.entry = nn.Linear(inputs, 2 * outputs)
        self.exit = nn.Linear(outputs, outputs)

    def forward(self, *inputs: Tensor) -> Tensor:
        inner, shortcut = self.entry(torch.cat(inputs, 1)).chunk(2, 1)
        return (self.exit(inner.relu()) + shortcut).relu()


class UNet(nn.Module):
    def __init__(self, settings: UNetSettings, width: int) -> None:
        super().__init__()
        self._clock = clock = settings.clock
        levels = list(pairwise((width, *settings.widths)))
        self.down = nn.ModuleList(Block(above + clock, below) for above, below in levels)
        self.bottom = Block(settings.widths[-1] + clock, settings.widths[-1])
        self.up = nn.ModuleList(Block(2 * below + clock, above) for above, below in levels[::-1])
        self.out = nn.Linear(width, width)

    def forward(self, point: Tensor, time: float) -> Tensor:
        """The velocity at [prompts, width] points."""
        periods = _SLOWEST ** (torch.arange(0, self._clock, 2, device=point.device) / self._clock)
        angles = time / periods
        clock = torch.stack([angles.sin(), angles.cos()], 1).flatten().expand(len(point), -1)
        skips = []
        for block in self.down:
            point = block(point, clock)
            skips.append(point)
        point = self.bottom(point, clock)
        for block in self.up:
            point = block(point, skips.pop(), clock)
        return self.out(point)
