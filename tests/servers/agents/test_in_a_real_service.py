"""An outside agent under the real commands: weight updates, `kill -9`, resume and bad settings."""

import asyncio
import contextlib
import os
import re
import shlex

import psutil
import pytest
from tests.runs.tagging_engine import TaggingEngine, check, oldest, version_folder
from tests.servers.agents.conftest import CASES
from tests.servers.model.fake_vllm import save_model
from tests.support import (
    COUNTER,
    GYM,
    TALLY,
    eventually,
    listed,
    read_groups,
    refusal,
    run_gym,
    running,
    served,
    status_when,
)
from tests.test_docs import blocks
from tests.test_guides import SometimesRight

from forkgym import GymError
from forkgym.client import AsyncClient
from forkgym_servers.service import Service
from forkgym_servers.settings import Settings

GUIDE = "docs/guides/outside-agent.md"
HARNESS = """
import sys
from openai import OpenAI
asked = [{"role": "user", "content": sys.argv[1]}]
print(OpenAI().chat.completions.create(model="any", messages=asked).choices[0].message.content)
"""


@contextlib.asynccontextmanager
async def beside(*arguments, **options):
    with contextlib.ExitStack() as stack:
        service = await asyncio.to_thread(stack.enter_context, served(*arguments, **options))
        async with AsyncClient(service.url) as client:
            yield service, client


@pytest.mark.slow
async def test_a_run_keeps_its_staleness_bound_and_resumes_after_a_kill(tmp_path):
    engine = await TaggingEngine(save_model(tmp_path / "base")).start()
    (notes := tmp_path / "notes").mkdir()
    (temporary := tmp_path / "tmp").mkdir()
    flags = (TALLY, "--model-url", engine.url, "--state-dir", tmp_path / "state")
    agent, env = ("--agent", f"{CASES}:converse"), {"NOTES": notes, "TMPDIR": temporary}
    bound = {"groups_per_version": 2, "max_staleness": 0}

    async def stall(prompt):
        if "assistant" in prompt:  # Not the probe that follows an update.
            await asyncio.Event().wait()

    async with beside(*flags, *agent, env=env) as (service, gym):
        run = await gym.start_run("tally", limit=6, group_size=2, **bound)
        async for group in run.groups():
            if group["seq"] == 2:
                break
        engine.delay = stall
        await gym.update_weights(1, version_folder(tmp_path, 1))
        await status_when(run, lambda _: len(list(notes.glob("*.pid"))) >= 4, 300)
        await status_when(run, lambda _: len(sleepers(service)) == 4, 300)
        processes = service.descendants()
        service.process.kill()
        await asyncio.to_thread(eventually, lambda: not running(processes), 120)
    del engine.delay

    async with beside(*flags) as (_, gym):
        status = await status_when(gym.run(run.id), lambda s: "agent" in (s["pause_reason"] or ""))
        assert "needs the agent converse" in status["pause_reason"]

    async with beside(*flags, *agent, env=env) as (_, gym):
        run = gym.run(run.id)
        await status_when(run, lambda status: status["groups_done"] == 4, 300)
        await gym.update_weights(2, version_folder(tmp_path, 2))
        groups = await listed(run, include_stale=True)
    await engine.stop()
    assert [oldest(group) for group in groups] == [0, 0, 1, 1, 2, 2]
    for group in groups:
        check(group)
        assert all("agent" in rollout["timings"] for rollout in group["rollouts"])
    assert not list(temporary.glob("forkgym-agents-*"))


def sleepers(service):
    found = []
    for process in service.descendants():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * (process.name() == "sleep")
    return found


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["function", "command"])
async def test_the_guides_agents_give_groups_with_advantages(tmp_path, kind):
    engine = await SometimesRight(save_model(tmp_path / "model")).start()
    (tmp_path / "agent.py").write_text(blocks(GUIDE, "python")[0])
    (tmp_path / "harness.py").write_text(HARNESS)
    (tmp_path / "gym.yaml").write_text(blocks(GUIDE, "yaml")[0])
    line = blocks(GUIDE, "sh")[0]
    if kind == "command":
        line = re.sub(r"--agent \S+ --limit 2", "--config gym.yaml --limit 1", line)
    env = {"GYM_MODEL_URL": engine.url, "PATH": f"{GYM.parent}:{os.environ['PATH']}"}
    done = await asyncio.to_thread(run_gym, *shlex.split(line)[1:], cwd=tmp_path, env=env)
    await engine.stop()
    assert done.returncode == 0, done.stderr
    first = min(read_groups(tmp_path / "groups.jsonl"), key=lambda group: group["group_id"])
    assert {rollout["reward"] for rollout in first["rollouts"]} == {0, 1}
    for rollout in first["rollouts"]:
        assert (rollout["advantage"] > 0) == rollout["reward"]
        assert len(rollout["sequences"]) == (2 if kind == "function" else 1)


@pytest.mark.slow
def test_code_is_never_sent_to_a_running_service(counter):
    said = refusal("rollout", "counter", "--url", counter.url, "--agent", "mine.py:play")
    assert "Give it to `gym serve`" in said


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import nowhere", "cannot be loaded: ModuleNotFoundError"),
        ("def play(episode): pass", "must take two arguments"),
        pytest.param("def other(episode, model): pass", "no function play", marks=pytest.mark.slow),
        pytest.param("def play(episode, model): yield", "is a generator", marks=pytest.mark.slow),
        pytest.param("import os; os._exit(3)", "exited while", marks=pytest.mark.slow),
    ],
)
async def test_a_function_that_cannot_be_loaded_stops_the_start(tmp_path, source, words):
    (file := tmp_path / "mine.py").write_text(source)
    settings = Settings(no_model=True, state_dir=tmp_path, agent=f"{file}:play")
    with pytest.raises(GymError, match=words):
        async with Service([str(COUNTER)], settings).running():
            pass


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"agent": "mine.py"}, "must be FILE.py:function"),
        ({"agent": "a.py:x", "agents": {"x": {"command": "true"}}}, "Two agents are called x"),
        ({"agents": {"builtin": {"command": "true"}}}, "stands for the built-in loop"),
        ({"agents": {"x": {}}}, "either function or command"),
        ({"agents": {"x": {"function": "a.py"}}}, "Must be FILE.py:function"),
        ({"agents": {"x": {"function": "a.py:f", "answer": "none"}}}, "only for a command"),
        ({"agents": {"x": {"command": "true", "files": {"../a": ""}}}}, "inside the command's"),
        ({"agents": {"x": {"command": "sh -c 'open"}}}, "No closing quotation"),
        ({"agents": {"x": {"command": ["no-such-program"]}}}, "is not a program"),
    ],
)
async def test_a_wrong_agent_in_the_config_stops_the_start(tmp_path, given, words):
    with pytest.raises(GymError, match=words):
        settings = Settings.checked({"no_model": True, "state_dir": tmp_path, **given})
        async with Service([str(COUNTER)], settings).running():
            pass
