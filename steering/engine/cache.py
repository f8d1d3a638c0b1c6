"""What an attention back end offers: it owns the stored keys and values of its device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from steering.engine.batch import Batch, Inputs


@dataclass(frozen=True)
class Shape:
    """The sizes that every layer's attention shares."""

    heads: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype


class Variant(NamedTuple):
    """How one layer turns scores into weights."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None


Attend = Callable[[int, Tensor, Tensor, Tensor, Variant], Tensor]
"""(layer, queries, keys, values, variant), each [tokens, heads, size], to [tokens, heads * size].

It stores the keys and values, then lets each token attend to its own sequence up to itself.
"""


class Cache(ABC):
    """Pages of keys and values for some layers."""

    capturable: ClassVar[bool] = False
    keys: Tensor  # [layers, pages, ...], as are the values
    values: Tensor

    @abstractmethod
    def __init__(self, shape: Shape, layers: int, pages: int, device: torch.device) -> None: ...

    @staticmethod
    @abstractmethod
    def token_bytes(shape: Shape) -> int:
        """The memory that one token takes in one layer."""

    @staticmethod
    @abstractmethod
    def by_rows(count: int, context: int) -> bool:
        """Whether a span's `count` tokens are faster taken one by one than as a chunk."""

    @abstractmethod
    def plan(self, batch: Batch, inputs: Inputs) -> Attend:
        """Work out once what all the layers of a step share."""

    def copy(self, source: int, target: int) -> None:
        for store in (self.keys, self.values):
            store[:, target] = store[:, source]
