"""Ends the connections that would hold memory or a socket without ever making progress."""

import asyncio
import socket
import sys

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

IDLE_SECONDS = 120  # longer than proxies keep a connection, so that none sends into a closing one
_HEAD_BYTES = 128 << 10
_UNREAD_SECONDS = 60


class Connection(HttpToolsProtocol):
    """uvicorn's protocol, which by itself bounds neither the size nor the time of headers."""

    _deadline: asyncio.TimerHandle
    _head: int | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        if self._head is not None and not self.transport.is_closing():
            self._head += len(data)
            if self._head > _HEAD_BYTES:
                self.send_400_response(f"The headers are larger than {_HEAD_BYTES >> 10} KiB.")

    def on_message_begin(self) -> None:
        self._head = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head = None
        self._deadline.cancel()
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline and not self.transport.is_closing():
            self._await_head()
        super().on_response_complete()

    def _await_head(self) -> None:
        self._deadline = self.loop.call_later(IDLE_SECONDS, self.transport.close)


def drop_stalled_readers(listener: socket.socket) -> None:
    """Closing a connection waits for its unread bytes, and so would a drain."""
    if sys.platform == "linux":
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_SECONDS * 1000)
