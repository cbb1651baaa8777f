"""Takes a replica into service once it is known to hold the current weights."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator

from forkgym.engines.base_server_client import ServerClient
from forkgym.engines.http_connection import TransientError
from forkgym.engines.replica import Replica
from forkgym.errors import BadRequest, GymError
from forkgym_servers.model.weights import sleep_status
from forkgym_servers.model.weights.current_weights import WeightsState
from forkgym_servers.model.weights.loading import NO_FOLDER, on_replicas
from forkgym_servers.model.weights.replica_version_checks import RemoteEvidence, is_among, probe
from forkgym_servers.model.weights.restart_detection import Continuity
from forkgym_servers.model.weights.sampling_pause_reasons import IdleReason
from forkgym_servers.model.weights.state_file import Probe

logger = logging.getLogger("forkgym")


async def admit(weights: WeightsState, replica: Replica, backend: ServerClient, root: str) -> None:
    """Admit a server that has just answered, and that says it loaded its model from `root`."""
    async with weights.lock:
        if weights.remote:
            first = weights.remote.roots.setdefault(replica, root)
            if root != first and not (weights.current.path or weights.current.pushed):
                raise GymError(
                    f"{backend.server.label} has loaded {root} in place of {first}. Start it with "
                    f"{first} again."
                )
            work = functools.partial(_admit_remote, weights, weights.remote)
        else:
            work = functools.partial(_admit_new_process, weights)
        replica.mark_up(backend)
        if (error := (await on_replicas([replica], work))[0]) and replica.up:
            replica.mark_down(str(error))


async def readmit_idle(weights: WeightsState) -> None:
    """Try again to admit each idle external server. The caller must hold the lock."""
    if weights.remote and not weights.push.transfer_began:
        idle = [
            replica
            for replica in weights.replica_pool.replicas
            if replica.up and not replica.serving
        ]
        await on_replicas(idle, functools.partial(_admit_remote, weights, weights.remote))


async def end_push(weights: WeightsState) -> None:
    """End a pause in which no version was named.

    The caller must hold the lock, and have a hold on the replica pool. The trainer may have sent
    some weights before it gave up, so each server must prove that it samples as it did before.
    """
    evidence, replicas = weights.remote, weights.replica_pool.replicas
    if not (evidence and weights.push.announced) or weights.push.transfer_began:
        await readmit_idle(weights)
        return

    async def check(replica: Replica) -> None:
        await replica.backend.resume()
        await replica.backend.clear_cache()
        found = await probe(replica.backend)
        # A mismatch proves nothing if the server cannot repeat itself, as with other clients.
        if not is_among(found, before) and is_among(await probe(replica.backend), [found]):
            replica.set_trouble(
                weights.missing_weights_reason("Its weights were changed during a pause.")
            )

    before = evidence.probes
    weights.push.on_abandoned()
    await readmit_idle(weights)
    if before:
        awake = [r for r in replicas if r.serving and not weights.loader.asleep.get(r)]
        for replica, error in zip(awake, await on_replicas(awake, check), strict=True):
            if error:
                replica.set_trouble(weights.missing_weights_reason(str(error)))
        evidence.probes = before
    for replica in replicas:
        if not replica.serving:
            evidence.forget_holder(replica)
            if replica.start_count:
                weights.loader.unsettled.add(replica)
    await weights.store(weights.current)


async def restore(weights: WeightsState, replica: Replica, *, intact: bool) -> None:
    """Load the current weights again. If the replica is `intact`, it lacks at most the adapter."""
    with _idle_on_error(weights, replica):
        found = await weights.loader.reload(replica, weights.current, intact=intact)
        _serve(weights, replica, found)


async def _admit_new_process(weights: WeightsState, replica: Replica) -> None:
    """Admit an embedded engine, which has just started with the original weights."""
    weights.push.on_transfer_lost(replica)
    weights.group.on_restarted(replica)
    weights.loader.asleep.pop(replica, None)
    weights.loader.unsettled.discard(replica)
    if weights.current.is_original:
        await _serve_original(weights, replica)
    else:
        await restore(weights, replica, intact=False)


async def _admit_remote(weights: WeightsState, evidence: RemoteEvidence, replica: Replica) -> None:
    """Admit an external server, which may hold any weights, or record why it cannot serve."""
    current, loader = weights.current, weights.loader
    continuity = await evidence.continuity(replica)
    if continuity in (Continuity.BROKEN, Continuity.UNKNOWABLE):
        weights.push.on_transfer_lost(replica)
    if await sleep_status.is_asleep(replica):
        loader.asleep[replica] = loader.asleep.get(replica) or {*sleep_status.MEMORY}
        replica.set_trouble(IdleReason.ASLEEP)
        return
    loader.asleep.pop(replica, None)
    if weights.push.announced:  # Loading now could overwrite what the trainer is sending.
        is_lost = weights.push.transfer_began and continuity is Continuity.BROKEN
        replica.set_trouble(
            weights.missing_weights_reason(NO_FOLDER) if is_lost else IdleReason.MID_PUSH
        )
    elif continuity is Continuity.RELABELLED:
        replica.set_trouble(
            weights.missing_weights_reason("Another program has changed its weight_version.")
        )
    elif not (current.path or current.pushed or replica in loader.unsettled) and (
        other := await evidence.other_checkpoint(replica)
    ):
        why = (
            f"It has loaded {other} in place of {loader.origin}. Restart it, or use the state "
            "folder of the service that updated it, or else update it."
        )
        replica.set_trouble(weights.missing_weights_reason(why))
        logger.warning("%s", replica.trouble)
    elif current.is_original and replica not in loader.unsettled:
        # An external server stays paused if the service that paused it was killed.
        await (replica.backend.resume() if replica.halts else replica.backend.resume_if_paused())
        await _serve_original(weights, replica)
    elif (intact := evidence.is_holder(replica)) or not current.pushed:
        await restore(weights, replica, intact=intact)
    else:
        await _recognise(weights, evidence, replica)


async def _recognise(weights: WeightsState, evidence: RemoteEvidence, replica: Replica) -> None:
    """Admit a server by what it samples, since pushed weights cannot be loaded again."""
    with _idle_on_error(weights, replica):
        if not evidence.is_marked(replica):
            await evidence.mark(replica)
        found = None
        if evidence.probes:
            found = await weights.loader.reload(replica, weights.current, intact=True)
        if not (found and evidence.recognises(replica, found)):
            raise BadRequest(NO_FOLDER)
        _serve(weights, replica, found)


async def _serve_original(weights: WeightsState, replica: Replica) -> None:
    with _idle_on_error(weights, replica):
        await weights.loader.check_loadable(weights.current, whole=True)
        _serve(weights, replica, None)


def _serve(weights: WeightsState, replica: Replica, found: Probe | None) -> None:
    weights.loader.unsettled.discard(replica)
    weights.evidence.accept(replica, found, original=weights.current.is_original)
    replica.set_trouble(None)


@contextlib.contextmanager
def _idle_on_error(weights: WeightsState, replica: Replica) -> Iterator[None]:
    """If the block cannot give a replica its weights, leave it idle until the next update."""
    try:
        yield
    except TransientError:
        raise
    except (GymError, OSError) as error:
        replica.set_trouble(weights.missing_weights_reason(str(error)))
        logger.warning("%s", replica.trouble)
