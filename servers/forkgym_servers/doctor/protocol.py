"""Defines a check, and how running one gives a line of the report."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from forkgym.checking.all_checks import Verdict
from forkgym.checking.environment_under_test import Broken, NotApplicable
from forkgym.errors import GymError
from forkgym_servers.doctor.setup_under_test import SetupUnderTest

log = logging.getLogger("forkgym")

OUR_FAULT = "This may be a fault of forkgym. Report it with the traceback from standard error."


@dataclass(frozen=True)
class Check:
    """A check's `run` returns what it saw, or raises `Broken` or `NotApplicable`."""

    name: str
    run: Callable[[SetupUnderTest], Awaitable[str]]
    fix: str
    """This is the advice if `run` raises a `GymError` or misses its deadline."""
    seconds: float = 120
    subject: str = ""
    """This names the environment, replica or node, if the check runs once for each."""
    needs: tuple[str, ...] = ()
    """The check is skipped if a line with one of these labels has failed."""

    @property
    def label(self) -> str:
        return f"{self.name} {self.subject}".strip()


class Area(Protocol):
    """An area is a module of checks."""

    @property
    def NAMES(self) -> tuple[str, ...]:
        """Return the names of its checks, which --skip accepts."""
        ...

    def checks(self, setup: SetupUnderTest) -> Iterable[Check]:
        """Yield the checks. Each has run before the next is asked for."""
        ...


@dataclass(frozen=True)
class Line:
    name: str
    subject: str
    verdict: Verdict
    detail: str
    fix: str
    seconds: float

    @property
    def label(self) -> str:
        return f"{self.name} {self.subject}".strip()


def warning(finding: str, fix: str) -> Broken:
    """Return a finding that is reported, but does not fail the command."""
    fault = Broken(finding, fix)
    fault.only_warns = True
    return fault


async def run_check(check: Check, setup: SetupUnderTest) -> Line:
    """Run a check under its deadline, and turn whatever happens into a line."""
    began, seconds = time.monotonic(), setup.options.check_timeout or check.seconds
    verdict: Verdict = "FAIL"
    fix, deadline = "", asyncio.timeout(seconds)
    try:
        if check.name in setup.options.skip:
            raise NotApplicable("Left out with --skip.")
        if unmet := [label for label in check.needs if label in setup.failed]:
            setup.failed.add(check.label)
            raise NotApplicable(f"It needs {unmet[0]} to pass.")
        async with deadline:
            verdict, detail = "ok", await check.run(setup)
    except NotApplicable as reason:
        verdict, detail = "skip", str(reason)
    except Broken as fault:
        verdict, detail, fix = "warn" if fault.only_warns else "FAIL", str(fault), fault.fix
    except GymError as error:
        detail, fix = str(error), check.fix
    except Exception as error:
        if deadline.expired():
            detail = f"It did not finish in {seconds:g} s."
            fix = f"{check.fix} If it is only slow, give a longer --check-timeout."
        else:
            log.exception("The check %s could not run.", check.label)
            detail, fix = f"It could not run: {error!r}", OUR_FAULT
    if verdict == "FAIL":
        setup.failed.add(check.label)
    elapsed = round(time.monotonic() - began, 2)
    return Line(check.name, check.subject, verdict, detail, fix, elapsed)
