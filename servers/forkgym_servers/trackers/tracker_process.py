"""Runs one tracker's library, apart from the service, as `python -m`.

Only a process can be killed when it hangs, and keeps the library's imports, threads and memory out
of the service. It reads one JSON request from each line of its input, and answers it with a line.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

import orjson
import psutil

from forkgym_servers.trackers import chart_point_journal
from forkgym_servers.trackers.protocol import TrackedRun, Tracker
from forkgym_servers.trackers.registry import TRACKERS

TURN_SECONDS = 1.0
"""After this long, a request is answered with what is sent so far, so that runs take turns."""
KEPT_BACK = "This transcript was kept back by --transcript-interval 0."
"""A tracker finds its place by counting its points, so one that is kept back needs a stand-in."""


class OpenRun:
    """Copies one run's points from its journal to its tracker."""

    def __init__(self, tracker: Tracker, path: Path, sends_transcripts: bool) -> None:
        self._tracker, self._path, self._sends_transcripts = tracker, path, sends_transcripts
        self._position = self._offset = self._lines = 0

    def send(self, lines: int, closing_status: str | None) -> dict[str, Any]:
        """Send the journal up to this many lines, and then close the run if there is a status."""
        dropped, deadline = [], time.monotonic() + TURN_SECONDS
        if not self._lines and 0 < lines < self._tracker.held:
            dropped.append(
                f"the first {self._tracker.held} points of {self._path}, because it has that many "
                "from a later state of the run. The state folder may have been restored."
            )
        unread = chart_point_journal.complete_lines(self._path, self._offset)
        for line in itertools.islice(unread, max(lines - self._lines, 0)):
            self._lines, self._offset = self._lines + 1, self._offset + len(line)
            if not (point := chart_point_journal.point_in(line)):
                dropped.append(f"the point in line {self._lines} of {self._path}, which is damaged")
                continue
            if "texts" in point and not self._sends_transcripts:
                point["texts"] = dict.fromkeys(point["texts"], KEPT_BACK)
            if self._position >= self._tracker.held and (
                what := self._tracker.write(self._position, point)
            ):
                dropped.append(what)
            self._position += 1
            if time.monotonic() > deadline:
                break
        else:
            if self._lines < lines:
                raise OSError(f"{self._path} has lost points. Restart the service.")
        if is_closed := closing_status is not None and self._lines >= lines:
            self._tracker.close(str(closing_status))
        return {"sent": self._lines, "is_closed": is_closed, "dropped": dropped}


def kill_tree(pid: int) -> None:
    """Kill a process and its children, such as W&B's uploader, which has a session of its own."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        for each in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.Error):
                each.kill()


def _die_with(service: int) -> None:
    while os.getppid() == service:
        time.sleep(0.1)
    kill_tree(os.getpid())


def main(name: str, target: str, service: int) -> None:
    threading.Thread(target=_die_with, args=[service], daemon=True).start()
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1):  # Libraries print, and ask for keys.
        os.dup2(nowhere, stream)
    runs: dict[str, OpenRun] = {}
    for request in map(orjson.loads, requests):
        run = TrackedRun(*request["run"])
        try:
            if run.id not in runs:
                tracker = TRACKERS[name](target, run)
                runs[run.id] = OpenRun(tracker, Path(request["journal"]), run.sends_transcripts)
            reply = runs[run.id].send(request["lines"], request["closing_status"])
            if reply["is_closed"]:
                del runs[run.id]
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"[:500]}
        replies.write(orjson.dumps(reply, option=orjson.OPT_APPEND_NEWLINE))
        replies.flush()
    kill_tree(os.getpid())


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
