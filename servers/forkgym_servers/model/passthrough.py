"""vLLM's own routes for trainers, passed on while no call is in flight."""

from __future__ import annotations

import asyncio
from urllib.parse import urlencode

from forkgym.errors import BadRequest
from forkgym.policy.engines.backend import CONTROL_TIMEOUT
from forkgym.policy.engines.connection import Reply
from forkgym.policy.engines.fleet import Fleet
from forkgym.policy.engines.replica import Replica
from forkgym_servers.model.weights import Weights

TRANSFER = ("start_weight_update", "update_weights", "finish_weight_update")
ROUTES = {
    "POST": (
        *("pause", "resume", "sleep", "wake_up", "reset_prefix_cache"),
        *("init_weight_transfer_engine", *TRANSFER),
    ),
    "GET": ("is_paused", "is_sleeping", "get_world_size"),
}

PAUSED = "The trainer has paused the engine. Call /resume."
ASLEEP = "The engine is asleep. Call /wake_up."
UNNAMED = "The trainer has changed the engine's weights. Name their version with POST /v1/weights."
DISCARDED = "The engine dropped its weights to sleep. Send it new ones, and POST /v1/weights."


class Passthrough:
    def __init__(self, fleet: Fleet, weights: Weights) -> None:
        self._fleet, self._weights = fleet, weights

    async def forward(
        self, method: str, route: str, query: list[tuple[str, str]], body: bytes, only: int | None
    ) -> Reply:
        """The first error of the replicas, or else the first reply. `only` picks one replica."""
        fleet = self._fleet
        if only is not None and only >= len(fleet.replicas):
            raise BadRequest(f"There are {len(fleet.replicas)} replicas, numbered from 0.")
        if only is not None and route in ("pause", "resume", "sleep", "wake_up"):
            raise BadRequest(f"/{route} is for all replicas at once. Leave out `replica`.")
        async with self._weights.replicas() as up:
            replicas = up if only is None else [r for r in up if r is fleet.replicas[only]]
            if not replicas:
                raise BadRequest(f"Replica {only} is down.", status=503, code="unavailable")
            held = [replica for replica in replicas if replica.serving]
            before = self._weights.current
            flags = self._weights.transfer_began, self._weights.overwritten
            self._weights.transfer_began |= route in TRANSFER
            self._weights.overwritten |= route in TRANSFER and bool(held)
            await self._prepare(route, replicas)
        if route == "pause":
            return Reply(200, {"status": "paused"})
        # Outside the lock: a transfer can be a collective, whose calls to the replicas overlap.
        path = f"/{route}?{urlencode(query)}"
        replies = await asyncio.gather(
            *(
                replica.backend.server.send(method, path, body or None, timeout=CONTROL_TIMEOUT)
                for replica in replicas
            )
        )
        for replica, reply in zip(replicas, replies, strict=True):
            if reply.status == 200:
                self._note(route, query, replica)
        statuses = {reply.status for reply in replies}
        refused = statuses == {404} or (route == "start_weight_update" and 200 not in statuses)
        if route in TRANSFER and held and refused:
            async with self._weights.lock:  # It was refused, so nothing has changed.
                await self._weights.store(before)
                self._weights.transfer_began, self._weights.overwritten = flags
                for replica in held:
                    await replica.backend.resume()
                    replica.set_trouble(None)
        if route == "resume":
            fleet.release(PAUSED)
        if route in ("sleep", "wake_up") and not any(self._weights.asleep.values()):
            await asyncio.gather(*(replica.backend.resume() for replica in replicas))
            fleet.release(ASLEEP)
        return max(replies, key=lambda reply: reply.status)

    async def _prepare(self, route: str, replicas: list[Replica]) -> None:
        if route in ("pause", "sleep"):
            reason = PAUSED if route == "pause" else ASLEEP
            self._fleet.hold(reason)
            try:
                await asyncio.gather(*(replica.halt() for replica in replicas))
            except BaseException:
                self._fleet.release(reason)
                raise
        elif route in TRANSFER and (serving := [r for r in replicas if r.serving]):
            self._fleet.hold(UNNAMED)
            try:
                await asyncio.gather(*(replica.halt() for replica in serving))
                await self._weights.store(self._weights.current.model_copy(update={"pushed": True}))
                for replica in serving:
                    replica.set_trouble(UNNAMED)
            finally:
                self._fleet.release(UNNAMED)

    def _note(self, route: str, query: list[tuple[str, str]], replica: Replica) -> None:
        weights = self._weights
        if route == "finish_weight_update":
            weights.received.add(replica)
        elif route in TRANSFER:
            weights.received.discard(replica)
        elif route == "sleep":
            weights.asleep[replica] = {"weights", "kv_cache"}
            if ("level", "2") in query:
                weights.received.discard(replica)
                replica.set_trouble(DISCARDED)
        elif route == "wake_up":
            tags = {value for key, value in query if key == "tags"}
            weights.asleep[replica] = weights.asleep.get(replica, set()) - tags if tags else set()
