"""What the two completion endpoints share: several choices, their usage, and their stream."""

import random
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from fastapi import Request, Response
from pydantic import Field
from pydantic_core import to_json

from server.names import selected
from server.service import Service
from server.stream import Stream, unless_hung_up
from server.transport import Events
from steering.errors import RequestError
from steering.request import Fields, Generation, Options, Text, Whole
from steering.results import Answer, Piece

MAX_CHOICES = 128
MAX_ALTERNATIVES = 640

Json = dict[str, Any]


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(Options):
    model: Text | None = None
    max_completion_tokens: Whole | None = Field(default=None, ge=1)
    n: Whole = Field(default=1, ge=1, le=MAX_CHOICES, description="Choices for each prompt.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    # These cannot change an answer.
    user: str | None = None
    metadata: Json = {}
    store: bool = False
    prompt_cache_key: str | None = None
    prompt_cache_options: Json = {}
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None

    def generations(self, questions: list[Json]) -> list[Generation]:
        """`n` requests for each of `questions`, which hold what `Options` does not."""
        if len(questions) * self.n > MAX_CHOICES:
            raise RequestError(f"Prompts times `n` must be at most {MAX_CHOICES}.", "prompt")
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise RequestError("`max_tokens` and `max_completion_tokens` differ.", "max_tokens")
        options = self.values(Options) | {"max_tokens": limits.pop() if limits else None}
        firsts = [Generation.parse(options | question) for question in questions]
        if sum(each.top_logprobs for each in firsts) * self.n > MAX_ALTERNATIVES:
            message = f"Choices times top logprobs must be at most {MAX_ALTERNATIVES}."
            raise RequestError(message, "logprobs")
        return [_sibling(first, number) for first in firsts for number in range(self.n)]

    def values(self, *kinds: type[Fields]) -> Json:
        return {name: getattr(self, name) for kind in kinds for name in kind.model_fields}


def _sibling(first: Generation, number: int) -> Generation:
    if not number or first.seed is None:
        return first
    # Not `seed + number`, which would repeat the choices of the next seed.
    return first.model_copy(
        update={"seed": random.Random(f"{first.seed}/{number}").getrandbits(63)}
    )


class Reply(ABC):
    """The response to one request. A subclass says how its endpoint writes a choice."""

    prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, body: Body, requests: list[Generation]) -> None:
        self._service, self._body, self._requests = service, body, requests
        self._head: Json = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": service.name if body.model is None else body.model,
        }
        if body.stream and body.stream_options.include_usage:
            self._head["usage"] = None
        self._unopened = True
        self._answers: dict[int, Answer] = {}

    @abstractmethod
    def whole(self, answer: Answer) -> Json: ...

    @abstractmethod
    def piece(self, piece: Piece) -> Json: ...

    @abstractmethod
    def opening(self) -> list[Json]:
        """What a stream says of each choice before its first piece."""

    @abstractmethod
    def refusal(self, text: str) -> Json: ...

    async def response(self, http: Request) -> Response:
        service = self._service
        defaults, bundle = selected(service, self._head["model"], self._body.bundle)
        requests = [each.model_copy(update={"bundle": bundle}) for each in self._requests]
        if self._body.stream:
            stream = Stream()
            stream.follow(await service.write(http, requests, defaults, stream.hear))
            return Events(stream, self._chunks)
        answers = await unless_hung_up(http, await service.write(http, requests, defaults))
        self._answers = dict(enumerate(answers))
        choices = [_choice(index, self.whole(each), each) for index, each in enumerate(answers)]
        whole = self._head | {"choices": choices, "usage": self._usage()}
        return Response(to_json(whole), media_type="application/json")

    def _chunks(self, index: int, event: Piece | Answer) -> Iterator[Json]:
        head = self._head
        if self._unopened:
            self._unopened = False
            # In order: OpenAI's client files each choice under the place where it first came.
            for number in range(len(self._requests)):
                yield from (head | {"choices": [_choice(number, p)]} for p in self.opening())
        if isinstance(event, Piece):
            yield head | {"choices": [_choice(index, self.piece(event))]}
            return
        if event.refusal is not None:
            yield head | {"choices": [_choice(index, self.refusal(event.refusal))]}
        yield head | {"choices": [_choice(index, self.piece(Piece()), event)]}
        self._answers[index] = event
        if "usage" in head and len(self._answers) == len(self._requests):
            yield head | {"choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        answers = self._answers.values()
        firsts = [each for index, each in self._answers.items() if index % self._body.n == 0]
        prompt = sum(each.usage.prompt_tokens for each in firsts)
        completion = sum(each.usage.completion_tokens for each in answers)
        reasoning = sum(each.reasoning_tokens for each in answers)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }


def _choice(index: int, part: Json, answer: Answer | None = None) -> Json:
    choice = {"index": index, "logprobs": None, **part, "finish_reason": None}
    if answer:
        verdict = {"steering": answer.steering, "confidence": answer.confidence}
        choice |= {"finish_reason": answer.finish_reason, **verdict}
    return choice
