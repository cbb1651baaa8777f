"""Asks `nvidia-smi` about this machine's driver and GPUs."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from typing import NamedTuple

from forkgym.errors import GymError
from forkgym_servers.doctor.child_process import run_program

FIELDS = "index,uuid,name,memory.total,memory.used,ecc.errors.uncorrected.volatile.total"


class Gpu(NamedTuple):
    """Memory is in MiB. A figure that the GPU does not report is 0."""

    number: str
    uuid: str
    name: str
    total: int
    used: int
    memory_errors: int


def is_installed() -> bool:
    return shutil.which("nvidia-smi") is not None


async def versions() -> tuple[str, str]:
    """Return the driver's version, and the newest version of CUDA that it can run."""
    driver = (await _ask("--query-gpu=driver_version", "--format=csv,noheader")).partition("\n")[0]
    cuda = re.search(r"CUDA (?:UMD )?Version\s*: (\d+\.\d+)", await _ask())
    return driver, cuda[1] if cuda else ""


async def visible_gpus() -> list[Gpu]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES allows, in its order."""
    table = await _ask(f"--query-gpu={FIELDS}", "--format=csv,noheader,nounits")
    rows = [[cell.strip() for cell in line.split(",")] for line in table.splitlines()]
    gpus = [
        Gpu(row[0], row[1], row[2], *(int(cell) if cell.isdecimal() else 0 for cell in row[3:]))
        for row in rows
        if len(row) == len(Gpu._fields)
    ]
    if (allowed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    names = [name.strip() for name in allowed.split(",") if name.strip()]
    return [
        gpu for name in names for gpu in gpus if gpu.number == name or gpu.uuid.startswith(name)
    ]


async def used_memory() -> dict[str, int]:
    """Return the MiB in use on each visible GPU by its UUID, or nothing if that is unknown."""
    with contextlib.suppress(GymError):
        if is_installed():
            return {gpu.uuid: gpu.used for gpu in await visible_gpus() if gpu.total}
    return {}


async def _ask(*arguments: str) -> str:
    code, output = await run_program([shutil.which("nvidia-smi") or "nvidia-smi", *arguments])
    if code:
        raise GymError(f"nvidia-smi failed with code {code}: {' '.join(output.split())[:400]}")
    return output
