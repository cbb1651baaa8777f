"""Runs a task's tests on a program. This process holds the tests, and never runs the program."""

from __future__ import annotations

import contextlib
import math
import pickle
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from forkgym import GymError, run_apart, start_apart
from forkgym_envs.code import (
    apps_list_wrapped_results,
    needs_exact_output,
    program_runner,
    program_server,
)
from forkgym_envs.code.program_client import NoResult, ProgramClient
from forkgym_envs.code.result_comparison import same_layout, same_output, same_value
from forkgym_envs.code.safe_unpickling import plain_data
from forkgym_envs.code.unit_test_analysis import Script
from forkgym_envs.code.unit_test_runner import run_script

SPARE_CALLS = 10  # A script may use the time of this many calls, and of one for each assert.
GRADER_SECONDS = 20


class Grader:
    def __init__(
        self, program: str, prompt: str, hidden: Mapping[str, Any], seconds: float, tolerance: float
    ) -> None:
        self._program, self._prompt, self._hidden = program, prompt, hidden
        self._seconds, self._tolerance = seconds, tolerance
        self._timed_out = self._has_rerun = False
        self._is_relative = False

    def share_passed(self, scripts: Mapping[str, Script], reference: str | None) -> float:
        """Return the share of tests passed. After a timeout the rest are not run, and fail.

        The row's `reference` program is run only to learn the form of a doubtful result.
        """
        sys.set_int_max_str_digits(0)
        probe = None
        if reference:
            settings = (self._prompt, self._hidden, self._seconds, self._tolerance)
            probe = Grader(reference, *settings)._returns_expected_value
        tests = apps_list_wrapped_results.as_meant(self._hidden["tests"], self._prompt, probe)
        self._is_relative = needs_exact_output.are_all_tiny(tests, self._tolerance)
        passed = 0
        for test in tests:
            if self._timed_out:
                break
            with _cpu_limit(max(GRADER_SECONDS, self._seconds)):
                if "script" in test:
                    passed += self._script_passes(scripts[test["script"]])
                else:
                    passed += (
                        self._prints_expected_output(test)
                        if "stdin" in test
                        else self._returns_expected_value(test)
                    )
        return passed / len(tests)

    def _prints_expected_output(self, test: Mapping[str, Any]) -> bool:
        stdin = test["stdin"].encode(errors="replace")
        output = self._run(partial(program_runner.run_script, self._program), stdin)
        if output is None:
            return False
        expected, given = test["stdout"], output.decode(errors="replace")
        if expected == given:
            return True
        if needs_exact_output.spacing_matters(self._prompt, expected):
            return same_layout(expected, given)
        tolerance = 0 if needs_exact_output.digits_matter(self._prompt) else self._tolerance
        return same_output(expected, given, tolerance)

    def _returns_expected_value(self, test: Mapping[str, Any]) -> bool:
        stub, function = self._hidden["stub"], self._hidden["function"]
        stdin = pickle.dumps((test["arguments"], test.get("keywords", {})), protocol=5)
        output = self._run(
            partial(program_runner.run_function, stub, self._program, function), stdin
        )
        try:
            result = plain_data(output or b"")
            if self._is_relative:
                return math.isclose(test["result"], result, rel_tol=self._tolerance)
            return same_value(test["result"], result, self._tolerance)
        except Exception:  # The output is not plain data, or cannot be compared.
            return False

    def _run(self, function: Callable[[], None], stdin: bytes) -> bytes | None:
        outcome = run_apart(function, stdin=stdin, seconds=self._seconds)
        self._timed_out |= outcome.ending == "timeout"
        return outcome.stdout if outcome.ending in ("returned", "exited") else None

    def _script_passes(self, script: Script) -> bool:
        """Return whether the program passes the script.

        An error is the row's fault only before the first call, since the program cannot cause that.
        """
        client, error = self._connect(script), None
        try:
            run_script(script, client)
        except (Exception, NoResult, SystemExit) as raised:
            error = raised
        if not client.was_called:
            problem = f"raises {error!r:.200} by itself" if error else "never calls the program"
            raise GymError(f"A test of this task {problem}. Fix the test, or take the task out.")
        if client.ending == "exited" and not self._has_rerun:
            self._has_rerun = True  # The process may have been killed from outside.
            return self._script_passes(script)
        self._timed_out |= client.ending in ("timeout", "flood", "endless")
        return error is None and client.ending is None

    def _connect(self, script: Script) -> ProgramClient:
        sources, offered = script.class_sources(), script.public_classes(self._prompt)
        classes = [sources[name] for name in offered]
        serve = partial(program_server.serve, self._hidden["stub"], classes, self._program)
        total = self._seconds * (SPARE_CALLS + script.assert_count)
        send = start_apart(serve, seconds=self._seconds, total_seconds=total)
        return ProgramClient(send, sources, offered)


@contextlib.contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    """Limit a test's CPU time, since it may loop forever over a result such as a cyclic list.

    The signal ends the grader, and the service scores that as the incident `grade_timeout`.
    """
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
