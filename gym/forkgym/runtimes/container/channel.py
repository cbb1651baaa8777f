"""Carries requests to a process of the launcher, and turns its refusals into errors."""

from __future__ import annotations

import asyncio
import marshal
import select
import socket

from forkgym.runtimes.container.host_requirements import unsupported_host
from forkgym.runtimes.container.launcher.messages import HEADER_BYTES, Message, encode
from forkgym.runtimes.protocol import InstanceLost

DEADLINE_SECONDS = 3600


class ContainerFailure(InstanceLost):
    """A container failed for a reason that is not the policy's doing."""


class Channel:
    """A channel belongs to no event loop, and stays in step when a caller is cancelled."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.setblocking(False)
        self._unsent, self._received = bytearray(), bytearray()
        self._unanswered = 0

    def post(self, message: Message, *, is_answered: bool = True) -> None:
        """Send a request. `reply` sends whatever does not fit into the socket now."""
        self._unsent += encode(message)
        self._unanswered += is_answered
        self._flush()

    async def ask(self, message: Message | None = None) -> Message:
        """Return the reply to `message`, or to a request that was sent in another way."""
        if message is None:
            self._unanswered += 1
        else:
            self.post(message)
        return await self.timely_reply()

    async def timely_reply(self) -> Message:
        try:
            async with asyncio.timeout(DEADLINE_SECONDS):
                return await self.reply()
        except TimeoutError:
            raise ContainerFailure(f"A container was silent for {DEADLINE_SECONDS} s.") from None

    def has_news(self) -> bool:
        """Return whether the other side is waiting for the service to read."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(0))

    @property
    def is_settled(self) -> bool:
        return not self._unanswered

    async def settle(self) -> None:
        """Wait for the replies that cancelled callers have left, and drop them."""
        if self._unanswered:
            await self.timely_reply()

    async def reply(self) -> Message:
        """Return the reply to the last request, which may describe an error."""
        while True:
            size = HEADER_BYTES + int.from_bytes(self._received[:HEADER_BYTES])
            if len(self._received) < size:
                await self._receive()
                continue
            message: Message = marshal.loads(self._received[HEADER_BYTES:size])
            del self._received[:size]
            self._unanswered -= 1
            if message.get("ended"):
                check(message)
            if self._unanswered <= 0:
                return message

    def close(self) -> None:
        self._socket.close()

    def _flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # The reply will say why the other side has gone.
            self._unsent.clear()

    async def _receive(self) -> None:
        loop, descriptor = asyncio.get_running_loop(), self._socket.fileno()
        ready = asyncio.Event()
        loop.add_reader(descriptor, ready.set)
        if is_sending := bool(self._unsent):
            loop.add_writer(descriptor, ready.set)
        try:
            await ready.wait()
        finally:
            loop.remove_reader(descriptor)
            if is_sending:
                loop.remove_writer(descriptor)
        self._flush()
        try:
            chunk = self._socket.recv(65536)
        except BlockingIOError:
            return
        except ConnectionError:
            chunk = b""
        if not chunk:
            raise ContainerFailure("The container was closed, or killed from outside.")
        self._received += chunk


def check(reply: Message) -> Message:
    """Return `reply`, unless it describes an error."""
    if "refused" in reply:
        raise unsupported_host(reply["refused"])
    if "error" in reply:
        about = f"{reply['path']}: " if reply.get("path") else ""
        raise ContainerFailure(f"The container failed: {about}{reply['error']}")
    return reply
