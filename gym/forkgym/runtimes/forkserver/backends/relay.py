"""Passes one sandboxed process's calls to the backend. The process never names its world."""

from __future__ import annotations

from forkgym.backend import Refused
from forkgym.runtimes.forkserver.backends.episode_state_snapshot import World
from forkgym.runtimes.forkserver.backends.worker_pool import BackendUsage, WorkerPool
from forkgym.runtimes.forkserver.worker.backend_messages import (
    MAX_REQUEST,
    REFUSED,
    TOOL_ERROR,
    encode_error,
)

# After an error the world is loaded again. If that were always free, a loop of errors could hold a
# worker and its own step for as long as it liked.
FREE_ERRORS = 10
TOO_LARGE = encode_error(Refused(f"The request is larger than {MAX_REQUEST >> 20} MB."))


class BackendRelay:
    """Implements `Relay`. It is forked with its process, so a standby keeps its own world."""

    def __init__(self, pool: WorkerPool, world: World, refusals: int = 0) -> None:
        self.pool, self.world, self.refusals = pool, world, refusals
        self.usage = BackendUsage()
        self.begin_command()

    def begin_command(self) -> None:
        self.calls_in_command = self._errors_in_command = 0
        self.usage.counts_loading = False

    async def serve(self, request: bytes) -> bytes:
        self.calls_in_command += 1
        reply = TOO_LARGE
        if len(request) <= MAX_REQUEST:
            reply, self.world = await self.pool.run("call", request, self.world, self.usage)
            failed = reply[:1] in (REFUSED, TOOL_ERROR)
            self._errors_in_command += failed
            self.usage.counts_loading = failed and self._errors_in_command > FREE_ERRORS
        self.refusals += reply[:1] == REFUSED
        return reply

    def fork(self) -> BackendRelay:
        return BackendRelay(self.pool, self.world, self.refusals)

    def digest(self) -> int:
        """Include the refusals, or a replay would be a place to make attempts uncounted."""
        return hash((self.world.digest, self.refusals))
