"""Carries a worker process's service calls. Nothing here is trusted.

A command that may call the service comes with a control socket. For each call, the process sends
one byte on it, and gets back a new socket that carries the request and its reply. So calls overlap
without a thread to sort their replies, and closing a call's socket cancels that call.
"""

from __future__ import annotations

import asyncio
import socket
from os import set_inheritable  # This name is bound now, because the policy's code may patch `os`.
from threading import Lock

from forkgym.service_calls import ENDED
from forkgym.tools.json_schema import ToolError

# These limits apply where the policy's code may be the caller.
MAX_PENDING, MAX_CALLS, MAX_REQUEST = 64, 1000, 4 << 20
CHUNK = 1 << 16


class ServiceClient:
    """Implements `Connection` for one command."""

    def __init__(self, descriptor: int) -> None:
        self._control, self._lock = _blocking_socket(descriptor), Lock()

    def exchange(self, request: bytes) -> bytes:
        with self._new_socket() as line:
            reply = bytearray()
            try:
                line.sendall(len(request).to_bytes(4) + request)
                while not _is_whole(reply) and (chunk := line.recv(CHUNK)):
                    reply += chunk
            except ConnectionError:
                pass
            return _body(reply)

    async def exchange_async(self, request: bytes) -> bytes:
        with self._new_socket() as line:
            line.setblocking(False)
            loop, reply = asyncio.get_running_loop(), bytearray()
            try:
                await loop.sock_sendall(line, len(request).to_bytes(4) + request)
                while not _is_whole(reply) and (chunk := await loop.sock_recv(line, CHUNK)):
                    reply += chunk
            except ConnectionError:
                pass
            return _body(reply)

    def close(self) -> None:
        self._control.close()

    def _new_socket(self) -> socket.socket:
        try:
            with self._lock:
                self._control.sendall(b"?")
                descriptors = socket.recv_fds(self._control, 1, 1)[1]
        except ConnectionError:
            descriptors = []
        if not descriptors:
            raise ToolError(
                f"A step may make {MAX_CALLS} calls to the service, and {MAX_PENDING} at once."
            )
        return _blocking_socket(descriptors[0])


def _blocking_socket(descriptor: int) -> socket.socket:
    set_inheritable(descriptor, False)
    opened = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptor)
    opened.settimeout(None)  # The environment may have set a default timeout.
    return opened


def _is_whole(frame: bytearray) -> bool:
    return len(frame) >= 4 and len(frame) - 4 >= int.from_bytes(frame[:4])


def _body(frame: bytearray) -> bytes:
    return bytes(frame[4:]) if _is_whole(frame) else ENDED
