"""Turns a fork of the fork server into an agent's command, in a folder of its own."""

from __future__ import annotations

import os
import signal
from pathlib import Path
from typing import Any


def run(job: dict[str, Any], result: int, errors: int) -> None:
    """Write the job's files, and replace this process with its command."""
    os.dup2(result, 1)
    os.dup2(errors, 2)
    try:
        os.makedirs(job["cwd"], mode=0o700)
        for name, text in job["files"].items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text, encoding="utf-8", errors="replace")
        os.chdir(job["cwd"])
        os.dup2(os.open(job["stdin"], os.O_RDONLY), 0)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these two.
            signal.signal(number, signal.SIG_DFL)
        os.execvp(job["argv"][0], job["argv"])
    except (OSError, ValueError) as error:
        os.write(2, f"It could not be started: {error}".encode(errors="replace"))
        os.kill(os.getpid(), signal.SIGKILL)  # Any exit code might be one that the user accepts.
