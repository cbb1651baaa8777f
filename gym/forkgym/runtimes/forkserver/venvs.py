"""Builds a virtual environment in the cache for an environment's `requirements`.

uv installs the packages. It gets pip's index variables, but does not read pip's config files.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import hashlib
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from forkgym.errors import GymError
from forkgym.runtimes.supervision.supervised_process import SupervisedProcess

log = logging.getLogger("forkgym")

INSTALL_TIMEOUT = 3600
NO_DEPS = "--no-deps"
PIP_SETTINGS = {"PIP_INDEX_URL": "UV_DEFAULT_INDEX", "PIP_EXTRA_INDEX_URL": "UV_INDEX"}


@contextlib.asynccontextmanager
async def exclusive(lock: Path) -> AsyncIterator[None]:
    """Keep other services that share this cache out of the block."""
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        file = lock.open("a")
    except OSError as error:
        raise GymError(
            f"Cannot write to the cache at {lock.parent} ({error.strerror}). "
            "Set GYM_CACHE_DIR to a folder of your own."
        ) from None
    with file:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await asyncio.sleep(0.2)
        yield


async def venv_python(
    name: str, requirements: Sequence[str], cache_dir: Path, base: str | None
) -> Path:
    """Return the virtual environment's Python, after building it if it is not complete."""
    base = base or os.path.realpath(sys.executable)
    digest = hashlib.sha256(repr((base, sorted(requirements))).encode()).hexdigest()[:12]
    folder = cache_dir / "side" / f"{name}-{digest}"
    python, complete = folder / "bin" / "python", folder / "complete"
    async with exclusive(folder.with_name(folder.name + ".lock")):
        if not (complete.exists() and python.exists()):
            log.info("Installing the packages of %s in %s. This happens once.", name, folder)
            shutil.rmtree(folder, ignore_errors=True)
            await _uv(folder, "venv", "--no-project", "--python", base, str(folder))
            # The packages are copied, as an environment may unpack files over the installed ones.
            install = ("pip", "install", "--link-mode=copy", "--python", str(python))
            options = [each for each in requirements if each == NO_DEPS]
            packages = [each for each in requirements if each != NO_DEPS]
            await _uv(folder, *install, *options, "--", *packages)
            complete.touch()
    return python


async def _uv(folder: Path, *arguments: str) -> None:
    from uv import find_uv_bin

    env = {ours: os.environ[pips] for pips, ours in PIP_SETTINGS.items() if pips in os.environ}
    env |= {"UV_PYTHON_DOWNLOADS": "never", **os.environ}
    # uv runs outside the working folder, so the settings of the user's own project do not apply.
    argv = [find_uv_bin(), "--directory", str(folder.parent), "--quiet", *arguments]
    with tempfile.TemporaryFile() as output:
        program = await SupervisedProcess.start(argv, env=env, output=output)
        try:
            code = await asyncio.wait_for(program.wait(), INSTALL_TIMEOUT)
        except TimeoutError:
            code = -1
        finally:
            await program.stop()
        if code:
            output.seek(0)
            uv_output = output.read().decode(errors="replace").strip()[-1500:] or "It timed out."
            raise GymError(
                f"Could not build the virtual environment {folder}. It needs a package index (set "
                f"UV_DEFAULT_INDEX for a mirror) and a Python that its packages support (see "
                f"--side-python). uv said:\n{uv_output}"
            )
