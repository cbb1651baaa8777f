"""Frames the messages between the service and the launcher. No container can write to them."""

from __future__ import annotations

import marshal
import os

from .linux import Refused

TYPE_CHECKING = False  # Importing `typing` would enlarge every container.
if TYPE_CHECKING:
    from typing import Any

HEADER_BYTES = 8

Message = dict[str, "Any"]


def encode(message: Message) -> bytes:
    body = marshal.dumps(message)
    return len(body).to_bytes(HEADER_BYTES) + body


def send(channel: int, message: Message) -> None:
    pending = memoryview(encode(message))
    while pending:
        pending = pending[os.write(channel, pending) :]


def receive(channel: int) -> Message:
    """Return the next message, or raise `EOFError` if the service has closed the channel."""
    message: Message = marshal.loads(_read(channel, int.from_bytes(_read(channel, HEADER_BYTES))))
    return message


def error_reply(error: Exception) -> Message:
    if isinstance(error, Refused):
        return {"refused": str(error)}
    if isinstance(error, OSError) and error.errno:
        return {"errno": error.errno, "error": error.strerror, "path": str(error.filename or "")}
    return {"error": str(error) or repr(error)}


def _read(channel: int, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (chunk := os.read(channel, min(size - len(data), 1 << 20))):
            raise EOFError
        data += chunk
    return data
