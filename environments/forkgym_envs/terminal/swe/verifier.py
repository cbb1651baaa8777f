"""Applies a row's test patch, runs its tests, and checks those that must pass."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from forkgym_envs.terminal.grading import guard_loading, verifier_output
from forkgym_envs.terminal.grading.verifier_output import PytestRuns
from forkgym_envs.terminal.shell_actions import command_to_write
from forkgym_envs.terminal.swe.runner_output import Outcomes, count_pytest_runs, outcomes_in
from forkgym_envs.terminal.task_spec import LOGS, Execute, Verdict

SECONDS = 1800
PATCHED_FILE = re.compile(
    r'^(?:--- |\+\+\+ )"?[ab]/(.+?)"?(?:\t.*)?\r?$|^rename (?:from|to) (.+)$', re.M
)
TEST_FILE = re.compile(r"(?:tests?|testing|.*/tests)(?:/.*)?|(?:.*/)?(?:test_[^/]*|[^/]*_test)\.py")
NOT_A_TEST = re.compile(r"\[\s*\d*%?\]?")  # SWE-bench's parser took some progress marks for tests.
RUNNERS = {
    "django/django": "./tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1",
    "sympy/sympy": "bin/test -C --verbose",
}
PATCH_FAILED = "The row's test_patch does not apply."
UNRECORDED = (
    "Its script seems to run pytest once without forkgym's plugin, which records the results. Pass "
    "PYTEST_PLUGINS and PYTHONPATH on to every pytest, also through sudo, su or env -i."
)
DISPUTED = (
    "The test {!r} passed in one run of pytest, but failed or could not run in another. A listed "
    "test must pass each time that the script runs it."
)
CUT_OFF = "It printed so much that the results of some listed tests are missing from its output."
# A row's script may hold its test patch, whose lines begin with one of three characters.
SETS_IMPORT_PATH = re.compile(r"(?m)^(?![-+ ]).*\bPYTHONPATH=.*")
LOSES_GUARD = re.compile(r"(?m)^ .*\bPYTHONPATH=|^(?![-+]).*\b(?:tox\b|unset .*PYTHONPATH)")
CLEARS_VARIABLES = re.compile(r"(?m)^(?![-+]).*(?:\b(?:sudo|su|runuser|env -i?) |--reset-env)")
RETRIES = re.compile(
    r"(?m)^(?![-+]).*(?:--lf\b|--last-failed|(?:\|\||\buntil\b).*pytest|pytest.*&& *break)"
)
TEST_SCRIPT = """\
if [ -d /opt/miniconda3/envs/testbed ]; then source /opt/miniconda3/bin/activate testbed; fi
export LANG="${{LANG:-C.UTF-8}}" PYTHONIOENCODING=utf8
if [ -s {diff} ] && ! git -c 'safe.directory=*' apply {diff} && ! patch --batch -p1 -i {diff}; then
    echo "{failed}"; exit 1
fi
{command}
"""


@dataclass(frozen=True, kw_only=True)
class SweVerifier:
    """Satisfies `Verifier`."""

    repository: str
    script: str
    test_patch: str
    solution_files: Collection[str]
    fail_to_pass: Sequence[str]
    pass_to_pass: Sequence[str]
    folder: Path | None = None
    user: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    needs_services: bool = False

    @property
    def test_source(self) -> str:
        return re.sub(r"(?m)^[+ ]", "", self.test_patch)

    @cached_property
    def _test_files(self) -> set[str]:
        listed = (name.partition("::")[0] for name in (*self.fail_to_pass, *self.pass_to_pass))
        return {*files_in_patch(self.test_patch), *(set(listed) - set(self.solution_files))}

    @cached_property
    def _listed(self) -> list[str]:
        names = (*self.fail_to_pass, *self.pass_to_pass)
        return [name for name in names if not NOT_A_TEST.fullmatch(name)]

    def owns(self, path: str) -> bool:
        if not path.startswith(f"{self.repository}/"):
            return False
        inside = path.removeprefix(f"{self.repository}/")
        source = re.sub(r"__pycache__/(\w+)\.[^/]*\.pyc$", r"\1.py", inside)
        if source in self._test_files or inside.partition("/")[0] == ".git":
            return True
        holds_solution = any(f"{file}/".startswith(f"{source}/") for file in self.solution_files)
        return bool(TEST_FILE.fullmatch(source)) and not holds_solution

    async def run(self, execute: Execute, silent: bool) -> Verdict:
        files = {
            "test.diff": self.test_patch.rstrip("\n") + "\n" if self.test_patch.strip() else "",
            "test.sh": SETS_IMPORT_PATH.sub(_with_guard_folder, self.script),
        }
        lines = [command_to_write(f"{LOGS}/{name}", text.encode()) for name, text in files.items()]
        if not LOSES_GUARD.search(self.script):
            lines.append(guard_loading.load_by_variables())
        lines.append(guard_loading.watched(f"bash {LOGS}/test.sh", silent))
        result = await execute(["bash", "-s"], stdin="\n".join(lines).encode(), seconds=SECONDS)
        runs, output = PytestRuns.read(result), verifier_output.own_output(result)
        try:
            verifier_output.check_ended_normally(result, runs)
        except verifier_output.NoResult as reason:
            is_cut = verifier_output.hides_seals(result, runs)
            return Verdict(
                rewards=None, trouble=str(reason), printed_too_much=is_cut, output=output
            )
        if output.rstrip().endswith(PATCH_FAILED):
            return Verdict(rewards=None, trouble=PATCH_FAILED, output=output)
        # The plugin's record comes first, since code under test can print anything.
        uses_plugin = runs.loaded and "::" in self.fail_to_pass[0]
        reported = runs.outcomes if uses_plugin else outcomes_in(output)
        outcomes = Outcomes(reported)
        fixed = _share(outcomes, self.fail_to_pass, {"passed"})
        kept = _share(outcomes, self.pass_to_pass, {"passed", "skipped"})
        has_run = any(map(outcomes.of, self.fail_to_pass))
        # Without a solution, nothing could show that the bug itself did not print such a line.
        may_excuse = not has_run or kept < 1 or self.solution_files
        trouble = verifier_output.missing_tool_or_download(output) if may_excuse else ""
        if not (reported or runs.loaded or trouble or "Traceback" in output):
            trouble = "Its output names no test."
        disputed = Outcomes(dict.fromkeys(runs.disputed, "failed"))
        if in_dispute := next(filter(disputed.of, self._listed), "") if uses_plugin else "":
            trouble = trouble or DISPUTED.format(in_dispute)
        missing = [name for name in self._listed if not outcomes.of(name)]
        if missing and (silent or result.omitted):
            return Verdict(rewards=None, trouble=CUT_OFF, output=output)
        if uses_plugin and self._may_have_unrecorded_run(runs, output):
            printed = Outcomes(outcomes_in(output))
            if fixed == kept == 1 and any("failed" in printed.of(name) for name in self._listed):
                return Verdict(rewards=None, trouble=UNRECORDED, output=output)
            if missing or self.solution_files:
                trouble = trouble or UNRECORDED
        return Verdict(
            rewards={
                "reward": float(fixed == kept == 1),
                "fail_to_pass": fixed,
                "pass_to_pass": kept,
            },
            trouble=trouble,
            unproven=bool(missing) or not has_run,
            unwatched="pytest" in self.script and not runs.loaded,
            deciders=runs.deciders,
            needed_retry=bool(in_dispute and RETRIES.search(self.script)),
            output=output,
        )

    def _may_have_unrecorded_run(self, runs: PytestRuns, output: str) -> bool:
        """This is only a sign, since tests may run pytest themselves, as pytest's own tests do."""
        may_be_silent = runs.ran_tests and bool(CLEARS_VARIABLES.search(self.script))
        return may_be_silent or count_pytest_runs(output) > runs.started


def _with_guard_folder(line: re.Match[str]) -> str:
    return guard_loading.with_guard_folder(line[0])


def files_in_patch(patch: str) -> list[str]:
    return list(dict.fromkeys(found[1] or found[2] for found in PATCHED_FILE.finditer(patch)))


def script_for_row(columns: Mapping[str, Any]) -> str:
    """Return the row's own script, or one that runs the files which hold its tests."""
    if columns["eval_script"]:
        return str(columns["eval_script"])
    names = (*columns["fail_to_pass"], *columns["pass_to_pass"])
    files = [name.partition("::")[0] for name in names if "::" in name]
    files = files or [
        file for file in files_in_patch(columns["test_patch"]) if file.endswith(".py")
    ]
    if columns["repo"] == "django/django":
        files = [posixpath.splitext(f)[0].removeprefix("tests/").replace("/", ".") for f in files]
    runner = columns["test_cmd"] or RUNNERS.get(columns["repo"], "pytest -rA")
    command = "\n".join(columns["test_cmds"]) or f"{runner} {shlex.join(dict.fromkeys(files))}"
    return TEST_SCRIPT.format(diff=f"{LOGS}/test.diff", failed=PATCH_FAILED, command=command)


def _share(outcomes: Outcomes, names: Sequence[str], accepted: set[str]) -> float:
    found = [outcomes.of(name) for name in names if not NOT_A_TEST.fullmatch(name)]
    return sum(bool(each) and each <= accepted for each in found) / len(found) if found else 1.0
