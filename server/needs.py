"""What a bundle must hold to serve a set of defaults."""

from typing import TYPE_CHECKING

from steering.request import Defaults

if TYPE_CHECKING:
    from steering.bundle import Bundle
    from steering.job import Served


def can_steer(served: "Served", bundle: "Bundle") -> bool:
    """A flow was not fitted on a whole-model skeptic, so it cannot steer one that answers."""
    whole = served.answer_with == "skeptic" and bundle.skeptic and bundle.skeptic.folder
    return bool(bundle.flow) and not whole


def lacking_part(served: "Served", bundle: "Bundle | None", defaults: Defaults) -> str | None:
    if served.answer_with == "skeptic" and not (bundle and bundle.skeptic):
        return "skeptic"
    if defaults.steer and not (bundle and can_steer(served, bundle)):
        return "flow for the model that answers"
    if defaults.judges and not (bundle and bundle.judge and served.chat.has_template):
        return "head or skeptic"
    return None
