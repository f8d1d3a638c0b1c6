"""What a lean block does between its projections."""

import torch
from torch import Tensor


class Pointwise:
    """In plain torch. A device can have kernels of its own, which must give the same values."""

    @staticmethod
    def norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return torch.rms_norm(hidden, weight.shape, weight, epsilon)

    @staticmethod
    def rotate(heads: Tensor, turns: Tensor) -> Tensor:
        """RoPE: each pair in [tokens, heads, size] times its turn. May overwrite `heads`."""
        heads = heads.float()
        heads.view(torch.complex64).mul_(turns)
        return heads

    @staticmethod
    def gate(gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, 1)
        return torch.nn.functional.silu(gate).mul_(up)
