"""`sextus calibrate`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from server.commands.options import Device, Dtype, Precision
from steering.request import AnswerWith


def calibrate(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    data: Annotated[
        list[Path],
        typer.Argument(help="Rows of `messages` (or `question`), `answer` and `correct`."),
    ],
    out: Annotated[Path, typer.Option(help="The folder to write the new bundle to.")],
    bundle: Annotated[
        Path | None, typer.Option(help="The bundle to start from, in place of a shipped one.")
    ] = None,
    precision: Annotated[
        float, typer.Option(help="The share of sure answers that should be right.", min=0.5, max=1)
    ] = 0.8,
    steer: Annotated[
        bool, typer.Option("--steer", help="The answers were written with steering.")
    ] = False,
    answer_with: Annotated[
        AnswerWith,
        typer.Option(help="`skeptic` if the bundle's trained skeptic wrote the answers."),
    ] = "model",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a bundle in --out.")
    ] = False,
    device: Device = "auto",
    dtype: Precision = Dtype.auto,
) -> None:
    """Refit a bundle's verdict and threshold on your own graded answers."""
    from steering.training import calibrate as calibrating

    plan = calibrating.Plan(bundle, precision, steer, device, dtype.value, answer_with)
    calibrating.calibrate(model, data, out, plan, overwrite, partial(print, flush=True))
    flag = " --answer-with skeptic" if answer_with == "skeptic" else ""
    print(f"Wrote {out}. Serve it with: sextus serve {model} --bundle {out}{flag}")
