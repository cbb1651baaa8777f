"""Keeps what a command's checks print, write and start from outlasting them."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep what the environment and its programs print out of the JSON."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextlib.contextmanager
def cleaning_up_leaks() -> Iterator[None]:
    """Give the environment its own temporary folder, and then remove what it leaves behind.

    That includes any child processes that are still running.
    """
    import psutil

    from forkgym.runtimes.container.launcher_process import stop_launchers

    with tempfile.TemporaryDirectory(prefix="gym-check-", ignore_cleanup_errors=True) as folder:
        tempfile.tempdir = os.environ["TMPDIR"] = folder
        try:
            yield
        finally:
            stop_launchers()  # A launcher that is killed leaves its folder behind.
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
