"""Holds every request to the steering and confidence options that the operator chose."""

from steering.errors import RequestError
from steering.request import Claim, Defaults, Generation


def require_unchanged(request: Generation | Claim, locked: Defaults, bundle: str | None) -> None:
    """Restating an option is allowed."""
    allowed: dict[str, set[object]] = {
        "steer": {locked.steer},
        "strength": {1} if locked.steer else set(),
        # Judging is what a claim is sent for.
        "confidence": {locked.judges, True} if isinstance(request, Claim) else {locked.judges},
        "threshold": set(),
        "on_unsure": {locked.on_unsure},
        "bundle": {bundle},
    }
    for field, values in allowed.items():
        if (value := getattr(request, field, None)) is not None and value not in values:
            raise refusal(f"`{field}` is locked", field)


def refusal(subject: str, field: str) -> RequestError:
    return RequestError(f"{subject} by the server's operator.", field, "option_locked")
