"""Flow weights from TruthFlow's training code, as a U-Net with its batch norms folded in."""

import math
from itertools import count, takewhile
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from steering.errors import DataError
from steering.flow.correction import Flow, FlowSettings
from steering.flow.unet import UNetSettings
from steering.importing.basis import Orientation, read_basis
from steering.importing.destination import Destination, size
from steering.importing.tensors import read_tensors

Reads = Literal["input", "output"]

_STEPS = 15  # its sampler's `steps=16` counts both ends
_EPSILON = 1e-5  # of its batch norms
_LAST = "final_layer.weight"


def import_truthflow(
    to: Destination,
    weights: Path,
    basis: Path,
    layer: int,
    alpha: float,
    window: int,
    rank: int | None = None,
    orientation: Orientation | None = None,
    reads: Reads = "input",
) -> None:
    """That code reads `hidden_states[layer]`, block `layer`'s input, and corrects its output."""
    if not math.isfinite(alpha):
        raise DataError(f"--alpha must be a finite number, not {alpha}.")
    state = _unet_state(weights)
    lag, layers = int(reads == "input"), to.identity.layers
    if not lag <= layer < layers:
        raise DataError(f"--layer is {layer}, and for {to.model} it can be {lag} to {layers - 1}.")
    width = len(state[_LAST])
    to.require_width(weights, width)
    vectors = read_basis(basis, to, layer, rank, orientation)
    try:
        unet, tensors = _converted(state)
        settings = FlowSettings(
            layer=layer,
            lag=lag,
            window=window,
            across_messages=True,
            strength=alpha,
            rank=len(vectors),
            code=width,
            steps=_STEPS,
            unet=unet,
        )
        with torch.device("meta"):
            flow = Flow(settings, width)
        flow.load_state_dict(tensors | {"basis": vectors}, assign=True)
    except KeyError as error:
        raise DataError(f"{weights} lacks {error.args[0]} of TruthFlow's U-Net.") from error
    except (RuntimeError, ValueError, IndexError) as error:
        raise DataError(f"The shapes in {weights} are not those of TruthFlow's U-Net.") from error
    if unused := [name for name in state if not name.endswith("num_batches_tracked")]:
        raise DataError(f"{weights} holds {unused[0]}, which TruthFlow's U-Net does not have.")
    to.say(
        f"Flow: reads the {reads} of block {layer} (from 0) at the prompt's last token, in "
        f"{_STEPS} midpoint steps. It adds {size(sum(each.nbytes for each in flow.parameters()))}."
    )
    to.say(
        f"Strength 1 adds {alpha:g} times its result to that block's output, at the prompt's "
        f"last {window} tokens and at the answer's."
    )
    to.write_flow(flow)


def _unet_state(path: Path) -> dict[str, Tensor]:
    """The U-Net's own tensors, whatever wraps them. That code never samples from an EMA copy."""
    tensors = read_tensors(path)
    prefixes = [name.removesuffix(_LAST) for name in tensors if name.endswith(_LAST)]
    prefixes = [each for each in prefixes if "ema_model." not in each] or prefixes
    if len(prefixes) != 1:
        raise DataError(f"{path} holds {len(prefixes)} of TruthFlow's U-Nets, and must hold one.")
    return {
        name.removeprefix(prefixes[0]): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefixes[0])
    }


def _converted(state: dict[str, Tensor]) -> tuple[UNetSettings, dict[str, Tensor]]:
    """Takes from `state` all that it uses."""
    depth = list(takewhile(lambda at: f"down_layers.{at}.linear1.weight" in state, count()))
    settings = UNetSettings(
        widths=tuple(len(state[f"down_layers.{at}.linear1.weight"]) for at in depth),
        clock=state["down_layers.0.linear1.weight"].shape[1] - len(state[_LAST]),
    )
    blocks = {f"{way}.{at}": f"{way}_layers.{at}" for way in ("down", "up") for at in depth}
    layers = {"out": _linear(state, "final_layer")}
    for ours, theirs in (blocks | {"bottom": "bottleneck"}).items():
        first = _linear(state, f"{theirs}.linear1", f"{theirs}.bn1")
        if len(first) == first.shape[1] - 1:
            shortcut = torch.eye(*first.shape)
        else:
            shortcut = _linear(state, f"{theirs}.shortcut.0", f"{theirs}.shortcut.1")
        layers[f"{ours}.entry"] = torch.cat([first, shortcut])
        layers[f"{ours}.exit"] = _linear(state, f"{theirs}.linear2", f"{theirs}.bn2")
    weights = {f"unet.{name}.weight": each[:, :-1] for name, each in layers.items()}
    return settings, weights | {f"unet.{name}.bias": each[:, -1] for name, each in layers.items()}


def _linear(state: dict[str, Tensor], name: str, norm: str | None = None) -> Tensor:
    """A layer and the batch norm after it, as one matrix whose last column is the bias."""
    matrix = torch.column_stack([state.pop(f"{name}.weight"), state.pop(f"{name}.bias")]).float()
    if norm:
        parts = ("weight", "bias", "running_mean", "running_var")
        gain, shift, mean, variance = (state.pop(f"{norm}.{part}").float() for part in parts)
        gain = gain / (variance + _EPSILON).sqrt()
        matrix *= gain[:, None]
        matrix[:, -1] += shift - mean * gain
    return matrix
