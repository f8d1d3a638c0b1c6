"""Projections in the fastest form each device has. All private torch operators live here."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

_TYPICAL_ROWS = 16


def has_native_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 itself; emulating it is slower than float32."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def _has_onednn(tensor: Tensor) -> bool:
    if not (tensor.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    if tensor.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return tensor.dtype == torch.float32


def products(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` over a first axis. For one large float32 product, oneDNN is twice as fast."""
    if len(left) > 1 or not _has_onednn(left):
        return left @ right
    return torch.ops.mkldnn._linear_pointwise.default(left, right[0].T, None, "none", [], "")


class Linear:
    """`rows @ weight.T + bias`, for inference only. It shares no memory with a checkpoint file."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = weight.clone() if weight.is_cpu else weight
        self.bias = bias

    def __call__(self, rows: Tensor) -> Tensor:
        return functional.linear(rows, self.weight, self.bias)

    def added_to(self, residual: Tensor, rows: Tensor) -> Tensor:
        """`residual + self(rows)`; may overwrite `residual`."""
        if self.bias is not None:
            residual += self.bias
        return residual.addmm_(rows, self.weight.T)


class PackedLinear(Linear):
    """Weights laid out once for oneDNN, which otherwise reorders them on every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
        self.bias = bias
        self._plain = torch.ops.mkldnn._linear_pointwise.default
        self._binary = torch.ops.mkldnn._linear_pointwise.binary

    def __call__(self, rows: Tensor) -> Tensor:
        return self._plain(rows, self.weight, self.bias, "none", [], "")

    def added_to(self, residual: Tensor, rows: Tensor) -> Tensor:
        return self._binary(rows, residual, self.weight, self.bias, "add")


Pack = Callable[[Tensor, Tensor | None], Linear]


def pack(weight: Tensor, bias: Tensor | None) -> Linear:
    """The fastest exact projection for this weight's device and dtype."""
    kind = PackedLinear if _has_onednn(weight) else Linear
    return kind(weight.detach(), None if bias is None else bias.detach().clone())
