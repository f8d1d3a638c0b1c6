"""`sextus serve`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import steering
from server.commands.options import Device, Dtype, Precision, option
from server.policy import ANSWER_SECONDS, Policy
from steering.errors import LoadError
from steering.request import AnswerWith, Defaults, OnUnsure


def serve(
    model: Annotated[
        str, typer.Argument(envvar="SEXTUS_MODEL", help="A hub name or a folder.")
    ] = steering.DEFAULT_MODEL,
    bundle: Annotated[
        list[Path] | None,
        option("bundle", "A bundle's folder, in place of a shipped one. Repeats."),
    ] = None,
    host: Annotated[str, option("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, option("port", "0 takes any free port.", min=0, max=65535)] = 8000,
    device: Device = "auto",
    dtype: Precision = Dtype.auto,
    quantize: Annotated[
        str | None, option("quantize", "`int8` halves the weights' memory on a CPU.")
    ] = None,
    device_map: Annotated[
        str | None, option("device-map", "`auto` spreads the model over all the GPUs.")
    ] = None,
    max_model_len: Annotated[
        int | None, option("max-model-len", "The most tokens of a prompt and its answer.", min=32)
    ] = None,
    kv_cache_gib: Annotated[
        float | None, option("kv-cache-gib", "The KV cache's memory budget.", min=0)
    ] = None,
    max_running: Annotated[
        int | None, option("max-running", "The most requests in one batch.", min=1)
    ] = None,
    draft_rows: Annotated[
        int,
        option("draft-rows", "Fill a step up to this many rows with guessed tokens.", min=0, max=8),
    ] = 8,
    max_waiting: Annotated[
        int, option("max-waiting", "The queue's length; past it comes a 429.", min=1)
    ] = Policy.max_waiting,
    queue_timeout: Annotated[
        float, option("queue-timeout", "The seconds that a request may wait to start.", min=0.001)
    ] = Policy.queue_seconds,
    served_model_name: Annotated[
        str | None, option("served-model-name", "The name that clients use.")
    ] = None,
    api_key: Annotated[list[str] | None, option("api-key", "A key to accept. Repeats.")] = None,
    api_key_file: Annotated[
        Path | None, option("api-key-file", "A file of keys to accept, one a line.")
    ] = None,
    no_auth: Annotated[bool, option("no-auth", "Listen beyond loopback with no key.")] = False,
    allowed_host: Annotated[
        list[str] | None,
        option("allowed-host", "A name under which clients reach the server. Repeats."),
    ] = None,
    requests_per_minute: Annotated[
        int | None, option("requests-per-minute", "The limit for each key.", min=1)
    ] = None,
    tokens_per_minute: Annotated[
        int | None,
        option("tokens-per-minute", "The limit for each key, prompts and answers together.", min=1),
    ] = None,
    redis_url: Annotated[
        str | None, option("redis-url", "A Redis in which replicas share limits and answers.")
    ] = None,
    answer_cache_seconds: Annotated[
        int | None,
        option(
            "answer-cache-seconds",
            f"How long Redis keeps an answer; 0 is off.  [default: {ANSWER_SECONDS}]",
            min=0,
        ),
    ] = None,
    log_level: Annotated[
        Literal["info", "warning", "error"], option("log-level", "`info` logs every request.")
    ] = "info",
    lock_options: Annotated[
        bool, option("lock-options", "Refuse requests that change steering or confidence.")
    ] = False,
    steer: Annotated[bool, option("steer", "Steer unless a request says not to.")] = False,
    confidence: Annotated[
        bool, option("confidence", "Judge unless a request says not to.")
    ] = False,
    on_unsure: Annotated[
        OnUnsure, option("on-unsure", "What to do with an unsure answer by default.")
    ] = "answer",
    answer_with: Annotated[
        AnswerWith,
        option("answer-with", "`skeptic` has the bundle's trained skeptic write the answers."),
    ] = "model",
    flag_text: Annotated[str, option("flag-text", "The line that `flag` adds.")] = (
        Defaults().flag_text
    ),
    abstain_text: Annotated[str, option("abstain-text", "What `abstain` answers.")] = (
        Defaults().abstain_text
    ),
) -> None:
    """Serve a model over HTTP."""
    from server import logs, serving
    from server.access import gate_for
    from server.keys import read_keys
    from server.service import Service

    gate = gate_for(host, read_keys(api_key or (), api_key_file), allowed_host or (), no_auth)
    if answer_cache_seconds and not redis_url:
        raise LoadError("--answer-cache-seconds needs --redis-url, where the answers are kept.")
    policy = Policy(
        max_waiting=max_waiting,
        queue_seconds=queue_timeout,
        requests_per_minute=requests_per_minute,
        tokens_per_minute=tokens_per_minute,
        locked=lock_options,
        redis_url=redis_url,
        answer_seconds=ANSWER_SECONDS if answer_cache_seconds is None else answer_cache_seconds,
    )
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
            answer_with=answer_with,
            max_model_len=max_model_len,
            kv_cache_gib=kv_cache_gib,
            max_running=max_running,
            draft_rows=draft_rows,
        )

    service = Service(served_model_name or model, defaults, policy, quantize)
    logs.install(log_level)
    serving.serve(service, load, host, port, gate)
