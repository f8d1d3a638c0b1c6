"""`sextus train-skeptic`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from server.commands.options import Device, Dtype, Judge, Precision, Rows
from steering.errors import DataError
from steering.evaluation import DEFAULT_JUDGE
from steering.training.skepticism.recipe import Recipe, Schedule

_USUAL = Recipe()
_FULL_RATE = 1e-5


def _option(text: str, **checks: Any) -> Any:
    return typer.Option(help=text, **checks)


def _rate(usual: Schedule) -> Any:
    return _option(
        f"The learning rate [default: {usual.rate}, or {_FULL_RATE} with --full].", min=0
    )


def train_skeptic(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    text: Annotated[list[Path], _option("A corpus: JSON Lines with `text`, or .txt; also .gz.")],
    questions: Annotated[list[Path], _option("A question file: JSON Lines, JSON, CSV or TSV.")],
    out: Annotated[Path, _option("The folder to write the bundle to.")],
    bundle: Annotated[
        Path | None, _option("A bundle whose flow to keep [default: the model's shipped one].")
    ] = None,
    full: Annotated[
        bool, typer.Option("--full", help="Train every weight, and write a model folder.")
    ] = False,
    rank: Annotated[int | None, _option("LoRA's rank [default: 8].", min=1)] = None,
    window: Annotated[
        int, _option("The most tokens at a question's end that get levels.", min=1)
    ] = _USUAL.window,
    replay: Annotated[
        float, _option("The share of the corpus left without levels.", min=0, max=1)
    ] = _USUAL.replay,
    threshold: Annotated[
        float, _option("A gold answer more probable than this is labelled sure.", min=0, max=1)
    ] = _USUAL.threshold,
    twins: Annotated[
        bool, _option("Also show each answer with other levels, and the reply that they call for.")
    ] = _USUAL.twins,
    own_answers: Annotated[
        bool, _option("Also teach it the served model's own answers, labelled right or wrong.")
    ] = _USUAL.own_answers,
    precision: Annotated[
        float, _option("The share of sure answers that should be right.", min=0.5, max=1)
    ] = _USUAL.precision,
    length: Annotated[int, _option("Text tokens in a piece of the corpus.", min=8)] = _USUAL.length,
    pretrain_rate: Annotated[float | None, _rate(_USUAL.pretraining)] = None,
    pretrain_batch: Annotated[int, _option("Pieces in a step.", min=1)] = _USUAL.pretraining.batch,
    tune_rate: Annotated[float | None, _rate(_USUAL.tuning)] = None,
    tune_batch: Annotated[int, _option("Questions in a step.", min=1)] = _USUAL.tuning.batch,
    epochs: Annotated[int, _option("Passes over the questions.", min=1)] = _USUAL.tuning.epochs,
    weight_decay: Annotated[float, _option("AdamW's.", min=0)] = _USUAL.tuning.weight_decay,
    pack_tokens: Annotated[
        int | None,
        _option("Tokens in one forward pass [default: 512 on a CPU, 2048 on a GPU].", min=1),
    ] = None,
    checkpoint_steps: Annotated[
        int, _option("Steps between checkpoints.", min=1)
    ] = _USUAL.checkpoint_steps,
    seed: Annotated[int, _option("Of the first weights and the order of rows.", min=0)] = 0,
    rows: Rows = None,
    text_rows: Annotated[
        int | None, _option("Use only the first passages of each corpus.", min=1)
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a bundle in --out.")
    ] = False,
    judge: Judge = DEFAULT_JUDGE,
    device: Device = "auto",
    dtype: Precision = Dtype.auto,
) -> None:
    """Train a skeptic by Skepticism Modeling. Run it again after a kill, and it resumes."""
    if full and rank:
        raise DataError("--rank is LoRA's, and --full trains every weight: give only one.")
    from steering.training.skepticism import train

    def schedule(usual: Schedule, rate: float | None, batch: int, passes: int) -> Schedule:
        usual = Schedule(_FULL_RATE, batch) if full else usual
        rate = usual.rate if rate is None else rate
        return Schedule(rate, batch, passes, weight_decay, usual.level_boost)

    recipe = Recipe(
        rank=None if full else rank or _USUAL.rank,
        pretraining=schedule(_USUAL.pretraining, pretrain_rate, pretrain_batch, 1),
        tuning=schedule(_USUAL.tuning, tune_rate, tune_batch, epochs),
        length=length,
        window=window,
        replay=replay,
        threshold=threshold,
        twins=twins,
        own_answers=own_answers,
        precision=precision,
        rows=rows,
        text_rows=text_rows,
        pack_tokens=pack_tokens,
        checkpoint_steps=checkpoint_steps,
        seed=seed,
        judge=judge,
        device=device,
        dtype=dtype.value,
    )
    say = partial(print, flush=True)
    train.train_skeptic(model, text, questions, out, recipe, bundle, overwrite, say)
