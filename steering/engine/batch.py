"""One step's spans, packed into a single row of tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from steering.engine.pages import PAGE
from steering.engine.sequence import Span


class Inputs(NamedTuple):
    """A batch on a device. All but `pages` have one entry for each token."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor  # where the token's key and value go: page * PAGE + offset
    tables: Tensor  # where its sequence's page table starts in `pages`
    adapters: Tensor  # which of the batch's adapters it has
    seats: dict[int, Tensor]  # by layer, the row of the table of vectors to add; 0 adds nothing
    pages: Tensor


@dataclass
class Batch:
    """The spans that attention takes `by_rows`, token by token, come first; then the chunks."""

    spans: list[Span]
    by_rows: Callable[[int, int], bool]

    def __post_init__(self) -> None:
        self.spans = sorted(self.spans, key=self._order)
        counts = [span.stop - span.start for span in self.spans]
        *self.offsets, self.size = accumulate(counts, initial=0)
        self.chunks = [
            (offset, span)
            for offset, span in zip(self.offsets, self.spans, strict=True)
            if self._order(span)[0]
        ]
        self.rows = self.chunks[0][0] if self.chunks else self.size
        tokens: list[int] = []
        pages: list[int] = []
        tables = []
        self.seats: dict[int, list[int]] = {}
        for offset, (sequence, start, stop) in zip(self.offsets, self.spans, strict=True):
            tokens += sequence.tokens[start:stop]
            tables.append(len(pages))
            pages += sequence.pages
            if addition := sequence.addition:
                first = max(start, addition.start)
                row, count = offset + first - start, max(min(stop, addition.stop) - first, 0)
                for layer in range(addition.layer, addition.layer + addition.blocks):
                    seats = self.seats[layer] = self.seats.get(layer) or [0] * self.size
                    seats[row : row + count] = [sequence.seat] * count
        starts = np.array([span.start for span in self.spans]) - self.offsets
        self.tokens, self.pages = np.array(tokens), np.array(pages)
        self.positions = np.repeat(starts, counts) + np.arange(self.size)
        self.tables = np.repeat(tables, counts)
        adapters = [span.sequence.adapter for span in self.spans]
        has_prefix = any(span.start < span.sequence.adapter_start for span in self.spans)
        used = {*adapters, None} if has_prefix else set(adapters)
        self.adapters = tuple(sorted(used, key=lambda each: each.key if each else -1))
        self._numbers = np.repeat([self.adapters.index(each) for each in adapters], counts)
        if has_prefix:
            firsts = np.repeat([span.sequence.adapter_start for span in self.spans], counts)
            self._numbers[self.positions < firsts] = self.adapters.index(None)
        self.layers = tuple(sorted(self.seats))
        self.taps = tuple(sorted({tap for span in self.spans for tap in span.sequence.taps}))

    def _order(self, span: Span) -> tuple[bool, int]:
        return not self.by_rows(span.stop - span.start, span.stop), span.stop

    def packed(self, size: int) -> NDArray[np.int64]:
        """Every input in one array, for one copy to a device, padded to `size` tokens."""
        slots = self.pages[self.tables + self.positions // PAGE] * PAGE + self.positions % PAGE
        seats = [self.seats[layer] for layer in self.layers]
        rows = [self.tokens, self.positions, slots, self.tables, self._numbers, *seats]
        table = np.zeros((len(rows), size), dtype=np.int64)
        table[:, : self.size] = rows
        return np.concatenate([table.ravel(), self.pages])

    def unpacked(self, packed: Tensor, size: int) -> Inputs:
        """Views of a `packed` array that is now a tensor."""
        end = (5 + len(self.layers)) * size
        tokens, positions, slots, tables, adapters, *seats = packed[:end].view(-1, size)
        by_layer = dict(zip(self.layers, seats, strict=True))
        return Inputs(tokens, positions, slots, tables, adapters, by_layer, packed[end:])
