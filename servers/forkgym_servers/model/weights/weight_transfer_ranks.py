"""Presents the replicas to a trainer as one vLLM, whose workers are numbered in replica order."""

from __future__ import annotations

import json
from typing import Any

from forkgym.engines.http_connection import LISTING_TIMEOUT, TransientError
from forkgym.engines.replica import Replica
from forkgym.engines.replica_pool import ReplicaPool
from forkgym.errors import BadRequest, Conflict
from forkgym_servers.model.weights import ipc_pickle_check
from forkgym_servers.model.weights.loading import engine_gone, on_replicas

INIT, SHUTDOWN = "init_weight_transfer_engine", "shutdown_weight_transfer_engine"


class TransferGroup:
    """This gives each replica its part of a request, and knows who shares the trainer's group."""

    def __init__(self, replica_pool: ReplicaPool) -> None:
        self._replica_pool = replica_pool
        self._members: set[Replica] | None = None
        """These replicas joined the NCCL group, if one was formed by a request to all of them."""

    async def bodies(
        self, route: str, body: bytes, replicas: list[Replica], *, to_all: bool
    ) -> dict[Replica, bytes]:
        """Return the body of the request for each replica, or raise if it would hang them."""
        if route in (INIT, SHUTDOWN):
            self._members = None
        if route == INIT and to_all:
            info = _parse(body).get("init_info")
            if isinstance(info, dict) and type(info.get("rank_offset")) is int:
                return _encode("init_info", await self._ranked(info, replicas))
        if route == "start_weight_update" and to_all and self._members not in (None, {*replicas}):
            raise Conflict(
                "An engine has stopped or started since the NCCL group was formed, and a broadcast "
                f"would hang or miss it. Call /get_world_size and /{INIT} again.",
                code="transfer_group_changed",
            )
        if route == "update_weights" and "update_info" in (request := _parse(body)):
            info = ipc_pickle_check.checked(request["update_info"])
            if isinstance(info, list) and len(replicas) > 1:
                return _encode("update_info", await _sliced(info, replicas))
            return dict.fromkeys(replicas, json.dumps(request | {"update_info": info}).encode())
        return dict.fromkeys(replicas, body)

    def on_restarted(self, replica: Replica) -> None:
        """Record that a replica is a new process, which has joined no group."""
        if self._members is not None:
            self._members.discard(replica)

    async def _ranked(self, info: dict[str, Any], replicas: list[Replica]) -> dict[Replica, Any]:
        """Return each replica's `init_info`, with the rank of its first worker."""
        workers, first, size = await _workers(replicas), info["rank_offset"], info.get("world_size")
        needed = first + sum(map(len, workers.values()))
        # A larger group may include engines that are not ours, unless some of ours are missing.
        is_short = len(replicas) < len(self._replica_pool.replicas)
        if type(size) is int and (size < needed or (size > needed and is_short)):
            raise BadRequest(
                f"world_size is {size}, but rank_offset and the workers of the {len(replicas)} "
                f"replicas that are up make {needed}. Add rank_offset to what /get_world_size says."
            )
        self._members = {*replicas}
        return {r: info | {"rank_offset": first + ranks.start} for r, ranks in workers.items()}


async def _sliced(entries: list[Any], replicas: list[Replica]) -> dict[Replica, Any]:
    """Split a list that has an entry for each worker, since a replica counts its own from 0."""
    workers = await _workers(replicas)
    if len(entries) != (count := sum(map(len, workers.values()))):
        raise BadRequest(
            f"update_info has {len(entries)} entries. Give one for each of the {count} workers."
        )
    return {replica: entries[ranks.start : ranks.stop] for replica, ranks in workers.items()}


async def _workers(replicas: list[Replica]) -> dict[Replica, range]:
    """Return the numbers of each replica's workers, which begin at 0 in the first replica."""
    sizes: dict[Replica, int] = {}

    async def ask(replica: Replica) -> None:
        server = replica.backend.server
        reply = await server.send("GET", "/get_world_size", timeout=LISTING_TIMEOUT)
        if not isinstance(reply.body, dict) or type(reply.body.get("world_size")) is not int:
            problem = f"{server.label} answered {reply.status} to /get_world_size."
            if reply.is_transient:
                raise TransientError(problem)
            raise BadRequest(
                f"{problem} A transfer needs vLLM with VLLM_SERVER_DEV_MODE=1.",
                code="updates_unsupported",
            )
        sizes[replica] = reply.body["world_size"]

    for error in filter(None, await on_replicas(replicas, ask)):
        raise engine_gone(error) if isinstance(error, TransientError) else error
    workers, start = {}, 0
    for replica in replicas:
        workers[replica] = range(start, start := start + sizes[replica])
    return workers


def _parse(body: bytes) -> dict[str, Any]:
    try:
        request = json.loads(body or b"{}")
    except ValueError:
        request = None
    if not isinstance(request, dict):
        raise BadRequest("The body must be a JSON object.")
    return request


def _encode(field: str, values: dict[Replica, Any]) -> dict[Replica, bytes]:
    return {replica: json.dumps({field: value}).encode() for replica, value in values.items()}
