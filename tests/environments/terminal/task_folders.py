"""Writes Harbor tasks for tests, and plays them through a service."""

import json

from tests.containers import small_image

from forkgym import Action, ToolCall

REWARD = "/logs/verifier/reward.txt"
CHECK = f"if grep -qx done /app/answer; then echo 1; else echo 0; fi > {REWARD}\n"
FILES = {
    "instruction.md": "Write done to /app/answer.\n",
    "task.toml": 'version = "1.0"\n',
    "environment/Dockerfile": "FROM small\nWORKDIR /app\n",
    "tests/test.sh": f"#!/bin/bash\n{CHECK}",
    "solution/solve.sh": "#!/bin/bash\necho done > /app/answer\n",
}
SOLVE = "echo done > /app/answer"


def write_task(folder, files=()):
    """Write a small task. `files` replaces its files, or leaves them out with None."""
    for name, content in (FILES | dict(files)).items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def small_image_option():
    return "--option", f"image_aliases={json.dumps({'small': str(small_image().layers[0])})}"


def bash(command):
    return Action(tool_calls=(ToolCall("bash", json.dumps({"command": command})),))


def play(client, task_id, *commands, env="terminal"):
    """Run each command, which must succeed, end the episode, and return its final state."""
    with client.reset(env, task_id) as episode:
        for command in commands:
            state = episode.step(bash(command))
            assert state.info.get("exit_code") == 0, state.text or state.failure
        return episode.step("Done.")


def score(client, task_id, *commands, env="terminal"):
    state = play(client, task_id, *commands, env=env)
    assert state.failure is None, state.failure
    return state.reward
