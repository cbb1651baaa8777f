"""Checks that an update really changes every replica's weights, and that they really come back."""

from __future__ import annotations

import asyncio
import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from forkgym.checking.environment_under_test import Broken, NotApplicable
from forkgym.errors import GymError
from forkgym_servers.doctor.altered_checkpoint import write_altered
from forkgym_servers.doctor.engines import READ_THE_LOG
from forkgym_servers.doctor.prefix_cache import PrefixCaches
from forkgym_servers.doctor.protocol import Check
from forkgym_servers.doctor.setup_under_test import SetupUnderTest
from forkgym_servers.doctor.weights_check_by_greedy_reply import GreedyReplies, replicas_named
from forkgym_servers.model.weights import updates
from forkgym_servers.model.weights.current_weights import WeightsState

NAMES = ("weights",)

WAY_BACK_SECONDS = 600
SHARED_DIR = "Pass --shared-dir with a folder that the engines' machines have at the same path."
UNTRUSTED = (
    "Do not train with updates from a folder on this engine. Turn off any quantization, or try "
    "another version of the engine."
)
RESTART = (
    "Restart the servers, so that they hold the model's own weights, and run this check again. "
    "If it still fails, the engine is at fault."
)
NO_CACHE = (
    "Turn off any external KV cache, or try another version of the engine. Or turn off prefix "
    "caching, with `enable_prefix_caching: false` in vllm_args or SGLang's --disable-radix-cache."
)


def checks(setup: SetupUnderTest) -> Iterator[Check]:
    yield Check("weights", _update_and_return, READ_THE_LOG, 1800)


async def _update_and_return(setup: SetupUnderTest) -> str:
    model, replicas = await setup.serving()
    setup.require_own_engines()
    weights, shared = await model.weights(), setup.options.shared_dir
    if setup.uses_running_servers and not shared:  # vLLM dies of a folder that it cannot see.
        raise NotApplicable(SHARED_DIR)
    if setup.uses_running_servers and not Path(model.origin).is_dir():
        raise NotApplicable(f"The servers loaded {model.origin}, which is not a folder here.")
    await (replies := GreedyReplies(replicas)).remember()
    caches = PrefixCaches(replicas, on_a_cpu=setup.starts_engines and not model.on_gpu)
    await caches.measure_noise()
    folder = tempfile.TemporaryDirectory(prefix="gym-doctor-", dir=shared or setup.scratch)
    setup.cleanup.callback(folder.cleanup)
    tensor = await _write_to_the_end(weights.folder, Path(folder.name))
    began = time.monotonic()
    try:
        await _load(weights, folder.name)
        seconds, changed = time.monotonic() - began, await replies.changed()
        await caches.fill()
    except BaseException as error:
        # An engine of our own needs no way back after Ctrl-C, since it is about to be stopped.
        if weights.remote or (weights.current.path and isinstance(error, Exception)):
            await _try_way_back(weights)
        if setup.cluster and not shared and "holds other weights on" in str(error):
            raise NotApplicable(SHARED_DIR) from None
        raise
    try:
        await _load(weights, str(weights.folder))
    except asyncio.CancelledError:
        if weights.remote:
            await _try_way_back(weights)
        raise
    folder.cleanup()
    if unchanged := [number for number in replicas if number not in changed]:
        finding = f"accepted new weights for {tensor}, and still replies as before."
        raise Broken(f"{replicas_named(unchanged)} {finding}", UNTRUSTED)
    if astray := await replies.changed():
        finding = f"does not reply as before, after loading {weights.folder} again."
        fix = UNTRUSTED
        if setup.uses_running_servers:
            # Taking the first replies after a reload would hide a reload that damages the weights.
            finding += " Either it held trained weights, which it has now lost, or it loads badly."
            fix = f"{RESTART} {UNTRUSTED}"
        raise Broken(f"{replicas_named(astray)} {finding}", fix)
    if stale := await caches.stale():
        finding = "still reads prompts from a cache that its earlier weights computed."
        raise Broken(f"{replicas_named(stale)} {finding}", NO_CACHE)
    return (
        f"A new {tensor} changed the replies in {seconds:.1f} s. The old weights brought the "
        f"logprobs back to within {replies.largest_drift:.1g}, with no stale cache."
    )


async def _load(weights: WeightsState, path: str) -> None:
    await updates.update(weights, weights.current.version + 1, path)


async def _try_way_back(weights: WeightsState) -> None:
    with contextlib.suppress(GymError, TimeoutError):
        await asyncio.wait_for(_load(weights, str(weights.folder)), WAY_BACK_SECONDS)


async def _write_to_the_end(model: Path, target: Path) -> str:
    """Write in a thread, and wait for it even if cancelled, or it would outlast the clean-up."""
    writing = asyncio.ensure_future(asyncio.to_thread(write_altered, model, target))
    try:
        return await asyncio.shield(writing)
    finally:
        await asyncio.wait([writing])
