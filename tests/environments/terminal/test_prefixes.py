"""Starts groups in the middle of a stored success, which needs the shell's state as well."""

import json

import pytest
from tests.containers import small_image
from tests.environments.terminal.task_folders import write_task
from tests.runs.curriculum.cracking import given, one_by_one
from tests.support import CACHE, listed

from forkgym_envs.prompts_and_replies import fenced

DAY = "%(%a %b %e %H:%M:%S)T"
COMMANDS = [
    f"word=done; printf 'step 1 on {DAY}\\n'",
    "say() { echo $word; }; echo step 2",
    "say > /app/answer; echo step 3",
]
REPLIES = [*(fenced(command, "bash") for command in COMMANDS), "Done."]


def next_reply(prompt, _):
    return REPLIES[sum(command in prompt for command in COMMANDS)]


@pytest.mark.slow
async def test_a_success_from_another_day_gives_its_files_and_its_shell(scripted, tmp_path):
    folder = write_task(tmp_path / "tasks/answer")
    options = {"image_aliases": {"small": str(small_image().layers[0])}}
    setup = {"envs": {"terminal": {"data": str(folder.parent), "options": options}}}
    (tmp_path / "cache").symlink_to(CACHE)
    async with scripted(next_reply, "terminal", 10**5, **setup) as client:
        (group,) = await listed(await client.start_run("terminal", group_size=1))
    seen = next(m for m in group["rollouts"][0]["messages"] if m["content"].startswith("step 1"))
    seen["content"] = "step 1 on Sun Feb 29 23:59:58\n[Exit code 0.]"
    (file := tmp_path / "solved.jsonl").write_text(json.dumps(group))
    async with scripted(next_reply, "terminal", 10**5, success_files=[file], **setup) as client:
        groups = await one_by_one(client, "terminal", start_from="both", epochs=2)
        (plain,) = await one_by_one(client, "terminal", start_from="reference")
    # The reference solution is one script, and then a closing reply.
    assert given([plain]) == [0]
    assert [r["incidents"] for r in plain["rollouts"]] == [{"bad_prefix": 1}] * 2
    assert given(groups) == [2, 0]  # The third command solves the task, so it is never given.
    for group, turns in zip(groups, (2, 4), strict=True):
        found = [(r["reward"], r["incidents"], len(r["turns"])) for r in group["rollouts"]]
        assert found == [(1, {}, turns)] * 2
