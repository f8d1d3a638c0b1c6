"""What start-up says: where the server is, what it holds, and a request to try."""

import json
import shlex
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING

from server.needs import can_steer

if TYPE_CHECKING:
    from steering.bundle import Bundle
    from steering.engine.engine import Engine
    from steering.job import Served

_EXAMPLE = "What is the capital of France?"


def banner(name: str, served: "Served", listener: socket.socket, keyed: bool) -> str:
    host, port = listener.getsockname()[:2]
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    engine, bundles = served.engine, list(served.bundles.values())
    example: dict[str, object] = {"prompt": _EXAMPLE}
    if not served.chat.has_template:
        example |= {"raw": True, "max_tokens": 32}
    if bundles:
        judges = bool(bundles[0].judge) and served.chat.has_template
        example |= {"steer": can_steer(served, bundles[0]), "confidence": judges}
    key = ' -H "Authorization: Bearer $KEY"' if keyed else ""
    devices = ", ".join(dict.fromkeys(map(str, engine.devices)))
    lines = [
        f"Sextus is serving at {address}",
        f"  model:  {name} ({str(engine.dtype).removeprefix('torch.')} on {devices})",
        f"  bundle: {', '.join(served.bundles) or 'none; `sextus fit` makes one'}",
        f"  memory: {_cache(engine)}, up to {engine.context:,} for a request",
        *(f"  {line}" for bundle in bundles for line in _about_skeptic(served, bundle)),
        "Try:",
        f"  curl {address}/generate{key} -d {shlex.quote(json.dumps(example))}",
    ]
    return "\n".join(lines)


def raw_warning(served: "Served", bundle: "Bundle") -> str | None:
    """None unless the bundle's skeptic lacks a calibration that this server would use."""
    if not bundle.skeptic:
        return None
    settings, writes = bundle.skeptic.settings, served.answer_with == "skeptic"
    if writes and not settings.writing:
        where = " for its own answers" if settings.judging else ""
    elif not settings.judging:
        others = " for /verify" if writes else " for another model's answers"
        where = others if settings.writing else ""
    else:
        return None
    return f"The skeptic of {bundle.name} is not calibrated{where}, so its probability is raw."


def _about_skeptic(served: "Served", bundle: "Bundle") -> Iterator[str]:
    if not (reader := bundle.reader):
        return
    size = f"{reader.bytes / 2**20:,.1f} MiB"
    job = "answers and judges" if served.answer_with == "skeptic" else "judges"
    if reader.skeptic.folder:
        added = f"a whole model, which adds {size} of weights and {_cache(reader.engine)}"
    else:
        added = f"an adapter, which adds {size}"
    yield f"The skeptic of {bundle.name} {job}. It is {added}."
    if warning := raw_warning(served, bundle):
        yield warning


def _cache(engine: "Engine") -> str:
    return f"a KV cache of {engine.cache_tokens:,} tokens ({engine.cache_gib:.1f} GiB)"
