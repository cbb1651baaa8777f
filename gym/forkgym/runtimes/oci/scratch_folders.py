"""Gives builds folders to work in, and removes those that a killed build left behind."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from forkgym.runtimes.container.id_mapping import as_container_root
from forkgym.runtimes.forkserver.venvs import exclusive
from forkgym.runtimes.oci.build_subprocesses import run_program


@contextlib.asynccontextmanager
async def scratch_folder(parent: Path) -> AsyncIterator[Path]:
    """Yield a new folder in `parent`. Its lock tells other processes that it is still in use."""
    with contextlib.ExitStack() as locks:
        async with exclusive(parent / "lock"):
            folder = Path(tempfile.mkdtemp(dir=parent))
            # This locks the new folder too, before anyone else can take it to be abandoned.
            unused = [path for path in parent.iterdir() if path.is_dir() and _lock(path, locks)]
        try:
            for abandoned in set(unused) - {folder}:
                await remove_folder(abandoned)
            yield folder
        finally:
            await remove_folder(folder)


async def remove_folder(folder: Path) -> None:
    """Remove `folder`, which may hold files that only the containers' root user can remove."""
    await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
    if folder.exists():
        command = as_container_root(["rm", "-rf", "--one-file-system", str(folder)])
        await run_program(command, f"Could not remove {folder}")


def _lock(folder: Path, locks: contextlib.ExitStack) -> bool:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        locks.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, FileNotFoundError):
        return False
    return True
