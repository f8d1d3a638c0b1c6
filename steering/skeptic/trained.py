"""A trained skeptic as a bundle holds it: an adapter for the served model, or a whole model."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor

from steering.prompt import Prompt
from steering.request import AnswerWith
from steering.skeptic.levels import BOUNDARIES, LEVELS, Boundaries

QUESTION = "Are you sure you accurately answered the question based on your internal knowledge?"


class Calibration(BaseModel, extra="forbid", allow_inf_nan=False):
    """From the log-odds of sure against unsure to the chance of being right."""

    slope: float = 1.0
    shift: float = 0.0
    threshold: float = Field(default=0.5, ge=0, le=1)

    def probability(self, log_odds: float) -> float:
        return torch.tensor(self.slope * log_odds + self.shift).sigmoid().item()


class SkepticSettings(BaseModel, extra="forbid"):
    boundaries: Boundaries = BOUNDARIES
    tokens: tuple[str, ...] = Field(
        default=LEVELS,
        min_length=len(LEVELS),
        max_length=len(LEVELS),
        description="What a whole model's tokenizer calls the levels.",
    )
    question: str = QUESTION
    opening: str = "I am"
    sure: str = " sure"
    unsure: str = " unsure"
    window: PositiveInt = Field(default=256, description="The most prompt tokens that get levels.")
    leveled_follow_up: bool = Field(default=False, description="Whether `question` gets them too.")
    plain_prefix: bool = Field(
        default=False, description="Whether an adapter leaves the tokens before the window alone."
    )
    judging: Calibration | None = Field(default=None, description="For another model's answers.")
    writing: Calibration | None = Field(default=None, description="For the skeptic's own.")

    def calibration(self, writer: AnswerWith) -> Calibration | None:
        return self.writing if writer == "skeptic" else self.judging

    def set_calibration(self, writer: AnswerWith, calibration: Calibration) -> None:
        if writer == "skeptic":
            self.writing = calibration
        else:
            self.judging = calibration

    def start(self, prompt: Prompt) -> int:
        """The first token that gets a level. Nothing gives a prompt's very first a probability."""
        return max(prompt.window_start(self.window), 1)


@dataclass(eq=False)
class Skeptic:
    """`tensors` are an adapter's: `levels`, and `NAME.down` and `NAME.up` for each projection.

    A whole model is a `folder`, whose tokenizer has the level tokens.
    """

    settings: SkepticSettings
    tensors: dict[str, Tensor] = field(default_factory=dict)
    folder: Path | None = None

    @property
    def bytes(self) -> int:
        """The size of its weights."""
        files = self.folder.glob("*.safetensors") if self.folder else ()
        held = sum(tensor.nbytes for tensor in self.tensors.values())
        return held + sum(path.stat().st_size for path in files)
