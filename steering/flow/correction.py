"""From a prompt's last-token state to the vector that steers its answer."""

from typing import Self

import torch
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from steering.flow import field
from steering.flow.solver import midpoint
from steering.flow.unet import UNet, UNetSettings

WINDOW = 128


class FlowSettings(BaseModel, extra="forbid"):
    layer: int = Field(ge=0, description="The block whose output is corrected.")
    blocks: PositiveInt = Field(
        default=1, description="How many blocks from that one on get a vector, each its own."
    )
    lag: NonNegativeInt = Field(default=0, description="How many blocks earlier the state is read.")
    window: PositiveInt = Field(
        default=WINDOW, description="The most prompt tokens that are corrected."
    )
    across_messages: bool = Field(
        default=False, description="Whether the window reaches back past the last user message."
    )
    strength: float = Field(
        default=1.0, allow_inf_nan=False, description="What a request's 1 stands for."
    )
    rank: PositiveInt
    code: PositiveInt
    hidden: PositiveInt = 128
    steps: PositiveInt = 2
    unet: UNetSettings | None = Field(
        default=None, description="Stands in for the field that `code` and `hidden` describe."
    )
    constant: bool = Field(default=False, description="Whether the basis is the correction itself.")

    @property
    def last_layer(self) -> int:
        return self.layer + self.blocks - 1

    @model_validator(mode="after")
    def _reads_a_block(self) -> Self:
        if self.lag > self.layer:
            raise ValueError("the state is read before the first block")
        return self


class Flow(nn.Module):
    """A fitted flow runs in the basis's few coordinates, which keeps solving it cheap.

    A U-Net carries the whole state instead, which is then projected, with no gate or limit.
    """

    centre: Tensor
    encoder: Tensor
    unit: Tensor
    limit: Tensor

    def __init__(self, settings: FlowSettings, width: int) -> None:
        super().__init__()
        self.settings = settings
        self.basis = nn.Parameter(torch.zeros(settings.rank, settings.blocks * width))
        if settings.constant:
            return
        if settings.unet:
            self.unet = UNet(settings.unet, width)
            return
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("encoder", torch.zeros(width, settings.code))
        self.register_buffer("unit", torch.ones(()))
        self.register_buffer("limit", torch.ones(()))
        self.field = field.Field(settings.code, settings.rank, settings.hidden)
        self.gate = nn.Linear(settings.code, 1)

    def encode(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Each state's code (its scaled principal components), and where its path starts."""
        code = (states - self.centre) @ self.encoder
        return code, code[:, : self.settings.rank]

    def forward(self, states: Tensor) -> Tensor:
        """[prompts, width] states to [prompts, blocks * width] corrections."""
        if self.settings.constant:
            return self.basis.expand(len(states), -1)
        if self.settings.unet:
            return midpoint(self.unet, states, self.settings.steps) @ self.basis.T @ self.basis
        code, start = self.encode(states)
        return self.ungated(code, start) * self.gate(code).sigmoid()

    def ungated(self, code: Tensor, start: Tensor) -> Tensor:
        vectors = self.field.solve(start, code, self.settings.steps) @ self.basis * self.unit
        # A prompt unlike any that was fitted must not extrapolate to a huge vector.
        return vectors * (self.limit / vectors.norm(dim=1, keepdim=True).maximum(self.limit))


def constant_flow(vectors: Tensor, layer: int, window: int, across_messages: bool = False) -> Flow:
    """Gives every query the same [width] vector, or [blocks, width] ones from `layer` on."""
    blocks, width = torch.atleast_2d(vectors).shape
    settings = FlowSettings(
        layer=layer,
        blocks=blocks,
        window=window,
        across_messages=across_messages,
        rank=1,
        code=1,
        constant=True,
    )
    flow = Flow(settings, width).requires_grad_(False).to(vectors.device)
    flow.basis.copy_(vectors.flatten())
    return flow
