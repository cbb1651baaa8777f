"""Opens a service's HTTP port, serves on it, and shuts it down cleanly."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import ipaddress
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn
from starlette.types import ASGIApp

from forkgym.errors import GymError
from forkgym_servers.api.app import create_app
from forkgym_servers.api.request_limits import MAX_MESSAGE_BYTES
from forkgym_servers.service import Service
from forkgym_servers.settings import HttpSettings, Settings
from forkgym_servers.single_write_replies import SingleWriteProtocol

# This is longer than clients keep an idle connection, so they never reuse one that is closing.
KEEP_ALIVE_SECONDS = 75
PROBE_SECONDS = 60  # Gateways and load balancers forget a connection after minutes of silence.


class _Server(uvicorn.Server):
    """This uvicorn server leaves the signals to the command that runs it."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stopping = asyncio.Event()

    async def main_loop(self) -> None:
        """Renew the `Date` header each second. uvicorn's own loop wakes ten times as often."""
        while not self.stopping.is_set():
            await self.on_tick(0)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self.stopping.wait()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The command has more to stop than the port.


def listen(settings: HttpSettings) -> socket.socket:
    """Open the port. Refuse an address beyond loopback without a key, unless that is allowed."""
    where = f"{settings.host}:{settings.port}"
    try:
        family, *_, address = socket.getaddrinfo(settings.host, settings.port)[0]
        exposed = not ipaddress.ip_address(address[0]).is_loopback
        if exposed and not settings.api_key and not settings.allow_no_key:
            raise GymError(
                f"Anyone who reaches {where} could run code here, or read your runs. Set "
                "GYM_API_KEY, or pass --allow-no-key if the network is yours alone."
            )
        port = socket.create_server(address, family=family, backlog=4096)
        port.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # Its connections inherit these.
        port.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, PROBE_SECONDS)
        # uvloop sets this itself. On asyncio's own loop a reply's body would wait 40 ms.
        port.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return port
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise GymError(
                f"Port {settings.port} is in use. Stop what listens on {where}, or pass another "
                "--port."
            ) from None
        raise GymError(f"Cannot listen on {where}: {error.strerror}. Check --host.") from None


@contextlib.asynccontextmanager
async def serving(service: Service) -> AsyncIterator[str]:
    """Run `service` on its port for the length of the block, and yield its URL."""
    with listen(service.settings.http) as port:
        app = create_app(service)
        async with service.running(), serving_app(app, port, service.settings) as url:
            try:
                yield url
            finally:
                await service.runs.stop()  # Runs stop first, so that open streams can say why.


@contextlib.asynccontextmanager
async def serving_app(app: ASGIApp, port: socket.socket, settings: Settings) -> AsyncIterator[str]:
    """Serve `app` on an open port for the length of the block, and yield its URL."""
    host, number, *_ = port.getsockname()
    config = uvicorn.Config(
        app,
        http=SingleWriteProtocol,
        ws="websockets-sansio",
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,  # Compression costs more CPU than a small step.
        # A trainer that generates on its event loop answers no ping meanwhile.
        ws_ping_timeout=max(settings.runtime.idle_timeout, settings.sampling.rollout.step_timeout),
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=4096,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=1,
    )
    server = _Server(config)
    task = asyncio.create_task(server.serve([port]))
    try:
        yield f"http://[{host}]:{number}" if ":" in host else f"http://{host}:{number}"
    finally:
        server.stopping.set()
        await task
