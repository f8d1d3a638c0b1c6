"""Llama-shaped models as one fused block, with as few operator calls as possible."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from steering.engine import architecture
from steering.engine.adapters import Adapting, Site
from steering.engine.cache import Attend, Shape, Variant
from steering.engine.decoder import Decoder, Hook
from steering.engine.devices import pointwise_kind
from steering.engine.linear import Linear, Pack
from steering.engine.pointwise import Norm

_FAMILIES = {"llama", "mistral", "qwen2", "qwen3", "phi3"}
_ALL = slice(None)

_Fuse = Callable[[list[nn.Linear], Tensor | slice], Linear]
"""Stacks projections into one, with its outputs in the given order."""


def is_lean(model: PreTrainedModel) -> bool:
    return model.config.model_type in _FAMILIES and model.config.hidden_act == "silu"


class LeanDecoder(Decoder):
    def __init__(self, model: PreTrainedModel, pack: Pack, context: int, consume: bool) -> None:
        """With `consume`, each stock block is emptied once it is copied, to halve peak memory."""
        super().__init__(model, pack)
        stock: Any = model.base_model
        self._embeddings = stock.embed_tokens.weight.detach().clone()
        self._norm, self._norm_device = _norm(stock.norm), stock.norm.weight.device
        positions = torch.arange(context, device=self._embeddings.device)[None]
        cos, sin = (table[0] for table in stock.rotary_emb(positions.float(), positions))
        pairs = cos.shape[1] // 2
        # Dimensions that the model does not rotate are multiplied by one.
        self._turns = cos.new_ones(context, 1, self.shape.head_size // 2, dtype=torch.complex64)
        self._turns[:, 0, :pairs] = torch.complex(cos[:, :pairs], sin[:, :pairs])
        self._blocks = []
        names = {module: name for name, module in model.named_modules()}

        def fuse(parts: list[nn.Linear], order: Tensor | slice) -> Linear:
            weight = torch.cat([part.weight for part in parts])[order]
            bias = None if parts[0].bias is None else torch.cat([p.bias for p in parts])[order]
            linear, outputs = pack(weight, bias), {names[p]: p.out_features for p in parts}
            self.sites[linear] = Site(outputs, weight.shape[1], weight.device, order)
            return linear

        for layer, window in enumerate(architecture.windows(model)):
            self._blocks.append(_Block(stock.layers[layer], layer, self.shape, pairs, window, fuse))
            if consume:
                stock.layers[layer].to("meta")

    def forward(
        self, tokens: Tensor, positions: Tensor, attend: Attend, hook: Hook, adapting: Adapting
    ) -> Tensor:
        device = self._embeddings.device
        hidden, turns = self._embeddings[tokens.to(device)], self._turns[positions.to(device)]
        hidden = adapting.embedded(tokens, hidden)
        for layer, block in enumerate(self._blocks):
            if self.devices[layer] != device:
                device = self.devices[layer]
                hidden, turns = hidden.to(device), turns.to(device)
            hidden = hook(layer, block(hidden, turns, attend, adapting))
        return self._norm(hidden.to(self._norm_device))


def _norm(stock: Any) -> Norm:
    weight = stock.weight.detach().clone()
    return pointwise_kind(weight.device).norm(weight, stock.variance_epsilon)


class _Block:
    def __init__(
        self, stock: Any, layer: int, shape: Shape, pairs: int, window: int | None, fuse: _Fuse
    ) -> None:
        attention, mlp = stock.self_attn, stock.mlp
        self._layer, self._size = layer, shape.head_size
        self._rotated = shape.heads + shape.kv_heads
        self._qk_and_v = self._rotated, shape.kv_heads
        self._q_and_k = shape.heads, shape.kv_heads
        self._variant = Variant(attention.scaling, window)
        self._pointwise = pointwise_kind(attention.o_proj.weight.device)
        self._attention_norm = _norm(stock.input_layernorm)
        self._mlp_norm = _norm(stock.post_attention_layernorm)

        # Moving the two halves of each rotated pair side by side makes RoPE one complex product.
        # Queries and keys are reordered alike, so their scores do not change.
        order = torch.arange(self._size)
        order[: 2 * pairs] = torch.arange(2 * pairs).view(2, pairs).T.flatten()
        rows = torch.arange(sum(self._qk_and_v) * self._size).view(-1, self._size)
        rows = torch.cat([rows[: self._rotated, order], rows[self._rotated :]]).flatten()
        self._qkv = fuse(_parts(attention, "qkv_proj", "q_proj", "k_proj", "v_proj"), rows)
        self._head_gains: Tensor | None = None
        if hasattr(attention, "q_norm"):
            self._head_epsilon = attention.q_norm.variance_epsilon
            q, k = attention.q_norm.weight[order], attention.k_norm.weight[order]
            self._head_gains = torch.stack([q] * shape.heads + [k] * shape.kv_heads).float()
        self._out = fuse([attention.o_proj], _ALL)
        self._gate_up = fuse(_parts(mlp, "gate_up_proj", "gate_proj", "up_proj"), _ALL)
        self._down = fuse([mlp.down_proj], _ALL)

    def __call__(self, hidden: Tensor, turns: Tensor, attend: Attend, adapting: Adapting) -> Tensor:
        size, adapted = self._size, adapting.added
        rows = self._attention_norm(hidden)
        qkv = adapted(self._qkv, rows, self._qkv(rows)).view(hidden.shape[0], -1, size)
        qk, v = qkv.split_with_sizes(self._qk_and_v, 1)
        if self._head_gains is not None:
            qk = torch.rms_norm(qk.float(), (size,), None, self._head_epsilon) * self._head_gains
        q, k = self._pointwise.rotate(qk, turns).split_with_sizes(self._q_and_k, 1)
        rows = attend(self._layer, q, k, v, self._variant)
        hidden = adapted(self._out, rows, self._out.added_to(hidden, rows))
        rows = self._mlp_norm(hidden)
        rows = self._pointwise.gate(adapted(self._gate_up, rows, self._gate_up(rows)))
        return adapted(self._down, rows, self._down.added_to(hidden, rows))


def _parts(parent: nn.Module, *names: str) -> list[nn.Linear]:
    """Those of the named projections that `parent` has."""
    return [getattr(parent, name) for name in names if hasattr(parent, name)]
