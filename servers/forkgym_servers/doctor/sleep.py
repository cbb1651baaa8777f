"""Checks that a sleeping engine really frees its GPUs' memory, and wakes with the same weights."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator

from forkgym.checking.environment_under_test import Broken, NotApplicable
from forkgym.engines.sglang import SglangEngine
from forkgym.engines.transformers_server import TransformersEngine
from forkgym.episodes.free_memory import free_megabytes
from forkgym.errors import GymError
from forkgym_servers.doctor.altered_checkpoint import weight_bytes
from forkgym_servers.doctor.engines import READ_THE_LOG
from forkgym_servers.doctor.protocol import Check
from forkgym_servers.doctor.setup_under_test import SetupUnderTest
from forkgym_servers.doctor.weights_check_by_greedy_reply import GreedyReplies, replicas_named
from forkgym_servers.model.parallelism import gpus_used
from forkgym_servers.model.served_model import Model

NAMES = ("sleep",)

ENGINE_MIB = 256  # An engine holds at least this much of each GPU that it uses.
WAKE_SECONDS = 300
LOOPBACK = ("//127.", "//localhost", "//[::1]")
SLEEP_MODE = (
    "Leave enable_sleep_mode on in vllm_args. Start your own vLLM with --enable-sleep-mode and "
    "VLLM_SERVER_DEV_MODE=1. If no trainer shares the GPUs, pass --skip sleep."
)


def checks(setup: SetupUnderTest) -> Iterator[Check]:
    yield Check("sleep", _sleep_and_wake, READ_THE_LOG, 900)


async def _sleep_and_wake(setup: SetupUnderTest) -> str:
    model, replicas = await setup.serving()
    if any(isinstance(r.backend, SglangEngine | TransformersEngine) for r in replicas.values()):
        raise NotApplicable("Only vLLM has /sleep.")
    setup.require_own_engines()
    size = weight_bytes((await model.weights()).folder) * len(replicas)
    urls = setup.settings.inference.model_urls()
    is_here = all(any(host in url for host in LOOPBACK) for url in urls)
    if is_here and not setup.cluster and size >> 20 > free_megabytes():
        raise Broken(
            f"Sleeping moves {size / 1e9:.0f} GB of weights into memory, and less is free.",
            "Give the service more memory, or have the trainer sleep with level=2.",
        )
    await (replies := GreedyReplies(replicas)).remember()
    awake = await setup.gpu_memory() if is_here else {}
    try:
        await _call(model, "sleep", ("level", "1"))
        asleep = await setup.gpu_memory()
        await _call(model, "wake_up")
    except BaseException as error:
        # An engine of our own need not wake after Ctrl-C, since it is about to be stopped.
        if setup.uses_running_servers or isinstance(error, Exception):
            with contextlib.suppress(Broken, GymError, TimeoutError):
                await asyncio.wait_for(_call(model, "wake_up"), WAKE_SECONDS)
        raise
    if astray := await replies.changed():
        raise Broken(
            f"{replicas_named(astray)} does not reply as it did before it slept.",
            "Do not put this engine to sleep. Turn off any quantization, or try another vLLM.",
        )
    before = setup.gpu_memory_before_start
    taken = {gpu: used - before.get(gpu, 0) for gpu, used in awake.items()}
    taken = {gpu: amount for gpu, amount in taken.items() if amount >= ENGINE_MIB}
    if not taken:
        raise NotApplicable("It slept and woke unchanged, but has no GPU whose memory is known.")
    freed = {gpu: awake[gpu] - asleep.get(gpu, awake[gpu]) for gpu in taken}
    if setup.uses_running_servers:  # It is unknown how much of the memory in use is theirs.
        is_enough = sum(freed.values()) >= max(ENGINE_MIB * len(replicas), (size >> 20) / 2)
    else:  # Other jobs may have taken memory on further GPUs meanwhile.
        used_gpus = gpus_used(setup.settings.inference.vllm_args) * len(replicas)
        is_enough = sum(freed[gpu] >= taken[gpu] / 2 for gpu in taken) >= used_gpus
    total, held = (sum(amounts.values()) / 1024 for amounts in (freed, taken))
    summary = f"Sleeping freed {total:.1f} of {held:.1f} GiB of GPU memory"
    if not is_enough:
        raise Broken(f"{summary}.", SLEEP_MODE)
    return f"{summary}, and the replies were the same after waking."


async def _call(model: Model, route: str, *query: tuple[str, str]) -> None:
    reply = await (await model.passthrough()).forward("POST", route, [*query], b"", None)
    if reply.status != 200:
        raise Broken(f"/{route} answered {reply.status}: {reply.message}", SLEEP_MODE)
