"""A backward pass that rounds the same way each time."""

import torch
from torch import Tensor


def backward(loss: Tensor) -> None:
    """Otherwise a CPU's threads add up an indexed tensor's gradient in whichever order they run."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error" if loss.is_cpu else mode)
    try:
        loss.backward()
    finally:
        torch.set_deterministic_debug_mode(mode)
