"""Runs the areas of checks in order, and then stops and removes all that they started."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from forkgym.errors import BadRequest, suggest
from forkgym_servers.doctor import (
    engines,
    environments,
    gpus,
    host,
    kernels,
    load,
    logprobs,
    overflow,
    ray_nodes,
    rollouts,
    sleep,
    weight_update,
)
from forkgym_servers.doctor.protocol import Area, Line, run_check
from forkgym_servers.doctor.setup_under_test import Options, SetupUnderTest
from forkgym_servers.settings import Settings
from forkgym_servers.setup_from_settings import allow_open_files

AREAS: tuple[Area, ...] = (
    *(gpus, kernels, host, environments, ray_nodes),
    *(engines, logprobs, rollouts, overflow, weight_update, sleep, load),
)
NAMES = [name for area in AREAS for name in area.NAMES]


async def examine(
    specs: Sequence[str], settings: Settings, options: Options, on_line: Callable[[Line], None]
) -> int | None:
    """Report each check to `on_line`, and return the recommended concurrency, if there is one."""
    for name in options.skip:
        if name not in NAMES:
            raise BadRequest(f"There is no check {name!r}. {suggest(name, NAMES)}")
    allow_open_files()
    async with contextlib.AsyncExitStack() as cleanup:
        scratch = tempfile.TemporaryDirectory(prefix="doctor-", ignore_cleanup_errors=True)
        setup = SetupUnderTest(
            specs, settings, options, Path(cleanup.enter_context(scratch)), cleanup
        )
        for area in AREAS:
            for check in area.checks(setup):
                on_line(await run_check(check, setup))
        return setup.concurrency
