"""Token sequences as a tree in one row, for the stock model, which has gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from steering.engine import architecture


class Nodes(NamedTuple):
    tokens: Tensor
    positions: Tensor
    visible: Tensor  # [nodes, nodes]: each node sees itself and its ancestors
    owners: Tensor

    def placing(self, model: PreTrainedModel) -> dict[str, Any]:
        """The arguments of the model's forward that keep the branches apart."""

        def mask(window: int | None) -> Tensor:
            near = self.positions[:, None] - self.positions < (window or len(self.tokens))
            hidden = torch.finfo(model.dtype).min
            return torch.where(self.visible & near, 0.0, hidden).to(model.dtype)[None, None]

        windows = architecture.windows(model)
        masks: Any = mask(windows[0])
        if len(set(windows)) > 1:
            kinds = model.config.layer_types
            masks = {kind: mask(window) for kind, window in set(zip(kinds, windows, strict=True))}
        return {"position_ids": self.positions[None], "attention_mask": masks, "use_cache": False}


class Tree:
    """Sequences that begin alike share nodes, unless they have different owners."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[int, int, int, int], int] = {}

    def extend(self, parent: int, start: int, tokens: list[int], owner: int = 0) -> list[int]:
        """`parent`, which is -1 at the root, and then a node for each token."""
        path, nodes = [parent], self._nodes
        for position, token in enumerate(tokens, start):
            path.append(nodes.setdefault((path[-1], position, token, owner), len(nodes)))
        return path

    def nodes(self, device: torch.device) -> Nodes:
        parents, positions, tokens, owners = zip(*self._nodes, strict=True)
        visible = torch.eye(len(parents), dtype=torch.bool)
        for node, parent in enumerate(parents):
            if parent >= 0:
                visible[node] |= visible[parent]
        fields = (tokens, positions, visible, owners)
        return Nodes(*(torch.as_tensor(each, device=device) for each in fields))
