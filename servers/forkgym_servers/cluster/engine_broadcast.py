"""Keeps every worker informed of the state of the service's engines."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence
from pathlib import Path

from forkgym.engines.busy_time import Span
from forkgym.engines.replica_pool import ReplicaPool
from forkgym.errors import GymError
from forkgym.tokens.tokenizer import format_of
from forkgym_servers.cluster.replica_pool_mirror import Snapshot
from forkgym_servers.cluster.tokenizer_files import TokenizerFiles
from forkgym_servers.cluster.worker import Report
from forkgym_servers.cluster.worker_pool import SILENT_SECONDS, WorkerHandle


class EngineBroadcast:
    """The broadcast sends each worker a snapshot of the replica pool whenever the pool changes.

    Each change raises a revision number, so a pause can wait until every worker has applied it.
    """

    def __init__(self) -> None:
        self._replica_pool: ReplicaPool | None = None
        self._tokenizer: TokenizerFiles | None = None
        self._revision = 0
        self._applied: dict[WorkerHandle, int] = {}
        self._changed = asyncio.Event()

    async def publish(
        self, replica_pool: ReplicaPool, tokenizer: Path, model_format: str | None
    ) -> None:
        """Start broadcasting this replica pool.

        The tokenizer's files are sent too, so that no node can tokenize with different ones.
        """
        chosen = model_format or format_of(replica_pool.tokenizer).name
        self._tokenizer = await asyncio.to_thread(TokenizerFiles.read, tokenizer, chosen)
        self._replica_pool, replica_pool.on_change = replica_pool, self._publish_change
        for replica in replica_pool.replicas:
            replica.on_halt = self._wait_until_applied
        self._publish_change()

    async def deliver(self, member: WorkerHandle) -> None:
        """Send a worker each new snapshot, for as long as the worker lives."""
        self._applied[member] = 0
        verifying = asyncio.create_task(self._verify_for(member))
        try:
            while True:
                while not self._replica_pool or self._applied[member] == self._revision:
                    await self._changed.wait()
                revision, files = self._revision, None if self._applied[member] else self._tokenizer
                await member.call(
                    "follow", Snapshot.of(self._replica_pool), files, timeout=SILENT_SECONDS
                )
                self._applied[member] = revision
                self._wake()
        except GymError as error:
            member.give_up(f"could not follow the engines ({error})")
        finally:
            verifying.cancel()
            del self._applied[member]
            self._wake()

    def record_report(self, report: Report) -> None:
        """Add a worker's finished turns to each replica's count.

        The supervisor considers an engine worth restarting if it has served turns.
        """
        replicas = self._replica_pool.replicas if self._replica_pool else ()
        for replica, turns in zip(replicas, report.finished_turns, strict=False):
            replica.finished_turns += turns
        self.record_busy(report.busy)

    def record_busy(self, busy: Sequence[list[Span]]) -> None:
        """Add the times at which a worker had calls at each replica."""
        replicas = self._replica_pool.replicas if self._replica_pool else ()
        for replica, spans in zip(replicas, busy, strict=False):
            replica.busy.merge(spans)

    async def _verify_for(self, member: WorkerHandle) -> None:
        """Verify weights for a worker, on servers that have no version label that it could read."""
        answered: tuple[object, ...] = ()
        try:
            while True:
                request = await member.call("next_verify_request", *answered)
                assert self._replica_pool
                replica, verdict = self._replica_pool.replicas[request.replica], False
                replica.needs_verification |= request.doubted
                with contextlib.suppress(GymError):
                    verdict = replica.serving and await replica.verify_weights()
                answered = request, verdict and replica.start_count == request.life
        except GymError as error:
            member.give_up(f"could not verify the engines ({error})")

    async def _wait_until_applied(self) -> None:
        """Publish the current state, and wait until every worker has applied it."""
        self._publish_change()
        revision = self._revision
        while any(applied < revision for applied in self._applied.values()):
            await self._changed.wait()

    def _publish_change(self) -> None:
        self._revision += 1
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
