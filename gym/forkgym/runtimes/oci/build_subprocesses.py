"""Runs the host's programs that a build needs, and explains their failures."""

from __future__ import annotations

import asyncio
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from forkgym.errors import GymError
from forkgym.runtimes.container.id_mapping import as_container_root
from forkgym.runtimes.supervision.supervised_process import SupervisedProcess

TIMEOUT = 3600
START_WORKER = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from forkgym.runtimes.oci.worker.operations import main; main(sys.argv[2])"
)


def require_program(name: str, purpose: str) -> str:
    """Return the path of a program that Debian's package of the same name provides."""
    if path := shutil.which(name):
        return path
    raise GymError(
        f"{purpose} needs the program {name}. Install it (apt-get install {name}), or run "
        "`gym prepare` on a machine that has it and copy the cache."
    )


async def run_program(
    argv: Sequence[str], failure: str, env: Mapping[str, str] | None = None
) -> str:
    """Return the program's output. If it fails, raise an error that starts with `failure`."""
    with tempfile.TemporaryFile() as output:
        program = await SupervisedProcess.start(argv, env=env, output=output)
        try:
            status = await asyncio.wait_for(program.wait(), TIMEOUT)
        except TimeoutError:
            raise GymError(f"{failure}: it took more than {TIMEOUT} seconds.") from None
        finally:
            await program.stop()
        output.seek(0)
        text = output.read().decode(errors="replace").strip()
    if status:
        raise GymError(f"{failure}: {text[-2000:] or f'its exit status was {status}'}")
    return text


async def run_worker(scratch: Path, failure: str, operation: str, **arguments: Any) -> str:
    """Call a function of `worker/operations.py` as the containers' root, and return its output."""
    request = Path(tempfile.mkdtemp(dir=scratch), "request.json")
    request.write_text(json.dumps({"operation": operation, **arguments}, default=os.fspath))
    packages = str(Path(__file__).parents[3])
    python = [sys.executable, "-I", "-S", "-B", "-X", "utf8", "-c", START_WORKER]
    return await run_program(as_container_root([*python, packages, str(request)]), failure)
