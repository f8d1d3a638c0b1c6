"""Keeps each finished stage of a fit on disk, so that a killed run loses none."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import joblib
import torch

from steering.errors import DataError

T = TypeVar("T")


class Stages:
    """A result is reused only for the same `context` and inputs."""

    def __init__(self, folder: Path, context: object) -> None:
        self.folder = folder
        self._context = context
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DataError(f"{folder} cannot be made ({error.strerror}): see --out.") from None

    def run(self, name: str, inputs: object, compute: Callable[[], T]) -> T:
        """`compute` returns tensors and plain values, in lists, tuples and dictionaries."""
        return load(keep(self.path(name, inputs), compute))

    def path(self, name: str, inputs: object) -> Path:
        digest = joblib.hash(repr((self._context, inputs)))
        return self.folder / f"{name.lower().replace(' ', '-')}-{digest}.pt"


def keep(path: Path, compute: Callable[[], object]) -> Path:
    if not path.exists():
        torch.save(compute(), path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
    return path


def load(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True)
