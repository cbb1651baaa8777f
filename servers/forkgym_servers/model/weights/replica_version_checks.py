"""Keeps the evidence that a replica holds the current weights, which its tokens need to count."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
from collections.abc import Sequence

from forkgym.engines.base_server_client import ServerClient
from forkgym.engines.http_connection import Connection, TransientError, without_password
from forkgym.engines.replica import Replica
from forkgym.engines.replica_pool import ReplicaPool
from forkgym.errors import GymError
from forkgym_servers.model.weights.restart_detection import Continuity, RestartWatch
from forkgym_servers.model.weights.state_file import Probe, StoredEvidence

PROBE_TOKENS = 4
PROBE_TIMEOUT = 300.0
# An idle engine repeats itself to the last bit, and one optimizer step moves a logprob far more.
PROBE_TOLERANCE = 1e-6


async def probe(backend: ServerClient) -> Probe:
    """Sample greedily from a fixed prompt.

    This also tests newly loaded weights, since weights that hold NaN load without an error.
    """
    try:
        async with asyncio.timeout(PROBE_TIMEOUT):
            reply = await backend.probe(PROBE_TOKENS, temperature=0.0)
    except TimeoutError:
        label = backend.server.label
        raise TransientError(f"{label} sampled nothing in {PROBE_TIMEOUT:.0f} s.") from None
    return Probe(token_ids=list(reply.token_ids), logprobs=list(reply.logprobs))


def is_among(found: Probe, known: Sequence[Probe]) -> bool:
    """Return whether a probe matches any of the known ones."""
    close = functools.partial(math.isclose, abs_tol=PROBE_TOLERANCE)
    return any(
        found.token_ids == other.token_ids and all(map(close, found.logprobs, other.logprobs))
        for other in known
    )


class Evidence:
    """This base class serves embedded engines, which need no evidence.

    Only this service can reach them, and it admits each process once, right after starting it.
    """

    def restore_from(self, stored: StoredEvidence) -> None:
        pass

    def stored(self) -> StoredEvidence:
        return StoredEvidence()

    async def before_load(self, replica: Replica, *, replaces_all: bool) -> None:
        pass

    async def after_load(self, replica: Replica) -> None:
        """Raise `TransientError` if the process that was given the weights may be gone."""

    def accept(self, replica: Replica, found: Probe | None, *, original: bool) -> None:
        """Record that the replica holds the current weights, and how it samples with them."""

    def forget_holder(self, replica: Replica) -> None:
        """Record that the replica may hold other weights."""

    def forget_version(self) -> None:
        """Forget which replicas hold the current weights, because those are being replaced."""


class RemoteEvidence(Evidence):
    """This keeps evidence about external servers, which can restart without the service noticing.

    A server holds the current weights if it is the same process that was given them, or if it
    answers a fixed prompt exactly as a server with those weights did.
    """

    def __init__(self, replica_pool: ReplicaPool, servers: Sequence[Connection]) -> None:
        self._replica_pool = replica_pool
        pairs = list(zip(replica_pool.replicas, servers, strict=True))
        self.roots: dict[Replica, str] = {}
        """This holds the model that each server said it had loaded when it first answered."""
        self._urls = {replica: without_password(server.address[0]) for replica, server in pairs}
        self._watches = {replica: RestartWatch(server) for replica, server in pairs}
        self._holders: set[Replica] = set()
        # These replicas hold the original weights, which a restart cannot change.
        self._originals: set[Replica] = set()
        self.former_probes: list[Probe] = []
        """These show how servers sampled with the weights that the trainer is replacing."""
        self.probes: list[Probe] = []
        """These show how servers sample with the current weights.

        There can be several, because different GPUs differ in the last bits.
        """
        self._original_probes: list[Probe] = []
        self._rejected_probes: dict[Replica, Probe] = {}
        for replica in replica_pool.replicas:
            replica.verify = functools.partial(self._verify, replica)

    def restore_from(self, stored: StoredEvidence) -> None:
        self.probes, self._original_probes = stored.probes, stored.original_probes
        for replica, url in self._urls.items():
            self._watches[replica].label = stored.labels.get(url)
            if url in stored.holders:
                self._holders.add(replica)

    def stored(self) -> StoredEvidence:
        labels = {url: self._watches[replica].label for replica, url in self._urls.items()}
        return StoredEvidence(
            labels={url: label for url, label in labels.items() if label},
            holders=sorted(self._urls[replica] for replica in self._holders),
            probes=self.probes,
            original_probes=self._original_probes,
        )

    async def continuity(self, replica: Replica, *, adopt: bool = False) -> Continuity:
        """Check whether a server is still the marked process, and stop trusting it if not."""
        watch = self._watches[replica]
        found = await watch.continuity(replica.backend, adopt=adopt)
        if found is not Continuity.SAME:
            self._holders.discard(replica)
        if found is Continuity.BROKEN:
            watch.forget()
            self._rejected_probes.pop(replica, None)
        return found

    def is_holder(self, replica: Replica) -> bool:
        """Return whether the process given the current weights was there at the last check."""
        is_labelled = self._watches[replica].label is not None
        return replica in self._holders and (is_labelled or not replica.needs_verification)

    async def other_checkpoint(self, replica: Replica) -> str | None:
        """Return what a server says it has loaded in place of the weights that it started with."""
        loaded = await replica.backend.loaded_checkpoint()
        return None if loaded in self.roots.values() else loaded

    def is_marked(self, replica: Replica) -> bool:
        return self._watches[replica].is_marked

    async def mark(self, replica: Replica) -> None:
        self._holders.discard(replica)
        await self._watches[replica].mark(replica.backend)

    def unmark(self, replica: Replica) -> None:
        self._holders.discard(replica)
        self._watches[replica].forget()

    async def learn_original(self, replica: Replica) -> None:
        """Record how a halted server samples with the weights that it starts with."""
        await replica.backend.resume()
        found = await probe(replica.backend)
        await replica.backend.pause()
        if not is_among(found, self.probes):
            self._original_probes = self.probes = [*self.probes, found]

    def outdated_probes(self) -> list[Probe]:
        """Return the probes of servers that had lost the current weights."""
        return [*self._original_probes, *self._rejected_probes.values()]

    def recognises(self, replica: Replica, found: Probe) -> bool:
        """Return whether a probe matches the current weights, and remember it if it does not."""
        if not (is_known := is_among(found, self.probes)):
            self._rejected_probes[replica] = found
        return is_known

    def doubts_push(
        self, replica: Replica, found: Probe, continuity: Continuity, *, announced: bool
    ) -> bool:
        """Return whether a server that the trainer says it wrote to looks freshly started.

        A trainer may really send the original weights. It is believed if it paused first and
        the process is known to be the same, or if it sends them a second time.
        """
        is_known = replica in self._rejected_probes and is_among(
            found, [self._rejected_probes[replica]]
        )
        if not announced:
            return is_known
        if continuity is Continuity.UNKNOWABLE and is_among(found, self._original_probes):
            self._rejected_probes[replica] = found
            return not is_known
        return False

    async def before_load(self, replica: Replica, *, replaces_all: bool) -> None:
        if replaces_all or replica in self._originals or not self.is_marked(replica):
            await self.mark(replica)

    async def after_load(self, replica: Replica) -> None:
        if await self.continuity(replica) in (Continuity.BROKEN, Continuity.RELABELLED):
            label = replica.backend.server.label
            raise TransientError(f"{label} may have restarted while it was given weights.")

    def accept(self, replica: Replica, found: Probe | None, *, original: bool) -> None:
        self._holders.add(replica)
        replica.needs_verification = False
        self._rejected_probes.pop(replica, None)
        (self._originals.add if original else self._originals.discard)(replica)
        replica.weight_label = None if original else self._watches[replica].label
        if found and not is_among(found, self.probes):
            self.probes = [*self.probes, found][-len(self._watches) :]

    def forget_holder(self, replica: Replica) -> None:
        self._holders.discard(replica)

    def forget_version(self) -> None:
        self._holders.clear()
        self._originals.clear()
        self.former_probes = self.probes or self.former_probes
        self.probes = []

    async def check(self, replica: Replica) -> None:
        """Run the periodic check of a server's health, and of whether it has restarted."""
        watch = self._watches[replica]
        try:
            await watch.check_health(replica.backend)
        except GymError:
            replica.needs_verification = True
            raise
        if watch.is_marked and replica not in self._originals and not self._replica_pool.holds:
            await replica.verify_weights()

    async def close(self) -> None:
        await asyncio.gather(*(watch.close() for watch in self._watches.values()))

    async def _verify(self, replica: Replica) -> bool:
        """Return whether a replica still holds its admitted weights, and withdraw it if not."""
        before = replica.start_count, replica.halts
        if replica in self._originals:
            same = any(
                (model.name, model.root) == (replica.backend.model, self.roots[replica])
                for model in await replica.backend.server.models()
            ) and not await self.other_checkpoint(replica)
        else:
            same = await self._is_unchanged(replica)
        # Once the replica is halted for an update, its mark and its weights change on purpose.
        if (
            not same
            and before == (replica.start_count, replica.halts)
            and not self._replica_pool.holds
        ):
            replica.mark_down(
                f"{replica.backend.server.label} may have restarted, and must show its weights."
            )
        return same

    async def _is_unchanged(self, replica: Replica) -> bool:
        watch, backend = self._watches[replica], replica.backend
        found = await watch.continuity(backend)
        # An idle replica has no tokens to vouch for, but a restart calls for a new admission.
        if not replica.serving:
            return found is not Continuity.BROKEN
        if watch.label or (found is Continuity.SAME and not replica.needs_verification):
            return found is Continuity.SAME
        if self._replica_pool.holds:  # A paused engine samples nothing.
            return False
        halts, connection = replica.halts, await watch.check_health(backend)
        # The probe can fail, for example because a restarted server lacks the adapter.
        with contextlib.suppress(GymError):
            async with replica.while_up():
                sampled = await probe(backend)
            if is_among(sampled, self.probes) and halts == replica.halts:
                watch.mark_connection(connection)
                return True
        return False
