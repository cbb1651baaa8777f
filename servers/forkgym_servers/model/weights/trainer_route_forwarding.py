"""Forwards vLLM's routes for trainers to the replicas, while no sampling call is in flight."""

from __future__ import annotations

from urllib.parse import urlencode

from forkgym.engines.base_server_client import CONTROL_TIMEOUT
from forkgym.engines.http_connection import HttpReply, TransientError
from forkgym.engines.replica import Replica
from forkgym.errors import BadRequest
from forkgym_servers.model.weights import replica_admission, sleep_status
from forkgym_servers.model.weights.current_weights import WeightsState
from forkgym_servers.model.weights.loading import engine_gone, fatal_error, on_replicas
from forkgym_servers.model.weights.restart_detection import Continuity
from forkgym_servers.model.weights.sampling_pause_reasons import IdleReason
from forkgym_servers.model.weights.sleep_status import Query
from forkgym_servers.model.weights.weight_transfer_ranks import INIT, SHUTDOWN

TRANSFER = ("start_weight_update", "update_weights", "finish_weight_update")
# An engine that was still loading would be left out of the NCCL group, or would keep its memory.
NEED_EVERY_REPLICA = ("get_world_size", INIT, "sleep")
ROUTES = {
    "POST": (
        *("pause", "resume", "sleep", "wake_up", "reset_prefix_cache"),
        *(INIT, *TRANSFER, SHUTDOWN),
    ),
    "GET": ("is_paused", "is_sleeping", "get_world_size"),
}


class TrainerRoutes:
    """This forwards a trainer's requests, and records their effect on the weights' state."""

    def __init__(self, weights: WeightsState) -> None:
        self._replica_pool, self._weights = weights.replica_pool, weights

    async def forward(
        self, method: str, route: str, query: Query, body: bytes, only: int | None
    ) -> HttpReply:
        """Send a request to every replica, or to replica `only`, and return the worst reply."""
        replica_pool, weights = self._replica_pool, self._weights
        if only is not None and only >= len(replica_pool.replicas):
            raise BadRequest(f"There are {len(replica_pool.replicas)} replicas, numbered from 0.")
        if only is not None and route in ("pause", "resume", "sleep", "wake_up"):
            raise BadRequest(f"/{route} is for all replicas at once. Leave out `replica`.")
        if route == "resume":
            return await self._resume()
        steps = sleep_status.wake_steps(query) if route == "wake_up" else [query]
        level = sleep_status.level_in(query) if route == "sleep" else None
        async with weights.replicas(every=only is None and route in NEED_EVERY_REPLICA) as up:
            replicas = up if only is None else [r for r in up if r is replica_pool.replicas[only]]
            if not replicas:
                raise engine_gone(f"Replica {only} is down.")
            if route == "pause":
                await self._pause(replicas, IdleReason.PAUSED)
                return HttpReply(200, {"status": "paused"})
            bodies = await weights.group.bodies(route, body, replicas, to_all=only is None)
            were_serving = [replica for replica in replicas if replica.serving]
            current, progress = weights.current, weights.push.progress()
            if level is not None:
                await self._begin_sleep(replicas, level)
            elif route in TRANSFER:
                await self._begin_transfer(replicas, were_serving)

        # Sending happens outside the lock, because a transfer can be a collective operation whose
        # calls to the replicas must overlap.
        replies: dict[Replica, HttpReply] = {}

        async def send(replica: Replica) -> None:
            for step in steps:
                replies[replica] = await self._send(replica, method, route, step, bodies[replica])
                if replies[replica].status != 200:
                    break

        errors = [error for error in await on_replicas(replicas, send) if error]
        statuses = {reply.status for reply in replies.values()}
        refused = statuses == {404} or (route == "start_weight_update" and 200 not in statuses)
        if route in TRANSFER and were_serving and refused and not errors:
            async with weights.lock:  # The transfer was refused, so no weights have changed.
                weights.push.on_transfer_refused(progress)
                await weights.store(current, announced=progress.announced)
                await on_replicas(
                    were_serving, lambda r: replica_admission.restore(weights, r, intact=True)
                )
        if route in ("sleep", "wake_up"):
            await self._end_sleep()
        if errors:
            raise engine_gone(errors[0])
        if route == "get_world_size" and statuses == {200}:
            return _world_size([*replies.values()], query)
        return max(replies.values(), key=lambda reply: (reply.status, _is_bad_news(reply)))

    async def _send(
        self, replica: Replica, method: str, route: str, query: Query, body: bytes
    ) -> HttpReply:
        """Send one request to one replica, and record its effect."""
        if route in TRANSFER:
            self._weights.push.on_transfer_lost(replica)
        server, path = replica.backend.server, f"/{route}?{urlencode(query)}"
        reply = await server.send(method, path, body or None, timeout=CONTROL_TIMEOUT)
        # A sleep can fail after it has freed the memory. Only a new admission makes that safe.
        if reply.is_transient or (route == "sleep" and reply.status >= 500):
            raise TransientError(
                f"{server.label} failed /{route} ({reply.status}: {reply.message})."
            )
        if reply.status == 200 and not _is_bad_news(reply):
            self._record_success(route, query, replica)
        return reply

    async def _pause(self, replicas: list[Replica], reason: IdleReason) -> None:
        """Hold new calls and halt the replicas, or undo both if that fails."""
        was_held = reason in self._replica_pool.holds
        self._replica_pool.hold(reason)
        try:
            if cause := fatal_error(await on_replicas(replicas, Replica.halt)):
                raise cause
            await self._mark(replicas)
        except BaseException:
            if not was_held:
                await on_replicas(replicas, self._weights.loader.resume)
                self._replica_pool.release(reason)
            raise
        if reason is IdleReason.PAUSED:
            self._weights.push.on_trainer_paused()

    async def _mark(self, replicas: list[Replica]) -> None:
        """Mark external servers, so that a restart before the next version is named will show."""
        weights = self._weights
        if not (evidence := weights.remote):
            return

        async def mark(replica: Replica) -> None:
            is_awake = not weights.loader.asleep.get(replica)
            if is_first and replica.serving and is_awake:
                await evidence.learn_original(replica)
            if await evidence.continuity(replica) is not Continuity.SAME:
                if not weights.current.is_original:
                    replica.set_trouble(IdleReason.MID_PUSH)
                await evidence.mark(replica)

        is_first = weights.current.is_original and not evidence.probes
        if cause := fatal_error(await on_replicas(replicas, mark)):
            raise cause
        for replica in self._replica_pool.replicas:
            # This replica may miss the push, so it must later be recognised by what it samples.
            if not replica.up:
                evidence.unmark(replica)
        await weights.store(weights.current, announced=True)

    async def _resume(self) -> HttpReply:
        """End the pause in any state. A replica that is down is resumed when it returns."""
        weights = self._weights
        async with weights.lock:
            up = [replica for replica in self._replica_pool.replicas if replica.up]
            errors = await on_replicas(up, weights.loader.resume)
            if IdleReason.ASLEEP not in self._replica_pool.holds:
                await replica_admission.end_push(weights)
            weights.push.on_trainer_resumed()
        if refusals := [
            error for error in errors if error and not isinstance(error, TransientError)
        ]:
            raise refusals[0]
        return HttpReply(200, {"status": "resumed"})

    async def _end_sleep(self) -> None:
        """Let calls through again, unless a replica is still asleep."""
        weights = self._weights
        async with weights.lock:
            up = [replica for replica in self._replica_pool.replicas if replica.up]
            if any(weights.loader.asleep.get(replica) for replica in up):
                return
            weights.may_start.set()
            await on_replicas(up, weights.loader.resume)
            needs_weights = any(replica.trouble is IdleReason.DISCARDED for replica in up)
            if not (weights.push.trainer_holds_pause or needs_weights):
                await replica_admission.end_push(weights)
            # If an earlier service stored a pause, that was really this sleep.
            weights.push.end_inherited_pause()
            self._replica_pool.release(IdleReason.ASLEEP)

    async def _begin_sleep(self, replicas: list[Replica], level: int) -> None:
        """Halt the replicas, and store any loss of weights before a reply that may never arrive."""
        weights = self._weights
        await self._pause(replicas, IdleReason.ASLEEP)
        weights.may_start.clear()
        if level == 2 and weights.remote:
            for replica in replicas:
                weights.evidence.forget_holder(replica)
            weights.loader.unsettled.update(replicas)
            await weights.store(weights.current)

    async def _begin_transfer(self, replicas: list[Replica], serving: list[Replica]) -> None:
        """Halt the serving replicas, and stop vouching for the version that they hold."""
        weights = self._weights
        weights.loader.require_weights_awake(replicas)
        self._replica_pool.hold(IdleReason.UNNAMED)
        try:
            if serving and (cause := fatal_error(await on_replicas(serving, Replica.halt))):
                raise cause
            if not weights.push.announced:
                await self._mark([replica for replica in self._replica_pool.replicas if replica.up])
            weights.push.on_transfer_began(overwrites_current=bool(serving))
            if serving:
                await weights.disown(serving)
        finally:
            self._replica_pool.release(IdleReason.UNNAMED)

    def _record_success(self, route: str, query: Query, replica: Replica) -> None:
        """Record the effect of a request that a replica has accepted."""
        weights, asleep = self._weights, self._weights.loader.asleep
        if route == "finish_weight_update":
            weights.push.on_transfer_finished(replica)
        elif route == "sleep":
            parts = (
                sleep_status.MEMORY
                if (level := sleep_status.level_in(query))
                else [sleep_status.SCHEDULING]
            )
            asleep.setdefault(replica, set()).update(parts)
            if level == 2:
                weights.push.on_transfer_lost(replica)
                replica.set_trouble(IdleReason.DISCARDED)
        elif route == "wake_up":
            asleep[replica] = asleep.get(replica, set()) - {
                dict(query)["tags"],
                sleep_status.SCHEDULING,
            }


def _is_bad_news(reply: HttpReply) -> bool:
    """Return whether a 200 says something that must not be hidden by another replica's reply."""
    body = reply.body if isinstance(reply.body, dict) else {}
    is_idle = body.get("is_sleeping") is True or body.get("is_paused") is True
    return is_idle or body.get("success") is False or body.get("match") is False


def _world_size(replies: list[HttpReply], query: Query) -> HttpReply:
    """Count the workers of all replicas, which `include_dp` treats like vLLM's data parallelism."""
    sizes = [reply.body["world_size"] for reply in replies]
    is_one = dict(query).get("include_dp", "").lower() in ("0", "f", "false", "n", "no", "off")
    return HttpReply(200, {"world_size": max(sizes) if is_one else sum(sizes)})
