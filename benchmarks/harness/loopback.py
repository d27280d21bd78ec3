"""Our server in a process of its own on loopback, and clients that cost little beside it."""

import asyncio
import contextlib
import dataclasses
import json
import multiprocessing
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import h11

import pallas_kernels as pk
from infer import Engine

_HOST = "127.0.0.1"
_SECONDS = 300  # No request may take longer.

type Setup = Callable[[], tuple[Engine, Any]]


@contextlib.contextmanager
def server(setup: Setup, implementation: pk.Implementation) -> Iterator[tuple[int, Any]]:
    """Yields the server's port, and the offline results that `setup` returns with its engine."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(setup, implementation, theirs))
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.terminate()
        process.join(30)
        process.kill()


def _serve(setup: Setup, implementation: pk.Implementation, pipe: Connection) -> None:
    from infer.server import process
    from infer.server.catalog import Catalog
    from infer.server.served import Served

    with pk.use_implementation(implementation):
        listener = process.listen(_HOST, 0)
        engine, offline = setup()
        news = listener.getsockname()[1], offline
        catalog = Catalog(Served("random", engine, {}))
        process.serve(listener, lambda: catalog, on_ready=lambda: pipe.send(news))


@dataclasses.dataclass
class Exchange(asyncio.Protocol):
    """One request. What arrives is only stamped with its time, and is parsed afterwards."""

    start: float
    ended: asyncio.Event
    packets: list[tuple[float, bytes]]

    def data_received(self, data: bytes) -> None:
        self.packets.append((time.perf_counter(), data))

    def connection_lost(self, error: Exception | None) -> None:
        self.ended.set()

    @property
    def status(self) -> int:
        return int(self.packets[0][1].split()[1])

    def body(self) -> Iterator[tuple[float, bytes]]:
        parser = h11.Connection(h11.CLIENT)
        parser.send(h11.Request(method="GET", target="/", headers=[("host", _HOST)]))
        for arrival, packet in self.packets:
            parser.receive_data(packet)
            while (event := parser.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
                if isinstance(event, h11.Data):
                    yield arrival, bytes(event.data)

    def events(self) -> Iterator[tuple[float, Any]]:
        rest = b""
        for arrival, data in self.body():
            *events, rest = (rest + data).split(b"\n\n")
            texts = (event.partition(b"data: ")[2] for event in events)
            yield from ((arrival, json.loads(text)) for text in texts if text != b"[DONE]")


async def send(port: int, path: str, body: bytes = b"", leaves: bool = False) -> Exchange:
    """Sends one request. A client that `leaves` does so after its first token."""
    exchange = Exchange(time.perf_counter(), asyncio.Event(), [])
    head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nhost: {_HOST}\r\nconnection: close\r\n"
    async with asyncio.timeout(_SECONDS):
        connection, _ = await asyncio.get_running_loop().create_connection(
            lambda: exchange, _HOST, port
        )
        connection.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
        while leaves and not any(b"data: " in packet for _, packet in exchange.packets):
            await asyncio.sleep(0.001)
        if leaves:
            connection.abort()
        await exchange.ended.wait()
    return exchange
