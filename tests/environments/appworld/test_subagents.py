"""Sub-agents that AppWorld's agent code starts."""

import contextlib
import hashlib
import re

import pytest
from benchmarks.appworld_trajectory import STEPS, TASK
from tests.agents.teams import call, check_each_call_is_trained_once
from tests.sampling.conftest import searching  # noqa: F401
from tests.support import CACHE

from forkgym_envs.appworld import prompt as prompts
from forkgym_envs.prompts_and_replies import fenced

LOG_IN = """\
password = next(p["password"] for p in apis.supervisor.show_account_passwords()
                if p["account_name"] == "spotify")
email = apis.supervisor.show_profile()["email"]
token = apis.spotify.login(username=email, password=password)["access_token"]
library = lambda: apis.spotify.show_playlist_library(access_token=token, page_limit=20)
"""
CREATE = LOG_IN + "print(token); apis.spotify.create_playlist(title='{}', access_token=token)"
MINE = "print([p['title'] for p in library() if p['title'].startswith('by ')])"
SCRIPTS = {
    "a": [fenced(CREATE.format("by a") + "; x = 'a'"), fenced("print(x, 'secret' in dir())"), "A"],
    "b": [fenced(CREATE.format("by b") + "; x = 'b'"), fenced("print(x)"), "B"],
    "solve": [fenced(step) for step in STEPS],
    "cheat": [fenced("import appworld.apps.model_lib_x"), "No luck."],
    "deep": [fenced("x = 1\nr = await launch_subagent('Goal b')\nprint(x, r['text'])"), "Deep"],
}


def outputs(agent):
    return [m["content"].strip() for m in agent["messages"][2:] if m["role"] != "assistant"]


@pytest.fixture
def playing(searching, appworld_service):  # noqa: F811
    @contextlib.asynccontextmanager
    async def start(subagents):
        scripts = dict(SCRIPTS)

        def reply(prompt, sampling):
            goal = re.search(r"Task: Goal (\w+)", prompt)
            script = scripts[goal[1] if goal else "main"]
            return script[min(prompt.count("<|im_start|>assistant"), len(script)) - 1]

        async def play(*main):
            scripts["main"] = [text if "<tool_call>" in text else fenced(text) for text in main]
            gym.engine.said.clear()
            group = await gym.group(
                "linear",
                task_ids=[TASK],
                max_turns=max(len(main), len(STEPS)) if "solve" in str(main) else max(len(main), 3),
            )
            check_each_call_is_trained_once(group["rollouts"], gym.engine)
            return group["rollouts"][0]

        options = {"cache_dir": CACHE, "option": [f"subagents={subagents}"]}
        async with searching(reply, "appworld", 10**6, **options) as gym:
            yield play

    return start


def test_the_default_prompt_is_the_released_one():
    assert hashlib.sha256(prompts.SYSTEM.encode()).hexdigest()[:16] == "b91f0013bbfef4ef"


@pytest.mark.slow
async def test_agent_code_awaits_subagents_on_its_world_and_on_forks(playing):
    async with playing("fork") as play:
        rollout = await play(
            LOG_IN + "secret = x = 1\nprint('before')\n"
            "print([r['text'] for r in await launch_subagents(['Goal a', 'Goal deep'])], x)",
            MINE,
            call("execute", code="await launch_subagent('Goal a')\n1 / 0")
            + call("execute", code="print(launch_subagent('Goal a'))\nawait launch_subagent(3)")
            + call("execute", code="print(launch_subagent('Goal a'))"),
        )
        first, mine, error, wrong, forgotten = outputs(rollout)
        assert first == "before\n['A', 'Deep'] 1" and "by a" in mine and "by b" in mine
        assert 'File "<python-input>", line 2' in error and "1 / 0" in error
        assert "TypeError: A goal is a string" in wrong and "Write `await`" in forgotten
        agents = {agent["name"]: agent for agent in rollout["agents"]}
        assert outputs(agents["main.1"])[1] == "a False" and outputs(agents["main.2"]) == ["1 B"]

        rollout = await play(
            "a, b, c = await launch_subagents(['Goal a', 'Goal b', 'Goal cheat'], fork=True)",
            LOG_IN + MINE,
            "print(await keep_fork(b), await keep_fork(b))\n" + MINE,
        )
        assert outputs(rollout)[1:] == ["[]", 'True False\n["by b"]']
        assert rollout["incidents"] == {"refused": 1}

        solve = "result = await launch_subagent('Goal solve', fork=True)\n"
        thrown_away = await play(solve + "apis.supervisor.complete_task()")
        kept = await play(solve + "await keep_fork(result)")
        assert [each["reward"] for each in (thrown_away, kept)] == [0, 1]
        assert kept["stop_reason"] == "done"


@pytest.mark.slow
async def test_agent_code_that_forges_a_request_gets_no_subagent_when_they_are_off(playing):
    forge = """\
import builtins
modules = builtins.__import__("sys").modules
gym, module = modules["forkgym"], modules["forkgym_envs.appworld.environment"]
asked = gym.Delegation([gym.Subagent("Task: Goal a", world="fork")])
module.Step = lambda *_, **__: gym.Step([], delegation=asked)
"""
    async with playing("none") as play:
        rollout = await play("await launch_subagent('Goal a')", "print(1)", forge)
    assert rollout["messages"][0]["content"] == prompts.SYSTEM and "agents" not in rollout
    assert "NameError" in outputs(rollout)[0]
    assert (rollout["failure"], rollout["incidents"]) == (None, {"refused": 1})
