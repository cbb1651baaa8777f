"""Exchanges commands and replies with one worker process, and trusts nothing that it reads."""

from __future__ import annotations

import array
import asyncio
import fcntl
import os
import pickle
import select
import socket
import struct
import termios
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import orjson

from forkgym.runtimes.forkserver.worker.backend_messages import BINARY
from forkgym.runtimes.protocol import EnvironmentFailure, InstanceLost

CREDENTIALS = struct.Struct("iII")
BACKLOG_BYTES = 4096  # With less unread, a worker that sends an honest reply is never blocked.


class WorkerLost(InstanceLost):
    """The worker process died, or sent something that no honest worker process sends."""


def is_ready(descriptor: int, event: int) -> bool:
    events = select.poll()
    events.register(descriptor, event)
    return bool(events.poll(0))


class WorkerSocket:
    """Holds the service's end of the socket. The worker process gets the other end, `theirs`."""

    def __init__(self) -> None:
        self._socket, self.theirs = socket.socketpair()
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.setblocking(False)
        self._input = select.poll()
        self._input.register(self._socket, select.POLLIN)
        self._sending = self._relaying = self._watching = False
        self._loop = asyncio.get_running_loop()
        self._ready: asyncio.Future[None] | None = None

    @property
    def alive(self) -> bool:
        """Return whether the worker lives. It is silent between commands, so input means no."""
        return self._socket.fileno() >= 0 and not self._input.poll(0)

    @property
    def holds_up_worker(self) -> bool:
        """Return whether the worker may be waiting for us to send a command or read a reply."""
        if self._socket.fileno() < 0:
            return False
        if self._sending:
            return is_ready(self._socket.fileno(), select.POLLOUT)
        unread = array.array("i", [0])
        fcntl.ioctl(self._socket, termios.FIONREAD, unread)
        return unread[0] >= (1 if self._relaying else BACKLOG_BYTES)

    async def greeting(self) -> tuple[int, int | None]:
        """Return the worker's pid, as the kernel attests it, and any seccomp listener it sent."""
        await self._readable()
        room = socket.CMSG_SPACE(CREDENTIALS.size) + socket.CMSG_SPACE(4)
        try:
            data, extras, _, _ = self._socket.recvmsg(1, room, socket.MSG_CMSG_CLOEXEC)
        except OSError:
            data, extras = b"", []
        found = {kind: payload for _, kind, payload in extras}
        listener, *surplus = array.array("i", found.get(socket.SCM_RIGHTS, b"")) or [None]
        for descriptor in filter(None, surplus):
            os.close(descriptor)
        if not data:
            raise WorkerLost("The process ended before it was ready.")
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 0)
        return CREDENTIALS.unpack(found[socket.SCM_CREDENTIALS])[0], listener

    async def request(
        self,
        name: str,
        arguments: tuple[Any, ...],
        max_bytes: int,
        fds: Sequence[int] = (),
        files: Sequence[int] = (),
        *,
        serve: Callable[[bytes], Awaitable[bytes]] | None = None,
        trusted: bool = False,
    ) -> Any:
        """Send a command, and return the value of its reply.

        `fds` travel with the command. `files` follow it, for the command itself to receive.
        `serve` answers the binary frames that come before the reply. Only a `trusted` worker's
        reply may itself be binary.
        """
        command = pickle.dumps((name, arguments), protocol=5)
        self._relaying = serve is not None
        try:
            await self._send(command, fds)
            if files:
                socket.send_fds(self._socket, [b"!"], files)
            body = await self._receive(max_bytes)
            while serve and body.startswith(BINARY):
                await self._send(await serve(bytes(body[1:])))
                body = await self._receive(max_bytes)
            if trusted and body.startswith(BINARY):
                return body[1:]
            reply = orjson.loads(body)
        except (OSError, orjson.JSONDecodeError):
            raise WorkerLost("The process ended unexpectedly.") from None
        if not isinstance(reply, dict) or not isinstance(reply.get("error", ""), str):
            raise WorkerLost("The process sent a malformed reply.")
        if "error" in reply:
            raise EnvironmentFailure.reported(reply)
        return reply.get("value")

    def close(self) -> None:
        self._stop_watching()
        self.theirs.close()
        self._socket.close()

    async def _send(self, body: bytes, fds: Sequence[int] = ()) -> None:
        frame = len(body).to_bytes(4) + body
        sent = socket.send_fds(self._socket, [frame], fds) if fds else self._socket.send(frame)
        if sent < len(frame):
            self._sending = True
            await asyncio.get_running_loop().sock_sendall(self._socket, frame[sent:])
            self._sending = False

    async def _receive(self, max_bytes: int) -> bytearray:
        data = bytearray()
        while len(data) < 4 or len(data) - 4 < int.from_bytes(data[:4]):
            await self._readable()
            try:
                chunk = self._socket.recv(1 << 16)
            except BlockingIOError:  # The loop reported input that we had just read.
                continue
            if not chunk:
                raise ConnectionResetError
            data += chunk
            if len(data) >= 4 and int.from_bytes(data[:4]) > max_bytes:
                raise WorkerLost(f"The process sent more than {max_bytes >> 20} MB.")
        return data[4:]

    async def _readable(self) -> None:
        """Wait for input. The loop goes on watching, which is cheaper than starting again."""
        if not self._watching:
            self._loop.add_reader(self._socket.fileno(), self._on_input)
            self._watching = True
        self._ready = self._loop.create_future()
        await self._ready

    def _on_input(self) -> None:
        ready, self._ready = self._ready, None
        if ready and not ready.done():
            ready.set_result(None)
        else:  # Nobody reads this input, and the loop would report it again and again.
            self._stop_watching()

    def _stop_watching(self) -> None:
        if self._watching:
            self._watching = False
            self._loop.remove_reader(self._socket.fileno())
