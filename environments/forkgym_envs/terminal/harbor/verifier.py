"""Runs a Harbor task's `tests/test.sh`, and reads the rewards that it writes."""

from __future__ import annotations

import codecs
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from forkgym_envs.terminal.grading import verifier_output
from forkgym_envs.terminal.grading.verifier_output import GUARD_SOURCE, PytestRuns
from forkgym_envs.terminal.task_spec import LOGS, Execute, Verdict

COPIES_TESTS = re.compile(r"\b(?:cp|mv|rsync)\b.*(?:/tests|TEST_DIR\}?)\"?(?:/\.?|/\*\S*)?\"?\s")
FUTURE_IMPORT = re.compile(rb"^from __future__ import (?:\([^)]*\))?.*", re.M)
WRITE_CONFTEST = "rm -f /tests/conftest.py; cat > /tests/conftest.py"
RUN_TESTS = "chmod +x /tests/test.sh 2> /dev/null; /tests/test.sh < /dev/null"
# These two go around the task's own conftest.py, whose hook of the same name must still be called.
LOAD_GUARD = f"""
_forkgym_guard = {{"__name__": "forkgym_guard"}}
if __import__("sys").version_info >= (3, 5):
    exec({GUARD_SOURCE!r}, _forkgym_guard)
"""
START_GUARD = """

def pytest_configure(config, _tasks_own_hook=globals().get("pytest_configure")):
    if "guard_session" in _forkgym_guard:
        _forkgym_guard["guard_session"](config, tests_write_reward={tests_write_reward})
    if _tasks_own_hook:
        _tasks_own_hook(*[config][: _tasks_own_hook.__code__.co_argcount])
"""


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

    async def run(self, execute: Execute) -> Verdict:
        conftest = self._guarded_conftest()
        result = await execute(
            ["bash", "-c", f"{WRITE_CONFTEST}; {RUN_TESTS}" if conftest else RUN_TESTS],
            stdin=conftest,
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
            unwatched=bool(conftest) and not runs.loaded,
            output=result.output,
        )

    def _guarded_conftest(self) -> bytes:
        """Return the tests' conftest.py with our plugin, unless that could replace a project's."""
        if not self.folder or "pytest" not in self.script + self.test_source:
            return b""
        file = self.folder / "conftest.py"
        if COPIES_TESTS.search(self.script) and not file.exists():
            return b""
        own = file.read_bytes().removeprefix(codecs.BOM_UTF8) if file.exists() else b""
        top = max((found.end() for found in FUTURE_IMPORT.finditer(own)), default=0)
        writes = bool(re.search(r"reward\.(txt|json)", self.test_source))
        start = START_GUARD.format(tests_write_reward=writes)
        return own[:top] + LOAD_GUARD.encode() + own[top:] + start.encode()

    def _rewards(self, files: Mapping[str, bytes], runs: PytestRuns) -> dict[str, float]:
        """Read the reward file. Code under test may have written one that the tests never name."""
        source = self.script + self.test_source
        names = ("reward.json", "reward.txt")
        for name in [name for name in names if name in source] or names:
            if (content := files.get(f"{LOGS}/{name}")) is not None:
                return _parse(name, content)
        if runs.ran_tests and runs.failed:  # `set -e` has ended the script before it wrote a 0.
            return {"reward": 0.0}
        raise verifier_output.NoResult(f"It wrote no reward.txt or reward.json in {LOGS}.")


def _parse(name: str, content: bytes) -> dict[str, float]:
    try:
        found = json.loads(content) if name.endswith(".json") else float(content)
        named = found if isinstance(found, dict) else {"reward": found}
        if named and all(isinstance(v, int | float) and math.isfinite(v) for v in named.values()):
            return {key: float(value) for key, value in named.items()}
    except (ValueError, OverflowError, RecursionError):
        pass
    raise verifier_output.NoResult(f"Its {name} does not hold finite numbers: {content[:80]!r}.")
