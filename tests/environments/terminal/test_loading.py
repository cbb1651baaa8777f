"""What `--data` accepts for terminal, and what it refuses. No container is started."""

import json

import pytest
from tests.environments.terminal.task_folders import write_task

from forkgym import GymError
from forkgym.data.find_split_files import files_by_split
from forkgym.data.task_loading import read_tasks
from forkgym_envs.terminal.environment import Terminal
from forkgym_envs.terminal.named_rewards import episode_rewards, success_of
from forkgym_envs.terminal.swe.runner_output import Outcomes, outcomes_in

COMPOSE = "environment/docker-compose.yaml"
ROW = {
    "instance_id": "acme__tool-12",
    "repo": "acme/tool",
    "base_commit": "0123abc",
    "problem_statement": "It crashes.",
    "hints_text": "Look at tool.py.",
    "patch": "--- a/tool.py\n+++ b/tool.py\n@@ -1 +1 @@\n-a\n+b\n",
    "test_patch": "--- /dev/null\n+++ b/test_tool.py\n@@ -0,0 +1 @@\n+c\n",
    "FAIL_TO_PASS": ["test_tool.py::test_new[a b]"],
    "PASS_TO_PASS": ["test_tool.py::test_old", "test_tool.py::test_older"],
}


def load(source, **how):
    (files,) = files_by_split([str(source)], Terminal.task_markers).values()
    return read_tasks(files, Terminal, **how)


def load_row(tmp_path, **changes):
    (file := tmp_path / "rows.jsonl").write_text(json.dumps(ROW | changes))
    (task,) = load(file).values()
    return task


def test_tasks_are_found_at_any_depth_and_named_by_their_folders(tmp_path):
    for name in ("easy/copy", "hard/copy", "hard/sort", ".git/stale"):
        write_task(tmp_path / name, {"environment/data/task.toml": "This is only data."})
    (tmp_path / "registry.json").write_text("[]")
    assert list(load(tmp_path)) == ["easy__copy", "hard__copy", "sort"]
    assert list(load(tmp_path / "hard/sort")) == list(load(tmp_path / "hard/sort/task.toml"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_instruction_loses_its_canary_and_windows_habits(tmp_path, encoding):
    text = "<!-- a canary GUID -->\r\n# Canary line\r\n\r\n# Título\r\nGo.\r\n"
    files = {"instruction.md": text, "task.toml": '[environment]\r\nmemory = "2G"\r\n'}
    write_task(tmp_path / "a", {name: text.encode(encoding) for name, text in files.items()})
    assert load(tmp_path)["a"].data == {"prompt": "# Título\nGo."}


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"task.toml": '[[steps]]\nname = "one"'}, "several steps (steps)"),
        ({"task.toml": "[environment]\ngpus = 1"}, "environment.gpus"),
        ({"task.toml": "[verifier.environment]\ngpus = 1"}, "verifier.environment.gpus"),
        ({"task.toml": '[environment.tpu]\ntype = "v4"'}, "environment.tpu"),
        ({"task.toml": '[environment]\nos = "windows"'}, "'windows'"),
        ({"task.toml": '[environment]\nskills_dir = "/s"'}, "environment.skills_dir"),
        ({"task.toml": '[[environment.mcp_servers]]\nname = "a"'}, "environment.mcp_servers"),
        ({"task.toml": '[agent]\nallowed_hosts = ["a.example"]'}, "agent.allowed_hosts"),
        ({"task.toml": '[[verifier.collect]]\ncommand = "ls"'}, "verifier.collect"),
        ({"task.toml": '[verifier.env]\nKEY = "${HOME}"'}, "the host's variable HOME"),
        ({"task.toml": "[agent]\ntimeout_sec = -1"}, "agent.timeout_sec"),
        ({"task.toml": '[environment]\nmemory_mb = "lots"'}, "environment.memory_mb"),
        ({"task.toml": "[agent"}, "not valid TOML"),
        ({"task.toml": None}, "no task.toml"),
        ({"task.toml": None, "task.yaml": "a: b"}, "Terminal-Bench 1"),
        ({"instruction.md": None}, "no instruction.md"),
        ({"instruction.md": b"\xff\xfe\xfd"}, "not UTF-8"),
        ({"tests/test.sh": None}, "no tests/test.sh"),
        ({"tests/test.sh": "#!/bin/bash\r\n"}, "Windows line endings"),
        ({"tests/.harborignore": "*.log"}, ".harborignore"),
        ({"environment/Dockerfile": None}, "no environment/Dockerfile"),
        ({"environment/Dockerfile": "FROM small\nTELEPORT x"}, "TELEPORT"),
        ({COMPOSE: "services: {main: {}, db: {image: postgres}}"}, "beside main (db)"),
        ({COMPOSE: "services: {main: {privileged: true}}"}, "services.main.privileged"),
        ({COMPOSE: "- 1"}, "not a valid Compose file"),
    ],
)
def test_a_task_is_refused_by_name(tmp_path, files, named):
    write_task(tmp_path / "good")
    write_task(tmp_path / "odd", files)
    with pytest.raises(GymError) as refusal:
        load(tmp_path)
    assert named in str(refusal.value) and "task odd" in str(refusal.value)
    assert list(load(tmp_path, skip_bad_rows=True)) == ["good"]


def test_a_link_cannot_send_the_hosts_files_as_a_solution(tmp_path):
    (tmp_path / "secret").write_text("x")
    (write_task(tmp_path / "a") / "solution/notes").symlink_to(tmp_path / "secret")
    with pytest.raises(GymError, match="solution/notes is a link"):
        load(tmp_path)


def test_empty_defaults_pass_and_a_misspelled_key_is_pointed_out(tmp_path, caplog):
    config = "artifacts = []\n[environment]\ngpus = 0\nmcp_servers = []\nmemory_gb = 2\n"
    assert list(load(write_task(tmp_path / "a", {"task.toml": config}))) == ["a"]
    assert "'environment.memory_gb'" in caplog.text


def test_changed_tests_make_another_task(tmp_path):
    before = load(write_task(tmp_path / "a"))
    assert load(write_task(tmp_path / "a", {"tests/more.py": "assert 0"})) != before


def test_a_row_shows_only_its_issue(tmp_path):
    task = load_row(tmp_path)
    assert task.id == "acme__tool-12"
    assert task.data["prompt"].endswith("\n\nIt crashes.") and task.data.keys() == {"prompt"}


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_lists_of_tests_may_be_text(tmp_path, write):
    lists = {name: write(ROW[name]) for name in ("FAIL_TO_PASS", "PASS_TO_PASS")}
    assert load_row(tmp_path, **lists) == load_row(tmp_path)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"FAIL_TO_PASS": "[]"}, "no FAIL_TO_PASS"),
        ({"FAIL_TO_PASS": "test_a, test_b"}, "FAIL_TO_PASS must be a list"),
        ({"PASS_TO_PASS": "['test_a' 'test_b']"}, "PASS_TO_PASS must be a list"),
        ({"base_commit": "--all; ls"}, "base_commit must be"),
        ({"problem_statement": " "}, "no problem_statement"),
        ({"test_patch": "See above."}, "test_patch is not a diff"),
        ({"log_parser": "parse_log_jest"}, "'parse_log_jest'"),
        ({"expected_output_json": "{}"}, "R2E-Gym"),
        ({"image_name": "jyangballin/swesmith.x86_64.a"}, "SWE-smith"),
    ],
)
def test_a_row_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(GymError, match=named):
        load_row(tmp_path, **changes)


RUNNER_OUTPUT = """\
\x1b[32mPASSED\x1b[0m t/a.py::test_plain
PASSED t/a.py::test_spaces[one - two]
FAILED t/a.py::test_bad[x] - assert [1] == [2]
PASSED t/a.py::test_bad[x]
PASSED t/a.py::test_mixed[a 1]
FAILED t/a.py::test_mixed[a 2] - ValueError
XFAIL t/a.py::Known::test_bug - reason
t/b.py::test_verbose SKIPPED (no network) [ 50%]
test_new (app.tests.Case.test_new) ... ok
test_documented (app.tests.Case)
Saving twice is harmless. ... ok
test_noisy (app.tests.Case) ... a warning
ok
test_broken (app.tests.Case) ... FAIL
test_subtests (app.tests.Case) ... test_next (app.tests.Case) ... ok
ERROR: test_subtests (app.tests.Case) (n=1)
test_integral ok
test_limit F                                     [FAIL]
"""


@pytest.mark.parametrize(
    ("name", "outcomes"),
    [
        ("t/a.py::test_plain", "passed"),
        ("t/a.py::test_spaces[one", "passed"),
        ("t/a.py::test_spaces[one - two]", "passed"),
        ("t/a.py::test_bad[x]", "failed"),
        ("t/a.py::test_mixed[a", "passed failed"),
        ("t/a.py::Known::test_bug", "passed"),
        ("t/b.py::test_verbose", "skipped"),
        ("test_new (app.tests.Case)", "passed"),
        ("Saving twice is harmless.", "passed"),
        ("test_documented (app.tests.Case)", "passed"),
        ("test_noisy (app.tests.Case)", "passed"),
        ("test_broken (app.tests.Case)", "failed"),
        ("test_subtests (app.tests.Case)", "failed"),
        ("test_next (app.tests.Case)", "passed"),
        ("test_integral", "passed"),
        ("test_limit", "failed"),
        ("t/a.py::test_plai", ""),
    ],
)
def test_a_runners_output_is_read_under_the_datasets_names(name, outcomes):
    assert Outcomes(outcomes_in(RUNNER_OUTPUT)).of(name) == set(outcomes.split())


def test_a_lone_number_does_not_stand_in_for_a_missing_main_reward():
    assert success_of({"reward": 0.5}, "accuracy") == success_of({"accuracy": 0.5}, None) == 0.5
    with pytest.raises(GymError, match="main_reward"):
        success_of({"error": 1}, "accuracy")


def test_a_mistyped_main_reward_is_named_in_the_log(caplog):
    assert episode_rewards({"reward": 0.5, "accuracy": 1}, "acuracy", ())["reward/success"] == 0.5
    assert "main_reward is 'acuracy', but a verifier wrote only" in caplog.text
