"""Replays decoding steps as CUDA graphs, so that Python launches one thing and not hundreds."""

from collections.abc import Callable

import torch
from torch import Tensor

from steering.engine.batch import Batch, Inputs

Outputs = tuple[Tensor, dict[int, Tensor]]
"""Every token's final state, and its state after each tapped layer, before any addition there."""

_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
_INPUT_ROOM = 1 << 20


class Graphs:
    """One graph for each padded size, hooked layers and adapters, captured when first needed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._inputs = torch.zeros(_INPUT_ROOM, dtype=torch.long, device=device)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[object, tuple[torch.cuda.CUDAGraph, Outputs]] = {}

    @staticmethod
    def takes(batch: Batch) -> bool:
        small = batch.size <= _SIZES[-1] and len(batch.pages) < _INPUT_ROOM // 2
        return small and not batch.chunks

    def run(self, batch: Batch, forward: Callable[[Inputs], Outputs]) -> Outputs:
        """The outputs have padding rows at the end, and last until the next call."""
        size = next(size for size in _SIZES if size >= batch.size)
        packed = torch.from_numpy(batch.packed(size))
        self._inputs[: len(packed)].copy_(packed, non_blocking=True)
        key = (size, batch.layers, batch.taps, batch.adapters)
        with torch.cuda.device(self._device):
            if key not in self._graphs:
                inputs = batch.unpacked(self._inputs, size)
                forward(inputs)  # compiles the kernels, which a capture may not do
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                    outputs = forward(inputs)
                self._graphs[key] = graph, outputs
            graph, outputs = self._graphs[key]
            graph.replay()
        return outputs
