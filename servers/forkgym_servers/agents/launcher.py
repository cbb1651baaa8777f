"""Starts an agent's fork server, and runs one job through it for each episode."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
import sys
from collections.abc import Mapping
from typing import Any

from forkgym.endings import FailureKind
from forkgym.errors import GymError
from forkgym.runtimes.supervision.supervised_process import SupervisedProcess
from forkgym_servers.api.route_helpers import encoded

FORK_SERVER = "forkgym_servers.agents.fork_server"
STOP_SECONDS = 30.0


class Launcher:
    """Keeps a fork server running, which has imported `function` if there is one.

    `variables` are added to its environment, and `timeout` bounds the import.
    """

    def __init__(
        self, name: str, function: str | None, variables: Mapping[str, str], timeout: float
    ) -> None:
        self._name, self._function, self._timeout = name, function, timeout
        self._variables = _inherited_variables() | dict(variables)
        self._server: tuple[SupervisedProcess, socket.socket] | None = None
        self._lock = asyncio.Lock()

    async def start(self) -> None:
        """Start the fork server, or raise if it cannot load the function."""
        async with self._lock:
            await self._control()

    async def stop(self) -> None:
        """End the fork server and every agent that it started."""
        if server := self._server:
            self._server = None
            server[1].close()
            await server[0].stop()

    async def run(self, job: Mapping[str, Any], stop: asyncio.Future[None]) -> dict[str, Any]:
        """Run a job until it exits or `stop` is done, and return its keeper's report.

        The report is empty if the keeper died. Otherwise the job has no process left.
        """
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()

        def hang_up(_: object) -> None:
            with contextlib.suppress(OSError):
                ours.shutdown(socket.SHUT_WR)
            deadline.reschedule(loop.time() + STOP_SECONDS)

        report = bytearray()
        with ours, contextlib.suppress(TimeoutError, ConnectionError):
            with theirs:
                await self._hand_over(theirs)
            ours.setblocking(False)
            async with asyncio.timeout(None) as deadline:
                stop.add_done_callback(hang_up)
                try:
                    await loop.sock_sendall(ours, encoded(job) + b"\n")
                    while data := await loop.sock_recv(ours, 1 << 16):
                        report += data
                        if data.endswith(b"\n"):
                            return dict(json.loads(report))
                finally:
                    stop.remove_done_callback(hang_up)
        return {}

    async def _hand_over(self, channel: socket.socket) -> None:
        """Pass `channel` to the fork server, and restart that first if it has died."""
        async with self._lock:
            for _ in range(2):
                control = await self._control()
                with contextlib.suppress(ConnectionError, TimeoutError):
                    return await self._send(control, channel)
                await self.stop()
        raise self._error("Its fork server keeps dying.")

    async def _send(self, control: socket.socket, channel: socket.socket) -> None:
        async with asyncio.timeout(self._timeout):
            while True:
                with contextlib.suppress(BlockingIOError):
                    socket.send_fds(control, [b"\0"], [channel.fileno()])
                    return
                await asyncio.sleep(0.01)

    async def _control(self) -> socket.socket:
        if self._server:
            return self._server[1]
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.setblocking(False)
        with theirs:
            argv = [sys.executable, "-P", "-m", FORK_SERVER, str(theirs.fileno())]
            argv += [self._function] if self._function else []
            process = await SupervisedProcess.start(
                argv, env=self._variables, pass_fds=[theirs.fileno()]
            )
        self._server = process, ours
        try:
            async with asyncio.timeout(self._timeout):
                said = await asyncio.get_running_loop().sock_recv(ours, 1 << 16)
        except TimeoutError:
            said = f"It did not load within {self._timeout:g} s. Raise --env-timeout.".encode()
        except BaseException:
            await self.stop()
            raise
        if said != b"\0":
            await self.stop()
            raise self._error(said.decode() or "Its process exited while it was being loaded.")
        return ours

    def _error(self, cause: str) -> GymError:
        message = f"The agent {self._name} cannot start. {cause}"
        return GymError(message, code=FailureKind.AGENT_ERROR.value)


def _inherited_variables() -> dict[str, str]:
    """Return the service's variables without its settings, which may hold keys."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GYM_")}
    # A cluster's proxy cannot reach this machine's loopback.
    direct = variables.get("no_proxy") or variables.get("NO_PROXY")
    direct = direct if direct == "*" else ",".join(filter(None, [direct, "127.0.0.1"]))
    return variables | {"no_proxy": direct, "NO_PROXY": direct}
