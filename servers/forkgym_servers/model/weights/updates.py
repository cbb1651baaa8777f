"""Switches every replica to a new version of the weights, or leaves them all on the old one."""

from __future__ import annotations

import asyncio
import logging
from pathlib import Path

from forkgym.engines.replica import Replica
from forkgym.errors import Conflict, GymError
from forkgym_servers.model.weights import checkpoint_checks, replica_admission
from forkgym_servers.model.weights.current_weights import WeightsState
from forkgym_servers.model.weights.loading import engine_gone, fatal_error, on_replicas
from forkgym_servers.model.weights.replica_version_checks import RemoteEvidence, is_among, probe
from forkgym_servers.model.weights.restart_detection import Continuity
from forkgym_servers.model.weights.sampling_pause_reasons import IdleReason
from forkgym_servers.model.weights.state_file import Current, Probe

logger = logging.getLogger("forkgym")

SEND_AGAIN = "Call /pause, send the weights again, and name them."


class WeightsMissing(Conflict):
    code = "weights_missing"


async def update(weights: WeightsState, version: int, path: str | None) -> None:
    """Load `path` as `version`. Without a path, give that version to what the engines hold."""
    adapter = False
    if path is not None:
        await check_folder(weights, path)
        adapter = checkpoint_checks.is_adapter(Path(path))
    async with weights.replicas() as replicas:
        old, new = weights.current, await _next_weights(weights, version, path, adapter)
        is_repeat = version == old.version and new == old
        if is_repeat and all(replica.serving for replica in replicas):
            return
        may_repeat_version = is_repeat or not any(replica.serving for replica in replicas)
        may_repeat_version &= bool(path) or not weights.push.overwrote_current
        if version < old.version or (version == old.version and not may_repeat_version):
            raise Conflict(
                f"The weights are at version {old.version}. Give a higher one than that.",
                code="stale_version",
            )
        weights.loader.require_weights_awake(replicas)
        weights.replica_pool.hold(IdleReason.UPDATING)
        try:
            if path is None:
                replicas = await _halt_pushed_replicas(weights, replicas, new)
            else:
                replicas = await _serving_replicas(weights, replicas) if adapter else replicas
                await _halt(weights, replicas)
            await _switch(weights, replicas, new, whole=bool(path) and not adapter, path=path)
            await replica_admission.readmit_idle(weights)
            # A trainer that restarted along with the service would never call /resume.
            weights.push.end_inherited_pause()
        finally:
            weights.replica_pool.release(IdleReason.UPDATING)
    logger.info("Serving version %d of the weights.", version)


async def check_folder(weights: WeightsState, path: str) -> None:
    """Raise unless the folder holds weights, or an adapter, that fit the model."""
    await asyncio.to_thread(checkpoint_checks.check, Path(path), weights.folder)


async def _next_weights(
    weights: WeightsState, version: int, path: str | None, adapter: bool
) -> Current:
    """Describe the weights that this update will make current."""
    old = weights.current
    # Only this service can reach an embedded engine, so it knows whether the weights changed.
    if path is None:
        new = Current(pushed=True) if weights.remote or weights.push.received else old
        return new.model_copy(update={"version": version})
    mark = await asyncio.to_thread(checkpoint_checks.fingerprint, path)
    if not adapter:
        return Current(version=version, path=path, fingerprint=mark)
    marks = {
        "fingerprint": old.fingerprint or weights.loader.origin_fingerprint,
        "adapter_fingerprint": mark,
    }
    return old.model_copy(update={"version": version, "adapter": path, **marks})


async def _serving_replicas(weights: WeightsState, replicas: list[Replica]) -> list[Replica]:
    """Return the replicas that hold the current weights, which the update builds on."""
    if weights.push.announced:  # The trainer's pause turned out not to be for a push.
        await replica_admission.end_push(weights)
    if serving := [replica for replica in replicas if replica.serving]:
        return serving
    if up := [replica for replica in replicas if replica.up]:
        raise WeightsMissing(str(up[0].trouble))
    raise engine_gone(replicas[0].trouble)


async def _halt(weights: WeightsState, replicas: list[Replica]) -> list[Replica]:
    """Halt the replicas, or resume them all and raise if that fails."""
    if cause := fatal_error(await on_replicas(replicas, Replica.halt)):
        await on_replicas(replicas, weights.loader.resume)
        raise cause
    return replicas


async def _halt_pushed_replicas(
    weights: WeightsState, replicas: list[Replica], new: Current
) -> list[Replica]:
    """Halt and return the replicas that hold what the trainer has sent."""
    if weights.push.transfer_began:
        if not (replicas := [replica for replica in replicas if replica in weights.push.received]):
            raise WeightsMissing("No engine has finished the transfer. Send the weights again.")
    elif not weights.remote:
        replicas = await _serving_replicas(weights, replicas)
    if not (evidence := weights.remote):
        return await _halt(weights, replicas)
    if weights.push.announced:  # Whatever happens next, the old version must not serve again.
        await weights.disown(replicas)
    await _halt(weights, replicas)
    if not weights.push.announced and new.version > weights.current.version:
        await weights.disown(replicas)
    found: dict[Replica, Probe] = {}
    errors = await on_replicas(
        replicas, lambda replica: _check_pushed(weights, evidence, replica, found)
    )
    missed = WeightsMissing("It samples as it did before the trainer sent the weights.")
    behind = _missed_by_push(evidence, found)
    errors = [missed if r in behind else error for r, error in zip(replicas, errors, strict=True)]
    for replica, error in zip(replicas, errors, strict=True):
        if error:
            evidence.forget_holder(replica)
            replica.set_trouble(weights.missing_weights_reason(str(error)))
    if all(errors):
        faults = [error for error in errors if not isinstance(error, WeightsMissing)]
        raise (faults and fatal_error(faults)) or WeightsMissing(f"{errors[0]} {SEND_AGAIN}")
    return [replica for replica, error in zip(replicas, errors, strict=True) if not error]


async def _check_pushed(
    weights: WeightsState, evidence: RemoteEvidence, replica: Replica, found: dict[Replica, Probe]
) -> None:
    """Raise if a server may have lost the trainer's weights, or else record its probe."""
    backend, was_watched = replica.backend, weights.push.announced or evidence.is_marked(replica)
    continuity = await evidence.continuity(replica, adopt=True)
    if continuity is Continuity.BROKEN and was_watched:
        raise WeightsMissing(f"{backend.server.label} may have restarted since the pause.")
    if weights.loader.asleep.get(replica):
        return
    await backend.clear_cache()
    await backend.resume()
    sampled = await probe(backend)
    if evidence.doubts_push(replica, sampled, continuity, announced=weights.push.announced):
        raise WeightsMissing(f"{backend.server.label} has been sent no weights since it started.")
    found[replica] = sampled


def _missed_by_push(evidence: RemoteEvidence, found: dict[Replica, Probe]) -> set[Replica]:
    """Return the replicas that the push missed: they sample as before, while another does not."""
    outdated, former = evidence.outdated_probes(), evidence.probes or evidence.former_probes
    for old in ([*outdated, *former], [lost for lost in outdated if not is_among(lost, former)]):
        behind = {replica for replica, sampled in found.items() if is_among(sampled, old)}
        if len(behind) < len(found):
            return behind
    return set()


async def _switch(
    weights: WeightsState, replicas: list[Replica], new: Current, *, whole: bool, path: str | None
) -> None:
    """Load `new` into the halted replicas and make it current, or roll back on an error."""
    loader, were_serving = weights.loader, [replica for replica in replicas if replica.serving]
    loaded: dict[Replica, Probe | None] = {}

    async def load(replica: Replica) -> None:
        loaded[replica] = await loader.load(replica, new, whole=whole, adapter=bool(path))

    try:
        if whole and weights.remote:
            loader.unsettled.update(replicas)
            await weights.store(weights.current)
        if cause := fatal_error(await on_replicas(replicas, load)):
            if cause.status in (400, 503) or not path:
                raise cause
            raise checkpoint_checks.BadWeights(f"Version {new.version} was not loaded. {cause}")
        weights.evidence.forget_version()
        for replica, found in loaded.items():
            weights.evidence.accept(replica, found, original=False)
        await weights.store(new, announced=False)
    except GymError:
        await _roll_back(weights, replicas, were_serving, intact=not whole)
        raise
    loader.unsettled.difference_update(loaded)
    weights.push.on_version_named()
    for replica in weights.replica_pool.replicas:
        replica.set_trouble(
            None if replica in loaded else weights.missing_weights_reason("It was left out.")
        )


async def _roll_back(
    weights: WeightsState, replicas: list[Replica], were_serving: list[Replica], *, intact: bool
) -> None:
    """Restore the current weights on the replicas that were serving before a failed update."""
    for replica in replicas:
        weights.evidence.forget_holder(replica)
        replica.set_trouble(weights.missing_weights_reason("An update failed half way."))
    await on_replicas(
        were_serving, lambda replica: replica_admission.restore(weights, replica, intact=intact)
    )
    for replica in were_serving:
        if replica.up and not (weights.remote or weights.current.pushed or replica.serving):
            replica.mark_down("The engine is being restarted, after an update that failed.")
