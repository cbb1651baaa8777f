"""Reserves room for all the episodes of one search at once."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from forkgym.episodes.live_episode import LiveEpisode
from forkgym.episodes.served_environment import ServedEnvironment


class Reservation:
    """Holds room for `size` episodes.

    Without it, searches that took their forks one by one could all end up waiting for one more.
    """

    def __init__(
        self, env: ServedEnvironment, size: int, on_change: Callable[[LiveEpisode, bool], None]
    ) -> None:
        self.env, self.size, self._on_change = env, size, on_change
        self.live: set[LiveEpisode] = set()
        self._changed = asyncio.Event()

    @property
    def free(self) -> int:
        return self.size - len(self.live)

    def episode(self) -> LiveEpisode:
        """Return a new episode in a free place. The caller resets it, or forks another into it."""
        assert self.free
        self.live.add(episode := LiveEpisode(self.env, self._on_end))
        self._on_change(episode, True)
        return episode

    async def changed(self) -> None:
        """Wait until an episode ends or `wake` is called."""
        await self._changed.wait()

    def wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _on_end(self, episode: LiveEpisode) -> None:
        self.live.remove(episode)
        self._on_change(episode, False)
        self.wake()
