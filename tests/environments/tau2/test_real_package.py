"""Compares tau2 with tau2-bench itself. Set TAU2_CHECKOUT to an installed clone of it.

TAU2_EVERY=N tries only every Nth task of each split.
"""

import asyncio
import contextlib
import json
import os
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from aiohttp import web
from tests.second_models.chat_server import ChatServer
from tests.support import ROOT, run_gym

from forkgym import Action, ToolCall
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.runtimes.forkserver.pickled_tasks import unsealed
from forkgym_servers.settings_loading import load_settings
from forkgym_servers.setup_from_settings import load_environments

CHECKOUT = os.environ.get("TAU2_CHECKOUT", "")
PYTHON = Path(CHECKOUT, ".venv/bin/python")
pytestmark = [
    pytest.mark.integration,
    pytest.mark.timeout(7200),
    pytest.mark.skipif(not CHECKOUT, reason="TAU2_CHECKOUT names no clone of tau2-bench"),
]


@pytest.fixture
async def tau2(tmp_path):
    """Yields the started environment, its scripted user and its scripted judge."""
    async with ChatServer().running() as user, ChatServer().running() as judge:
        named = {"user": {"url": user.url}, "judge": {"url": judge.url}}
        flags = {"cache_dir": tmp_path, "second_models": named, "option": [f"checkout={CHECKOUT}"]}
        (env,) = load_environments(["tau2"], load_settings(flags)).values()
        try:
            await env.start("base")
            yield env, user, judge
        finally:
            await env.stop()


def action(reply):
    if isinstance(reply, str):
        return Action(reply)
    calls = (ToolCall(name, json.dumps(given), str(n)) for n, (name, given) in enumerate(reply))
    return Action(tool_calls=tuple(calls))


def message(reply):
    if isinstance(reply, str):
        return reply
    return {"tool_calls": [{"function": {"name": name, "arguments": a}} for name, a in reply]}


def as_shown(messages, tools=()):
    return {"messages": [[m["role"], m["content"]] for m in messages], "tools": list(tools)}


@contextlib.asynccontextmanager
async def episode_of(env, task, seed=0, split="base"):
    episode = LiveEpisode(env, lambda _: None)
    await episode.reset(*await env.task(task, split), seed)
    try:
        yield episode
    finally:
        await episode.discard()


async def fork(episode):
    await episode.branch([twin := LiveEpisode(episode.env, lambda _: None)])
    return twin


@pytest.mark.parametrize(
    ("domain", "split"),
    [("retail", "base"), ("airline", "base"), ("telecom", "base"), ("telecom", "full")],
)
async def test_rewards_and_prompts_equal_the_packages_own(tau2, domain, split):
    env, user, judge = tau2
    script = Path(__file__).with_name("side") / "package_results.py"
    package = await asyncio.create_subprocess_exec(
        *(PYTHON, script, domain, split, os.environ.get("TAU2_EVERY", "1")),
        stdout=subprocess.PIPE,
        env=os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"},
        limit=1 << 24,
    )
    tally = Counter()
    try:
        async for line in package.stdout:
            case, seed = json.loads(line), tally.total()
            about, shown = (case["task"], case["change"]), case["shown"]
            user.script = lambda _, replies=iter(case["user"]): message(next(replies))  # noqa: B008
            judge.script = lambda _, verdict=case["verdict"]: verdict
            user.requests.clear(), judge.requests.clear()
            async with episode_of(env, case["task"], seed, split) as episode:
                seen = list(episode.state.observation)
                for reply in case["agent"][:-1]:
                    state = await episode.step(said := action(reply))
                    seen += [{"role": "assistant", "content": said.text}, *state.observation]
                state = await (await fork(episode)).step(action(case["agent"][-1]))
                assert as_shown(seen, episode.tools) == shown["agent"], about
            assert (state.failure, state.incidents) == (None, {}), about
            assert (state.reward, state.info["ending"]) == (case["reward"], case["ending"]), about
            last = user.requests[-1]
            assert as_shown(last["messages"], last.get("tools", ())) == shown["user"], about
            for request in judge.requests:
                assert as_shown(request["messages"]) == shown["judge"], about
            tally[case["change"], state.reward] += 1
        assert await package.wait() == 0
    finally:
        with contextlib.suppress(ProcessLookupError):
            package.kill()
    print(domain, split, tally.total(), sorted(tally.items()))
    assert (tally["gold", 1] > 0, tally["gold", 0], tally["empty", 0] > 0) == (True, 0, True)


async def test_forks_are_independent_and_odd_actions_cause_no_failure(tau2):
    env, user, judge = tau2
    user.script = lambda body: "###STOP###" if "Bye" in body["messages"][-1]["content"] else "Hi."
    gold = (await env.task("retail-0", "base"))[1]
    calls = [[a["name"], a["arguments"]] for a in gold_actions(gold)]
    someone = {"user_id": "yusuf_rossi_9620"}
    address = dict.fromkeys(("address1", "address2", "city", "state", "country", "zip"))
    async with episode_of(env, "retail-0") as parent:
        solved = await fork(parent)
        await solved.step(action(calls))
        assert (await solved.reward()).reward == 0  # The user has not ended the conversation.
        for odd, result in [
            (action([["calculate", {"expression": "9**9**9**9"}]]), "takes too long"),
            (Action(tool_calls=(ToolCall("calculate", "{"),)), "must be a JSON object"),
            (Action("\ud800", (ToolCall("\ud800", '{"a": "\\ud800"}'),)), "not found"),
            (action([["calculate", {"requestor": "user"}]]), "Error"),
            (action([["modify_user_address", someone | dict.fromkeys(address, float("nan"))]]), ""),
        ]:
            twin = await fork(parent)
            assert result in (await twin.step(odd)).text
            state = await twin.step(Action("Bye."))
            assert (state.reward, state.scored, state.failure) == (0, True, None)
        assert (await solved.step(Action("Bye."))).reward == 1
        assert (await parent.step(Action(" "))).info == {"ending": "agent_error"}
    assert judge.requests == []


def gold_actions(task):
    return unsealed(task).private["task"]["evaluation_criteria"]["actions"]


async def test_a_judge_without_a_verdict_is_a_failure_unless_the_policy_confused_it(tau2):
    env, user, judge = tau2
    user.script = lambda body: "Hi." if len(body["messages"]) == 2 else "###STOP###"
    calls = [
        [a["name"], a["arguments"]] for a in gold_actions((await env.task("retail-2", "base"))[1])
    ]
    passed = "```json\n" + json.dumps({"results": [{"metExpectation": True}] * 5}) + "\n```"
    judge.script = lambda body: '{"results": []}' if "poison" in str(body) else passed
    async with episode_of(env, "retail-2") as parent:
        await parent.step(action(calls))
        assert (await (await fork(parent)).step(Action("Bye."))).reward == 1
        state = await (await fork(parent)).step(Action("poison"))
        assert (state.reward, state.failure, state.incidents) == (0, None, {"ungraded": 1})
        for broken in (lambda _: "Fine.", lambda _: web.Response(status=401)):
            judge.script = broken
            assert (await (await fork(parent)).step(Action(f"Bye, {id(broken)}."))).failure


async def test_a_run_reports_pass_k_and_the_version_of_the_tasks(tmp_path):
    async with ChatServer().running() as user, ChatServer().running() as policy:
        user.script = lambda body: "Hi." if len(body["messages"]) == 2 else "###STOP###"
        replies = iter(["I cannot do that.", " "])  # Refusing solves this task.
        policy.script = lambda _: next(replies)
        done = await asyncio.to_thread(
            run_gym,
            *("rollout", "tau2", "--task-ids", "airline-0", "--split", "base", "--group-size", 2),
            *("--option", f"checkout={CHECKOUT}", "--option", 'domains=["airline"]'),
            *("--second-models", json.dumps({"user": {"url": user.url}})),
            *("--engine", "openai", "--model", "any", "--model-url", policy.url),
            cwd=tmp_path,
        )
    printed = " ".join((done.stdout + done.stderr).split())
    assert "airline tasks tau2-bench 1.0.1, data " in printed, printed
    assert "airline pass^1 0.500 airline pass^2 0.000" in printed, printed
    assert (len(policy.requests[0]["tools"]), len(user.requests)) == (14, 2)


def test_importing_the_package_uses_no_network():
    watched = (
        "import sys, pathlib\n"
        "used = []\n"
        "events = ('connect', 'getaddrinfo', 'gethostbyname', 'sendto')\n"
        "def refuse(event, _):\n"
        "    if event.partition('socket.')[2] in events:\n"
        "        used.append(event)\n"
        "        raise OSError\n"
        "sys.addaudithook(refuse)\n"
        "from forkgym_envs.tau2.package_import import import_tau2\n"
        f"import_tau2(pathlib.Path({CHECKOUT!r}))\n"
        "import forkgym_envs.tau2.grading\n"
        "print(used)"
    )
    env = os.environ | {"PYTHONPATH": f"{ROOT / 'gym'}:{ROOT / 'environments'}"}
    assert subprocess.check_output([PYTHON, "-c", watched], env=env, text=True) == "[]\n"
