"""The one way from any endpoint to the model, so that none misses a limit or a metric."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from fastapi import Request

from server.answers import Answers
from server.engines import engines, load
from server.errors import HttpError
from server.lock import require_unchanged
from server.metrics import Metrics
from server.places import Places
from server.policy import Policy
from server.rates import Rates
from server.reloading import Reloader
from server.store import Store
from steering.request import Claim, Defaults, Generation
from steering.results import Answer, Piece, Result, Verification

if TYPE_CHECKING:
    from steering.engine.engine import Engine
    from steering.model import Model

R = TypeVar("R", bound=Result)
T = TypeVar("T")

_STALLED_SECONDS = 120
_BYTES_PER_TOKEN = 4
_USUAL_ANSWER = 256
_POLICY = Policy()


@dataclass
class _Order:
    """The work of one HTTP request. `keys` name the results to keep, by their index."""

    caller: str
    requests: Sequence[Generation | Claim]
    defaults: Defaults
    prompt_tokens: int  # a guess, for where no result tells
    arrived: float = field(default_factory=time.perf_counter)
    reserved: int = 0
    written: int = 0
    futures: list[Future[Any]] = field(default_factory=list)
    keys: dict[int, str] = field(default_factory=dict)


class Service:
    """Refuses requests until `start` gives it a model, and again once it is draining."""

    def __init__(
        self, name: str, defaults: Defaults, policy: Policy = _POLICY, quantize: str | None = None
    ) -> None:
        self.name, self.defaults, self.policy = name, defaults, policy
        self.metrics = Metrics()
        self.created = int(time.time())
        self.draining = False
        self._quantize = quantize
        self._model: Model | None = None
        self._store = store = Store(policy.redis_url) if policy.redis_url else None
        if store:
            self.metrics.gauge("redis_up", "1 while Redis answers.", lambda: bool(store.up))
        self._answers: Answers | None = None
        self._rates = Rates(policy, store, name)
        self._places = Places(policy.max_waiting)
        self._settling: set[asyncio.Task[None]] = set()
        self._stopped = threading.Event()

    def start(self, model: "Model") -> None:
        self.metrics.watch(model)
        for engine in engines(model.served):
            self._adopt(engine)
        if self._store and (seconds := self.policy.answer_seconds):
            looked = self.metrics.answer_cache
            self._answers = Answers(self._store, seconds, model.served, self._quantize, looked)
        reloader = Reloader(model, self.defaults, self.metrics, self._adopt)
        reload = partial(reloader.run, self._stopped)
        threading.Thread(target=reload, name="sextus-bundles", daemon=True).start()
        self._model = model

    def _adopt(self, engine: "Engine") -> None:
        engine.queue_seconds = self.policy.queue_seconds
        self.metrics.watch_queue(engine)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The life of the event loop that serves."""
        async with self._store.connected() if self._store else nullcontext():
            yield
            self._stopped.set()
            if self._settling:
                await asyncio.wait(self._settling, timeout=5)

    def require_alive(self) -> None:
        running = engines(self._model.served) if self._model else ()
        if not all(engine.is_alive(_STALLED_SECONDS) for engine in running):
            raise HttpError(503, "The engine has stopped or stalled.")

    def ready_model(self) -> "Model":
        if self._model is None:
            raise HttpError(503, "The model is still loading.")
        if self.draining:
            raise HttpError(503, "The server is shutting down.")
        self.require_alive()
        return self._model

    async def write(
        self,
        http: Request,
        requests: Sequence[Generation],
        defaults: Defaults,
        hear: Callable[[int, Piece], None] | None = None,
    ) -> list[Future[Answer]]:
        """Start all of one HTTP request's answers, or refuse them all.

        `hear` gets a request's index and each of its pieces, on the engine's thread. It hears
        nothing of an answer from the cache.
        """
        model, order = self.ready_model(), _order(http, requests, defaults)

        def start(index: int) -> Future[Answer]:
            token = self.metrics.token_timer(order.arrived)

            def listener(piece: Piece) -> None:
                order.written += 1
                token()
                if hear:
                    hear(index, piece)

            return model.start(requests[index], defaults, listener, order.caller)

        most = sum(_USUAL_ANSWER if r.max_tokens is None else r.max_tokens for r in requests)
        return await self._place(http, model, order, most, Answer, start)

    async def verify(self, http: Request, request: Claim) -> Future[Verification]:
        model, order = self.ready_model(), _order(http, [request], self.defaults)

        def start(index: int) -> Future[Verification]:
            return model.start_verifying(request, self.defaults, order.caller)

        return (await self._place(http, model, order, 0, Verification, start))[0]

    async def _place(
        self,
        http: Request,
        model: "Model",
        order: _Order,
        answer_tokens: int,
        kind: type[R],
        start: Callable[[int], Future[R]],
    ) -> list[Future[R]]:
        served, count = model.served, len(order.requests)
        bundles = served.bundles
        if self.policy.locked:
            for request in order.requests:
                require_unchanged(request, self.defaults, next(iter(bundles), None))
        self._places.take(order.caller, count, load(served).waiting)
        self._places.preparing += count
        try:
            tokens = order.prompt_tokens + answer_tokens
            order.reserved = await self._rates.reserve(order.caller, tokens)
            known = await self._look_up(http, order, kind)
            for index in range(count):
                if index in known:
                    order.futures.append(Future())
                    order.futures[-1].set_result(known[index])
                else:
                    order.futures.append(await self._off_loop(order, partial(start, index)))
                    order.futures[-1].add_done_callback(partial(self._measure, order.arrived))
                self._places.preparing -= 1
        except BaseException:
            self._places.preparing -= count - len(order.futures)
            for future in order.futures:
                future.cancel()
            raise
        finally:
            if served.bundles is not bundles:  # either bundle may have been used
                order.keys.clear()
            self._settling.add(task := asyncio.create_task(self._settle(order)))
            task.add_done_callback(self._settling.discard)
        http.state.futures = order.futures
        return order.futures

    async def _look_up(self, http: Request, order: _Order, kind: type[R]) -> dict[int, R]:
        """The cached results by their index. The other keys are left in the order."""
        directives = http.headers.get("cache-control", "").lower()
        if not self._answers or "no-cache" in directives or "no-store" in directives:
            return {}
        name = partial(self._answers.keys, order.caller, order.requests, order.defaults)
        # Many choices can each repeat a long prompt.
        keys = await self._off_loop(order, name) if len(order.requests) > 1 else name()
        found = await self._answers.find(keys, kind)
        order.keys = {index: key for index, key in enumerate(keys) if key and key not in found}
        known = {index: found[key] for index, key in enumerate(keys) if key in found}
        http.state.cached = len(known) or None
        return known

    async def _off_loop(self, order: _Order, work: Callable[[], T]) -> T:
        async with self._places.threads(order.caller):
            return await asyncio.to_thread(work)

    def _measure(self, arrived: float, done: Future[R]) -> None:
        if result := _result(done):
            self.metrics.finished(result, arrived)

    async def _settle(self, order: _Order) -> None:
        """Once all its work has ended, in whatever way, charge the order and keep its results."""
        await asyncio.gather(*map(asyncio.wrap_future, order.futures), return_exceptions=True)
        self._places.give_back(order.caller, len(order.requests))
        results = list(map(_result, order.futures))
        # The choices of one prompt share its object, and pay for it once.
        usages = [(each, r.usage) for each, r in zip(order.requests, results, strict=False) if r]
        prompts = {id(each.messages or each.prompt): usage.prompt_tokens for each, usage in usages}
        used = sum(prompts.values()) + sum(usage.completion_tokens for _, usage in usages)
        if not all(results):
            used = max(used, order.prompt_tokens + order.written)
        keeping = [
            self._answers.keep(key, result)
            for index, result in enumerate(results)
            if result and self._answers and (key := order.keys.get(index))
        ]
        await asyncio.gather(self._rates.settle(order.caller, used - order.reserved), *keeping)


def _order(http: Request, requests: Sequence[Generation | Claim], defaults: Defaults) -> _Order:
    return _Order(http.state.caller, requests, defaults, http.state.size // _BYTES_PER_TOKEN)


def _result(done: Future[R]) -> R | None:
    return None if done.cancelled() or done.exception() else done.result()
