"""A control vector of llama.cpp or repeng. Both add `direction.N` to block N's output, from 0."""

import math
import re
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from steering.errors import DataError
from steering.flow.correction import constant_flow
from steering.importing.destination import Destination
from steering.importing.tensors import require_finite

_ARCHITECTURE = "controlvector"
_DIRECTION = re.compile(r"direction\.(\d+)(\..*)?")
_RANGE = re.compile(r"\s*(\d{1,4})(?:\s*-\s*(\d{1,4}))?\s*")


def import_control_vector(
    to: Destination,
    path: Path,
    scale: float = 1.0,
    layers: str | None = None,
    window: int | None = None,
) -> None:
    """By default it does as llama.cpp does: every layer of the file, at every position."""
    if not math.isfinite(scale):
        raise DataError(f"--scale must be a finite number, not {scale}.")
    directions, hint = _read(path)
    chosen = set(directions) if layers is None else _parsed(layers)
    if absent := chosen - set(directions):
        raise DataError(
            f"--layers names {_listed(absent)}, and {path} holds only {_listed(directions)}."
        )
    zero = torch.zeros_like(directions[min(directions)])
    to.require_width(path, len(zero))
    if max(directions) >= (count := to.identity.layers):
        raise DataError(
            f"{path} is for blocks {_listed(directions)}, and {to.model} has 0-{count - 1}."
        )
    span = range(min(chosen), max(chosen) + 1)
    vectors = torch.stack([directions[layer] if layer in chosen else zero for layer in span])
    flow = constant_flow(vectors, span.start, window or to.context, across_messages=True)
    flow.settings.strength = scale
    where = f"the prompt's last {window} tokens and at the answer's" if window else "every token"
    to.say(
        f"Strength 1 adds {scale:g} times each direction to the output of blocks "
        f"{_listed(chosen)} (of 0-{count - 1}), at {where}."
    )
    if unused := set(directions) - chosen:
        to.say(f"Left out, as --layers asks: {_listed(unused)}.")
    if hint and hint != (family := to.served.model.config.model_type):
        to.say(f"Check that it was made for this model: it names {hint!r}, and this is {family!r}.")
    to.write_flow(flow)


def _read(path: Path) -> tuple[dict[int, Tensor], str | None]:
    """The directions by layer, and the kind of model that the file names."""
    if not path.is_file():
        raise DataError(f"{path} is not a file.")
    try:
        reader = gguf.GGUFReader(path)
        kind, hint = (
            (field := reader.get_field(key)) and field.contents()
            for key in ("general.architecture", f"{_ARCHITECTURE}.model_hint")
        )
        if kind not in (None, _ARCHITECTURE):
            raise DataError(f"{path} is not a control vector: its architecture is {kind!r}.")
        tensors = {each.name: _values(each) for each in reader.tensors}
    except DataError:
        raise
    except Exception as error:  # the reader lets NumPy's errors through
        raise DataError(f"{path} cannot be read as a whole GGUF file.") from error
    require_finite(path, tensors)
    shapes = sorted({tuple(each.shape) for each in tensors.values()})
    if len(shapes) != 1 or len(shapes[0]) != 1:
        held = " and ".join(str(list(shape)) for shape in shapes[:3]) or "no tensors"
        raise DataError(f"{path} holds {held}, and directions are vectors of one length.")
    directions: dict[int, Tensor] = {}
    for name, tensor in tensors.items():
        if not (found := _DIRECTION.fullmatch(name)):
            raise DataError(f"{path} holds {name!r}, and only direction.N is understood.")
        # llama.cpp sums the directions of one layer.
        directions[int(found[1])] = tensor + directions.get(int(found[1]), 0)
    return directions, hint


def _values(tensor: gguf.ReaderTensor) -> Tensor:
    data = tensor.data
    floats = data if data.dtype.kind == "f" else gguf.dequantize(data, tensor.tensor_type)
    return torch.from_numpy(np.array(floats, dtype=np.float32)).squeeze()


def _parsed(layers: str) -> set[int]:
    chosen: set[int] = set()
    for part in layers.split(","):
        found = _RANGE.fullmatch(part)
        if not (found and (span := range(int(found[1]), int(found[2] or found[1]) + 1))):
            raise DataError(f"--layers takes blocks and ranges, as in 8,12-20, not {layers!r}.")
        chosen.update(span)
    return chosen


def _listed(layers: Iterable[int]) -> str:
    """As --layers takes them."""
    runs = groupby(enumerate(sorted(layers)), lambda pair: pair[1] - pair[0])
    spans = [[layer for _, layer in run] for _, run in runs]
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
