"""Runs the server: binds its port, loads the model behind the probes, and drains on a signal."""

import os
import socket
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn

from server import connection
from server.access import Gate
from server.allocator import settle
from server.app import create_app
from server.banner import banner
from server.service import Service
from steering.errors import LoadError, RequestError
from steering.request import Generation

if TYPE_CHECKING:
    from steering.model import Model

_OPEN_FILES = 10_240  # the most that every system grants


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service, gate: Gate) -> None:
        config = uvicorn.Config(
            create_app(service, gate),
            http=connection.Connection,
            ws="none",
            lifespan="on",
            timeout_keep_alive=connection.IDLE_SECONDS,
            access_log=False,  # a query string can hold a prompt
            log_config=None,
        )
        super().__init__(config)
        self._service = service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own handler raises the signal again after the drain, so it never exits with 0.
        self.force_exit = self.should_exit
        self.should_exit = self._service.draining = True


def serve(service: Service, load: Callable[[], "Model"], host: str, port: int, gate: Gate) -> None:
    _allow_connections()
    listener, server = listen(host, port), HttpServer(service, gate)
    failures: list[Exception] = []

    def start() -> None:
        try:
            model = load()
            _warm_up(service, model)
        except Exception as error:
            failures.append(error)
            server.should_exit = True
            return
        settle()
        service.start(model)
        print(banner(service.name, model.served, listener, bool(gate.keys)), flush=True)

    loader = threading.Thread(target=start, daemon=True)
    loader.start()
    server.run([listener])
    if failures:
        raise failures[0]
    if loader.is_alive():
        os._exit(0)  # a load cannot be interrupted, and nothing was served


def _allow_connections() -> None:
    """A shell's usual 1,024 open files are fewer than the queue's connections."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        advice = "choose another with --port or --host"
        raise LoadError(f"Cannot listen on {host}, port {port} ({reason}): {advice}.") from None
    connection.drop_stalled_readers(listener)
    return listener


def _warm_up(service: Service, model: "Model") -> None:
    """Answer once, which also shows whether the server's own defaults can be served."""
    request = Generation(prompt="Hi", raw=not model.served.chat.has_template, max_tokens=2)
    try:
        model.start(request, service.defaults).result()
    except RequestError as error:
        raise LoadError(str(error)) from None
