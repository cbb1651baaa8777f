"""Reads a trainer's requests to sleep and wake, and finds out whether a server is asleep."""

from __future__ import annotations

from forkgym.engines.base_server_client import CONTROL_TIMEOUT
from forkgym.engines.http_connection import LISTING_TIMEOUT
from forkgym.engines.replica import Replica
from forkgym.errors import BadRequest

Query = list[tuple[str, str]]

MEMORY = ("weights", "kv_cache")
SCHEDULING = "scheduling"  # This is the only part that sleeps at level 0.


def level_in(query: Query) -> int:
    """Return the level of a sleep. vLLM 0.25 would drop the weights at any level above 1."""
    if (level := dict(query).get("level", "1")) not in ("0", "1", "2"):
        raise BadRequest(f"The level of a sleep is 0, 1 or 2, and not {level!r:.40}.")
    return int(level)


def wake_steps(query: Query) -> list[Query]:
    """Return the queries that wake the parts asked for, one part at a time.

    vLLM ignores a whole request if one of its tags is already awake. After a partial wake, 0.25
    answers a request without tags by mapping the same memory twice.

    >>> wake_steps([])
    [[('tags', 'weights')], [('tags', 'kv_cache')]]
    """
    known = (*MEMORY, SCHEDULING)
    tags = {value for key, value in query if key == "tags"} or {*MEMORY}
    if unknown := sorted(tags.difference(known)):
        raise BadRequest(f"The tags of /wake_up are {', '.join(known)}, not {unknown[0]!r:.40}.")
    return [[("tags", tag)] for tag in known if tag in tags]


async def is_asleep(replica: Replica) -> bool:
    """Return whether a server's memory is asleep. vLLM's `is_sleeping` is also true in a pause."""
    if not await _says_it_sleeps(replica):
        return False
    # This ends a pause, and does nothing while any memory is asleep.
    path = f"/wake_up?tags={SCHEDULING}"
    await replica.backend.server.send("POST", path, timeout=CONTROL_TIMEOUT)
    if await _says_it_sleeps(replica):
        return True
    await replica.backend.pause()
    return False


async def _says_it_sleeps(replica: Replica) -> bool:
    """Ask vLLM's route. A server without it counts as awake."""
    reply = await replica.backend.server.send("GET", "/is_sleeping", timeout=LISTING_TIMEOUT)
    return isinstance(reply.body, dict) and reply.body.get("is_sleeping") is True
