"""`sextus fit`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from server.commands.options import Device, Dtype, Judge, Precision, Rows
from steering.evaluation import DEFAULT_JUDGE


def fit(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    out: Annotated[Path, typer.Option(help="The folder to write the bundle to.")],
    data: Annotated[
        list[Path] | None, typer.Argument(help="Question files: JSON Lines, JSON, CSV or TSV.")
    ] = None,
    starter: Annotated[bool, typer.Option(help="Add the built-in starter questions.")] = True,
    layer: Annotated[
        int | None, typer.Option(help="The block to steer [default: the best].")
    ] = None,
    rank: Annotated[
        int | None, typer.Option(help="The size of the basis [default: the best].", min=1)
    ] = None,
    epochs: Annotated[int, typer.Option(help="Passes of tuning.", min=1)] = 3,
    precision: Annotated[
        float, typer.Option(help="The share of sure answers that should be right.", min=0.5, max=1)
    ] = 0.8,
    context_questions: Annotated[
        int, typer.Option(help="The most questions on contexts that the model answers.", min=30)
    ] = 1000,
    keep: Annotated[
        Path | None,
        typer.Option(help="A bundle to keep as it is, but for its verdict on contexts."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a bundle in --out.")
    ] = False,
    rows: Rows = None,
    judge: Judge = DEFAULT_JUDGE,
    device: Device = "auto",
    dtype: Precision = Dtype.auto,
) -> None:
    """Make a bundle: flow, basis, confidence head and calibration."""
    from steering.training import fit as fitting

    recipe = fitting.Recipe(
        layer,
        rank,
        epochs,
        precision,
        starter,
        rows,
        judge,
        device,
        dtype.value,
        keep,
        context_questions,
    )
    fitting.fit(model, data or [], out, recipe, overwrite, partial(print, flush=True))
    print(f"Wrote {out}. Serve it with: sextus serve {model} --bundle {out}")
