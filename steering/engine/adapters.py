"""Low-rank changes to a model's projections, and extra embeddings, for some sequences of a step."""

from collections.abc import Mapping
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from steering.engine.linear import Linear, pack
from steering.errors import LoadError

_keys = count()


class Site(NamedTuple):
    """A projection of the engine. It stacks the stock ones that `outputs` names, then reorders."""

    outputs: dict[str, int]
    inputs: int
    device: torch.device
    order: Tensor | slice = slice(None)


class Adapter:
    """Projection NAME gains `NAME.up @ NAME.down`. A token below 0 is a row of `embeddings`."""

    def __init__(
        self,
        sites: Mapping[Linear, Site],
        tensors: Mapping[str, Tensor],
        embeddings: Tensor,
        dtype: torch.dtype,
    ) -> None:
        self.key = next(_keys)
        self.embeddings = embeddings.to(next(iter(sites.values())).device, dtype)
        self.bytes = self.embeddings.nbytes
        self.deltas: dict[Linear, tuple[Linear, Linear]] = {}
        unused = dict(tensors)
        # oneDNN's cost for each call outweighs products this thin. Only float32 was measured.
        kind = Linear if dtype == torch.float32 else pack
        for linear, site in sites.items():
            downs, ups = zip(*(_take(unused, name, site) for name in site.outputs), strict=True)
            down, up = torch.cat(downs), torch.block_diag(*ups)[site.order]
            if len(down):
                first, second = (kind(each.to(site.device, dtype), None) for each in (down, up))
                self.deltas[linear] = first, second
                self.bytes += (down.numel() + up.numel()) * dtype.itemsize
        if unused:
            raise LoadError(f"The adapter's {min(unused)} is for no projection of this model.")


def _take(tensors: dict[str, Tensor], name: str, site: Site) -> tuple[Tensor, Tensor]:
    down = tensors.pop(f"{name}.down", torch.zeros(0, site.inputs))
    up = tensors.pop(f"{name}.up", torch.zeros(site.outputs[name], 0))
    if (up.shape, down.shape[1:]) != ((site.outputs[name], len(down)), (site.inputs,)):
        raise LoadError(
            f"The adapter's {name} is {list(up.shape)} by {list(down.shape)}, "
            f"and the model's is {[site.outputs[name], site.inputs]}."
        )
    return down.float(), up.float()


class Adapting(NamedTuple):
    """A step's adapters, each with a column that is true for other tokens than its own, if any."""

    masks: dict[Adapter, Tensor | None]

    def embedded(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        for adapter, others in self.masks.items():
            stock = tokens[:, None] >= 0
            extra = adapter.embeddings[tokens.clamp(max=-1)].to(hidden.device)
            kept = stock if others is None else stock | others
            hidden = hidden.where(kept.to(hidden.device), extra)
        return hidden

    def added(self, linear: Linear, rows: Tensor, output: Tensor) -> Tensor:
        """`output`, which `linear` made of `rows`, with the deltas. Other tokens gain exactly 0."""
        for adapter, others in self.masks.items():
            if delta := adapter.deltas.get(linear):
                low = delta[0](rows)
                if others is not None:
                    low.masked_fill_(others.to(low.device), 0)
                output = delta[1].added_to(output, low)
        return output
