"""Judging a program. This process holds the tests, and the program never runs in it."""

from __future__ import annotations

import importlib
import pickle
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

from forkgym import GymError, run_apart
from forkgym_envs.code import harness
from forkgym_envs.code.scripts import Script
from forkgym_envs.code.values import plain_data, same_output, same_value


class Failed(BaseException):
    """The program gave no result."""


class Grader:
    def __init__(self, program: str, hidden: Mapping[str, Any], seconds: float, tolerance: float):
        self._program, self._hidden = program, hidden
        self._seconds, self._tolerance = seconds, tolerance
        self._timed_out = self._failed = self._called = False
        self._fault: GymError | None = None

    def share_passed(self) -> float:
        """After a timeout the other tests are not run, and count as failed."""
        tests = self._hidden["tests"]
        return sum(not self._timed_out and self._passes(test) for test in tests) / len(tests)

    def _passes(self, test: Mapping[str, Any]) -> bool:
        self._failed = self._called = False
        try:
            if "script" in test:
                return self._script_passes(test["script"]) and not self._failed
            if "stdin" in test:
                script = partial(harness.run_script, self._program)
                output = self._run(script, test["stdin"].encode(errors="replace"))
                return same_output(test["stdout"], output.decode(errors="replace"), self._tolerance)
            return self._is_result(test, self._call(self._hidden["function"], *test["arguments"]))
        except Failed:
            return False

    def _is_result(self, test: Mapping[str, Any], result: Any) -> bool:
        try:
            return same_value(test["result"], result, self._tolerance) or (
                test["wrapped"] and same_value(test["result"][0], result, self._tolerance)
            )
        except (ArithmeticError, ValueError, RecursionError):  # A Decimal NaN, or a huge key.
            return False

    def _run(self, function: Callable[[], None], stdin: bytes) -> bytes:
        outcome = run_apart(function, stdin=stdin, seconds=self._seconds)
        self._timed_out |= outcome.ending == "timeout"
        if outcome.ending not in ("returned", "exited"):
            self._failed = True  # It counts even if a script catches the exception.
            raise Failed
        return outcome.stdout

    def _call(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        self._called = True
        if self._failed:
            raise Failed
        try:
            plain_data(stdin := pickle.dumps((arguments, keywords), protocol=5))
        except (RecursionError, MemoryError):  # An earlier result of the program is passed on.
            self._failed = True
            raise Failed from None
        except Exception:
            self._fault = _unsupported(f"passes {name} something other than plain data")
            raise Failed from None
        sources = [self._hidden["stub"], self._program]
        output = self._run(partial(harness.run_function, sources, name), stdin)
        try:
            return plain_data(output)
        except Exception:
            self._failed = True
            raise Failed from None

    def _script_passes(self, source: str) -> bool:
        """Run the dataset's asserts here, with stand-ins that call the program's functions."""
        hidden, function = self._hidden, self._hidden["function"]
        script = Script(source, f"{hidden['stub']}\n{hidden['setup']}", function)
        stand_ins = {name: partial(self._call, name) for name in script.functions}
        names: dict[str, Any] = {"__name__": "__main__", **stand_ins}
        if script.uses_class:
            methods = {name: partial(self._call, name) for name in script.methods()}
            names["Solution"] = partial(SimpleNamespace, **methods)
        try:
            names |= {name: importlib.import_module(name) for name in script.modules}
            exec(hidden["stub"] + "\n" + hidden["setup"], names)
            if function:  # The stub defines it too.
                names |= stand_ins
            exec(compile(script.tree, "test.py", "exec", dont_inherit=True), names)
            for entry in script.entries():
                names[entry.name](*([stand_ins[function]] if entry.name == "check" else []))
        except (Exception, Failed, SystemExit) as error:
            if self._fault:
                raise self._fault from None
            if not self._called or isinstance(error, NameError | ImportError | GymError):
                raise _unsupported(f"raises {error!r:.200} by itself") from None
            return False
        if self._fault or not self._called:
            raise self._fault or _unsupported("never calls the program")
        return True


def _unsupported(problem: str) -> GymError:
    return GymError(
        f"A test of this task {problem}. Tests may only call the program's functions with plain "
        "data; name the function in `entry_point`. Rewrite the test, or take the task out."
    )
