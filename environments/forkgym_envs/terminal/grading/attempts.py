"""Runs a verifier again when its first run could cost an honest policy the reward."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace

from forkgym_envs.terminal.task_spec import Verdict

MAX_RETRIES = 2


async def settled_verdict(attempt: Callable[[bool], Awaitable[Verdict]]) -> Verdict:
    """Return the verdict that counts. `attempt` grades a fresh copy, and takes `silent`."""
    first = verdict = await attempt(False)
    if silent := first.printed_too_much:
        verdict = await attempt(silent)
    for _ in range(MAX_RETRIES):
        if verdict.needed_retry:
            verdict = await attempt(silent)
    if verdict.needed_retry:
        verdict = replace(verdict, rewards=None)
    return replace(verdict, output=first.output) if silent else verdict
