"""A model's forward pass over a packed batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from steering.engine import architecture
from steering.engine.adapters import Adapting, Site
from steering.engine.cache import Attend
from steering.engine.linear import Linear, Pack

Hook = Callable[[int, Tensor], Tensor]
"""Takes a block's index and its output [tokens, width]; returns what the next block reads."""


class Decoder(ABC):
    def __init__(self, model: PreTrainedModel, pack: Pack) -> None:
        config = model.config
        self.shape = architecture.attention_shape(model)
        self.width: int = config.hidden_size
        self.devices: list[torch.device] = [
            next(block.parameters()).device for block in architecture.blocks(model)
        ]
        self.sites: dict[Linear, Site] = {}
        head = model.get_output_embeddings()
        self._head = pack(head.weight, head.bias)
        self._head_device = head.weight.device
        self._softcap: float | None = getattr(config, "final_logit_softcapping", None)

    @abstractmethod
    def forward(
        self, tokens: Tensor, positions: Tensor, attend: Attend, hook: Hook, adapting: Adapting
    ) -> Tensor:
        """The final, normalised state of every token."""

    def logits(self, states: Tensor) -> Tensor:
        logits = self._head(states.to(self._head_device)).float()
        return (logits / self._softcap).tanh_() * self._softcap if self._softcap else logits
