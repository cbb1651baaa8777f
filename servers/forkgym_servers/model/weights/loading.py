"""Loads weights into one replica, and runs such work on several replicas at once."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from forkgym.engines.http_connection import TransientError
from forkgym.engines.replica import Replica
from forkgym.errors import BadRequest, Conflict, GymError
from forkgym_servers.model.weights import checkpoint_checks
from forkgym_servers.model.weights.replica_version_checks import Evidence, probe
from forkgym_servers.model.weights.state_file import Current, Probe

NO_FOLDER = "The trainer sent them directly, so they cannot be loaded again."


class Loader:
    """The loader puts weights into replicas, and tracks their sleep and unfinished loads.

    `origin` is the folder or name that the engines load their weights from when they start.
    """

    def __init__(self, origin: str, evidence: Evidence) -> None:
        self.origin, self.origin_fingerprint = origin, checkpoint_checks.fingerprint(origin)
        self.asleep: dict[Replica, set[str]] = {}
        """This holds the parts of each replica that are asleep, as vLLM's tags."""
        self.unsettled: set[Replica] = set()
        """These replicas began to load a folder that has not become the current weights."""
        self._evidence = evidence

    async def load(
        self, replica: Replica, weights: Current, *, whole: bool, adapter: bool
    ) -> Probe | None:
        """Load the full weights, the adapter or neither into a halted replica, and resume it.

        Return a probe of how the replica then samples, or None if it is asleep.
        """
        backend = replica.backend
        await self._evidence.before_load(replica, replaces_all=whole)
        if backend.adapter and (whole or not weights.adapter):
            await backend.use_adapter(None, None)
        if whole:
            await replica.before_load(weights.path or self.origin)
            self.unsettled.add(replica)
            await backend.load_weights(weights.path or self.origin)
        if adapter and weights.adapter:
            await replica.before_load(weights.adapter)
            await backend.use_adapter(f"forkgym-{weights.version}", weights.adapter)
        await backend.clear_cache()
        await self.resume(replica)
        found = None if self.asleep.get(replica) else await probe(backend)
        await self._evidence.after_load(replica)
        return found

    def require_weights_awake(self, replicas: Sequence[Replica]) -> None:
        """Refuse to write weights into memory that an engine has given up, which would kill it."""
        if any("weights" in self.asleep.get(replica, ()) for replica in replicas):
            raise Conflict("The engine is asleep. Call /wake_up first.", code="engine_asleep")

    async def resume(self, replica: Replica) -> None:
        """Resume a replica unless it sleeps, when vLLM would run on memory that it has given up."""
        if not self.asleep.get(replica):
            await replica.backend.resume()

    async def reload(self, replica: Replica, current: Current, *, intact: bool) -> Probe | None:
        """Give a replica the current weights. If it is `intact`, it lacks at most the adapter."""
        await self.check_loadable(current, whole=not intact)
        await replica.halt()
        whole = not intact and (current.path is not None or replica in self.unsettled)
        return await self.load(replica, current, whole=whole, adapter=True)

    async def check_loadable(self, current: Current, *, whole: bool) -> None:
        """Raise unless the folders of the current weights still hold what was loaded from them."""
        if current.pushed and whole:
            raise BadRequest(NO_FOLDER)
        marks = {current.adapter: current.adapter_fingerprint} if current.adapter else {}
        if whole:
            marks[current.path or self.origin] = current.fingerprint or self.origin_fingerprint
        for folder, mark in marks.items():
            if not await asyncio.to_thread(checkpoint_checks.has_fingerprint, folder, mark):
                raise BadRequest(f"{folder} has changed or is gone.")


async def on_replicas(
    replicas: Sequence[Replica], work: Callable[[Replica], Awaitable[object]]
) -> list[GymError | None]:
    """Run `work` on all the replicas at once, and return each one's error or None.

    A replica that does not answer is taken out of service.
    """

    async def attempt(replica: Replica) -> GymError | None:
        try:
            async with replica.while_up():
                await work(replica)
        except GymError as error:
            if isinstance(error, TransientError) and replica.up:
                replica.mark_down(str(error))
            return error
        except OSError as error:
            return checkpoint_checks.BadWeights(f"A folder of weights cannot be read: {error}.")
        return None

    return await asyncio.gather(*map(attempt, replicas))


def fatal_error(errors: Sequence[GymError | None]) -> GymError | None:
    """Return the error that should fail a call to all replicas, if there is one.

    A dead replica fails the call only if all are dead, since it catches up when it returns.
    """
    if refusals := [error for error in errors if error and not isinstance(error, TransientError)]:
        return refusals[0]
    return engine_gone(errors[0]) if all(errors) else None


def engine_gone(cause: object) -> GymError:
    return GymError(
        f"{cause} Repeat the request: it waits for the engine to come back.",
        status=503,
        code="engine_unavailable",
    )
