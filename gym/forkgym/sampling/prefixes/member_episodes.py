"""Gives each member of a group its own fork of the episode that played the prefix."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from forkgym.environment import Task
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.episodes.search_capacity_reservation import Reservation
from forkgym.sampling.prefixes.playback import Start


@asynccontextmanager
async def member_episode(
    reservation: Reservation, start: Start, split: str, task: Task
) -> AsyncIterator[LiveEpisode]:
    """Lend an episode in the state of `start`, as soon as the reservation has room for one.

    With no turns given, it is a new episode, as in any plain group. So a group whose prefix could
    not be played does not depend on forking.
    """
    while not reservation.free:
        await reservation.changed()
    episode = reservation.episode()
    try:
        if start.turns:
            await start.episode.branch([episode])
        else:
            await episode.reset(split, task, start.given.seed)
        yield episode
    finally:
        await episode.discard()
