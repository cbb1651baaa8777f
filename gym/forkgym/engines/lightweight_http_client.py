"""Posts a request over a kept-alive plain HTTP connection, and reads the whole reply.

This carries only the calls that sample a turn, for which aiohttp's requests, cookies and timers
took about a tenth of the CPU of a one-turn rollout (`benchmarks.rollouts turns`). httptools parses
the reply. aiohttp still serves TLS, streams, redirects, compression and every other call.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

import httptools
import yarl

from forkgym.tcp_options import fail_when_silent

# Opening a connection costs a third as much CPU as a short rollout, so one may idle for this many
# seconds. The server may close it sooner, as vLLM by default does after 5 s.
LONGEST_IDLE = 60.0
# A connection that is cut within this many seconds of a request may have been closed for idling.
LONGEST_RACE = 5.0


class ConnectionCut(ConnectionError):
    """The connection was closed before the reply was complete."""

    def __init__(self) -> None:
        super().__init__("the connection was cut")


class RawReply(NamedTuple):
    status: int
    headers: dict[str, str]
    """The names are in lower case."""
    body: bytes


@dataclass(frozen=True)
class Target:
    """Says where a server is, and how to talk to it."""

    url: str
    socket: Path | None
    """If set, this Unix socket is used in place of the URL's host and port."""
    headers: Mapping[str, str]
    connect_timeout: float
    silence_timeout: float
    keepalive: float
    """The server is trusted to keep a connection open for this many seconds after a reply."""

    @property
    def is_plain(self) -> bool:
        """Whether the server needs neither TLS nor a password, and the headers are well formed."""
        try:
            url = yarl.URL(self.url)
            is_http = url.scheme == "http" and url.host_port_subcomponent and not url.query_string
        except ValueError:
            return False
        has_password = "@" in url.raw_authority
        return bool(is_http) and not has_password and "".join(self.headers.values()).isprintable()


class DirectPosts:
    """Holds the connections to one plain server. `on_connect` is called for each new TCP one."""

    def __init__(self, target: Target, on_connect: Callable[[], None]) -> None:
        self._target, self._on_connect = target, on_connect
        self._url = url = yarl.URL(target.url)
        self._root = url.raw_path.rstrip("/")
        headers = {"Host": url.host_port_subcomponent, "Accept-Encoding": "identity"}
        self._headers = "".join(f"{k}: {v}\r\n" for k, v in {**headers, **target.headers}.items())
        self._idle: list[tuple[float, _Exchange]] = []
        self._busy: set[_Exchange] = set()
        self._retired: set[_Exchange] = set()  # These are busy, and will not be used again.

    async def post(self, path: str, body: bytes) -> RawReply:
        """Raise `OSError` if no whole reply comes. Cancelling this closes the connection.

        The server may close an idle connection just as a request is sent on it. The request is then
        sent once more, on a new connection.
        """
        head = f"POST {self._root}{path} HTTP/1.1\r\n{self._headers}Content-Length: {len(body)}"
        request = b"\r\n\r\n".join((head.encode(), body))
        if idle := self._take_idle():
            (since, exchange), sent = idle, time.monotonic()
            try:
                return await self._send(exchange, request)
            except ConnectionCut:
                was_old = sent - since >= self._target.keepalive
                was_prompt = time.monotonic() - sent < LONGEST_RACE
                if not (exchange.was_dropped and was_old and was_prompt):
                    raise
        return await self._send(await self._connect(), request)

    def retire(self) -> None:
        """Use none of the present connections again. Requests that are under way go on."""
        self._retired |= self._busy
        while self._idle:
            self._idle.pop()[1].close()

    def close(self) -> None:
        self.retire()
        for exchange in list(self._busy):
            exchange.close()

    async def _connect(self) -> _Exchange:
        loop, url = asyncio.get_running_loop(), self._url
        async with asyncio.timeout(self._target.connect_timeout):
            if socket := self._target.socket:
                return (await loop.create_unix_connection(_Exchange, str(socket)))[1]
            tcp, exchange = await loop.create_connection(
                _Exchange, str(url.raw_host), url.port or 80
            )
        self._on_connect()
        if exchange.is_open:
            for option in fail_when_silent(self._target.silence_timeout):
                tcp.get_extra_info("socket").setsockopt(*option)
        return exchange

    async def _send(self, exchange: _Exchange, request: bytes) -> RawReply:
        self._busy.add(exchange)
        try:
            reply = await exchange.send(request)
            if exchange in self._retired:
                exchange.close()
        except BaseException:
            exchange.close()
            raise
        finally:
            self._busy.remove(exchange)
            self._retired.discard(exchange)
        if exchange.is_open:
            self._idle.append((time.monotonic(), exchange))
        return reply

    def _take_idle(self) -> tuple[float, _Exchange] | None:
        """Return the most recently used open connection, with the time of its last reply."""
        while self._idle:
            since, exchange = self._idle.pop()
            if exchange.is_open and time.monotonic() - since < LONGEST_IDLE:
                return since, exchange
            exchange.close()
        return None


class _Exchange(asyncio.Protocol):
    """Carries one request at a time over one connection. httptools calls the `on_` methods."""

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._reply: asyncio.Future[RawReply] | None = None
        self.was_dropped = False
        """This is true if the server closed the connection in place of answering a request."""
        self.on_message_begin()

    @property
    def is_open(self) -> bool:
        return not self._transport.is_closing()

    def send(self, request: bytes) -> asyncio.Future[RawReply]:
        if not self.is_open:
            raise ConnectionCut
        self._reply = asyncio.get_running_loop().create_future()
        self._transport.write(request)
        return self._reply

    def close(self) -> None:
        self._fail(ConnectionCut())
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail(ConnectionError("its reply is not HTTP"))
            self.close()

    def connection_lost(self, error: Exception | None) -> None:
        self.was_dropped = bool(self._reply and not self._reply.done() and not self._status)
        has_length = self._headers.keys() & {"content-length", "transfer-encoding"}
        if self._status and not has_length and not error:  # Such a body ends with its connection.
            self.on_message_complete()
        self._fail(ConnectionCut())

    def on_message_begin(self) -> None:
        self._status = 0
        self._headers: dict[str, str] = {}
        self._chunks: list[bytes] = []

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        reply = RawReply(self._status, self._headers, b"".join(self._chunks))
        self.on_message_begin()
        if reply.status < 200:  # The real reply follows an informational one.
            return
        if self._reply and not self._reply.done():
            self._reply.set_result(reply)
            self._reply = None
            if self._parser.should_keep_alive():
                return
        self.close()  # A reply that nobody waits for could be taken for the next call's.

    def _fail(self, error: OSError) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_exception(error)
