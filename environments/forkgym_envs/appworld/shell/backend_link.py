"""Sends the shell's API calls out of the sandbox, to the backend that holds the apps."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable
from threading import RLock
from typing import Any

from forkgym import Refused
from forkgym_envs.appworld.api_messages import Reply, Request, pack_call, unpack_reply
from forkgym_envs.appworld.random_module_state import fastest_stream

FORBIDDEN = 403


class BackendLink:
    """Holds the environment's `call_backend`, and whether a reply said that the task is over."""

    def __init__(self, call_backend: Callable[..., Any]) -> None:
        self._call_backend, self._random = call_backend, fastest_stream()
        self.task_completed = False
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)  # Its holder does not survive a fork.

    def _renew_lock(self) -> None:
        self._lending_random = RLock()  # Threads that lent one state would get the same draws.

    def send(self, request: Request) -> Reply:
        with self._lending_random:
            try:
                data = self._call_backend("call_api", pack_call(request, self._random.read()))
            except Refused as refusal:
                return _refusal_reply(str(refusal))
            reply, drawn = unpack_reply(data)
            if drawn:
                self._random.write(drawn)
        self.task_completed |= reply.task_completed
        return reply

    def report_attempt(self) -> None:
        """Have the service count an attempt that the shell itself has refused."""
        with contextlib.suppress(Refused):
            self._call_backend("report_attempt")


def _refusal_reply(text: str) -> Reply:
    """Return the response for a refusal. The apps word theirs as one, and the runtime does not."""
    status, _, body = text.partition(" ")
    if status.isdigit():
        return Reply(int(status), body)
    return Reply(FORBIDDEN, json.dumps({"message": text}))
