"""Reads a file of tensors in any usual format, running none of the code that it may hold."""

import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from steering.errors import DataError


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Every tensor in the file, under the keys that lead to it, joined by dots."""
    if not path.is_file():
        raise DataError(f"{path} is not a file.")
    try:
        tensors = dict(_flattened(_load(path), ()))
    except Exception as error:  # the readers share no base class
        held = re.search(r"GLOBAL (\S+)", str(error))
        if held and isinstance(error, pickle.UnpicklingError):
            raise DataError(
                f"{path} holds a pickled {held[1]}, and only weights are loaded: "
                "save plain tensors or a state_dict()."
            ) from error
        formats = "a whole PyTorch, safetensors or NumPy file of weights"
        raise DataError(f"{path} cannot be read as {formats}.") from error
    require_finite(path, tensors)
    return tensors


def require_finite(source: Path, tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise DataError(f"{source} holds numbers that are not finite{name and ' in '}{name}.")


def _load(path: Path) -> object:
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    if path.suffix == ".npy":
        return np.load(path, allow_pickle=False)
    if path.suffix == ".npz":
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    return torch.load(path, map_location="cpu", weights_only=True)


def _flattened(value: object, keys: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor | np.ndarray):
        yield ".".join(keys), torch.as_tensor(value).detach()
    elif isinstance(value, Mapping | list | tuple):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(inner, (*keys, str(key)))
