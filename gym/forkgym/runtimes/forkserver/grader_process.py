"""Grades an episode's evidence in a separate process, which has never run an action."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter

from forkgym.environment import Task
from forkgym.runtimes.forkserver.grader_subprocesses import ConfinedCalls
from forkgym.runtimes.forkserver.service_call_sockets import serving_calls
from forkgym.runtimes.forkserver.warm_processes import WarmProcess
from forkgym.runtimes.forkserver.worker_process import FORK_TIMEOUT, TimedOut, WorkerProcess
from forkgym.runtimes.forkserver.worker_socket import WorkerLost
from forkgym.runtimes.protocol import EnvironmentFailure, Scores
from forkgym.runtimes.service_calls.call_scope_and_replay import call_scope


async def grade(
    task_process: WarmProcess, task: Task, evidence: str, timeout: float, confined: bool
) -> Scores:
    """Run `grade()` in a new fork of the task process, and serve its `run_apart` requests."""
    try:
        grader = await task_process.fork(confine=confined)
    except WorkerLost as error:  # A lost grader may be the policy's doing, but this cannot be.
        raise EnvironmentFailure(f"The grader could not start: {error}") from None
    incidents: Counter[str] = Counter()
    confined_calls = ConfinedCalls(task_process, incidents)
    try:
        async with serving_calls(call_scope.get(), "grade", trusted=True) as fds:
            reply = await grader.call("grade", task, evidence, timeout=timeout, call_socket=fds)
            while isinstance(reply, list):
                if not confined:
                    raise EnvironmentFailure('run_apart needs isolation = "sandbox". Set it.')
                outcome = await confined_calls.serve(reply[0])
                reply = await grader.call("resume", *outcome, timeout=timeout)
        return Scores(parse_rewards(reply), incidents)
    except EnvironmentFailure as error:
        error.incidents = incidents
        if type(error) is WorkerLost and await asyncio.shield(
            _ran_out_of_cpu(task_process, grader)
        ):
            raise TimedOut("grade() used up the CPU time that it allows itself.") from None
        raise
    finally:
        confined_calls.close()
        grader.release()


async def _ran_out_of_cpu(task_process: WarmProcess, grader: WorkerProcess) -> bool:
    """Return whether a lost grader hit its CPU limit. Only its parent learns how it ended."""
    with contextlib.suppress(EnvironmentFailure):
        parent = await task_process.ready()
        return bool(await parent.call("ran_out_of_cpu", grader.pid, timeout=FORK_TIMEOUT))
    return False


def parse_rewards(rewards: dict[str, str]) -> dict[str, float]:
    """Read rewards that a worker process sent as text, since JSON has no NaN or infinity."""
    return {key: float(value) for key, value in rewards.items()}
