"""The stock model with its weights fixed, through which a correction gets its gradient."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from steering.engine import architecture, linear
from steering.training.packs import Pack


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, projection: "_Projection") -> Tensor:
        context.projection = projection
        return projection.onward(rows.contiguous())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.projection.back(gradients[0].contiguous()), None


class _Projection(nn.Module):
    """The engine's prepacked product in both directions; by itself it would drop the gradient."""

    def __init__(self, stock: nn.Linear) -> None:
        super().__init__()
        self.weight, self.onward = stock.weight, linear.pack(stock.weight, stock.bias)

    @cached_property
    def back(self) -> linear.Linear:
        return linear.pack(self.weight.T, None)

    def forward(self, rows: Tensor) -> Tensor:
        return _Product.apply(rows.flatten(0, -2), self).unflatten(0, rows.shape[:-1])


class _Given(nn.Module):
    """Stands in for a block whose output is already known."""

    def __init__(self, states: Tensor) -> None:
        super().__init__()
        self.states = states

    def forward(self, *inputs: Any, **options: Any) -> Tensor:
        return self.states[None]


class Frozen:
    """Takes the model over."""

    def __init__(self, model: PreTrainedModel) -> None:
        model.set_attn_implementation("eager")
        self.model = model.requires_grad_(False)
        self._blocks = architecture.blocks(model)
        for module in list(model.modules()):
            for name, child in module.named_children():
                if type(child) is nn.Linear:
                    setattr(module, name, _Projection(child))

    @torch.no_grad()
    def plain(self, pack: Pack, layers: tuple[int, ...]) -> tuple[dict[int, Tensor], Tensor]:
        """Those blocks' outputs at every node, and each predictor's log-probabilities."""
        outputs: list[Tensor] = []
        with ExitStack() as hooks:
            for block in (self._blocks[layer] for layer in layers):
                hooks.enter_context(
                    block.register_forward_hook(lambda *io: outputs.append(io[2][0]))
                )
            logprobs = self._logprobs(pack)
        return dict(zip(sorted(layers), outputs, strict=True)), logprobs

    def steered(self, pack: Pack, layer: int, states: Tensor, corrections: Tensor) -> Tensor:
        """The log-probabilities with a correction for each example, running only later blocks."""
        added = nn.functional.pad(corrections, (0, 0, 1, 0))[pack.nodes.owners]
        with self._starting_from(layer, (states + added).to(states.dtype)):
            return self._logprobs(pack)

    @contextmanager
    def _starting_from(self, layer: int, states: Tensor) -> Iterator[None]:
        earlier = list(self._blocks[: layer + 1])
        try:
            for index in range(len(earlier)):
                self._blocks[index] = _Given(states)
            yield
        finally:
            for index, block in enumerate(earlier):
                self._blocks[index] = block

    def _logprobs(self, pack: Pack) -> Tensor:
        output = self.model(
            input_ids=pack.nodes.tokens[None],
            logits_to_keep=pack.predictors,
            **pack.nodes.placing(self.model),
        )
        return output.logits[0].log_softmax(-1, dtype=torch.float32)
