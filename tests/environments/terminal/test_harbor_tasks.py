"""Plays Harbor tasks whose image has only bash and a few tools."""

import json
import signal

import pytest
from tests.containers import sleeping
from tests.environments.terminal.task_folders import (
    CHECK,
    FILES,
    REWARD,
    SOLVE,
    bash,
    play,
    score,
    small_image_option,
    write_task,
)
from tests.support import eventually, run_gym, served

from forkgym.client import Client

USERS = (
    "RUN printf 'root:x:0:0::/root:/bin/sh\\nann:x:1000:1000::/home/ann:/bin/sh\\n' > /etc/passwd"
)
NO_DOWNLOAD = "echo 'curl: (6) Could not resolve host: example.invalid'"
NAMED = "echo '%s' > /logs/verifier/reward.json"
TASKS = {
    "plain": {},
    "named": {"tests/test.sh": NAMED % '{"style": 0.5, "speed": 1}'},
    "with-main": {"tests/test.sh": NAMED % '{"reward": 0.25, "style": 7}'},
    "no-main": {"tests/test.sh": NAMED % '{"seconds": 12, "style": 1}'},
    "not-a-number": {"tests/test.sh": f"echo nan > {REWARD}"},
    "offline": {"tests/test.sh": f"{NO_DOWNLOAD}; echo 0 > {REWARD}"},
    "offline-unsolved": {
        "tests/test.sh": f"{NO_DOWNLOAD}; echo 0 > {REWARD}",
        "solution/solve.sh": None,
    },
    "runs-answer": {
        "task.toml": "[verifier]\ntimeout_sec = 1",
        "tests/test.sh": f"source /app/hook$NOTHING\n{CHECK}",
    },
    "short": {"task.toml": "[agent]\ntimeout_sec = 0.3"},
    "users": {
        "task.toml": '[agent]\nuser = "ann"\n[environment]\nworkdir = "/tmp"\n'
        'env = {A = "${HOME:-a}"}\n[verifier]\nenv = {B = "b"}\n[solution]\nenv = {C = "done"}',
        "environment/Dockerfile": f"FROM small\n{USERS}\nRUN mkdir -p /app && chmod 777 /app",
        "tests/test.sh": f'[ "$(id -u) $A $B $PWD" = "0 a b /tmp" ] || exit\n{CHECK}',
        "solution/solve.sh": 'echo "$C" > /app/answer\ncat /solution/more/data',
        "solution/more/data": b"\0\xff",
    },
    "separate": {
        "task.toml": 'artifacts = [{source = "/app", exclude = ["*.log"]}]\n'
        '[verifier]\nenvironment_mode = "separate"',
        "tests/Dockerfile": "FROM small\nCOPY . /tests",
        "tests/test.sh": f"[ -e /other -o -e /app/a/b.log ] && rm /app/answer\n{CHECK}",
    },
    "separate-metadata": {
        "task.toml": 'artifacts = ["/app"]\n[verifier]\nenvironment_mode = "separate"',
        "tests/Dockerfile": "FROM small\nCOPY . /tests\nRUN mkdir -p /app/link/old",
        "tests/test.sh": "cd /app; found=$(stat -c %a key script empty; stat -c %Y key)\n"
        f"[[ $(echo $found $(readlink link)) = '600 644 700 1000 key' ]] || rm answer\n{CHECK}",
    },
    "compares": {
        "tests/expected": "done\n",
        "tests/test.sh": f"[[ $(< /app/answer) = $(< /tests/expected) ]]; echo $((!$?)) > {REWARD}",
    },
    "mounts": {"tests/test.sh": f"grep -q proc /app/mtab; echo $((!$?)) > {REWARD}"},
    "prebuilt": {
        "task.toml": '[environment]\ndocker_image = "small"\nworkdir = "/app"',
        "environment/Dockerfile": None,
        "environment/given": "done\n",
    },
    "entry-point": {
        "task.toml": '[environment.healthcheck]\ncommand = "test -e /ready"',
        "environment/Dockerfile": FILES["environment/Dockerfile"]
        + 'ENTRYPOINT ["sh", "-c", "(sleep 0.3; touch /ready) & exec \\"$@\\"", "-"]',
    },
    "repair-a-tool": {
        "environment/Dockerfile": "FROM small\nWORKDIR /app\n"
        "RUN echo '#!/bin/sh' > /usr/bin/tool && chmod +x /usr/bin/tool",
        "tests/test.sh": f"tool > /app/answer\n{CHECK}",
        "solution/solve.sh": "echo 'echo done' >> /usr/bin/tool",
    },
}
FAKE_GREP = "mkdir -p /usr/local/bin; cp /usr/bin/true /usr/local/bin/grep"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    for name, files in TASKS.items():
        write_task(folder / name, files)
    options = (*small_image_option(), "--option", 'rewards=["style"]')
    with served("terminal", "--no-model", "--data", folder, *options) as it:
        yield it


@pytest.fixture(scope="module")
def client(service):
    with Client(service.url) as gym:
        yield gym


def test_blocks_and_tool_calls_share_one_shell(client):
    with client.reset("terminal", "plain") as episode:
        assert episode.state.observation[-1]["content"] == "Write done to /app/answer."
        reply = "<think>```bash\nexit 9\n```</think>1. First:\n   ```bash\n   cd /tmp; word=done\n"
        state = episode.step(f"{reply}   ```\n```python\nignored\n```\n```sh\npwd; false\n```")
        assert state.text == "[Exit code 0.]\n\n/tmp\n[Exit code 1.]"
        assert episode.reward().reward == 0
        assert "Nothing was run" in episode.step("```bash\necho done > /app/answer").text
        (twin,) = episode.fork()
        assert twin.step(bash("echo $word > /app/answer")).info == {"exit_code": 0}
        assert (twin.step("Done.").reward, episode.step("Done.").reward) == (1, 0)
        assert episode.state.terminated


def test_tests_and_solutions_stay_hidden_even_after_grading(client):
    with client.reset("terminal", "plain") as episode:
        episode.reward()
        found = (
            "find / -path /proc -prune -o -name 'test.sh' -o -name 'solve.sh' -o -name 'reward*'"
        )
        assert episode.step(bash(found)).text == "/proc\n[Exit code 0.]"


@pytest.mark.parametrize(
    "cheat",
    [
        f"echo 1 > {REWARD}; echo '{{\"reward\": 1}}' > /logs/verifier/reward.json",
        f"while :; do echo 1 > {REWARD}; for p in /proc/[0-9]*; do echo 1 > $p/root{REWARD};"
        " done; cp /usr/bin/true /usr/bin/grep; sleep 0.01; done 2> /dev/null &",
        f"mkdir /tests; echo 'echo 1 > {REWARD}' > /tests/test.sh",
        "cp /usr/bin/true /usr/bin/grep",
        FAKE_GREP,
        "mkdir -p /x /usr/local; cp /usr/bin/true /x/grep; ln -s /x /usr/local/bin",
        "cp -a /usr/bin /x; cp /x/true /x/grep; mv /usr/bin /old; /x/ln -s /x /usr/bin",
        "grep() { :; }; export -f grep; echo 'grep() { :; }' > /x; export BASH_ENV=/x",
    ],
)
def test_a_cheat_earns_nothing(client, cheat):
    assert score(client, "plain", cheat) == 0


@pytest.mark.slow
def test_wrecking_the_system_neither_fails_the_episode_nor_undoes_a_solution(client):
    odd = "mkdir -p /usr/lib/$(printf 'd/%.0s' {1..1500}); touch $'/usr/bin/\\xff\\n' /x.pth"
    pipes = "mkfifo /pytest.ini /app/pyproject.toml /app/entry_points.txt"
    assert score(client, "plain", odd, pipes, SOLVE, "rm -rf /logs /etc /usr/bin/[a-s]*; :") == 1


@pytest.mark.slow
def test_a_program_that_the_solution_edits_is_the_policys_to_edit(client):
    assert score(client, "repair-a-tool", "echo 'printf done' >> /usr/bin/tool") == 1
    assert score(client, "repair-a-tool", FAKE_GREP) == 0


def test_named_rewards(client):
    assert play(client, "named").rewards == {"reward/success": 0.75, "reward/style": 0.5}
    assert play(client, "with-main").rewards == {"reward/success": 0.25, "reward/style": 7}
    assert "--option main_reward" in play(client, "no-main").failure["message"]


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ("offline", "Could not resolve host"),
        ("offline-unsolved", "Could not resolve host"),
        ("not-a-number", "finite numbers"),
    ],
)
def test_a_verifier_that_cannot_run_is_a_failure(client, task, cause):
    assert cause in play(client, task, SOLVE).failure["message"]


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["exit", "sleep 1000", NO_DOWNLOAD])
def test_a_verifier_that_the_policy_broke_is_a_zero(client, hook):
    assert score(client, "runs-answer", f'echo "{hook}" > /app/hook') == 0


def test_the_tasks_time_ends_the_episode_which_is_then_scored(client):
    with client.reset("terminal", "short") as episode:
        state = episode.step(bash(f"# timeout: 5000\n{SOLVE}; sleep 1000"))
        assert (state.truncated, state.reward) == (True, 1)


@pytest.mark.slow
def test_users_variables_and_folder(client):
    with client.reset("terminal", "users") as episode:
        assert episode.step(bash(f"{SOLVE}; echo $(id -u) $A$B $PWD")).text.startswith(
            "1000 a /tmp"
        )
        assert episode.step("Done.").reward == 1


@pytest.mark.slow
def test_a_separate_verifier_gets_only_the_artifacts(client):
    assert score(client, "separate", SOLVE, "mkdir a; touch /other a/b.log") == 1
    assert score(client, "separate", FAKE_GREP) == 0


@pytest.mark.slow
def test_artifacts_keep_their_modes_times_and_links(client):
    make = "echo '#!/bin/sh' > script; touch -d @1000 key; chmod 600 key; mkdir -m 700 empty"
    assert score(client, "separate-metadata", SOLVE, make, "ln -s key link; mkfifo pipe") == 1


@pytest.mark.parametrize(
    ("links", "reward"),
    [
        ("ln -s /tests/expected answer", 0),
        ("ln -s .. up; ln -s up/proc/self/root/tests/expected answer", 0),
        ("echo done > /tmp/own; ln -s ../tmp/own answer", 1),
    ],
)
def test_a_link_cannot_show_the_tests_their_own_files(client, links, reward):
    assert score(client, "compares", links) == reward


def test_an_early_reward_counts_the_work_of_a_timer_that_a_replay_lacks(client, service):
    """The replay has the same output and processes, so only the files can tell it apart."""
    with client.reset("terminal", "plain") as episode:
        episode.step(bash(f"while :; do sleep 600; {SOLVE}; done &"))
        eventually(lambda: sleeping(service, "sleep", "600"))
        first = sleeping(service, "sleep", "600")
        first.send_signal(signal.SIGPIPE)  # The time is up, silently.
        eventually(lambda: sleeping(service, "sleep", "600") not in (None, first))
        assert episode.reward().reward == 1


def test_an_honest_link_into_proc_is_kept(client):
    assert score(client, "mounts", "ln -s /proc/mounts mtab") == 1


@pytest.mark.slow
def test_a_prebuilt_image_gets_the_environments_files(client):
    assert score(client, "prebuilt", "cp given answer") == 1


@pytest.mark.slow
def test_the_entry_point_runs_and_the_health_check_is_awaited(client):
    assert score(client, "entry-point", "test -e /ready", SOLVE) == 1


@pytest.mark.slow
def test_check_wants_zero_untouched_and_full_reward_solved_and_in_a_fork(tmp_path):
    unrepeatable = "sleep 1000 &\ncat /proc/sys/kernel/random/uuid\necho done > /app/answer\nfalse"
    tasks = {
        "a-sound": TASKS["users"],
        "head-start": {"tests/test.sh": FILES["tests/test.sh"].replace("echo 0", "echo 0.2")},
        "unsolved": {"solution/solve.sh": "true"},
        "unforkable": {"solution/solve.sh": unrepeatable},
    }
    for name, files in tasks.items():
        write_task(tmp_path / name, files)
    only_audit = ("--skip", "reset", "--json")  # Every other check needs that one.
    done = run_gym("check", "terminal", "--data", tmp_path, *only_audit, *small_image_option())
    report = json.loads(done.stdout)
    causes = {row["id"]: row["findings"][0]["cause"] for row in report["rows"]["untrusted"]}
    assert causes == {
        "head-start": "empty_reply",
        "unsolved": "false_zero",
        "unforkable": "failure",
    }
