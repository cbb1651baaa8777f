"""Tracks all of a service's episodes: admits them, looks them up by id, and expires them."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

from forkgym import log_context
from forkgym.environment import Task
from forkgym.episode import State
from forkgym.episodes.free_memory import free_megabytes
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.episodes.search_capacity_reservation import Reservation
from forkgym.episodes.served_environment import ServedEnvironment
from forkgym.errors import BadRequest, Full, NotFound, Unavailable
from forkgym.runtimes.close_episode_once import wait_for_cleanup
from forkgym.runtimes.settings import RuntimeSettings

log = logging.getLogger("forkgym")
T = TypeVar("T")

EXPECTED_MEGABYTES = 40  # A new process is assumed to need this until free memory is read again.
MEMORY_READING_SECONDS = 1.0
MAX_REMEMBERED = 16_384
MIN_SEARCH_EPISODES = 3  # A search holds its root, the node that it expands, and a child.


class EpisodeRegistry:
    """Keeps the number of live episodes, and their memory, within the service's limits.

    An episode is leased to a client, borrowed by a run, or part of a search's reservation. Only
    leased episodes can be looked up by id, and only they expire.
    """

    def __init__(self, settings: RuntimeSettings) -> None:
        self._settings = settings
        self._live: set[LiveEpisode] = set()
        self._leased: dict[str, LiveEpisode] = {}  # Clients hold these, and may vanish.
        self._ended: OrderedDict[str, LiveEpisode] = OrderedDict()
        self._expired: OrderedDict[str, None] = OrderedDict()
        self._reservations: set[Reservation] = set()
        self._over_the_limit: dict[LiveEpisode, object] = {}  # These all have one owner.
        self.waiting = 0
        self.draining = False
        self._queue = asyncio.Lock()
        self._room = asyncio.Event()
        self._free_megabytes, self._memory_read_at = 0, 0.0

    def __len__(self) -> int:
        return len(self._live)

    async def reset(self, env: ServedEnvironment, split: str, task: Task, seed: int) -> State:
        """Start an episode for a client. Raises `Full` if there is no room."""
        async with self._lease(env, 1) as (episode,):
            await episode.reset(split, task, seed)
        return episode.state

    async def fork(self, episode_id: str, count: int) -> list[State]:
        """Fork an episode `count` times for a client. Raises `Full` if there is no room."""
        parent = self.get(episode_id)
        async with self._lease(parent.env, count) as twins:
            await parent.branch(twins)
        return [twin.state for twin in twins]

    @contextlib.asynccontextmanager
    async def borrowed(
        self, env: ServedEnvironment, split: str, task: Task, seed: int
    ) -> AsyncIterator[LiveEpisode]:
        """Lend an episode to a run for the block. This waits in a queue until there is room."""
        await self._wait_for_room(env, 1)
        (episode,) = self._admit(env, 1)
        try:
            await episode.reset(split, task, seed)
            yield episode
        finally:
            await episode.discard()

    async def borrow_forks(self, parent: LiveEpisode, count: int) -> list[LiveEpisode]:
        """Fork a borrowed episode, or raise `Full`. The caller must discard the forks."""
        self.claim(parent.env, count)
        twins = self._admit(parent.env, count)
        try:
            await parent.branch(twins)
        except BaseException:
            await _discard_all(twins)
            raise
        return twins

    @contextlib.asynccontextmanager
    async def reserved(self, env: ServedEnvironment, most: int) -> AsyncIterator[Reservation]:
        """Reserve room for a search: `most` episodes, or the service's limit if that is lower.

        Episodes of the reservation that are still live when the block ends are discarded.
        """
        size = max(min(most, self._settings.max_episodes), MIN_SEARCH_EPISODES)
        await self._wait_for_room(env, size)
        self._reservations.add(room := Reservation(env, size, self._on_reserved))
        try:
            yield room
        finally:
            try:
                await _discard_all(room.live)
            finally:
                self._reservations.remove(room)
                self._room.set()

    async def admit_fork(self, env: ServedEnvironment, owner: object) -> LiveEpisode:
        """Return a new episode for a sub-agent's fork, which the caller must discard.

        Rollouts that all hold an episode and wait for one more would never end. So one `owner` at
        a time may go over the limits, and the others wait.
        """
        while True:
            with contextlib.suppress(Full):
                self.claim(env, 1)
                return self._admit(env, 1)[0]
            if next(iter(self._over_the_limit.values()), owner) is owner:
                (episode,) = self._admit(env, 1)
                self._over_the_limit[episode] = owner
                return episode
            await self._room_may_have_changed()

    def get(self, episode_id: str) -> LiveEpisode:
        """Return a leased episode, live or recently ended, and restart its idle timer."""
        if episode := self._leased.get(episode_id) or self._ended.get(episode_id):
            episode.last_used = time.monotonic()
            return episode
        if episode_id in self._expired:
            raise NotFound(
                f"Episode {episode_id} expired after {self._settings.idle_timeout:g} s idle. "
                "Reset a new one, or raise --idle-timeout.",
                code="episode_expired",
            )
        raise NotFound(
            f"There is no episode {episode_id!r:.60}: it was deleted, or the service has "
            "restarted. Reset a new one.",
            code="unknown_episode",
        )

    async def delete(self, episode_id: str) -> State:
        """Close and forget an episode, and return its final, scored state."""
        state = await self.get(episode_id).close()
        self._ended.pop(episode_id, None)
        return state

    async def discard(self, episode_ids: Iterable[str]) -> None:
        """Forget these episodes without scoring them. A busy episode is left to expire."""
        for episode_id in episode_ids:
            if (episode := self._leased.get(episode_id)) and not episode.busy:
                await self._leased.pop(episode_id).discard()

    def expire(self) -> list[LiveEpisode]:
        """Forget the episodes that have idled too long, and return them to be discarded."""
        stale = time.monotonic() - self._settings.idle_timeout
        expired = []
        for held in (self._leased, self._ended):
            for episode in [e for e in held.values() if e.last_used < stale and not e.busy]:
                expired.append(held.pop(episode.id))
                _remember(self._expired, episode.id, None)
        return expired

    def is_quiet(self, seconds: float) -> bool:
        """Return whether no client has used an episode in the last `seconds`."""
        since = time.monotonic() - seconds
        return not any(e.busy or e.last_used > since for e in self._leased.values())

    async def stop(self) -> None:
        """Close the idle episodes. Each runtime closes its busy ones when it stops."""
        await _discard_all(episode for episode in self._live if not episode.busy)

    @contextlib.asynccontextmanager
    async def _lease(self, env: ServedEnvironment, count: int) -> AsyncIterator[list[LiveEpisode]]:
        """Admit new episodes, and lease them to a client once the block has started them."""
        if self.draining:
            raise Unavailable("The service is stopping, and starts no episode. Try again soon.")
        self.claim(env, count)
        episodes = self._admit(env, count)
        try:
            yield episodes
        except BaseException:
            await _discard_all(episodes)
            raise
        for episode in episodes:
            log_context.event("episode began", episode_id=episode.id, env=env.name)
            if episode in self._live:
                self._leased[episode.id] = episode
            else:
                _remember(self._ended, episode.id, episode)

    async def _wait_for_room(self, env: ServedEnvironment, count: int) -> None:
        self.waiting += 1
        try:
            async with self._queue:
                await self._claim_when_possible(env, count)
        finally:
            self.waiting -= 1

    async def _claim_when_possible(self, env: ServedEnvironment, count: int) -> None:
        waiting_since: float | None = time.monotonic()
        while True:
            try:
                return self.claim(env, count)
            except Full as full:
                if waiting_since and time.monotonic() - waiting_since > 30:
                    log.warning("A run has waited 30 s for room. %s", full)
                    waiting_since = None
            await self._room_may_have_changed()

    async def _room_may_have_changed(self) -> None:
        self._room.clear()
        with contextlib.suppress(TimeoutError):  # Memory can come free with no episode ending.
            await asyncio.wait_for(self._room.wait(), MEMORY_READING_SECONDS)

    def claim(self, env: ServedEnvironment, count: int) -> None:
        """Raise unless there is room. The caller must take the room before it awaits anything."""
        limit = self._settings.max_episodes
        if count > limit:
            raise BadRequest(f"{count} episodes can never fit in --max-episodes {limit}.")
        taken = len(self._live) + sum(room.free for room in self._reservations)
        if taken + count > limit:
            raise Full(
                f"{taken} of {limit} episodes are live. Delete those that you no longer need, "
                "retry later, or raise --max-episodes."
            )
        if env.needs_memory:
            self._reserve_memory(count * EXPECTED_MEGABYTES)

    def _admit(self, env: ServedEnvironment, count: int) -> list[LiveEpisode]:
        episodes = [LiveEpisode(env, self._on_end) for _ in range(count)]
        self._live.update(episodes)
        return episodes

    def _reserve_memory(self, megabytes: int) -> None:
        if time.monotonic() - self._memory_read_at > MEMORY_READING_SECONDS:
            promised = sum(room.free for room in self._reservations if room.env.needs_memory)
            self._free_megabytes = free_megabytes() - promised * EXPECTED_MEGABYTES
            self._memory_read_at = time.monotonic()
        if self._free_megabytes - megabytes < self._settings.min_free_memory:
            raise Full(
                f"Only {self._free_megabytes} MB of memory are free, and --min-free-memory keeps "
                f"{self._settings.min_free_memory} MB back. Delete episodes, or retry later."
            )
        self._free_megabytes -= megabytes

    def _on_reserved(self, episode: LiveEpisode, is_live: bool) -> None:
        (self._live.add if is_live else self._live.remove)(episode)

    def _on_end(self, episode: LiveEpisode) -> None:
        self._live.remove(episode)
        self._over_the_limit.pop(episode, None)
        self._room.set()
        if self._leased.pop(episode.id, None):
            _remember(self._ended, episode.id, episode)
            outcome = {"stop_reason": episode.state.stop_reason, "reward": episode.state.reward}
            log_context.event(
                "episode ended", episode_id=episode.id, env=episode.env.name, **outcome
            )


async def _discard_all(episodes: Iterable[LiveEpisode]) -> None:
    await wait_for_cleanup([asyncio.create_task(episode.discard()) for episode in episodes])


def _remember(recent: OrderedDict[str, T], key: str, value: T) -> None:
    recent[key] = value
    if len(recent) > MAX_REMEMBERED:
        recent.popitem(last=False)
