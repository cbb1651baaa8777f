"""Holds a service's clients of second models, and the replies with which episodes open."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Protocol

from forkgym.second_models.client import Completion, SecondModelClient
from forkgym.second_models.settings import SecondModelSettings

# A group's last member starts long before this many other openings have been asked for.
REMEMBERED_OPENINGS = 32_768


class ModelPool(Protocol):
    """Sends the requests of all of a service's episodes, so that its limits cover them all."""

    async def complete(
        self, name: str, settings: SecondModelSettings, body: dict[str, Any], opening: Hashable
    ) -> Completion:
        """Return the model's reply. Calls with the same `opening`, unless None, share one reply."""
        ...

    async def close(self) -> None: ...


class LocalModelPool:
    """Implements `ModelPool` in this process."""

    def __init__(self) -> None:
        self._clients: dict[str, SecondModelClient] = {}
        self._openings: OrderedDict[Hashable, asyncio.Task[Completion]] = OrderedDict()

    async def complete(
        self, name: str, settings: SecondModelSettings, body: dict[str, Any], opening: Hashable
    ) -> Completion:
        key = name + settings.model_dump_json(exclude={"request"})
        if key not in self._clients:
            self._clients[key] = SecondModelClient(name, settings)
        if opening is None:
            return await self._clients[key].complete(body)
        asked = self._openings.get(opening)
        if asked and not (asked.done() and _has_failed(asked)):
            self._openings.move_to_end(opening)
            return await asyncio.shield(asked) | {"tokens": [0, 0]}
        asked = self._openings[opening] = asyncio.create_task(self._clients[key].complete(body))
        asked.add_done_callback(_has_failed)  # All who wait for it may have left.
        self._openings.move_to_end(opening)
        if len(self._openings) > REMEMBERED_OPENINGS:
            self._openings.popitem(last=False)
        return await asyncio.shield(asked)

    async def close(self) -> None:
        for asked in self._openings.values():
            asked.cancel()
        for client in self._clients.values():
            await client.close()


def _has_failed(asked: asyncio.Task[Completion]) -> bool:
    return asked.cancelled() or asked.exception() is not None
