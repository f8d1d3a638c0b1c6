"""Which kernels each device runs."""

import shutil
from importlib.util import find_spec

import torch

from steering.engine.attention import PlainCache
from steering.engine.cache import Cache
from steering.engine.pointwise import Pointwise


def runs_triton(device: torch.device) -> bool:
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 8:
        return False
    # Triton builds its launcher with the system's C compiler.
    return bool(find_spec("triton") and (shutil.which("gcc") or shutil.which("clang")))


def cache_kind(device: torch.device) -> type[Cache]:
    if not runs_triton(device):
        return PlainCache
    from steering.engine.flash import FlashCache

    return FlashCache


def pointwise_kind(device: torch.device) -> type[Pointwise]:
    if not runs_triton(device):
        return Pointwise
    from steering.engine.fused import Fused

    return Fused
