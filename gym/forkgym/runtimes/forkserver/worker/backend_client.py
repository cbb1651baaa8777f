"""Implements `Environment.call_backend` in a sandbox. Nothing here is trusted."""

from __future__ import annotations

import socket
from _signal import SIG_BLOCK, SIG_SETMASK, pthread_sigmask  # type: ignore[import-not-found]
from collections.abc import Callable
from os import _exit  # This name is bound now, because the policy's code may patch `os`.
from signal import SIGALRM, SIGPROF, SIGVTALRM
from threading import Lock, get_ident
from typing import Any

from forkgym.errors import GymError
from forkgym.runtimes.forkserver.worker import backend_messages
from forkgym.runtimes.forkserver.worker.backend_messages import BINARY, MAX_REQUEST
from forkgym.runtimes.forkserver.worker.run_sync import run_sync

ALARMS = (int(SIGALRM), int(SIGPROF), int(SIGVTALRM))


class BackendClient:
    """Sends calls, one at a time, over the socket on which the process gets its commands.

    Between commands the main thread holds both locks, so a call from a thread that outlives its
    step waits for the next step. A caller holds `_turnstile` only for a moment, so that threads
    that keep calling cannot keep a step from ending.
    """

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._main_thread = get_ident()
        self._turnstile, self._line = Lock(), Lock()
        self._close()

    def run_connected(self, command: Callable[..., Any], *arguments: Any) -> Any:
        """Run a method of the environment, and allow calls until it has finished."""
        self._connected = True
        self._line.release()
        self._turnstile.release()
        try:
            return run_sync(command(*arguments))
        finally:
            self._close()

    def call(self, function: str, /, *positional: Any, **named: Any) -> Any:
        if not self._connected and get_ident() == self._main_thread:
            raise GymError("call_backend works only during reset() and step().")
        # The service refuses a request that is too long, and needs no more than this to tell.
        request = backend_messages.encode_request(function, positional, named)[: MAX_REQUEST + 1]
        with self._turnstile:
            pass
        # An alarm's handler may raise, which would leave the reply unread.
        mask = pthread_sigmask(SIG_BLOCK, ALARMS)
        try:
            with self._line:
                reply = self._exchange(BINARY + request)
        finally:
            pthread_sigmask(SIG_SETMASK, mask)
        return backend_messages.decode_reply(reply)

    def _exchange(self, body: bytes) -> bytes:
        frame = len(body).to_bytes(4) + body
        try:
            self._channel.sendall(frame)
            missing, parts = int.from_bytes(self._channel.recv(4, socket.MSG_WAITALL)), []
            while missing and (part := self._channel.recv(missing, socket.MSG_WAITALL)):
                parts.append(part)
                missing -= len(part)
        except BaseException:  # The socket is out of step, so only a restored process can go on.
            _exit(0)
        if missing or not parts:  # The service is gone.
            _exit(0)
        return b"".join(parts)

    def _close(self) -> None:
        self._turnstile.acquire()
        self._line.acquire()
        self._connected = False
