"""TruthFlow's SVD basis, from a saved matrix or from the data set that its code takes it from."""

from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from steering.errors import DataError
from steering.importing.destination import Destination
from steering.importing.tensors import read_tensors, require_finite

Orientation = Literal["columns", "rows"]

_DEFAULT_RANK = 20  # of TruthFlow's --k
_ROUNDING = 0.02  # what bfloat16 can do to the product of two unit vectors


def read_basis(
    path: Path, to: Destination, layer: int, rank: int | None, orientation: Orientation | None
) -> Tensor:
    """The first singular vectors, as [rank, width]."""
    if path.is_dir():
        if orientation:
            raise DataError(f"--vectors-in is for a saved matrix, and {path} is a data set.")
        targets = _targets(path, layer)
        to.require_width(path, targets.shape[1])
        vectors, origin = torch.linalg.svd(targets, full_matrices=False).Vh, "of the targets"
    else:
        matrix = _matrix(path)
        orientation = _orientation(path, matrix, to, orientation)
        vectors, origin = matrix.T if orientation == "columns" else matrix, f"in the {orientation}"
    rank = rank or min(_DEFAULT_RANK, len(vectors))
    if rank > len(vectors):
        raise DataError(f"--rank is {rank}, and {path} gives {len(vectors)} vectors.")
    basis = vectors[:rank].float().clone()
    if not torch.allclose(basis @ basis.T, torch.eye(rank), atol=_ROUNDING):
        raise DataError(f"The {orientation} of {path} are not orthonormal, as an SVD's V is.")
    to.say(f"Basis: the first {rank} of {len(vectors)} singular vectors {origin} of {path}.")
    return basis


def _matrix(path: Path) -> Tensor:
    tensors = read_tensors(path)
    if [each.ndim for each in tensors.values()] == [2, 1, 2]:  # an SVD's U, S and V
        return list(tensors.values())[-1]
    matrices = [each for each in tensors.values() if each.ndim == 2 and each.numel()]
    if len(matrices) != 1:
        raise DataError(f"{path} holds {len(matrices)} matrices, and a basis is one: the SVD's V.")
    return matrices[0]


def _orientation(
    path: Path, matrix: Tensor, to: Destination, given: Orientation | None
) -> Orientation:
    width = to.identity.width
    lengths: dict[Orientation, int] = {"columns": matrix.shape[0], "rows": matrix.shape[1]}
    fitting = [way for way, length in lengths.items() if length == width and given in (None, way)]
    if not fitting:
        raise DataError(
            f"{path} is {list(matrix.shape)}, and a basis for {to.model} has "
            f"{given or 'columns or rows'} of {width} numbers."
        )
    if len(fitting) > 1:
        raise DataError(
            f"{path} is square, so add --vectors-in: "
            "`columns` for torch.svd's V, or `rows` for linalg.svd's Vh."
        )
    return fitting[0]


def _targets(folder: Path, layer: int) -> Tensor:
    """Each training question's right answer less its wrong one, as `create_ds.py` stored it."""
    try:
        import pyarrow  # type: ignore[import-untyped]
    except ImportError as error:
        raise DataError(f"Reading the data set {folder} needs `pip install pyarrow`.") from error
    split = folder / "train" if (folder / "train").is_dir() else folder
    column = f"y_win_layer{layer}"
    try:
        shards = sorted(split.glob("data-*.arrow"))
        table = pyarrow.concat_tables(pyarrow.ipc.open_stream(each).read_all() for each in shards)
        if column not in table.column_names:
            held = ", ".join(name for name in table.column_names if name.startswith("y_win"))
            raise DataError(f"{folder} has no {column}, but {held or 'other columns'}.")
        targets = torch.cat([torch.tensor(each) for each in table[column].to_pylist()])
    except (OSError, ValueError, TypeError, pyarrow.ArrowException) as error:
        raise DataError(f"{folder} is not a whole data set of TruthFlow's create_ds.py.") from error
    require_finite(folder, {column: targets})
    return targets.double()
