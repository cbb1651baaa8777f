"""Starts an environment and runs the checks on it in order.

With `isolation = "none"` the episodes run in this process. A step that hangs in C code while it
holds the GIL therefore hangs the checks, as it would hang the service.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from forkgym.checking.all_checks import CHECKS, Check, Verdict
from forkgym.checking.environment_under_test import Broken, EnvironmentUnderTest, NotApplicable
from forkgym.checking.network_call_detection import ConnectionLog
from forkgym.checking.shared_file_writes import OPEN_IN_RESET
from forkgym.episodes.served_environment import ServedEnvironment
from forkgym.runtimes.settings import RuntimeSettings

T = TypeVar("T")

COMPARISONS = ("pure-reward", "episodes", "forks")
SPOILED_BY_SHARING = ("solution", "doing-nothing", "same-seed", *COMPARISONS)
PARTLY = "Episodes vary, so only what repeats was compared."


@dataclass(frozen=True)
class Result:
    name: str
    claim: str
    verdict: Verdict
    detail: str = ""
    fix: str = ""


@contextlib.asynccontextmanager
async def started(
    env: ServedEnvironment, split: str | None, count: int, settings: RuntimeSettings
) -> AsyncIterator[EnvironmentUnderTest]:
    """Start `env` for the block, with `count` tasks of `split` to try."""
    with tempfile.NamedTemporaryFile(prefix="connections-") as file:
        connections = ConnectionLog(Path(file.name))
        try:
            await env.start(split)
            listed = await env.tasks(split := env.split(split))
            subject = EnvironmentUnderTest(
                env, split, listed, spread(listed.values(), count), settings, connections
            )
            subject.references = await subject.references_of(subject.tasks)
            if not env.needs_processes:
                connections.watch_this_process()
            yield subject
        finally:
            await env.stop()


def spread(items: Iterable[T], count: int | None) -> list[T]:
    """Return up to `count` evenly spaced items from first to last, or else all of them."""
    listed = list(items)
    count = min(count or len(listed), len(listed))
    return [listed[n * (len(listed) - 1) // max(count - 1, 1)] for n in range(count)]


async def run_checks(
    subject: EnvironmentUnderTest, skip: Mapping[str, str]
) -> AsyncIterator[Result]:
    """Yield each check's result. `skip` maps the checks to leave out to the reason for each."""
    failed = set(skip)
    for check in CHECKS:
        try:
            if check.name in skip:
                raise NotApplicable(skip[check.name])
            if unmet := _unmet_need(subject, check, failed):
                left_out = f"It needs {unmet}, which was left out."
                if unmet == "same-seed":
                    left_out += " If a model makes the episodes vary, pass --calls-model."
                raise NotApplicable(left_out if unmet in skip else f"It needs {unmet} to pass.")
            await check.run(subject)
        except NotApplicable as reason:
            yield Result(check.name, check.claim, "skip", str(reason))
        except Broken as fault:
            failed.add(check.name)
            verdict = "warn" if fault.only_warns else check.if_broken
            yield Result(
                check.name, check.claim, verdict, str(fault), _advice(subject, check, fault)
            )
        else:
            unexplained = subject.varies and not subject.calls_model()
            subject.episodes_are_independent |= check.name == "episodes" and not unexplained
            partly = check.name in COMPARISONS and subject.may_vary
            yield Result(check.name, check.claim, "ok", PARTLY if partly else "")
        await subject.env.runtime.tidy()


def _advice(subject: EnvironmentUnderTest, check: Check, fault: Broken) -> str:
    written = subject.inherited.finding() if check.name in SPOILED_BY_SHARING else ""
    if not written or fault.fix == OPEN_IN_RESET:
        return fault.fix
    return f"{written} {OPEN_IN_RESET} If this fault remains: {fault.fix}"


def _unmet_need(subject: EnvironmentUnderTest, check: Check, failed: set[str]) -> str:
    """Return the name of a check in `failed` that `check` needs, or "" if there is none.

    Episodes that are known to vary are compared on what repeats, so they do not need `same-seed`.
    """
    needs = (name for name in check.needs if name != "same-seed" or not subject.may_vary)
    return next((name for name in needs if name in failed), "")
