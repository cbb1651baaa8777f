"""Serves a worker process's service calls. `worker/service_client.py` describes the exchange."""

from __future__ import annotations

import asyncio
import contextlib
import math
import select
import socket
from collections.abc import AsyncIterator

from forkgym.runtimes.forkserver.worker.service_client import (
    CHUNK,
    MAX_CALLS,
    MAX_PENDING,
    MAX_REQUEST,
)
from forkgym.runtimes.forkserver.worker_socket import is_ready
from forkgym.runtimes.service_calls.call_scope_and_replay import CallScope, CommandCalls
from forkgym.runtimes.service_calls.handler import Command
from forkgym.service_calls import encode_error
from forkgym.tools.json_schema import ToolError

TOO_LARGE = encode_error(ToolError(f"The request is larger than {MAX_REQUEST >> 20} MB."))


class _CallSockets:
    def __init__(self, calls: CommandCalls) -> None:
        self._calls, self._loop = calls, asyncio.get_running_loop()
        self._control, self.theirs = socket.socketpair()
        self._control.setblocking(False)
        self._calls_left = math.inf if calls.trusted else MAX_CALLS
        self._serving: dict[socket.socket, asyncio.Task[None]] = {}
        # This maps each socket to the event with which the process would be waiting for us.
        self._awaited = {self._control: select.POLLIN}
        calls.in_transit = lambda: any(is_ready(s.fileno(), e) for s, e in self._awaited.items())
        self._loop.add_reader(self._control.fileno(), self._accept)

    async def close(self) -> None:
        self._close_control()
        self.theirs.close()
        for task in self._serving.values():
            task.cancel()
        await self._calls.close()

    def _close_control(self) -> None:
        if self._awaited.pop(self._control, None):
            self._loop.remove_reader(self._control.fileno())
            self._control.close()

    def _accept(self) -> None:
        """Give the process a socket for one call, or a byte without one if it has too many."""
        try:
            self._calls_left -= 1
            if not self._control.recv(1) or self._calls_left < 0:
                self._close_control()
            elif self._calls.trusted or len(self._serving) < MAX_PENDING:
                self._open_line()
            else:
                self._control.send(b"-")
        except OSError:  # The process is gone, or does not read what it asks for.
            self._close_control()

    def _open_line(self) -> None:
        try:
            line, theirs = socket.socketpair()
        except OSError as error:  # The service has run out of descriptors.
            self._calls.scope.fail(error)
            raise
        line.setblocking(False)
        self._awaited[line] = select.POLLIN
        self._serving[line] = self._loop.create_task(self._serve(line))
        self._serving[line].add_done_callback(lambda _: self._close_line(line))
        with theirs:
            socket.send_fds(self._control, [b"+"], [theirs.fileno()])

    def _close_line(self, line: socket.socket) -> None:
        del self._serving[line], self._awaited[line]
        self._loop.remove_reader(line.fileno())
        self._loop.remove_writer(line.fileno())
        line.close()

    async def _serve(self, line: socket.socket) -> None:
        with contextlib.suppress(OSError):
            size = int.from_bytes(await self._read(line, 4))
            if self._calls.trusted or size <= MAX_REQUEST:
                request = await self._read(line, size)
                # Only a process that has given up on the call makes its socket readable again.
                self._loop.add_reader(line.fileno(), self._serving[line].cancel)
                reply = await self._calls.answer(request)
                self._loop.remove_reader(line.fileno())
            else:
                while size:
                    size -= len(await self._read(line, min(size, CHUNK)))
                reply = TOO_LARGE
            self._awaited[line] = select.POLLOUT
            await self._loop.sock_sendall(line, len(reply).to_bytes(4) + reply)

    async def _read(self, line: socket.socket, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            await asyncio.sleep(0)  # A process that keeps the socket full must not hold the loop.
            if not (chunk := await self._loop.sock_recv(line, min(size - len(data), CHUNK))):
                raise ConnectionResetError
            data += chunk
        return bytes(data)


@contextlib.asynccontextmanager
async def serving_calls(
    scope: CallScope | None, command: Command, *, trusted: bool
) -> AsyncIterator[list[int]]:
    """Answer a process's calls in the block. Send the yielded descriptors with `command`."""
    if not scope:
        yield []
        return
    sockets = _CallSockets(CommandCalls(scope, command, trusted))
    try:
        yield [sockets.theirs.fileno()]
    finally:
        await sockets.close()
