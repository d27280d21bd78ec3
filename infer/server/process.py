"""The server's life: its socket, its two threads, signals and the way out."""

import asyncio
import gc
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from infer.server.access import Access
from infer.server.app import make_app
from infer.server.catalog import Catalog
from infer.server.service import Service

_SEND_BUFFER = 2**17  # The system's own megabytes would hide a client that has stopped reading.
_SWITCH_SECONDS = 0.0005  # The engine's thread may wait this long for the GIL, many times a step.
_FAREWELL_SECONDS = 5  # The time that error replies get, once the engine has failed.


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=2048)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(
    listener: socket.socket,
    load: Callable[[], Catalog],
    *,
    access: Access = Access(),  # noqa: B008
    max_queue: int = 4096,
    client_timeout: float = 30,
    on_ready: Callable[[], None] = lambda: None,
) -> None:
    """Returns after SIGTERM or Ctrl-C, once the accepted requests have finished.

    `load` gives the models, while `/health` already answers. The engine runs on this thread, which
    must be the main one, so JAX's per-thread settings apply.
    """
    service = Service(max_queue)
    config = uvicorn.Config(
        make_app(service, access, client_timeout),
        http=_impatient(client_timeout),
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_level="warning",
        timeout_keep_alive=75,  # Longer than clients keep a connection, so they close it first.
    )
    server = uvicorn.Server(config)
    is_ready = False

    def run_http() -> None:
        try:
            server.run([listener])
        finally:
            service.close()

    def on_signal(number: int, _: Any) -> None:
        if server.should_exit or not is_ready:
            sys.exit(128 + number if is_ready else 0)
        server.should_exit = True

    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, on_signal)
    http = threading.Thread(target=run_http, name="http", daemon=True)
    http.start()
    try:
        catalog = load()
        if catalog.generator:
            catalog.generator.engine.warm_up(True, catalog.generator.warms_pictures)
        gc.freeze()  # A full collection of JAX's objects would stop every stream for a while.
        sys.setswitchinterval(_SWITCH_SECONDS)
        is_ready = True
        service.drive(catalog, on_ready)
    finally:
        server.should_exit = True
        http.join(_FAREWELL_SECONDS)


def _impatient(seconds: float) -> type[H11Protocol]:
    class Protocol(H11Protocol):
        """Drops a client that takes so many seconds to send its headers, or to read any bytes."""

        _timer: asyncio.TimerHandle
        _awaiting_headers: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:  # type: ignore[override]
            super().connection_made(transport)
            transport.set_write_buffer_limits(0)
            self._time_headers()

        def handle_events(self) -> None:
            answered = self.cycle
            super().handle_events()
            if self.cycle is not answered:
                self._stop_timing_headers()

        def data_received(self, data: bytes) -> None:
            if self.cycle is None or self.cycle.response_complete:
                self._time_headers()
            super().data_received(data)

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_timing_headers()
            super().connection_lost(exc)

        def _time_headers(self) -> None:
            if self._awaiting_headers is None:
                self._awaiting_headers = self.loop.call_later(seconds, self.transport.abort)

        def _stop_timing_headers(self) -> None:
            if self._awaiting_headers:
                self._awaiting_headers.cancel()
                self._awaiting_headers = None

        def pause_writing(self) -> None:
            super().pause_writing()
            self._check(sys.maxsize)

        def resume_writing(self) -> None:
            super().resume_writing()
            self._timer.cancel()

        def _check(self, before: int) -> None:
            if 0 < (waiting := self.transport.get_write_buffer_size()) < before:
                self._timer = self.loop.call_later(seconds, self._check, waiting)
            else:
                self.transport.abort()

    return Protocol
