"""Deterministic results, with their verdicts, kept in Redis for every replica."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import TYPE_CHECKING, TypeVar

from prometheus_client import Counter
from pydantic import ValidationError

from server.store import Store
from steering.request import Claim, Defaults, Generation
from steering.results import Result

if TYPE_CHECKING:
    from steering.job import Served

R = TypeVar("R", bound=Result)

_LARGEST = 1 << 20


class Answers:
    def __init__(
        self, store: Store, seconds: int, served: "Served", quantize: str | None, looked: Counter
    ) -> None:
        self._store, self._seconds, self._served, self._looked = store, seconds, served, looked
        engine = served.engine
        self._model = [
            version("sextus"),
            served.identity.fingerprint,
            hashlib.sha256(served.chat.template.source.encode()).hexdigest(),
            str(engine.dtype),
            quantize,
            engine.context,
            sorted(served.end_tokens),
            served.answer_with,
        ]

    def keys(
        self, caller: str, requests: Sequence[Generation | Claim], defaults: Defaults
    ) -> list[str | None]:
        return [self._key(caller, request, defaults) for request in requests]

    def _key(self, caller: str, request: Generation | Claim, defaults: Defaults) -> str | None:
        """A name for all that decides the result, or None if chance has a part in it."""
        if isinstance(request, Generation) and request.seed is None:
            given = request.temperature
            if defaults.temperature if given is None else given:
                return None
        bundles = self._served.bundles
        bundle = bundles.get(request.bundle or next(iter(bundles), ""))
        setting = [self._model, caller, bundle and (bundle.name, bundle.digest)]
        asked = request.model_dump_json(exclude={"stream"}) + defaults.model_dump_json()
        return "sextus:answer:" + hashlib.sha256((json.dumps(setting) + asked).encode()).hexdigest()

    async def find(self, keys: Sequence[str | None], kind: type[R]) -> dict[str, R]:
        wanted = list(dict.fromkeys(filter(None, keys)))
        if not wanted:
            return {}
        found: dict[str, R] = {}
        for key, text in zip(wanted, await self._store.ask("MGET", *wanted) or (), strict=False):
            with suppress(ValidationError):
                if text:
                    found[key] = kind.model_validate_json(text)
        self._looked.labels("hit").inc(len(found))
        self._looked.labels("miss").inc(len(wanted) - len(found))
        return found

    async def keep(self, key: str, result: Result) -> None:
        if len(text := result.model_dump_json().encode()) <= _LARGEST:
            await self._store.ask("SET", key, text, "EX", self._seconds)
