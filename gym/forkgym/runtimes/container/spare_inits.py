"""Keeps the inits of closed containers for new ones. `launcher/reusable_init.py` says why."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from typing import NamedTuple

from forkgym.runtimes.container.channel import Channel

MAX_SPARES = 64
MAX_SPARE_SECONDS = 20  # The init itself waits for 30, so it never ends just as it is taken.


class InitHandle(NamedTuple):
    """The launcher knows the init by `name`."""

    name: str
    channel: Channel


class SpareInits:
    """Holds the inits that wait for another container. Several threads may use it."""

    def __init__(self) -> None:
        self._spares: deque[tuple[InitHandle, float]] = deque()

    def add(self, init: InitHandle, since: float) -> None:
        """Keep an init that began to wait no earlier than `since`."""
        self._spares.append((init, since))
        with contextlib.suppress(IndexError):
            while len(self._spares) > MAX_SPARES:
                self._spares.popleft()[0].channel.close()

    def take(self) -> InitHandle | None:
        with contextlib.suppress(IndexError):
            while True:
                init, since = self._spares.pop()
                if time.monotonic() < since + MAX_SPARE_SECONDS and not init.channel.has_news():
                    return init
                init.channel.close()
        return None

    def close(self) -> None:
        while init := self.take():
            init.channel.close()
