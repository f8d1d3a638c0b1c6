"""Variable-length flash attention over the paged cache, as Triton kernels.

torch's own takes no page table before 2.13, and no softcap or sinks at all. Nothing here reads a
length on the host, so a decoding step can be captured as a CUDA graph.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from steering.engine.batch import Batch, Inputs
from steering.engine.cache import Attend, Cache, Shape, Variant
from steering.engine.pages import PAGE

_NO_WINDOW = 1 << 30
_SPLITS = 16
_BUSY_PROGRAMS = 128


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _store(
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    k_stride: int,
    v_stride: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0), tl.arange(0, BLOCK)
    inside = column < WIDTH
    target = tl.load(slots + token) * WIDTH + column
    tl.store(keys + target, tl.load(k + token * k_stride + column, inside), inside)
    tl.store(values + target, tl.load(v + token * v_stride + column, inside), inside)


@triton.jit(do_not_specialize_on_alignment=["positions", "tables", "pages"])
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,  # [tokens, heads, SPLITS, SIZE]
    masses: tl.tensor,  # [tokens, heads, SPLITS]: the log of each split's softmax sum
    positions: tl.tensor,
    tables: tl.tensor,
    pages: tl.tensor,
    tiles: tl.tensor,  # each program's first token and token count; None for one token each
    sinks: tl.tensor,
    q_stride: int,
    scale: float,
    window: int,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    first, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    count = 1
    if tiles is not None:
        count = tl.load(tiles + 2 * first + 1)
        first = tl.load(tiles + 2 * first)
    start = tl.load(positions + first).to(tl.int32)
    table = pages + tl.load(tables + first)

    # The query heads that share a key head are folded into the query axis.
    token = tl.arange(0, QUERIES) // GROUP
    head = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    column = tl.arange(0, PADDED)[None, :]
    real = (token < count)[:, None] & (column < SIZE)
    queries = tl.load(q + ((first + token) * q_stride + head * SIZE)[:, None] + column, real, 0.0)
    queries = queries.to(keys.dtype.element_ty)
    position = (start + token)[:, None]

    peak = tl.full([QUERIES], -1e30, tl.float32)
    mass = tl.zeros([QUERIES], tl.float32)
    if sinks is not None:
        peak = tl.where(split == 0, tl.load(sinks + head).to(tl.float32), peak)
        mass = tl.where(split == 0, 1.0, mass)
    total = tl.zeros([QUERIES, PADDED], tl.float32)
    begin = tl.maximum(start + 1 - window, 0)
    share = tl.cdiv(start + count - begin, KEYS * SPLITS) * KEYS
    begin += split * share
    end = tl.minimum(begin + share, start + count)
    for block in range(begin, end, KEYS):
        at = block + tl.arange(0, KEYS)
        slot = tl.load(table + at // PAGE, at < end, 0) * PAGE + at % PAGE
        cells = ((slot * KV_HEADS + kv_head) * SIZE)[:, None] + column
        stored = (at < end)[:, None] & (column < SIZE)
        k, v = tl.load(keys + cells, stored, 0.0), tl.load(values + cells, stored, 0.0)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
        seen = (at[None, :] <= position) & (at[None, :] > position - window)
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        mass = mass * fade + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * fade[:, None], input_precision="ieee")
        peak = higher

    cell = ((first + token) * KV_HEADS * GROUP + head) * SPLITS + split
    mass = tl.maximum(mass, 1e-30)
    tl.store(output + cell[:, None] * SIZE + column, total / mass[:, None], real)
    if SPLITS > 1:
        tl.store(masses + cell, peak + tl.log(mass), token < count)


@triton.jit
def _merge(
    parts: tl.tensor,
    masses: tl.tensor,
    output: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    cell, column = tl.program_id(0) * SPLITS + tl.arange(0, SPLITS), tl.arange(0, PADDED)
    mass = tl.load(masses + cell)
    weights = tl.exp(mass - tl.max(mass, 0))
    part = tl.load(parts + cell[:, None] * SIZE + column[None, :], column[None, :] < SIZE, 0.0)
    merged = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + tl.program_id(0) * SIZE + column, merged, column < SIZE)


def _padded(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)


class FlashCache(Cache):
    capturable = True

    def __init__(self, shape: Shape, layers: int, pages: int, device: torch.device) -> None:
        self.shape = shape
        size = (layers, pages, PAGE, shape.kv_heads, shape.head_size)
        self.keys = torch.empty(size, dtype=shape.dtype, device=device)
        self.values = torch.empty_like(self.keys)
        self._group = shape.heads // shape.kv_heads
        wide = shape.head_size * shape.dtype.itemsize > 256
        self._keys_at_once = 32 if wide else 64
        self._tile_queries = max(32 if wide else 64, _padded(self._group))

    @staticmethod
    def token_bytes(shape: Shape) -> int:
        return 2 * shape.kv_heads * shape.head_size * shape.dtype.itemsize

    @staticmethod
    def by_rows(count: int, context: int) -> bool:
        return count <= 20  # enough for a second pass, which then runs inside a graph

    def plan(self, batch: Batch, inputs: Inputs) -> Attend:
        heads, kv_heads, size = self.shape.heads, self.shape.kv_heads, self.shape.head_size
        tokens, device = len(inputs.tokens), inputs.tokens.device
        # With no chunks, a graph's padding counts as rows too.
        rows = batch.rows if batch.chunks else tokens
        splits = _SPLITS if rows * kv_heads < _BUSY_PROGRAMS else 1
        step = self._tile_queries // self._group
        spans = [(first, first + span.stop - span.start) for first, span in batch.chunks]
        cuts = [(at, min(step, end - at)) for first, end in spans for at in range(first, end, step)]
        tiles = None
        if cuts:
            tiles = torch.tensor(cuts, dtype=torch.int32).to(device, non_blocking=True)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, variant: Variant) -> Tensor:
            keys, values = self.keys[layer], self.values[layer]
            output = values.new_empty(tokens, heads * size)

            def launch(
                tiles: Tensor | None, splits: int, out: Tensor, masses: Tensor | None
            ) -> None:
                _attend[rows if tiles is None else len(tiles), kv_heads, splits](
                    *(q, keys, values, out, masses, inputs.positions, inputs.tables, inputs.pages),
                    *(tiles, variant.sinks, q.stride(0), variant.scale),
                    window=variant.window or _NO_WINDOW,
                    SOFTCAP=variant.softcap or 0,
                    KV_HEADS=kv_heads,
                    GROUP=self._group,
                    SIZE=size,
                    PADDED=_padded(size),
                    PAGE=PAGE,
                    QUERIES=_padded(self._group) if tiles is None else self._tile_queries,
                    KEYS=self._keys_at_once,
                    SPLITS=splits,
                    num_stages=2,
                )

            with torch.cuda.device_of(keys):
                width = kv_heads * size
                strides = k.stride(0), v.stride(0)
                _store[tokens,](k, v, keys, values, inputs.slots, *strides, width, _padded(width))
                if tiles is not None:
                    launch(tiles, 1, output, None)
                if rows and splits == 1:
                    launch(None, 1, output, None)
                elif rows:
                    # Too few rows to fill the card, so each one's context is split.
                    parts = output.new_empty(rows, heads, splits, size, dtype=torch.float32)
                    masses = parts.new_empty(rows, heads, splits)
                    launch(None, splits, parts, masses)
                    _merge[rows * heads,](parts, masses, output, size, _padded(size), splits)
            return output

        return attend
