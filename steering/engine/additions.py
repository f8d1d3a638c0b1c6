"""Each running sequence's own vector, solved in its prefill and added after its layer."""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from steering.engine.batch import Batch
from steering.engine.sequence import Addition, Sequence


def _clock(device: torch.device) -> Callable[[], Callable[[], float]]:
    """Start timing. Stopping returns a function to ask for the seconds once the step is done."""
    if device.type != "cuda":
        began = time.perf_counter()
        return lambda: partial(float, time.perf_counter() - began)
    stream = torch.cuda.current_stream(device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record(stream)

    def stop() -> Callable[[], float]:
        end.record(stream)
        return lambda: start.elapsed_time(end) / 1000

    return stop


class Additions:
    """Each corrected layer has a table with a row for each seat.

    A table never moves once it is made, so a CUDA graph can read it.
    """

    def __init__(self, seats: int, width: int, devices: list[torch.device]) -> None:
        self._table = cache(lambda layer: torch.zeros(seats + 1, width, device=devices[layer]))
        self._width = width
        self._seated: list[Addition | None] = [None] * (seats + 1)
        self.unsolved: dict[int, list[tuple[int, Sequence, Addition]]] = {}
        self._solved: list[tuple[list[Addition], Tensor, Callable[[], float]]] = []

    def prepare(self, batch: Batch) -> bool:
        """Seat the vectors of resumed sequences. Returns whether this step has any to solve."""
        self.unsolved, self._solved = defaultdict(list), []
        for offset, (sequence, start, stop) in zip(batch.offsets, batch.spans, strict=True):
            addition = sequence.addition
            if addition is None or self._seated[sequence.seat] is addition:
                continue
            if addition.vector is not None:
                self._put(addition.layer, sequence.seat, addition.vector)
                self._seated[sequence.seat] = addition
            elif addition.source < stop:
                row = offset + addition.source - start
                self.unsolved[addition.layer - addition.lag].append((row, sequence, addition))
        return bool(self.unsolved)

    def add(self, layer: int, hidden: Tensor, seats: Tensor) -> Tensor:
        return hidden.add_(self._table(layer)[seats])

    def finish(self) -> None:
        """Record sizes and times, which on a GPU are known only when the step has ended."""
        for additions, vectors, seconds in self._solved:
            taken = seconds()
            for addition, norm in zip(additions, vectors.norm(dim=1).tolist(), strict=True):
                addition.norm, addition.seconds = norm, taken

    def solve(self, layer: int, hidden: Tensor) -> None:
        """Solve the `unsolved` vectors that read block `layer`'s output."""
        by_solver = defaultdict(list)
        for row, sequence, addition in self.unsolved[layer]:
            by_solver[addition.solve].append((row, sequence.seat, addition))
        for solve, group in by_solver.items():
            rows, seats, additions = zip(*group, strict=True)
            table = self._table(additions[0].layer)
            stop = _clock(table.device)
            index = torch.tensor([rows, seats]).to(hidden.device, non_blocking=True)
            scales = torch.tensor([[float(addition.scale)] for addition in additions])
            vectors = solve(hidden[index[0]].to(table)) * scales.to(table, non_blocking=True)
            self._put(additions[0].layer, index[1], vectors)
            for seat, addition, vector in zip(seats, additions, vectors, strict=True):
                addition.vector, self._seated[seat] = vector, addition
            self._solved.append((list(additions), vectors, stop()))

    def _put(self, first: int, seats: Tensor | int, vectors: Tensor) -> None:
        """`vectors` hold the parts for block `first` and for those after it, end to end."""
        for layer, part in enumerate(vectors.split(self._width, -1), first):
            table = self._table(layer)
            table[seats if isinstance(seats, int) else seats.to(table.device)] = part.to(table)
