"""What can go wrong, each with a message fit to show to the person who can fix it."""


class SextusError(Exception):
    """The base of every error that Sextus raises on purpose."""


class LoadError(SextusError):
    """A model or bundle cannot be served."""


class DataError(SextusError):
    """A question file cannot be used."""


class EngineError(SextusError):
    """A valid request failed while it ran."""


class RequestError(SextusError, ValueError):
    """A request is refused. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
