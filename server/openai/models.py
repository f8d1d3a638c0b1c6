"""`/v1/models`."""

from typing import Any

from fastapi import APIRouter

from server import names
from server.service import Service


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    def card(name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": service.created,
            "owned_by": "sextus",
            "max_model_len": service.ready_model().served.engine.context,
        }

    @router.get("/v1/models")
    async def models() -> dict[str, Any]:
        """The names that can be served. With several bundles, each has names of its own too."""
        bundles = list(service.ready_model().served.bundles)
        named = [None, *bundles] if len(bundles) > 1 else [None]
        offered = (name for bundle in named for name in names.offered(service, bundle))
        return {"object": "list", "data": list(map(card, offered))}

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        names.parse(service, name)
        return card(name)

    return router
