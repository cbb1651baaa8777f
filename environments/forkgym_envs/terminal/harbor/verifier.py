"""Runs a Harbor task's `tests/test.sh`, and reads the rewards that it writes."""

from __future__ import annotations

import json
import math
import posixpath
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from forkgym_envs.terminal.grading import guard_loading, verifier_output
from forkgym_envs.terminal.grading.verifier_output import PytestRuns
from forkgym_envs.terminal.harbor.conftests import (
    guarded_conftests,
    runs_copied_tests,
    writes_reward,
)
from forkgym_envs.terminal.shell_actions import command_to_write
from forkgym_envs.terminal.task_spec import LOGS, Execute, Verdict

RUN_TESTS = "chmod +x /tests/test.sh 2> /dev/null; /tests/test.sh"
# Nearly every task ends its script in one of these two ways, which pay only if pytest succeeds.
PYTEST_CALL = r"(?:uvx? [^\n;&|]*|python[\d.]* -m )?pytest\b[^\n;&|`(]* /tests\b[^\n;&|`(]*"
PAYS_BY_STATUS = re.compile(
    rf"^(?:if {PYTEST_CALL}|{PYTEST_CALL}\s+(?:(\w+)=\$\?\s+)?if \[ \$(?:\?|\1) -eq 0 \])"
    rf"[;\s]+then\s+echo 1 > {LOGS}/reward.txt\s+else\s+echo 0 > {LOGS}/reward.txt\s+fi"
    r"\s*(?:exit \S+\s*)?\Z",
    re.M,
)
WRITES_ZERO = re.compile(rf"echo 0 *> *{LOGS}/reward.txt")


@dataclass(frozen=True, kw_only=True)
class HarborVerifier:
    """Satisfies `Verifier`. Without `folder`, the image has the tests already."""

    folder: Path | None
    script: str
    test_source: str
    user: str | None
    env: Mapping[str, str]
    seconds: float
    needs_services: bool = True

    def owns(self, path: str) -> bool:
        return path.startswith("/tests/")

    async def run(self, execute: Execute, silent: bool) -> Verdict:
        files = guarded_conftests(self.folder, self.script, self.test_source)
        loading = []
        if self.folder and runs_copied_tests(self.script):
            loading.append(guard_loading.load_by_variables(writes_reward(self.test_source)))
            if (script := guard_loading.with_guard_folder(self.script)) != self.script:
                files["/tests/test.sh"] = script.encode()
        lines = [
            f"rm -f {shlex.quote(path)}; {command_to_write(path, content)}"
            for path, content in files.items()
        ]
        lines += [*loading, guard_loading.watched(RUN_TESTS, silent)]
        result = await execute(
            ["bash", "-s"],
            stdin="\n".join(lines).encode(),
            copies={"/tests": self.folder} if self.folder else {},
            seconds=self.seconds,
        )
        runs = PytestRuns.read(result)
        trouble = verifier_output.missing_tool_or_download(result.output)
        rewards: dict[str, float] | None = None
        try:
            verifier_output.check_ended_normally(result, runs)
            rewards = self._rewards(result.files, runs)
        except verifier_output.NoResult as reason:
            trouble = f"{reason} {trouble}".strip()
        if rewards and runs.loaded and not runs.started and any(rewards.values()):
            rewards, trouble = None, "Its pytest ended while it was importing conftest.py."
        may_not_have_run = runs.loaded or verifier_output.DOWNLOADS.search(self.script)
        return Verdict(
            rewards=rewards,
            trouble=trouble,
            unproven=bool(may_not_have_run and not runs.ran_tests),
            unwatched=bool(files or loading) and not runs.loaded,
            deciders=runs.deciders,
            owns_new_files=True,
            other_test_files=self._not_brought({each.test_file for each in runs.deciders}),
            printed_too_much=verifier_output.hides_seals(result, runs),
            output=verifier_output.own_output(result),
        )

    def _not_brought(self, files: set[str]) -> set[str]:
        """Return the files that cannot be copies of the tests, going by their names."""
        own = {each.name for each in self.folder.rglob("*")} if self.folder else set()
        names = {file: posixpath.basename(file) for file in files}
        return {file for file, name in names.items() if name not in own and name not in self.script}

    def _rewards(self, files: Mapping[str, bytes], runs: PytestRuns) -> dict[str, float]:
        """Read the reward file. Code under test may have written one that the tests never name."""
        if runs.last_failed and self._pays_by_status():
            return {"reward": 0.0}  # Any other number was written by the code under test.
        source = self.script + self.test_source
        names = ("reward.json", "reward.txt")
        for name in [name for name in names if name in source] or names:
            if (content := files.get(f"{LOGS}/{name}")) is not None:
                return _parse(name, content)
        if runs.ran_tests and runs.failed:  # `set -e` has ended the script before it wrote a 0.
            return {"reward": 0.0}
        raise verifier_output.NoResult(f"It wrote no reward.txt or reward.json in {LOGS}.")

    def _pays_by_status(self) -> bool:
        """Return whether the script's usual ending is its only way to pay."""
        script = re.sub(r"(?m)^\s*#.*$", "", self.script.replace("\\\n", " "))
        before, endings = PAYS_BY_STATUS.subn("", script)
        rest = WRITES_ZERO.sub("", before) + self.test_source
        return bool(endings) and not re.search(r"\breward\.(?:txt|json)", rest)


def _parse(name: str, content: bytes) -> dict[str, float]:
    try:
        found = json.loads(content) if name.endswith(".json") else float(content)
        named = found if isinstance(found, dict) else {"reward": found}
        if named and all(isinstance(v, int | float) and math.isfinite(v) for v in named.values()):
            return {key: float(value) for key, value in named.items()}
    except (ValueError, OverflowError, RecursionError):
        pass
    raise verifier_output.NoResult(f"Its {name} does not hold finite numbers: {content[:80]!r}.")
