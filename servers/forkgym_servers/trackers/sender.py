"""Keeps one tracker up to date with the runs' journals, through that tracker's process."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import logging
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from forkgym_servers.trackers import tracker_process
from forkgym_servers.trackers.chart_point_journal import Journal
from forkgym_servers.trackers.protocol import TrackedRun
from forkgym_servers.trackers.registry import TRACKERS, Destination

log = logging.getLogger("forkgym")

REPLY_SECONDS = 300.0
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 2.0, 300.0


class TrackerFailed(Exception):
    """Reports an error of the tracker's library, or the loss of its process."""


@dataclass
class Delivery:
    """Says how far one tracker has come with one run."""

    run: TrackedRun
    journal: Journal
    closing_status: str | None = None
    sent: int | None = None
    """This is None until the current process has opened the run."""
    failures: int = 0
    retry_at: float = 0.0

    @property
    def has_work(self) -> bool:
        return self.sent != self.journal.lines or self.closing_status is not None


class Sender:
    """Sends in the background, and retries for as long as the service runs.

    A marker file says that a run is not complete in this tracker, so a later service goes on.
    """

    def __init__(self, destination: Destination, folder: Path) -> None:
        self._destination, self._folder = destination, folder
        self._suffix = f"unsent-{hashlib.sha256(str(destination).encode()).hexdigest()[:12]}"
        self._deliveries: dict[str, Delivery] = {}
        self._process: asyncio.subprocess.Process | None = None
        self._busy_since: float | None = None
        self._failures = 0  # These are in a row, whatever their runs.
        self._changed = asyncio.Event()
        self._task = asyncio.create_task(self._keep_sending())

    def marker(self, run_id: str) -> Path:
        return self._folder / f"{run_id}.{self._suffix}"

    def update(self, run: TrackedRun, journal: Journal, closing_status: str | None) -> None:
        """Note that a run has begun or has new points, or with a status that it has stopped."""
        delivery = self._deliveries.setdefault(run.id, Delivery(run, journal))
        delivery.journal, delivery.closing_status = journal, closing_status
        if delivery.has_work:
            self._changed.set()

    def forget(self, run_id: str) -> None:
        if delivery := self._deliveries.pop(run_id, None):
            self._report_unsent(delivery, "They are dropped, because the run was deleted.")

    async def flush(self, seconds: float) -> None:
        """Wait for the runs to be closed, but not for a tracker that is failing or hung.

        The time that the tracker has already spent on its current request counts.
        """
        began = time.monotonic()
        while (
            time.monotonic() < min(self._busy_since or began, began) + seconds
            and not self._failures
            and any(not delivery.failures for delivery in self._deliveries.values())
        ):
            await asyncio.sleep(0.02)

    async def stop(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        await self._kill()
        for delivery in self._deliveries.values():
            self._report_unsent(
                delivery,
                "The next service with this --state-dir and --tracker sends them, but gym rollout "
                "without --state-dir drops them. If the tracker is only slow, raise "
                "--tracker-flush-timeout.",
            )

    def _report_unsent(self, delivery: Delivery, consequence: str) -> None:
        if not (lines := delivery.journal.lines):
            return
        log.warning(
            "The tracker %s has not confirmed %d of the %d points of run %s. %s",
            *(self._destination, lines - (delivery.sent or 0) or lines, lines),
            *(delivery.run.id, consequence),
        )

    async def _keep_sending(self) -> None:
        while True:
            self._changed.clear()
            for delivery in list(self._deliveries.values()):
                is_due = delivery.has_work and delivery.retry_at <= time.monotonic()
                if is_due and delivery.run.id in self._deliveries:
                    await self._try_to_send(delivery)
            retries = [each.retry_at for each in self._deliveries.values() if each.has_work]
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(retries) - time.monotonic() if retries else None):
                    await self._changed.wait()

    async def _try_to_send(self, delivery: Delivery) -> None:
        run, lines, status = delivery.run, delivery.journal.lines, delivery.closing_status
        request = {"run": [*run], "journal": str(delivery.journal.path), "lines": lines}
        try:
            reply = await self._ask(request | {"closing_status": status})
        except (TrackerFailed, OSError, ValueError) as error:
            await self._kill()
            for each in self._deliveries.values():  # The process may have died with their points.
                each.sent = None
            delivery.failures, self._failures = delivery.failures + 1, self._failures + 1
            wait = _pause_after(max(delivery.failures, self._failures))
            delivery.retry_at = time.monotonic() + wait
            log.warning(
                "The tracker %s failed, so the points of run %s wait on disk. The next try is in "
                "%g s. %s",
                *(self._destination, run.id, wait, error),
            )
            await asyncio.sleep(_pause_after(self._failures))  # Each try starts a process.
            return
        self._failures = 0
        for what in reply["dropped"]:
            log.warning("The tracker %s dropped %s", self._destination, what)
        if delivery.failures:
            log.info("The tracker %s takes run %s again.", self._destination, run.id)
        delivery.failures, delivery.sent = 0, None if reply["is_closed"] else reply["sent"]
        is_current = (lines, status) == (delivery.journal.lines, delivery.closing_status)
        if reply["is_closed"] and is_current:
            self._deliveries.pop(run.id, None)
            if status != "running":
                with contextlib.suppress(OSError):
                    self.marker(run.id).unlink()

    async def _ask(self, request: dict[str, Any]) -> Any:
        self._busy_since = time.monotonic()
        try:
            async with asyncio.timeout(REPLY_SECONDS):
                process = self._process = self._process or await self._start()
                assert process.stdin and process.stdout
                if process.returncode is None and not process.stdin.is_closing():
                    process.stdin.write(orjson.dumps(request, option=orjson.OPT_APPEND_NEWLINE))
                line = await process.stdout.readline()
        except TimeoutError:
            raise TrackerFailed(f"It gave no reply in {REPLY_SECONDS:g} s.") from None
        finally:
            self._busy_since = None
        if not line:
            raise TrackerFailed(f"Its process ended. {self._log_path} may say why.")
        if "error" in (reply := orjson.loads(line)):
            raise TrackerFailed(reply["error"])
        return reply

    @property
    def _log_path(self) -> Path:
        return self._folder / f"{self._destination.name}.log"

    async def _start(self) -> asyncio.subprocess.Process:
        """Start the process in our own folder, since libraries read files in the current one."""
        variables = {name: value for name, value in os.environ.items() if name[:4] != "GYM_"}
        with self._log_path.open("wb") as errors:
            return await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", tracker_process.__name__),
                *(*self._destination, str(os.getpid())),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                cwd=self._folder,
                env=TRACKERS[self._destination.name].environment(variables),
                start_new_session=True,  # Ctrl-C is for the service to handle.
                limit=1 << 24,
            )

    async def _kill(self) -> None:
        process, self._process = self._process, None
        if process and process.returncode is None:
            tracker_process.kill_tree(process.pid)
            with contextlib.suppress(TimeoutError):  # A hung file system can delay even SIGKILL.
                await asyncio.wait_for(process.wait(), 1)


def _pause_after(failures: int) -> float:
    return min(FIRST_RETRY_SECONDS * 4.0 ** min(failures - 1, 9), LAST_RETRY_SECONDS)
