"""Checks each environment's sandbox, and its data by playing reference solutions."""

from __future__ import annotations

import contextlib
import logging
import re
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from functools import partial

from forkgym.checking import dataset_grading_audit
from forkgym.checking.environment_under_test import Broken, EnvironmentUnderTest, NotApplicable
from forkgym.checking.network_call_detection import ConnectionLog
from forkgym.checking.runner import spread
from forkgym.environment import Task
from forkgym.episodes.environment_discovery import served_name
from forkgym.episodes.served_environment import ServedEnvironment
from forkgym.errors import GymError
from forkgym.runtimes.container.container import Container
from forkgym.runtimes.container.image import ContainerImage
from forkgym.runtimes.forkserver.worker import sandbox
from forkgym_servers.doctor.child_process import last_words, run_program
from forkgym_servers.doctor.protocol import Check
from forkgym_servers.doctor.setup_under_test import SetupUnderTest, StartedEnvironment
from forkgym_servers.setup_from_settings import load_environments

NAMES = ("sandbox", "data")

INSTALL_SECONDS = 1800  # A first start may build a virtual environment or a container image.
IMPORT_SECONDS = 300
TRY_SANDBOX = f"from {sandbox.__name__} import missing_parts; print('LACKS', *missing_parts())"
OTHER_KERNEL = (
    "Use Linux 5.13 or newer, with landlock in /sys/kernel/security/lsm. In a container, the "
    "seccomp profile must allow the calls seccomp and landlock_*, and gVisor has no Landlock."
)


def checks(setup: SetupUnderTest) -> Iterator[Check]:
    for spec in setup.specs:
        name = served_name(spec)
        yield Check(
            "sandbox", partial(_sandbox, spec), "Change this host as the error says.", 600, name
        )
        fix = f"Correct that. `gym check {spec}` tests the environment in more ways."
        yield Check("data", partial(_data, spec), fix, INSTALL_SECONDS, name)


def load_alone(spec: str, setup: SetupUnderTest) -> ServedEnvironment:
    """Load one environment, without the warnings about settings that belong to the others."""
    logging.disable(logging.WARNING)
    try:
        with _interrupted_after(setup.options.check_timeout or IMPORT_SECONDS):
            (env,) = load_environments([spec], setup.private).values()
    finally:
        logging.disable(logging.NOTSET)
    return env


@contextlib.contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    """Limit an import. It blocks the event loop, so a check's deadline could not end it."""

    def interrupt(*_: object) -> None:
        raise GymError(f"Loading it did not finish in {seconds:g} s.")

    if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        yield
        return
    handler = signal.signal(signal.SIGALRM, interrupt)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, *timer)


def require_isolation(env: ServedEnvironment, setup: SetupUnderTest) -> None:
    if env.cls.isolation == "container" and f"sandbox {env.name}" in setup.failed:
        raise NotApplicable("It needs sandbox to pass.")


async def _sandbox(spec: str, setup: SetupUnderTest) -> str:
    try:
        env = load_alone(spec, setup)
    except GymError:
        raise NotApplicable("The environment does not load.") from None
    if env.cls.isolation == "container":
        async with await Container.start(ContainerImage(())) as probe:
            await probe.execute(["/none"], collect=["/collected"])
        return f"A container started in {setup.settings.runtime.container_dir}."
    if not env.sandboxed:
        raise NotApplicable("The environment asks for neither a sandbox nor containers.")
    code, output = await run_program([sys.executable, "-P", "-c", TRY_SANDBOX])
    if not (found := re.search("^LACKS(.*)$", output, re.MULTILINE)):
        raise Broken(f"The sandbox could not be tried: {last_words(code, output)}", OTHER_KERNEL)
    if lacks := [sandbox.PARTS[part] for part in found[1].split()]:
        raise Broken(f"This system lacks {'; and '.join(lacks)}.", OTHER_KERNEL)
    return "A process entered Landlock, the seccomp filter and the fork gate."


async def _data(spec: str, setup: SetupUnderTest) -> str:
    require_isolation(env := load_alone(spec, setup), setup)
    try:
        await env.start(setup.settings.plan.split)
        listed = await env.tasks(split := env.split(setup.settings.plan.split))
        if not listed:
            raise Broken(f"The split {split} has no tasks.", "Give it tasks, or set another split.")
        subject = subject_of(env, split, listed, setup)
        subject.references = await subject.references_of(subject.tasks)
        async with subject.episode(first := subject.tasks[0]):
            setup.started[spec] = StartedEnvironment(
                env, split, first, subject.references[first.id]
            )
        return await play_solutions(subject, f"{len(listed):,} tasks of {split}")
    finally:
        await env.stop()


def subject_of(
    env: ServedEnvironment, split: str, listed: Mapping[str, Task], setup: SetupUnderTest
) -> EnvironmentUnderTest:
    tasks = spread(listed.values(), setup.options.tasks)
    return EnvironmentUnderTest(env, split, listed, tasks, setup.private.runtime, _NoLog())


class _NoLog(ConnectionLog):
    """The real log cannot be turned off again, and would record the load test's connections."""

    def __init__(self) -> None:
        pass

    def addresses(self) -> list[str]:
        return []


async def play_solutions(subject: EnvironmentUnderTest, among: str) -> str:
    """Play the right and wrong solutions of the subject's tasks, as the audit of a dataset does."""
    rows = [
        await dataset_grading_audit.audit_row(subject, task, subject.references[task.id])
        for task in subject.tasks
    ]
    if findings := [(row.task_id, row.findings[0]) for row in rows if row.findings]:
        raise Broken(
            "\n".join(f"Task {task!r}: {finding.detail}" for task, finding in findings),
            " ".join(dict.fromkeys(finding.fix for _, finding in findings)),
        )
    if not (solved := sum(row.has_solution for row in rows)):
        raise NotApplicable(f"Episodes ran for {len(rows)} of {among}, but none has a solution.")
    return f"The solution scored 1, and an empty reply did not, for {solved} of {among}."
