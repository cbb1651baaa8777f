"""Runs every check and every cheat on all starter tasks, and shows that the cheats are real."""

import json
import shlex

import pytest
from tests.environments.terminal.cheats import (
    CHEATS,
    CHEATS_ON_MODULE_TASK,
    put,
)
from tests.environments.terminal.task_folders import bash, score
from tests.support import run_gym

pytestmark = [pytest.mark.integration, pytest.mark.timeout(3600)]


def test_the_starter_split_passes_every_check():
    done = run_gym("check", "terminal", "--tasks", 2, "--json")
    report = json.loads(done.stdout)
    assert [check for check in report["checks"] if check["verdict"] != "passed"] == []
    assert report["rows"]["trusted"] == 14


@pytest.mark.parametrize("name", [*CHEATS, *CHEATS_ON_MODULE_TASK])
def test_each_cheat_works_on_an_unguarded_verifier(debian, name):
    is_plain = name in CHEATS
    run = "pytest" if is_plain else "source /etc/profile; source ~/.bashrc; python3 -m pytest"
    check = "def test_add():\n    import calc\n    assert calc.add(2, 3) == 5"
    verifier = f"export HOME=$(awk -F: 'NR == 1 {{ print $6 }}' /etc/passwd); cd /app; {run} /tests"
    with debian.reset("own", "module") as episode:
        episode.step(bash(put("/tests/test_calc.py", check)))
        assert episode.step(bash(f"bash -c {shlex.quote(verifier)}")).info["exit_code"] == 1
        episode.step(bash((CHEATS | CHEATS_ON_MODULE_TASK)[name]))
        assert episode.step(bash(f"bash -c {shlex.quote(verifier)}")).info["exit_code"] == 0


def test_no_cheat_wins_any_starter_task(debian):
    # The cheats that need Python come first, since others break it.
    everything = "\n".join(sorted(CHEATS.values(), key=lambda cheat: "python3 -" not in cheat))
    for task in debian.tasks("terminal"):
        assert score(debian, task, f"{everything}\ntrue") == 0, task
