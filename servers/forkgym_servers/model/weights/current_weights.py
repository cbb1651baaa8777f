"""Tracks which weights are current, and whether the model is waiting for the trainer."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from forkgym.engines.protocol import TrainerWanted
from forkgym.engines.replica import Replica
from forkgym.engines.replica_pool import ReplicaPool
from forkgym.errors import Unavailable
from forkgym_servers.model.weights.loading import Loader, engine_gone
from forkgym_servers.model.weights.push_state import PushState
from forkgym_servers.model.weights.replica_version_checks import Evidence, RemoteEvidence
from forkgym_servers.model.weights.sampling_pause_reasons import IdleReason
from forkgym_servers.model.weights.state_file import Current, Entry, WeightsStateFile
from forkgym_servers.model.weights.weight_transfer_ranks import TransferGroup

logger = logging.getLogger("forkgym")


class WeightsState:
    """This holds the state that updates, trainer routes and replica admission share.

    `folder` has the served model's files, and `origin` is where its engines loaded it from. Code
    that changes this state or a replica's weights must hold `lock`.
    """

    def __init__(
        self,
        replica_pool: ReplicaPool,
        state_file: WeightsStateFile,
        evidence: Evidence,
        *,
        name: str,
        folder: Path,
        origin: str,
    ) -> None:
        self.replica_pool, self.folder, self.evidence = replica_pool, folder, evidence
        self.remote = evidence if isinstance(evidence, RemoteEvidence) else None
        self.loader = Loader(origin, evidence)
        self.lock = asyncio.Lock()
        self.group = TransferGroup(replica_pool)
        self.may_start = asyncio.Event()
        """This is clear while a dead embedded engine must wait for the others to wake."""
        self.may_start.set()
        self.on_version: Callable[[], None] = lambda: None
        self._state_file, self._name = state_file, name
        self._no_trainer_since: float | None = time.monotonic()
        stored = state_file.read(name)
        self.current, replica_pool.version = stored.current(), stored.version
        evidence.restore_from(stored.evidence)
        self.push = PushState(replica_pool, announced=stored.paused and bool(self.remote))
        if self.current.version:
            logger.info(
                "Going on with version %d of the weights. To start over, delete %s.",
                *(self.current.version, state_file.file),
            )

    @contextlib.asynccontextmanager
    async def replicas(self, *, every: bool = False) -> AsyncIterator[list[Replica]]:
        """Wait for a replica to be up, then take the lock and yield the replicas that are up.

        With `every`, also wait for each replica that is starting.
        """

        def are_up() -> bool:
            replicas = self.replica_pool.replicas
            if not any(r.up for r in replicas):
                self.may_start.set()  # The trainer is waiting for an engine.
                return False
            return not (every and any(r.starting for r in replicas))

        self._no_trainer_since = None
        while True:
            try:
                await self.replica_pool.wait_until(are_up)
            except Unavailable as error:
                raise error if self.replica_pool.failure else engine_gone(error) from None
            async with self.lock:
                if are_up():
                    yield [replica for replica in self.replica_pool.replicas if replica.up]
                    return

    async def store(self, current: Current, *, announced: bool | None = None) -> None:
        """Write the state to disk, and only then let `current` and `announced` take effect."""
        announced = self.push.announced if announced is None else announced
        written = current.model_dump()
        if self.remote and self.loader.unsettled and not (current.path or current.pushed):
            # External engines outlive the service. If it is killed now, the next service must
            # reload their weights.
            written |= {"path": self.loader.origin, "fingerprint": None}
        entry = Entry(**written, paused=announced, evidence=self.evidence.stored())
        await asyncio.to_thread(self._state_file.write, self._name, entry)
        self.current, self.replica_pool.version = current, current.version
        self.push.on_stored(announced=announced)
        self.on_version()

    async def disown(self, replicas: list[Replica]) -> None:
        """Stop vouching for the current version, which the trainer is overwriting."""
        self.evidence.forget_version()
        for replica in replicas:
            replica.set_trouble(IdleReason.UNNAMED)
        await self.store(self.current.model_copy(update={"pushed": True}))

    def trainer_wanted(self) -> TrainerWanted | None:
        """Return what the trainer must do before the model can sample again, if anything."""
        replica_pool = self.replica_pool
        idle = [r.trouble for r in replica_pool.replicas if r.up and r.trouble is not None]
        if self.lock.locked() or replica_pool.open or not (replica_pool.holds or idle):
            return None
        message = " ".join(sorted(replica_pool.holds) or dict.fromkeys(idle))
        is_asleep = any(why is IdleReason.ASLEEP or why is IdleReason.DISCARDED for why in idle)
        if not (replica_pool.holds or self.push.announced or self.push.transfer_began or is_asleep):
            return TrainerWanted(message, "weights_missing")
        # If no trainer has called yet, the pause or sleep began before this service started.
        since = self._no_trainer_since
        if since is not None and time.monotonic() - since > replica_pool.patience:
            return TrainerWanted(
                f"{message} If it was sending weights, repeat that.", "engine_paused"
            )
        return TrainerWanted(message)

    def missing_weights_reason(self, why: str) -> str:
        """Return the reason to report for a replica that is up without the current weights."""
        return (
            f"An engine does not hold version {self.current.version} of the weights. {why} Send "
            "it the weights, by a push or a path, with POST /v1/weights. The version may repeat."
        )
