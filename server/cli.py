"""The `sextus` command."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from server.allocator import keep_few_kernels, keep_freed_memory
from server.commands import ask, calibrate, evaluate, fit, imports, serve, train_skeptic
from steering.errors import SextusError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (serve.serve, ask.ask, fit.fit, train_skeptic.train_skeptic, calibrate.calibrate):
    app.command()(command)
app.command("eval")(evaluate.evaluate)
app.add_typer(imports.app, name="import")


def _show_version(asked: bool) -> None:
    if asked:
        print(version("sextus"))
        raise typer.Exit


@app.callback()
def sextus(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True)] = False,
) -> None:
    """Serve an open model with per-query truth steering and a calibrated confidence label."""


def main() -> None:
    keep_freed_memory()
    keep_few_kernels()
    # What transformers would warn of is refused in one sentence.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="sextus")
    except SextusError as error:
        sys.exit(str(error))
