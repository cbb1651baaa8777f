"""Reads which tests passed from a test runner's output, under the names that SWE-bench uses."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

OUTCOMES = {
    **dict.fromkeys(("PASSED", "XFAIL", "XPASS", "ok", "OK", "expected failure"), "passed"),
    **dict.fromkeys(("SKIPPED", "skipped"), "skipped"),
}
COLOURS = re.compile(r"\x1b\[[\d;]*m")
PYTEST_STATUS = "PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS"
PYTEST_SUMMARY = re.compile(rf"({PYTEST_STATUS}) ([^\s\[]+(?:\[.*?\])?)(?: - .*)?")
PYTEST_VERBOSE = re.compile(rf"(\S+::.+?) ({PYTEST_STATUS})\b.*")
PYTEST_TOTALS = re.compile(r"(?m)^(?:=+ )?\d+ (?:passed|failed|skipped|error).{0,200} in [\d.]+ ?s")
SYMPY = re.compile(r"(test_\w+) (?!.*\.\.\. )(?:.* )?(ok|F|E)(?:\s+\[(?:OK|FAIL)\])?")
UNITTEST_STATUS = re.compile(r"(ok|OK|FAIL|ERROR|skipped|expected failure|unexpected success)\b")
UNITTEST_NAME = re.compile(r"(\w+) \(([\w.]+?)(?:\.\1)?\)")


def outcomes_in(output: str) -> dict[str, str]:
    """Map each test in the output of pytest, unittest or SymPy to passed, skipped or failed."""
    outcomes: dict[str, str] = {}
    for name, status in _results(COLOURS.sub("", output)):
        if outcomes.get(name) != "failed":  # Code under test could print a later "PASSED".
            outcomes[name] = OUTCOMES.get(status, "failed")
    return outcomes


def count_pytest_runs(output: str) -> int:
    """Count the lines with which pytest ends a run, such as `2 passed in 0.01s`."""
    return len(PYTEST_TOTALS.findall(COLOURS.sub("", output)))


class Outcomes:
    """Looks up tests by name. SWE-bench's parsers cut a name at its first space, or rewrite it."""

    def __init__(self, outcomes: Mapping[str, str]) -> None:
        self._by_name: dict[str, set[str]] = {}
        for name, outcome in outcomes.items():
            for spelling in _spellings(name):
                self._by_name.setdefault(spelling, set()).add(outcome)

    def of(self, name: str) -> set[str]:
        """Return the outcomes of all tests that `name` may mean. It is empty if none ran."""
        if name in self._by_name or name.count("[") <= name.count("]"):
            return self._by_name.get(name, set())
        return set().union(
            *(found for each, found in self._by_name.items() if each.startswith(name))
        )


def _spellings(name: str) -> set[str]:
    if found := UNITTEST_NAME.fullmatch(name):
        return {name, f"{found[1]} ({found[2]})"}
    if "::" not in name:
        return {name}
    numbered = name.replace("MouseButton.LEFT", "1").replace("MouseButton.RIGHT", "3")
    short = name.split()[0]
    without_folders = re.sub(r"\[/(?!/)[^*]*/([^/*]*)\]$", r"[/\1]", short)
    return {name, " ".join(name.split()), short, numbered.split()[0], without_folders}


def _results(output: str) -> Iterator[tuple[str, str]]:
    waiting: list[str] = []  # unittest prints a name, then the test's own output, then the status.
    previous = ""
    for line in map(str.strip, output.splitlines()):
        line = line[:2000]
        if found := PYTEST_SUMMARY.fullmatch(line):
            yield found[2], found[1]
        elif found := PYTEST_VERBOSE.fullmatch(line) or SYMPY.fullmatch(line):
            yield found[1], found[2]
        elif found := re.match(r"(?:FAIL|ERROR): (\w+ \([\w.]+\))", line):
            yield found[1], "FAIL"
        else:
            name, dots, rest = f"{line} ".rpartition(" ... ")
            if dots:  # A test with a docstring has its name on the line before.
                waiting = [name, *[previous] * bool(UNITTEST_NAME.fullmatch(previous))]
                waiting.append(name.rpartition(" ... ")[2])  # A failed subtest ends no line.
            if status := UNITTEST_STATUS.match(rest.strip()):
                yield from ((each, status[1]) for each in waiting)
                waiting = []
        previous = line
