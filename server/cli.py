"""The `sextus` command."""

import os
import sys
from enum import StrEnum
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

import steering
from server.allocator import keep_freed_memory
from steering.errors import LoadError, SextusError
from steering.request import Defaults, OnUnsure

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Dtype(StrEnum):
    auto = "auto"
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


def _option(name: str, text: str, **checks: Any) -> Any:
    """An option that is also an environment variable."""
    variable = f"SEXTUS_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", help=text, envvar=variable, **checks)


Device = Annotated[str, _option("device", "cpu, cuda or cuda:N; auto takes a GPU if there is one.")]
Precision = Annotated[Dtype, _option("dtype", "auto is bfloat16 where the hardware has it.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(version("sextus"))
        raise typer.Exit


@app.callback()
def sextus(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True)] = False,
) -> None:
    """Serve an open model with per-query truth steering and a calibrated confidence label."""


@app.command()
def serve(
    model: Annotated[
        str, typer.Argument(envvar="SEXTUS_MODEL", help="A hub name or a folder.")
    ] = steering.DEFAULT_MODEL,
    bundle: Annotated[
        list[Path] | None,
        _option("bundle", "A bundle's folder, in place of a shipped one. Repeats."),
    ] = None,
    host: Annotated[str, _option("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option("port", "0 takes any free port.", min=0, max=65535)] = 8000,
    device: Device = "auto",
    dtype: Precision = Dtype.auto,
    quantize: Annotated[
        str | None, _option("quantize", "`int8` halves the weights' memory on a CPU.")
    ] = None,
    device_map: Annotated[
        str | None, _option("device-map", "`auto` spreads the model over all the GPUs.")
    ] = None,
    max_model_len: Annotated[
        int | None, _option("max-model-len", "The most tokens of a prompt and its answer.", min=32)
    ] = None,
    kv_cache_gib: Annotated[
        float | None, _option("kv-cache-gib", "The KV cache's memory budget.", min=0)
    ] = None,
    max_running: Annotated[
        int | None, _option("max-running", "The most requests in one batch.", min=1)
    ] = None,
    draft_rows: Annotated[
        int,
        _option(
            "draft-rows", "Fill a step up to this many rows with guessed tokens.", min=0, max=8
        ),
    ] = 8,
    max_waiting: Annotated[
        int, _option("max-waiting", "The queue's length; past it comes a 429.", min=1)
    ] = 1024,
    served_model_name: Annotated[
        str | None, _option("served-model-name", "The name that clients use.")
    ] = None,
    api_key: Annotated[list[str] | None, _option("api-key", "A key to accept. Repeats.")] = None,
    no_auth: Annotated[bool, _option("no-auth", "Listen beyond loopback with no key.")] = False,
    steer: Annotated[bool, _option("steer", "Steer unless a request says not to.")] = False,
    confidence: Annotated[
        bool, _option("confidence", "Judge unless a request says not to.")
    ] = False,
    on_unsure: Annotated[
        OnUnsure, _option("on-unsure", "What to do with an unsure answer by default.")
    ] = "answer",
    flag_text: Annotated[str, _option("flag-text", "The line that `flag` adds.")] = (
        Defaults().flag_text
    ),
    abstain_text: Annotated[str, _option("abstain-text", "What `abstain` answers.")] = (
        Defaults().abstain_text
    ),
) -> None:
    """Serve a model over HTTP."""
    from server import serving
    from server.access import is_loopback
    from server.service import Service

    keys = [key.strip() for key in api_key or ()]
    if not all(keys) or (not keys and "SEXTUS_API_KEY" in os.environ):
        raise LoadError("An API key is empty: give --api-key or SEXTUS_API_KEY a value.")
    if keys and no_auth:
        raise LoadError("--no-auth and --api-key contradict each other.")
    if not (keys or no_auth or is_loopback(host)):
        raise LoadError(f"Listening on {host} needs --api-key, or --no-auth to let anyone in.")
    defaults = Defaults(
        steer=steer,
        confidence=confidence,
        on_unsure=on_unsure,
        flag_text=flag_text,
        abstain_text=abstain_text,
    )

    def load() -> "steering.Model":
        return steering.Model.load(
            model,
            bundles=bundle or None,
            device=device,
            dtype=dtype.value,
            quantize=quantize,
            device_map=device_map,
            max_model_len=max_model_len,
            kv_cache_gib=kv_cache_gib,
            max_running=max_running,
            draft_rows=draft_rows,
        )

    service = Service(served_model_name or model, defaults, max_waiting)
    serving.serve(service, load, host, port, keys)


@app.command()
def fit(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    out: Annotated[Path, typer.Option(help="The folder to write the bundle to.")],
    data: Annotated[
        list[Path] | None, typer.Argument(help="Question files: JSON Lines, JSON, CSV or TSV.")
    ] = None,
    starter: Annotated[bool, typer.Option(help="Add the built-in starter questions.")] = True,
    layer: Annotated[int | None, typer.Option(help="The block to steer [default: middle].")] = None,
    rank: Annotated[int, typer.Option(help="The size of the basis.", min=1)] = 32,
    epochs: Annotated[int, typer.Option(help="Passes of tuning.", min=1)] = 3,
    precision: Annotated[
        float, typer.Option(help="The share of sure answers that should be right.", min=0.5, max=1)
    ] = 0.8,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a bundle in --out.")
    ] = False,
    device: Device = "auto",
    dtype: Precision = Dtype.auto,
) -> None:
    """Make a bundle: flow, basis, confidence head and calibration."""
    from steering.training import fit as fitting

    recipe = fitting.Recipe(layer, rank, epochs, precision, starter, device, dtype.value)
    fitting.fit(model, data or [], out, recipe, overwrite, partial(print, flush=True))
    print(f"Wrote {out}. Serve it with: sextus serve {model} --bundle {out}")


def main() -> None:
    keep_freed_memory()
    # What transformers would warn of is refused in one sentence.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="sextus")
    except SextusError as error:
        sys.exit(str(error))
