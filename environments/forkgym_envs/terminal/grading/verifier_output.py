"""Reads a verifier's output for evidence that its tests ran, or that they could not."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from forkgym import CommandResult
from forkgym_envs.terminal.task_spec import LOGS

GUARD_SOURCE = Path(__file__).with_name("pytest_guard.py").read_text()
OFFER_OUTPUT = f"export FORKGYM_OUTPUT=/proc/$$/fd/1; printf $FORKGYM_OUTPUT > {LOGS}/.output"
"""This command tells the plugin where the verifier's output is, for as long as its shell runs."""
SEAL = re.compile(r"forkgym-guard-seal (\w+)(?: (\w+))?\n")
DOWNLOADS = re.compile(r"\b(?:curl|wget|install|uvx|npx|git +clone|uv +(?:add|run|sync))\b")
SIGNS = re.compile(
    r"Could not resolve (?:host|')|Temporary failure (?:in name resolution|resolving)"
    r"|Name or service not known|Network is unreachable|unable to resolve host|dns error"
    r"|Failed to (?:fetch|download)|Unable to locate package|has no installation candidate"
    r"|No matching distribution found|No solution found when resolving|EAI_AGAIN|ENOTFOUND"
    r"|\b(?:pytest|uvx?|python[\d.]*|pip3?|curl|wget|npm|npx|node|tox): (?:command )?not found"
    r"|No module named '?pytest\b|Failed to spawn"
)


class NoResult(Exception):
    """The verifier gave no reward that can be used. The message says why, in a whole sentence."""


@dataclass
class PytestRuns:
    """Holds what `pytest_guard.py` recorded in all runs of pytest together."""

    loaded: bool = False
    started: int = 0
    statuses: list[int] = field(default_factory=list)
    outcomes: dict[str, str] = field(default_factory=dict)
    is_record_changed: bool = False
    sealed: int = 0
    """The output vouches for this many of the first runs. The rest ran as other users."""

    @classmethod
    def read(cls, result: CommandResult) -> PytestRuns:
        runs = cls()
        ends = []
        try:
            for line in result.files.get(f"{LOGS}/pytest-guard.jsonl", b"").splitlines():
                if (event := json.loads(line))["event"] == "start":
                    runs.started += 1
                elif event["event"] == "load":
                    runs.loaded = True
                else:
                    runs.statuses.append(int(event["status"]))
                    runs.outcomes |= {str(k): str(v) for k, v in event["outcomes"].items()}
                    ends.append(_digest(line))
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            return cls(loaded=True, started=1, is_record_changed=True)
        vouched = _vouched_for(result.output)
        runs.sealed = len(vouched)
        if set(ends[: runs.sealed]) == vouched and vouched.isdisjoint(ends[runs.sealed :]):
            return runs
        return cls(loaded=True, started=1, is_record_changed=runs.started <= len(runs.statuses))

    @property
    def ran_tests(self) -> bool:
        """Return whether pytest always got as far as passing or failing tests."""
        return bool(self.outcomes) and set(self.statuses) <= {0, 1}

    @property
    def failed(self) -> bool:
        return any(self.statuses)

    @property
    def last_failed(self) -> bool:
        """Return whether the last run of the verifier's own user failed."""
        return any(self.statuses[: self.sealed or None][-1:])


def _vouched_for(output: str) -> set[str]:
    """Return the hashes of the runs that the record must begin with, and "" if one did not end.

    A pytest that runs as another user cannot print to the output. The next one that can print
    vouches for it, in a seal that says `earlier`. If none follows, it is believed without a seal.
    """
    vouched, running = set[str](), set[str]()
    for first, record in SEAL.findall(output):
        if not record:
            running.add(first)
        elif first == "earlier":
            if not running:  # Otherwise the code under test has printed it.
                vouched.add(record)
        elif (promise := _digest(first.encode())) in running:
            running.remove(promise)
            vouched.add(record)
    return vouched | {""} if running else vouched


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def own_output(result: CommandResult) -> str:
    """Return the verifier's output without the lines of our plugin."""
    return SEAL.sub("", result.output)


def check_ended_normally(result: CommandResult, runs: PytestRuns) -> None:
    if result.limit == "time":
        raise NoResult("It ran out of time.")
    if runs.is_record_changed:
        raise NoResult(
            f"forkgym's record of its tests in {LOGS}/pytest-guard.jsonl does not match what its "
            "pytest reported, so something else has changed that file."
        )
    if runs.started > len(runs.statuses):
        raise NoResult("Its pytest ended before the tests did.")


def missing_tool_or_download(output: str) -> str:
    """Return a sentence that quotes the first line about a failed download or a missing tool."""
    if not (found := SIGNS.search(output)):
        return ""
    start = max(output.rfind("\n", 0, found.start()) + 1, found.start() - 100)
    line = output[start : start + 250].partition("\n")[0]
    return f"It printed {line.strip()!r}."
