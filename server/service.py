"""The one way from any endpoint to the model, so that none misses a limit or a metric."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from fastapi import Request

from server.errors import HttpError
from server.metrics import Metrics
from steering.request import Claim, Defaults, Generation
from steering.results import Answer, Result, Verification

if TYPE_CHECKING:
    from steering.model import Model

R = TypeVar("R", bound=Result)

_STALLED_SECONDS = 120


class Service:
    """Refuses requests until `start` gives it a model, and again once it is draining."""

    def __init__(self, name: str, defaults: Defaults, max_waiting: int = 1024) -> None:
        self.name, self.defaults = name, defaults
        self.metrics = Metrics()
        self.created = int(time.time())
        self.draining = False
        self._model: Model | None = None
        self._max_waiting = max_waiting
        self._preparing = 0

    def start(self, model: "Model") -> None:
        self.metrics.watch(model)
        self._model = model

    def require_alive(self) -> None:
        if self._model and not self._model.served.engine.is_alive(_STALLED_SECONDS):
            raise HttpError(503, "The engine has stopped or stalled.")

    def ready_model(self) -> "Model":
        if self._model is None:
            raise HttpError(503, "The model is still loading.")
        if self.draining:
            raise HttpError(503, "The server is shutting down.")
        self.require_alive()
        return self._model

    async def generate(self, http: Request, request: Generation, defaults: Defaults) -> Answer:
        return await _unless_hung_up(http, await self._write(http, request, defaults, None))

    async def verify(self, http: Request, request: Claim) -> Verification:
        start = partial(
            self.ready_model().start_verifying, request, self.defaults, http.state.caller
        )
        return await _unless_hung_up(http, await self._start(start, time.perf_counter()))

    async def stream(self, http: Request, request: Generation, defaults: Defaults) -> "Stream":
        """A refusal is raised here, before the response begins."""
        stream = Stream()
        stream.follow(await self._write(http, request, defaults, stream.hear))
        return stream

    async def _write(
        self,
        http: Request,
        request: Generation,
        defaults: Defaults,
        hear: Callable[[str], None] | None,
    ) -> Future[Answer]:
        arrived = time.perf_counter()
        token = self.metrics.token_timer(arrived)

        def listener(text: str) -> None:
            token()
            if hear and text:
                hear(text)

        start = partial(self.ready_model().start, request, defaults, listener, http.state.caller)
        return await self._start(start, arrived)

    async def _start(self, start: Callable[[], Future[R]], arrived: float) -> Future[R]:
        if self.ready_model().served.engine.load.waiting + self._preparing >= self._max_waiting:
            raise HttpError(429, f"{self._max_waiting} requests are already waiting.", "queue_full")
        self._preparing += 1
        try:
            future = await asyncio.to_thread(start)  # it tokenizes
        finally:
            self._preparing -= 1

        def record(done: Future[R]) -> None:
            if not done.cancelled() and not done.exception():
                self.metrics.finished(done.result(), arrived)

        future.add_done_callback(record)
        return future


class Stream:
    """Carries one answer from the engine's thread to the event loop."""

    def __init__(self) -> None:
        self._pieces: deque[str] = deque()
        self._changed = asyncio.Event()
        self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, self._changed.set)

    def hear(self, text: str) -> None:
        self._pieces.append(text)
        if len(self._pieces) == 1:
            self._wake()

    def follow(self, future: Future[Answer]) -> None:
        self._future = future
        future.add_done_callback(lambda _: self._wake())

    def cancel(self) -> None:
        self._future.cancel()

    async def events(self) -> AsyncGenerator[str | Answer]:
        """Pieces of text, joined when the reader falls behind, and last the whole answer."""
        sent = 0
        while not self._future.done():
            if not self._pieces:
                await self._changed.wait()
                self._changed.clear()
            if text := "".join(self._pieces.popleft() for _ in range(len(self._pieces))):
                sent += len(text)
                yield text
        answer = self._future.result()
        if rest := answer.text[sent:]:
            yield rest
        yield answer


async def _unless_hung_up(http: Request, future: Future[R]) -> R:
    # The body has been read, so the only message left to receive is the hang-up.
    result, hung_up = asyncio.wrap_future(future), asyncio.ensure_future(http.receive())
    try:
        either: list[asyncio.Future[Any]] = [result, hung_up]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not result.done():
            raise HttpError(499, "The client hung up.")
        return result.result()
    finally:
        hung_up.cancel()
        result.cancel()
