"""Tells from a replica's greedy reply whether it holds the same weights as before."""

from __future__ import annotations

import math
from collections.abc import Mapping

from forkgym.concurrency import gather_or_cancel
from forkgym.engines.replica import Replica
from forkgym_servers.model.weights.replica_version_checks import probe
from forkgym_servers.model.weights.state_file import Probe

TOLERANCE = 0.01


class GreedyReplies:
    """This remembers each replica's reply, and how far the replica strays when it repeats that."""

    def __init__(self, replicas: Mapping[int, Replica]) -> None:
        self._replicas = replicas

    async def remember(self) -> None:
        self._before = await self._replies()
        self._tolerances = {
            number: max(TOLERANCE, 4 * noise) for number, noise in (await self._drifts()).items()
        }

    async def changed(self) -> list[int]:
        """Return the numbers of the replicas that reply differently now."""
        drifts = await self._drifts()
        self.largest_drift = max(drifts.values())
        return [number for number, drift in drifts.items() if drift > self._tolerances[number]]

    async def _drifts(self) -> dict[int, float]:
        replies = await self._replies()
        return {number: _drift(self._before[number], reply) for number, reply in replies.items()}

    async def _replies(self) -> dict[int, Probe]:
        replies = await gather_or_cancel(probe(each.backend) for each in self._replicas.values())
        return dict(zip(self._replicas, replies, strict=True))


def replicas_named(numbers: list[int]) -> str:
    return f"Replica {', '.join(map(str, numbers))}"


def _drift(old: Probe, new: Probe) -> float:
    """Return the largest change of a logprob, up to the first token that differs.

    Rounding can swap two tokens only if they are equally likely, so that neither has over half.
    """
    drift = 0.0
    for at, (before, after) in enumerate(zip(old.logprobs, new.logprobs, strict=False)):
        drift = max(drift, abs(before - after))
        if old.token_ids[at] != new.token_ids[at]:
            return drift if max(before, after) < math.log(0.6) else max(drift, 1.0)
    return drift
