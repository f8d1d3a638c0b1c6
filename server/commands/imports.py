"""`sextus import`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from server.commands.options import Dtype

app = typer.Typer(
    help="Make a bundle of weights that were trained elsewhere.", no_args_is_help=True
)

Served = Annotated[str, typer.Argument(help="The model to serve: a hub name or a folder.")]
Out = Annotated[Path, typer.Option(help="The folder to write the bundle to.")]
Keep = Annotated[
    str | None, typer.Option(help="A bundle whose other parts to keep: a folder, or `shipped`.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a bundle in --out.")]
_WINDOW = "How many of the prompt's last tokens are corrected"


@app.command()
def truthflow(
    model: Served,
    weights: Annotated[Path, typer.Argument(help="The flow's .pth file.")],
    basis: Annotated[
        Path, typer.Argument(help="The SVD's V, saved; or the data set that create_ds.py wrote.")
    ],
    layer: Annotated[int, typer.Option(help="Its --layers: the corrected block, from 0.")],
    alpha: Annotated[float, typer.Option(help="Its --alpha, which strength 1 then stands for.")],
    out: Out,
    rank: Annotated[
        int | None,
        typer.Option("--rank", "--k", help="Its --k [default: 20, or all if fewer].", min=1),
    ] = None,
    vectors_in: Annotated[
        Literal["columns", "rows"] | None,
        typer.Option(help="Where the basis has its vectors [default: by its shape]."),
    ] = None,
    reads: Annotated[
        Literal["input", "output"],
        typer.Option(help="The block's state that the flow was trained on."),
    ] = "input",
    window: Annotated[int, typer.Option(help=f"{_WINDOW}.", min=1)] = 512,
    keep: Keep = None,
    overwrite: Overwrite = False,
) -> None:
    """Flow weights and a basis from TruthFlow's training code."""
    from steering.importing.destination import Destination
    from steering.importing.truthflow import import_truthflow

    to = Destination(model, out, keep, overwrite)
    import_truthflow(to, weights, basis, layer, alpha, window, rank, vectors_in, reads)
    _done(model, out)


@app.command()
def control_vector(
    model: Served,
    file: Annotated[Path, typer.Argument(help="A GGUF control vector.")],
    out: Out,
    scale: Annotated[float, typer.Option(help="What strength 1 stands for.")] = 1.0,
    layers: Annotated[
        str | None, typer.Option(help="The blocks to correct, as 8,12-20 [default: the file's].")
    ] = None,
    window: Annotated[int | None, typer.Option(help=f"{_WINDOW} [default: all].", min=1)] = None,
    keep: Keep = None,
    overwrite: Overwrite = False,
) -> None:
    """A control vector of llama.cpp or repeng: one correction for all queries."""
    from steering.importing.control import import_control_vector
    from steering.importing.destination import Destination

    import_control_vector(Destination(model, out, keep, overwrite), file, scale, layers, window)
    _done(model, out)


@app.command()
def skeptic(
    model: Served,
    checkpoint: Annotated[
        str, typer.Argument(help="A whole model's hub name or folder, or a peft adapter's folder.")
    ],
    boundaries: Annotated[
        str, typer.Option(help="The probabilities between its levels, falling, as 0.8,0.6,0.4.")
    ],
    out: Out,
    tokens: Annotated[
        str, typer.Option(help="Its level tokens, likeliest first: a list, or {} for the number.")
    ] = "<s_{}>",
    base: Annotated[
        str | None, typer.Option(help="An adapter's base [default: the one that it names].")
    ] = None,
    question: Annotated[
        str | None, typer.Option(help="What it is asked after an answer [default: the paper's].")
    ] = None,
    opening: Annotated[str, typer.Option(help="How its reply begins.")] = "I am",
    sure: Annotated[str, typer.Option(help="What follows if it is sure.")] = " sure",
    unsure: Annotated[str, typer.Option(help="What follows if it is not.")] = " unsure",
    leveled_follow_up: Annotated[
        bool, typer.Option("--leveled-follow-up", help="The question and opening get levels too.")
    ] = False,
    window: Annotated[
        int, typer.Option(help="The most tokens of the last message that get levels.", min=1)
    ] = 256,
    chat_template: Annotated[
        Path | None, typer.Option(help="A Jinja file, in place of the checkpoint's template.")
    ] = None,
    dtype: Annotated[
        Dtype, typer.Option(help="To store a whole model in; auto is what `serve` takes here.")
    ] = Dtype.auto,
    keep: Keep = None,
    overwrite: Overwrite = False,
) -> None:
    """A Skepticism Modeling checkpoint, as the judge of MODEL's answers."""
    from steering.importing.destination import Destination
    from steering.importing.skeptic import import_skeptic, skeptic_settings
    from steering.skeptic.trained import QUESTION

    settings = skeptic_settings(
        boundaries,
        tokens,
        question=QUESTION if question is None else question,
        opening=opening,
        sure=sure,
        unsure=unsure,
        window=window,
        leveled_follow_up=leveled_follow_up,
    )
    to = Destination(model, out, keep, overwrite)
    import_skeptic(to, checkpoint, settings, base, chat_template, dtype.value)
    _done(model, out)


def _done(model: str, out: Path) -> None:
    print(f"Wrote {out}. Serve it with: sextus serve {model} --bundle {out}")
