"""Model names, which select options and a bundle for clients that can send nothing else."""

from typing import TYPE_CHECKING, Any, NamedTuple

from server.errors import HttpError
from server.lock import refusal
from server.needs import can_steer, lacking_part
from server.service import Service
from steering.request import Defaults

if TYPE_CHECKING:
    from steering.bundle import Bundle

_VARIANTS: dict[str, dict[str, Any]] = {
    "": {},
    ":steered": {"steer": True},
    ":checked": {"steer": True, "on_unsure": "flag"},
}


class Name(NamedTuple):
    """What follows the served model's own name: a variant, and then `@` and a bundle."""

    variant: str
    bundle: str | None = None

    def spelt(self, service: Service) -> str:
        return service.name + self.variant + ("" if self.bundle is None else f"@{self.bundle}")


def parse(service: Service, text: str) -> Name:
    bundles = service.ready_model().served.bundles
    variant, at, bundle = text.removeprefix(service.name).partition("@")
    if not text.startswith(service.name) or variant not in _VARIANTS:
        known = f"This server has {service.name!r}, and `/v1/models` lists its other names."
    elif at and bundle not in bundles:
        known = f"After `@` comes a loaded bundle. Loaded: {', '.join(bundles) or 'none'}."
    else:
        return Name(variant, bundle or None)
    message = f"There is no model {text[:200]!r} here. {known}"
    raise HttpError(404, message, "model_not_found", "model")


def selected(service: Service, text: str, asked: str | None) -> tuple[Defaults, str | None]:
    """The defaults and the bundle of a request for the model `text`, whose `bundle` is `asked`."""
    name = parse(service, text)
    bundle = name.bundle if asked is None else asked
    defaults = _defaults(service, name._replace(bundle=bundle))
    if option := _locked_option(service, name, defaults):
        raise refusal(f"This model name sets `{option}`, which is locked", "model")
    return defaults, bundle


def offered(service: Service, bundle: str | None) -> list[str]:
    """The names that `bundle` can serve and the lock allows. None is the first, left unnamed."""
    served, names = service.ready_model().served, []
    for name in (Name(variant, bundle) for variant in _VARIANTS):
        defaults = _defaults(service, name)
        idle = not (defaults.steer or defaults.judges or served.answer_with == "skeptic")
        if not (
            (bundle and idle)
            or lacking_part(served, _bundle(service, name), defaults)
            or _locked_option(service, name, defaults)
        ):
            names.append(name.spelt(service))
    return names


def _bundle(service: Service, name: Name) -> "Bundle | None":
    bundles = service.ready_model().served.bundles
    return bundles.get(name.bundle or next(iter(bundles), ""))


def _defaults(service: Service, name: Name) -> Defaults:
    """The server's own, under the model's sampling settings and what `name` selects."""
    model, bundle = service.ready_model(), _bundle(service, name)
    options = model.recommended_sampling | _VARIANTS[name.variant]
    if name.variant == ":checked" and bundle and not can_steer(model.served, bundle):
        options["steer"] = False  # or no name would get this bundle's verdict
    return service.defaults.model_copy(update=options)


def _locked_option(service: Service, name: Name, defaults: Defaults) -> str | None:
    if not service.policy.locked:
        return None
    if _bundle(service, name) is not _bundle(service, Name("")):
        return "bundle"
    options = (each for variant in _VARIANTS.values() for each in variant)
    return next((n for n in options if getattr(defaults, n) != getattr(service.defaults, n)), None)
