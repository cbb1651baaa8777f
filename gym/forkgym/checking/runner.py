"""Running the checks in order."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass

from forkgym.checking.catalog import CHECKS, Check, Verdict
from forkgym.checking.subject import Broken, NotApplicable, Subject
from forkgym.hosting.host import EnvironmentFailure, HostingSettings
from forkgym.hosting.served import ServedEnvironment


@dataclass(frozen=True)
class Result:
    check: Check
    verdict: Verdict
    detail: str = ""


async def subject_of(
    env: ServedEnvironment, split: str, count: int, settings: HostingSettings
) -> Subject:
    """With `count` tasks, spread over the split from its first to its last."""
    listed = await env.tasks(split)
    ids = list(listed)
    count = min(count, len(ids))
    tasks = [listed[ids[n * (len(ids) - 1) // max(count - 1, 1)]] for n in range(count)]
    subject = Subject(env, split, tasks, settings)
    with contextlib.suppress(EnvironmentFailure):  # The check of solutions reports it.
        solutions = await env.host.solutions(tasks)
        subject.solutions = {task.id: each for task, each in zip(tasks, solutions, strict=True)}
    return subject


async def run_checks(subject: Subject, skip: Mapping[str, str]) -> AsyncIterator[Result]:
    """`skip` names the checks to leave out, each with the reason."""
    failed = set(skip)
    for check in CHECKS:
        try:
            if check.name in skip:
                raise NotApplicable(skip[check.name])
            if unmet := [name for name in check.needs if name in failed]:
                raise NotApplicable(f"It needs {unmet[0]} to pass.")
            await check.run(subject)
        except NotApplicable as reason:
            yield Result(check, "skip", str(reason))
        except Broken as fault:
            failed.add(check.name)
            yield Result(check, check.if_broken, str(fault))
        else:
            yield Result(check, "ok")
        await subject.env.host.tidy()
