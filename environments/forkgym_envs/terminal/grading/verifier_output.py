"""Reads a verifier's output for evidence that its tests ran, or that they could not."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from forkgym import CommandResult
from forkgym_envs.terminal.grading.guard_loading import RECORD
from forkgym_envs.terminal.task_spec import Decider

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
    """A test has failed if it did so in any run, since the policy's code can make up a run.
    Otherwise it has passed if it did so in any run, even if another run skipped it."""
    disputed: set[str] = field(default_factory=set)
    """These tests passed in one run, and failed or could not finish in another."""
    deciders: set[Decider] = field(default_factory=set)
    is_record_changed: bool = False

    @classmethod
    def read(cls, result: CommandResult) -> PytestRuns:
        runs = cls()
        sealed, passed, unfinished = set[str](), set[str](), list[tuple[set[str], set[str]]]()
        try:
            for line in result.files.get(RECORD, b"").splitlines():
                event = json.loads(line)
                runs.loaded |= event["event"] == "load"
                runs.started += event["event"] == "start"
                if event["event"] in ("load", "start"):
                    continue
                sealed.add(_digest(line))
                outcomes = {str(k): str(v) for k, v in event.get("outcomes", {}).items()}
                if names := set(map(str, event.get("unfinished", ()))):
                    unfinished.append((names, set(outcomes)))
                if event["event"] == "end":
                    runs.statuses.append(int(event["status"]))
                runs.deciders |= {
                    Decider(str(file), str(digest), str(test_file), str(skip))
                    for file, digest, test_file, skip in event.get("deciders", ())
                }
                runs.outcomes |= {
                    name: each for name, each in outcomes.items() if not runs._has_failed(name)
                }
                passed |= {name for name, each in outcomes.items() if each == "passed"}
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            return cls(loaded=True, started=1, is_record_changed=True)
        if sealed != (vouched := _vouched_for(result.output)):
            has_ended = "" not in vouched and runs.started <= len(runs.statuses)
            return cls(loaded=True, started=1, is_record_changed=has_ended)
        runs.outcomes |= {name: "passed" for name in passed if not runs._has_failed(name)}
        for names, finished in unfinished:
            for name in runs.outcomes.keys() - finished:
                if not names.isdisjoint(_holders(name)):
                    runs.outcomes[name] = "failed"
        runs.disputed = set(filter(runs._has_failed, passed))
        return runs

    def _has_failed(self, name: str) -> bool:
        return self.outcomes.get(name) == "failed"

    @property
    def ran_tests(self) -> bool:
        """Return whether pytest always got as far as passing or failing tests."""
        return bool(self.outcomes) and set(self.statuses) <= {0, 1}

    @property
    def failed(self) -> bool:
        return any(self.statuses)

    @property
    def last_failed(self) -> bool:
        return any(self.statuses[-1:])


def _holders(test: str) -> Iterator[str]:
    """Yield the names of the test, of its class, file and folders, and of the whole run."""
    yield from ("", ".", test)
    yield from (test[: found.start()] for found in re.finditer("::|/", test))


def _vouched_for(output: str) -> set[str]:
    """Return the hashes of the lines that the record must have, and "" if a run did not end."""
    vouched, running = set[str](), set[str]()
    for first, record in SEAL.findall(output):
        if not record:
            running.add(first)
        elif (promise := _digest(first.encode())) in running:
            running.remove(promise)
            vouched.add(record)
    return vouched | {""} if running else vouched


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def own_output(result: CommandResult) -> str:
    """Return the verifier's output without the lines of our plugin."""
    return SEAL.sub("", result.output)


def hides_seals(result: CommandResult, runs: PytestRuns) -> bool:
    """Return whether the output was cut, so that it may have lost lines of our plugin."""
    return bool(result.omitted) and runs.loaded and result.limit != "time"


def check_ended_normally(result: CommandResult, runs: PytestRuns) -> None:
    if result.limit == "time":
        raise NoResult("It ran out of time.")
    if hides_seals(result, runs):
        raise NoResult("It printed so much that forkgym's record of its tests cannot be checked.")
    if runs.is_record_changed:
        raise NoResult(
            f"forkgym's record of its tests in {RECORD} does not match what its pytest reported, "
            "so something else has changed that file."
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
