"""Makes the agents that share an episode act in a fixed rotation.

They sample their replies at the same time. If each acted as soon as its reply came, the engine's
load would decide what each of them sees, and a seed would not repeat a rollout.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Sequence


class TurnOrder:
    """Lists the agents that may act. Only the first one may change the list."""

    def __init__(self, first: str) -> None:
        self._names = deque([first])
        self._changed = asyncio.Event()

    async def wait_for_turn(self, name: str) -> None:
        while self._names[0] != name:
            await self._changed.wait()

    def end_turn(self) -> None:
        self.replace([self._names[0]])

    def replace(self, names: Sequence[str]) -> None:
        """Take the first agent out of the rotation, and add `names` at its end."""
        self._names.popleft()
        self._names.extend(names)
        self._changed.set()
        self._changed = asyncio.Event()
