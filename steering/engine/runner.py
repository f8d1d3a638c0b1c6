"""Computes one step: the forward pass with its hook, over the caches of all devices."""

from functools import partial

import torch
from torch import Tensor

from steering.engine.adapters import Adapting
from steering.engine.additions import Additions
from steering.engine.batch import Batch, Inputs
from steering.engine.cache import Cache, Variant
from steering.engine.decoder import Decoder
from steering.engine.graphs import Graphs, Outputs
from steering.engine.lean import LeanDecoder
from steering.engine.sequence import Span


class Runner:
    def __init__(
        self, decoder: Decoder, kinds: dict[torch.device, type[Cache]], pages: int, seats: int
    ) -> None:
        self.decoder = decoder
        devices = decoder.devices
        self._caches = {
            device: kind(decoder.shape, devices.count(device), pages, device)
            for device, kind in kinds.items()
        }
        self._places = [devices[:layer].count(device) for layer, device in enumerate(devices)]
        self.cache_bytes = sum(c.keys.nbytes + c.values.nbytes for c in self._caches.values())
        self._by_rows = kinds[devices[0]].by_rows
        self.additions = Additions(seats, decoder.width, devices)
        first, *others = kinds.values()
        # Stock blocks may branch on the host, as a mixture of experts does.
        capturable = not others and first.capturable and isinstance(decoder, LeanDecoder)
        self._graphs = Graphs(devices[0]) if capturable else None

    def copy_page(self, source: int, target: int) -> None:
        for cache in self._caches.values():
            cache.copy(source, target)

    def forward(self, spans: list[Span]) -> tuple[Batch, Outputs]:
        batch = Batch(spans, self._by_rows)
        solving = self.additions.prepare(batch)
        if self._graphs and not solving and self._graphs.takes(batch):
            return batch, self._graphs.run(batch, partial(self._on_one_device, batch))
        packed = torch.from_numpy(batch.packed(batch.size))
        inputs = {
            device: batch.unpacked(packed.to(device, non_blocking=True), batch.size)
            for device in self._caches
        }
        return batch, self._forward(batch, inputs)

    def _on_one_device(self, batch: Batch, inputs: Inputs) -> Outputs:
        return self._forward(batch, {self.decoder.devices[0]: inputs})

    def _forward(self, batch: Batch, inputs: dict[torch.device, Inputs]) -> Outputs:
        devices = self.decoder.devices
        plans = {device: self._caches[device].plan(batch, each) for device, each in inputs.items()}
        tapped: dict[int, Tensor] = {}

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, variant: Variant) -> Tensor:
            return plans[devices[layer]](self._places[layer], q, k, v, variant)

        def hook(layer: int, hidden: Tensor) -> Tensor:
            if layer in batch.taps:
                tapped[layer] = hidden.clone()
            if layer in self.additions.unsolved:
                self.additions.solve(layer, hidden)
            if layer in batch.seats:
                return self.additions.add(layer, hidden, inputs[devices[layer]].seats[layer])
            return hidden

        first = inputs[devices[0]]
        masks = {
            adapter: first.adapters[:, None] != number if len(batch.adapters) > 1 else None
            for number, adapter in enumerate(batch.adapters)
            if adapter
        }
        final = self.decoder.forward(first.tokens, first.positions, attend, hook, Adapting(masks))
        return final, tapped
