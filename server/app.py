"""The HTTP application: its endpoints, probes and metrics."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from server import bundles, errors, generate, openai, playground, reference
from server.access import Access, Gate
from server.body import Body
from server.journal import Journal
from server.service import Service

_OPEN = Gate()


def create_app(service: Service, gate: Gate = _OPEN) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with service.running():
            yield

    app = FastAPI(
        title="Sextus", version=version("sextus"), docs_url=None, redoc_url=None, lifespan=lifespan
    )
    # Plain ASGI, so that endpoints still see a hang-up. The last sees a request first.
    app.add_middleware(Body)
    app.add_middleware(Access, gate=gate)
    app.add_middleware(Journal, metrics=service.metrics)
    errors.install(app)
    for module in (generate, openai, bundles):
        app.include_router(module.routes(service))
    app.include_router(playground.routes())
    app.include_router(reference.routes())

    @app.get("/health")
    @app.get("/readyz")
    async def ready() -> dict[str, str]:
        """200 once requests can be served."""
        service.ready_model()
        return {"status": "ok"}

    @app.get("/livez")
    async def alive() -> dict[str, str]:
        """Fails only when the engine is dead or stalled."""
        service.require_alive()
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
