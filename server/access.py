"""Who may send a request, and how large it may be."""

import asyncio
import hashlib
import hmac
from collections.abc import Sequence
from ipaddress import ip_address

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.errors import HttpError

MAX_BODY_BYTES = 4 << 20
_BODY_SECONDS = 60
_OPEN_PATHS = frozenset({"/health", "/readyz", "/livez", "/metrics"})


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Access:
    """Checks the key, then reads the body. Plain ASGI, so that endpoints still see a hang-up."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [hashlib.sha256(key.encode()).hexdigest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _OPEN_PATHS:
            return await self._app(scope, receive, send)
        try:
            scope.setdefault("state", {})["caller"] = self._caller(Headers(scope=scope))
            body = await _body(Request(scope, receive))
        except HttpError as error:
            return await error.response()(scope, receive, send)
        except ClientDisconnect:
            return None
        # Every body is JSON, though `curl -d` calls it a form.
        MutableHeaders(scope=scope)["content-type"] = "application/json"
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)

    def _caller(self, headers: Headers) -> str:
        """An opaque name for the request's key, which keeps callers' cached prompts apart."""
        if not self._digests:
            origin = headers.get("origin")
            if origin and origin.partition("://")[2] != headers.get("host"):
                raise HttpError(403, "Without --api-key, pages of other origins are refused.")
            return ""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1")).hexdigest()
        matches = [hmac.compare_digest(digest, known) for known in self._digests]
        if scheme.lower() != "bearer" or not any(matches):
            raise HttpError(
                401, "Send a valid key as `Authorization: Bearer KEY`.", "invalid_api_key"
            )
        return digest


async def _body(request: Request) -> bytes:
    too_large = HttpError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise HttpError(408, f"The body took over {_BODY_SECONDS} seconds to arrive.") from None
    return bytes(body)
