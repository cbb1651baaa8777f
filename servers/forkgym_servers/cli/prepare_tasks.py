"""Prepares each of an environment's tasks for `gym prepare`, and reports those that fail."""

import asyncio
import inspect
import logging

from forkgym.episodes.served_environment import ServedEnvironment
from forkgym.errors import GymError
from forkgym_servers.cli.output_and_signals import results

log = logging.getLogger("forkgym")

MOST_NAMED = 20


async def prepare_tasks(env: ServedEnvironment, jobs: int) -> None:
    """Call `prepare_task` for all tasks of all splits. One that fails does not stop the others."""
    try:
        await env.start()
        tasks = [task for split in env.splits for task in (await env.tasks(split)).values()]
    finally:
        await env.stop()
    waiting, failed = iter(tasks), []

    async def work() -> None:
        environment = env.env_spec.build()
        for task in waiting:
            try:
                result = await asyncio.to_thread(environment.prepare_task, task)
                if inspect.isawaitable(result):
                    await result
            except Exception as error:
                failed.append(task.id)
                log.error("%s: %s", task.id, error, exc_info=not isinstance(error, GymError))
            else:
                log.info("%s is ready.", task.id)

    await asyncio.gather(*(work() for _ in range(jobs)))
    results.print(f"{len(tasks) - len(failed)} of {len(tasks)} tasks are ready.")
    if failed:
        names = ", ".join(sorted(failed)[:MOST_NAMED]) + ", ..." * (len(failed) > MOST_NAMED)
        raise GymError(
            f"These tasks could not be prepared: {names}. Their errors are above. What was built "
            "is kept, so running the command again repeats only the rest."
        )
