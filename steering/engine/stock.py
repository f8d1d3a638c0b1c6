"""Any other family: transformers' own blocks, calling our attention on one packed row."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from steering.engine import architecture
from steering.engine.adapters import Adapting, Site
from steering.engine.cache import Attend, Variant
from steering.engine.decoder import Decoder, Hook
from steering.engine.linear import Pack


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, sextus: Attend, **options: Any
) -> tuple[Tensor, None]:
    scale = options.get("scaling") or q.shape[-1] ** -0.5
    variant = Variant(scale, module.sextus_window, options.get("softcap"), options.get("s_aux"))
    q, k, v = (heads[0].transpose(0, 1).contiguous() for heads in (q, k, v))
    return sextus(module.layer_idx, q, k, v, variant).view(1, *q.shape), None


AttentionInterface.register("sextus", _attention)


Product = Callable[[Tensor], Tensor]
"""A projection of [tokens, inputs]."""


class _Projection(nn.Module):
    def __init__(self, product: Product) -> None:
        super().__init__()
        self.product = product

    def forward(self, rows: Tensor) -> Tensor:
        return self.product(rows.flatten(0, -2)).unflatten(0, rows.shape[:-1])


def projections(parent: nn.Module) -> dict[str, nn.Module]:
    return {
        name: module
        for name, module in parent.named_modules()
        if type(module) is nn.Linear or type(module) is Conv1D
    }


def swap_linears(parent: nn.Module, make: Callable[[str, Tensor, Tensor | None], Product]) -> None:
    """Replace each projection by what `make` makes of its name, weight and bias."""
    module: Any
    for name, module in projections(parent).items():
        weight = module.weight.T if type(module) is Conv1D else module.weight
        parent.set_submodule(name, _Projection(make(name, weight, module.bias)))


def pack_linears(parent: nn.Module, pack: Pack) -> None:
    swap_linears(parent, lambda _, weight, bias: pack(weight, bias))


class StockDecoder(Decoder):
    def __init__(self, model: PreTrainedModel, pack: Pack) -> None:
        super().__init__(model, pack)
        # A copy of the modules over the same weights, so that the caller's model is left as it was.
        shared = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
        model = copy.deepcopy(model, shared).eval()
        model.config._attn_implementation = "sextus"
        self._stack = model.base_model
        self._embeddings = model.get_input_embeddings()
        self._hook: Hook
        self._adapting: Adapting
        names = {module: name for name, module in model.named_modules()}
        stack = zip(architecture.blocks(model), architecture.windows(model), strict=True)
        for layer, (block, window) in enumerate(stack):
            block.register_forward_hook(partial(self._after_block, layer))
            for module in block.modules():
                vars(module)["sextus_window"] = window
            swap_linears(block, partial(self._adaptable, pack, names[block]))

    def forward(
        self, tokens: Tensor, positions: Tensor, attend: Attend, hook: Hook, adapting: Adapting
    ) -> Tensor:
        self._hook, self._adapting = hook, adapting
        hidden = adapting.embedded(tokens, self._embeddings(tokens.clamp(min=0)))
        output = self._stack(
            inputs_embeds=hidden[None], position_ids=positions[None], use_cache=False, sextus=attend
        )
        return output.last_hidden_state[0]

    def _adaptable(
        self, pack: Pack, block: str, name: str, weight: Tensor, bias: Tensor | None
    ) -> Product:
        linear = pack(weight, bias)
        self.sites[linear] = Site({f"{block}.{name}": len(weight)}, weight.shape[1], weight.device)
        return lambda rows: self._adapting.added(linear, rows, linear(rows))

    def _after_block(self, layer: int, block: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return self._hook(layer, output[0])[None]
