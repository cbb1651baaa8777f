"""A task and a random policy for searches, whose every reward follows from the commands alone."""

import random

from tests.environments.terminal.task_folders import REWARD, write_task

from forkgym_envs.prompts_and_replies import fenced

# A fork is a copy until the server runs, and a replay from then on.
SERVE, WRITE, REMOVE, END = "sleep 6000 &", "echo done > answer", "rm -f answer", "Done."
TESTS = f"""#!/bin/bash
grep -qx done /app/answer && grep -qs 600[0] /proc/[0-9]*/cmdline
echo $((!$?)) > {REWARD}
"""
SEARCHES = {
    "tree": {"chains": 2, "group_size": 8, "max_turns": 4},
    "mcts": {"width": 3, "max_iterations": 3, "max_turns": 4},
}


def write_searched_task(folder):
    files = {"tests/test.sh": TESTS, "solution/solve.sh": f"{WRITE}\n{SERVE}\n"}
    return write_task(folder, files)


def reply(seed):
    command = random.Random(seed).choice([SERVE, SERVE, WRITE, WRITE, WRITE, REMOVE, END])
    return command if command == END else fenced(command, "bash")


def check_rewards(group):
    assert not any(node["lost"] for node in group["tree"]["nodes"])
    for rollout in group["rollouts"]:
        said = " ".join(m["content"] for m in rollout["messages"] if m["role"] == "assistant")
        is_solved = SERVE in said and said.rfind(WRITE) > said.rfind(REMOVE)
        assert (rollout["failure"], rollout["reward"]) == (None, is_solved), said
    assert {rollout["reward"] for rollout in group["rollouts"]} == {0, 1}
