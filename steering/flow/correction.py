"""From a prompt's last-token state to the vector that steers its answer."""

import torch
from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor, nn

from steering.flow import field


class FlowSettings(BaseModel, extra="forbid"):
    layer: int = Field(ge=0, description="The block whose output is read and corrected.")
    window: PositiveInt = Field(
        default=128, description="The most prompt tokens that are corrected."
    )
    strength: float = Field(
        default=1.0, allow_inf_nan=False, description="What a request's 1 stands for."
    )
    rank: PositiveInt
    code: PositiveInt
    hidden: PositiveInt = 128
    steps: PositiveInt = 2


class Flow(nn.Module):
    """The flow runs in the basis's few coordinates, which keeps solving it cheap."""

    centre: Tensor
    encoder: Tensor
    unit: Tensor
    limit: Tensor

    def __init__(self, settings: FlowSettings, width: int) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("encoder", torch.zeros(width, settings.code))
        self.register_buffer("unit", torch.ones(()))
        self.register_buffer("limit", torch.ones(()))
        self.field = field.Field(settings.code, settings.rank, settings.hidden)
        self.gate = nn.Linear(settings.code, 1)
        self.basis = nn.Parameter(torch.zeros(settings.rank, width))

    def encode(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Each state's code (its scaled principal components), and where its path starts."""
        code = (states - self.centre) @ self.encoder
        return code, code[:, : self.settings.rank]

    def forward(self, states: Tensor) -> Tensor:
        """[prompts, width] states to [prompts, width] corrections."""
        code, start = self.encode(states)
        vectors = self.field.solve(start, code, self.settings.steps) @ self.basis * self.unit
        # A prompt unlike any that was fitted must not extrapolate to a huge vector.
        shrink = self.limit / vectors.norm(dim=1, keepdim=True).maximum(self.limit)
        return vectors * (shrink * self.gate(code).sigmoid())
