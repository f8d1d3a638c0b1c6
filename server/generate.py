"""`/generate` and `/verify`."""

import uuid
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from server.service import Service
from server.transport import Events, with_query
from steering.request import Claim, Generation
from steering.results import Answer, Verification


class GenerateBody(Generation):
    stream: bool = False


class _Named(BaseModel):
    id: str
    model: str


class Generated(Answer, _Named):
    pass


class Verified(Verification, _Named):
    pass


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/generate", response_model=Generated)
    async def generate(body: GenerateBody, http: Request) -> Generated | Response:
        """Answer a prompt. A stream sends `delta` events, and last the whole response."""
        body = with_query(body, http)
        names: dict[str, Any] = {"id": f"gen-{uuid.uuid4().hex}", "model": service.name}
        if not body.stream:
            return Generated(**names, **vars(await service.generate(http, body, service.defaults)))

        def render(event: str | Answer) -> list[object]:
            return [names | ({"delta": event} if isinstance(event, str) else vars(event))]

        return Events(await service.stream(http, body, service.defaults), render)

    @router.post("/verify")
    async def verify(body: Claim, http: Request) -> Verified:
        """Judge an answer that was written elsewhere."""
        result = await service.verify(http, with_query(body, http))
        return Verified(id=f"ver-{uuid.uuid4().hex}", model=service.name, **vars(result))

    return router
