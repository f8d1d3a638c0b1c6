"""`/v1/bundles`."""

from typing import TYPE_CHECKING, Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from server import names
from server.service import Service

if TYPE_CHECKING:
    from steering.bundle import Bundle
    from steering.job import Served


class Judge(BaseModel):
    """What gives the bundle's verdict on the answers that this server writes."""

    method: Literal["head", "skeptic"]
    threshold: float
    calibrated: bool = Field(description="If false, the probability is raw.")


class Card(BaseModel):
    id: str
    object: Literal["bundle"] = "bundle"
    default: bool = Field(description="Whether it serves the requests that name none.")
    model: str = Field(description="What it was made for.")
    digest: str = Field(description="Changes with its contents.")
    models: list[str] = Field(description="The model names that select it.")
    confidence: Judge | None
    flow: dict[str, Any] | None
    head: dict[str, Any] | None
    skeptic: dict[str, Any] | None
    data: dict[str, int] = Field(description="The rows of each file that it was fitted on.")
    validation: dict[str, Any] = Field(description="A figure is [value, low, high].")


class Cards(BaseModel):
    object: Literal["list"] = "list"
    data: list[Card]


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/v1/bundles")
    async def bundles() -> Cards:
        """The loaded bundles, with their settings and validation figures."""
        loaded = service.ready_model().served.bundles.values()
        return Cards(data=[_card(service, each, not n) for n, each in enumerate(loaded)])

    return router


def _card(service: Service, bundle: "Bundle", default: bool) -> Card:
    flow, head, skeptic = (
        part.settings.model_dump() if part else None
        for part in (bundle.flow, bundle.head, bundle.skeptic)
    )
    if skeptic and bundle.skeptic:
        kind = "model" if bundle.skeptic.folder else "adapter"
        skeptic |= {"kind": kind, "bytes": bundle.skeptic.bytes}
    return Card(
        id=bundle.name,
        default=default,
        model=bundle.model.name,
        digest=bundle.digest,
        models=names.offered(service, bundle.name),
        confidence=_judge(service.ready_model().served, bundle),
        flow=flow,
        head=head,
        skeptic=skeptic,
        data=bundle.data,
        validation=bundle.validation,
    )


def _judge(served: "Served", bundle: "Bundle") -> Judge | None:
    from steering.skeptic.trained import Calibration

    if bundle.skeptic:
        fitted = bundle.skeptic.settings.calibration(served.answer_with)
        threshold = (fitted or Calibration()).threshold
        return Judge(method="skeptic", threshold=threshold, calibrated=fitted is not None)
    if bundle.head:
        return Judge(method="head", threshold=bundle.head.settings.threshold, calibrated=True)
    return None
