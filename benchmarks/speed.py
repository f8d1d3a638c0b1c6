"""Times Sextus, with every request steered, against plain peers over HTTP, taking turns."""

import argparse
import asyncio
import json
import shlex
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx
import numpy as np
from matplotlib.figure import Figure
from transformers import AutoTokenizer

from benchmarks.client import Target, Timing, measure
from benchmarks.loads import LOADS, Writer
from benchmarks.servers import peak_gib, running
from benchmarks.untrained import untrained
from steering import DEFAULT_MODEL
from steering.bundle import shipped_bundles
from steering.checkpoint import load_checkpoint
from steering.identity import identify


class Row(NamedTuple):
    load: str
    server: str
    rates: list[float]
    first_token: float
    gap: float
    gap_p99: float
    peak_gib: float | None


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--serve", default="", help="more arguments for `sextus serve`, as one string")
    add(
        "--peer",
        action="append",
        default=[],
        metavar="NAME=URL[,JSON]",
        help='a running server; JSON replaces the extra request fields, {"ignore_eos": true}',
    )
    add("--costs", action="store_true", help="also time Sextus plain, and with confidence")
    add("--hooked", action="store_true", help="also time a hook around transformers' generate")
    add("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    add("--rounds", type=int, default=3)
    add("--plot", type=Path, help="draw the chat loads' throughput against latency")
    return parser.parse_args()


def _bundle(name: str, folder: Path) -> str:
    """The model's shipped bundle, or else one that costs the same and adds a vector of zeros."""
    stock, tokenizer = load_checkpoint(name, "cpu")
    identity = identify(name, stock, tokenizer.backend_tokenizer)
    if shipped := shipped_bundles(identity):
        return str(shipped[0])
    untrained(identity).save(folder / "untrained")
    return str(folder / "untrained")


def _targets(arguments: argparse.Namespace, servers: ExitStack) -> list[Target]:
    fixed = {"ignore_eos": True}
    serve = ("serve", arguments.model, *shlex.split(arguments.serve))
    folder = Path(servers.enter_context(tempfile.TemporaryDirectory()))
    url = servers.enter_context(
        running("server", *serve, "--bundle", _bundle(arguments.model, folder))
    )
    targets = [Target("Sextus", url, fixed | {"steer": True}, judges=True)]
    if arguments.costs:
        targets.append(Target("Sextus, plain", url, fixed, judges=True))
        both = fixed | {"steer": True, "confidence": True}
        targets.append(Target("Sextus, with confidence", url, both, judges=True))
    if arguments.hooked:
        url = servers.enter_context(running("benchmarks.hooked", arguments.model))
        targets.append(Target("hook and generate", url, fixed))
    for peer in arguments.peer:
        name, _, rest = peer.partition("=")
        url, _, extra = rest.partition(",")
        url = url.rstrip("/").removesuffix("/v1")
        options = json.loads(extra) if extra else dict(fixed)
        if "model" not in options:
            options["model"] = httpx.get(f"{url}/v1/models").json()["data"][0]["id"]
        targets.append(Target(name, url, options))
    return targets


def _row(load: str, target: Target, timings: list[Timing]) -> Row:
    gaps = [gap for each in timings for gap in each.gaps] or [np.nan]
    first = median(wait for each in timings for wait in each.first_tokens)
    rates = [each.tokens / each.seconds for each in timings]
    gap, gap_p99 = np.percentile(gaps, [50, 99])
    return Row(load, target.name, rates, first, gap, gap_p99, peak_gib(target.url))


def _line(row: Row, ours: Row) -> str:
    ratio = median(mine / theirs for mine, theirs in zip(ours.rates, row.rates, strict=True))
    cells = [
        row.load,
        row.server,
        f"{median(row.rates):.1f} ({min(row.rates):.1f} to {max(row.rates):.1f})",
        "" if row is ours else f"{ratio:.2f}×",
        f"{row.first_token:.2f}",
        "" if np.isnan(row.gap) else f"{row.gap * 1000:.0f}, {row.gap_p99 * 1000:.0f}",
        f"{row.peak_gib:.1f}" if row.peak_gib else "",
    ]
    return f"| {' | '.join(cells)} |"


def _plot(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for server in dict.fromkeys(row.server for row in rows):
        chats = [row for row in rows if row.server == server and row.load.startswith("chat")]
        loads, rates = [LOADS[row.load] for row in chats], [median(row.rates) for row in chats]
        waits = [
            load.clients * load.written / rate for load, rate in zip(loads, rates, strict=True)
        ]
        axes.plot(waits, rates, marker="o", label=server)
        for load, wait, rate in zip(loads, waits, rates, strict=True):
            axes.annotate(
                str(load.clients), (wait, rate), xytext=(3, 5), textcoords="offset points"
            )
    axes.set(xscale="log", xlabel="seconds for a 64-token answer", ylabel="output tokens a second")
    axes.set(ylim=(0, None), title="Chat, by number of clients")
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    arguments = _arguments()
    writer = Writer(AutoTokenizer.from_pretrained(arguments.model))
    rows: list[Row] = []
    with ExitStack() as servers:
        targets = _targets(arguments, servers)
        print("| load | server | tokens/s (range) | Sextus ÷ it | first token, s ", end="")
        print("| between tokens, ms: median, p99 | peak GiB |\n" + "| --- " * 7 + "|")
        for name in arguments.loads:
            timings: list[list[Timing]] = [[] for _ in targets]
            for turn in range(arguments.rounds):
                for index in np.roll(range(len(targets)), turn):
                    run = measure(targets[index], LOADS[name], writer.source(turn))
                    timings[index].append(asyncio.run(run))
            new = [_row(name, *each) for each in zip(targets, timings, strict=True)]
            print("\n".join(_line(row, new[0]) for row in new), flush=True)
            rows += new
    if arguments.plot:
        _plot(rows, arguments.plot)


if __name__ == "__main__":
    main()
