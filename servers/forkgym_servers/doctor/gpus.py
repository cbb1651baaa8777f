"""Checks that the driver fits the installed torch, and that the GPUs have room for the engines."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from importlib import util
from pathlib import Path
from typing import Any

from forkgym.checking.environment_under_test import Broken, NotApplicable
from forkgym_servers.doctor import nvidia_smi
from forkgym_servers.doctor.protocol import Check, warning
from forkgym_servers.doctor.setup_under_test import SetupUnderTest
from forkgym_servers.model import hardware, parallelism
from forkgym_servers.model.engine_commands import flag_name
from forkgym_servers.model.settings import ModelSettings

NAMES = ("driver", "gpus")

OLDEST_DRIVER_FOR_CUDA = {12: 525, 13: 580}
VLLM_MEMORY_SHARE = 0.92  # This is vLLM's default gpu_memory_utilization.
OVERHEAD_MIB = 1536  # `nvidia-smi` shows the driver's reserve and vLLM's future context as free.
REPAIR_DRIVER = (
    "Make `nvidia-smi` work. After a driver upgrade that takes a reboot, and a container must be "
    "started with its GPUs, as with `docker run --gpus all`."
)


def checks(setup: SetupUnderTest) -> Iterator[Check]:
    yield Check("driver", _driver, REPAIR_DRIVER)
    yield Check("gpus", _gpus, REPAIR_DRIVER, needs=("driver",))


def vllm_argument(settings: ModelSettings, name: str) -> Any:
    """Return the user's value of one of vLLM's arguments, however its name is spelled."""
    given = {flag_name(key): value for key, value in settings.vllm_args.items()}
    return given.get(flag_name(name))


def gpus_needed(settings: ModelSettings) -> int:
    """Return the fewest GPUs on which the engines can start."""
    return settings.replicas * parallelism.gpus_used(settings.vllm_args)


def gpus_of_a_replica(settings: ModelSettings, visible: int) -> int:
    """Return how many GPUs a replica takes on a machine with this many.

    Before its download, a model is assumed to allow any split.
    """
    is_split = settings.replicas > 1 and settings.engine != "transformers"
    share, folder = visible // settings.replicas if is_split else 1, Path(settings.model or "")
    vllm_args = parallelism.spread_over(share, settings.vllm_args, folder.expanduser())
    return parallelism.gpus_used(vllm_args)


def torch_cuda() -> str | None:
    """Return the version of CUDA that torch was built for, without importing torch."""
    spec = util.find_spec("torch")
    if not (spec and spec.origin and (file := Path(spec.origin).with_name("version.py")).exists()):
        return None
    found = re.search(r"^cuda\b.*= *['\"](\d+\.\d+)", file.read_text(), re.MULTILINE)
    return found[1] if found else None


def require_gpus(setup: SetupUnderTest) -> None:
    setup.require_local_engines()
    if not (nvidia_smi.is_installed() or hardware.has_gpu()):
        raise NotApplicable("This machine has no NVIDIA GPU.")
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        raise NotApplicable("CUDA_VISIBLE_DEVICES hides every GPU.")


def _warn_of_a_fall_back(settings: ModelSettings, reason: str) -> None:
    """A container that was started without its GPUs would otherwise pass every check."""
    if (
        settings.engine == "auto"
        and hardware.installed("vllm")
        and not hardware.vllm_is_cpu_build()
    ):
        raise warning(
            f"{reason} The installed vLLM needs one, so transformers would serve on the CPU.",
            f"{REPAIR_DRIVER} If the CPU is what you want, pass --engine transformers.",
        )


async def _driver(setup: SetupUnderTest) -> str:
    setup.require_local_engines()
    try:
        require_gpus(setup)
    except NotApplicable as reason:
        _warn_of_a_fall_back(setup.settings.inference, str(reason))
        raise
    if not nvidia_smi.is_installed():
        raise warning(
            "There is a GPU, but nvidia-smi is not on PATH.",
            "Add it to PATH. In Docker, NVIDIA_DRIVER_CAPABILITIES must include `utility`.",
        )
    driver, cuda = await nvidia_smi.versions()
    if not (needed := torch_cuda()):
        raise warning(
            f"The driver is {driver}, but no torch with CUDA is installed, so no GPU is used.",
            "In a checkout of forkgym and a new virtual environment, run pip install '.[vllm]'.",
        )
    # A driver runs every CUDA of its own major version or older.
    if cuda and (major := int(float(needed))) > float(cuda):
        oldest = OLDEST_DRIVER_FOR_CUDA.get(major)
        raise Broken(
            f"The driver {driver} runs CUDA up to {cuda}, and torch was built for {needed}.",
            f"Install {f'driver R{oldest} or newer' if oldest else 'a newer driver'}, or builds of "
            f"torch and vLLM for CUDA {int(float(cuda))}.",
        )
    return f"The driver {driver} runs CUDA {cuda or 'of an unknown version'}. torch has {needed}."


async def _gpus(setup: SetupUnderTest) -> str:
    require_gpus(setup)
    if not (nvidia_smi.is_installed() and torch_cuda()):
        raise NotApplicable("It needs driver to pass.")
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed and "MIG-" in allowed:
        raise NotApplicable("nvidia-smi does not report the memory of a MIG slice.")
    gpus, settings = await nvidia_smi.visible_gpus(), setup.settings.inference
    if damaged := [gpu.number for gpu in gpus if gpu.memory_errors]:
        raise Broken(
            f"GPU {', '.join(damaged)} has had memory errors that it could not correct.",
            "Have an administrator reset or replace it, or leave it out of CUDA_VISIBLE_DEVICES.",
        )
    if parallelism.has_own_layout(settings.vllm_args):
        raise NotApplicable("No GPU has memory errors, but vllm_args leaves their choice to vLLM.")
    # On a cluster, Ray decides how many of a node's GPUs the engines get, and which.
    needed = len(gpus) if setup.is_ray_node else gpus_needed(settings)
    if len(gpus) < needed:
        more = f"list more in CUDA_VISIBLE_DEVICES, which is {allowed}" if allowed else "add GPUs"
        raise Broken(
            f"The engines need {needed} GPUs, and {len(gpus)} are visible.",
            f"Lower --replicas or the parallel sizes in vllm_args, or {more}.",
        )
    used = gpus
    if not setup.is_ray_node:
        stride, each = len(gpus) // settings.replicas, gpus_of_a_replica(settings, len(gpus))
        used = [gpu for n in range(settings.replicas) for gpu in gpus[n * stride :][:each]]
    if settings.engine != "transformers":
        share = float(vllm_argument(settings, "gpu_memory_utilization") or VLLM_MEMORY_SHARE)
        _check_free_memory(used, share, only_warns=setup.is_ray_node)
    kinds = Counter(f"{gpu.name} ({gpu.total / 1024:.0f} GiB)" for gpu in gpus)
    listed = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    if len(gpus) > len(used):
        raise warning(
            f"The engines use {len(used)} of {listed}.",
            "Unless the others are for a trainer, change --replicas or tensor_parallel_size.",
        )
    return f"{listed}, with the memory that the engines ask for."


def _check_free_memory(gpus: list[nvidia_smi.Gpu], share: float, *, only_warns: bool) -> None:
    for gpu in gpus:
        if (free := gpu.total - gpu.used) < share * gpu.total:
            fitting = math.floor(100 * (free - OVERHEAD_MIB) / gpu.total) / 100
            lower = f", or set gpu_memory_utilization in vllm_args to {fitting:g} or less"
            raise (warning if only_warns else Broken)(
                f"GPU {gpu.number} has {free / 1024:.1f} GiB free, and vLLM asks for "
                f"{share * gpu.total / 1024:.1f} GiB.",
                f"End the programs that `nvidia-smi` lists on it{lower if fitting > 0 else ''}.",
            )
