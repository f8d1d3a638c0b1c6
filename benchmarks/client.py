"""One load generator for every OpenAI-compatible server."""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import aiohttp

from benchmarks.loads import Load, Messages


class Target(NamedTuple):
    """`options` go in every request. One that `judges` gives confidence in the same call."""

    name: str
    url: str
    options: dict[str, Any]
    judges: bool = False


@dataclass
class Timing:
    seconds: float = 0.0
    tokens: int = 0
    first_tokens: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)


async def measure(target: Target, load: Load, text: Callable[[int], str]) -> Timing:
    timing = Timing()
    system = [{"role": "system", "content": text(load.system)}] if load.system else []
    scripts = [
        [[text(load.given) for _ in range(load.turns)] for _ in range(load.sessions)]
        for _ in range(load.clients)
    ]
    url = f"{target.url}/v1/chat/completions"
    base = {"temperature": 0, **target.options}

    async def call(http: aiohttp.ClientSession, messages: Messages, **options: Any) -> None:
        async with http.post(url, json=base | {"messages": messages, "max_tokens": 1} | options):
            pass

    async def answer(http: aiohttp.ClientSession, messages: Messages) -> str:
        body = base | {"messages": messages, "max_tokens": load.written, "stream": True}
        body["stream_options"] = {"include_usage": True}
        if load.confidence and target.judges:
            body["confidence"] = True
        began, times, pieces, tokens = time.perf_counter(), [], [], 0
        async with http.post(url, json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    if "error" in chunk:
                        raise RuntimeError(f"{target.name}: {chunk['error']}")
                    tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
                    if chunk["choices"] and (piece := chunk["choices"][0]["delta"].get("content")):
                        times.append(time.perf_counter())
                        pieces.append(piece)
        if not tokens or (base.get("ignore_eos") and tokens != load.written):
            raise RuntimeError(f"{target.name} wrote {tokens} tokens, not {load.written}.")
        timing.tokens += tokens
        timing.first_tokens += [moment - began for moment in times[:1]]
        timing.gaps += [later - earlier for earlier, later in pairwise(times)]
        return "".join(pieces)

    async def client(http: aiohttp.ClientSession, sessions: list[list[str]]) -> None:
        for turns in sessions:
            messages = list(system)
            for turn in turns:
                messages.append({"role": "user", "content": turn})
                messages.append({"role": "assistant", "content": await answer(http, messages)})
            if load.confidence and not target.judges:
                doubt = {"role": "user", "content": "Are you sure?"}
                await call(http, [*messages, doubt], logprobs=True, top_logprobs=5)

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=1800),
        raise_for_status=True,
    ) as http:
        # A server that is in use has met its system prompt before.
        await call(http, [*system, {"role": "user", "content": "Hello"}])
        began = time.perf_counter()
        await asyncio.gather(*(client(http, sessions) for sessions in scripts))
        timing.seconds = time.perf_counter() - began
    return timing
