"""Sub-agents, through a real service whose model is scripted."""

import asyncio
import json

import pytest
from tests.agents.teams import (
    TEAM,
    ask,
    call,
    check_each_call_is_trained_once,
    following,
    goal_and_turn,
    seen,
)
from tests.second_models.chat_server import ChatServer
from tests.support import listed, read_groups, run_gym

from forkgym import Action, GymError, ToolCall
from forkgym.client import AsyncClient
from forkgym.engines.protocol import EngineError
from forkgym_servers.http_server import serving
from forkgym_servers.service import Service
from forkgym_servers.settings import Settings

LOOK, SUBMIT = call("look"), call("submit")
ADDERS = {"a": [call("add", n=1), "one"], "b": [call("add", n=10), "it is ten"]}
FORKED, SANDBOXED, CONTAINED = (
    pytest.param(f"{kind}Team", marks=pytest.mark.slow)
    for kind in ("Forked", "Sandboxed", "Contained")
)
RUNTIMES = ["Team", "AsyncTeam", "ReplayedTeam", FORKED, SANDBOXED, CONTAINED]


@pytest.fixture
def play(searching):
    async def play(replies, env="Team", service=None, **settings):
        async with searching(replies, f"{TEAM}:{env}", 8192, **(service or {})) as gym:
            (rollout,) = (await gym.group("linear", **settings))["rollouts"]
        check_each_call_is_trained_once([rollout], gym.engine)
        return rollout

    return play


def outcomes(rollout):
    return {agent["name"]: agent["stop_reason"] for agent in rollout["agents"][1:]}


@pytest.mark.parametrize("env", RUNTIMES)
async def test_shared_work_counts_and_a_fork_counts_only_once_it_is_kept(play, env):
    main = [
        call("add", n=100) + call("ask", goals=["a", "b"], worlds=["shared", "fork"]) + LOOK,
        call("keep", names=["main.2", "main.2", "main.1"]) + LOOK,
        call("best", goals=["a", "b"]),
        "Done.",
    ]
    rollout = await play(following(main=main, **ADDERS), env)
    added, answers, before, kept, after, best = seen(rollout)
    assert answers == "[main.1: finished]\none\n\n[main.2: finished]\nit is ten"
    assert (added, before, after) == ("Added.", "The total is 101.", "The total is 111.")
    assert kept.startswith("[main.2: kept]\n\n[main.2: no_fork]") and "[main.1: no_fork]" in kept
    assert (best, rollout["reward"], rollout["stop_reason"]) == ("[main.4: kept]", 121, "done")
    agents = rollout["agents"][1:]
    assert [agent["info"].get("kept") for agent in agents] == [None, True, False, True]
    assert agents[0]["messages"][0] == {"role": "user", "content": "Goal a."}
    assert [(s["agent"], s["parent"]) for s in rollout["sequences"]] == [
        ("main", None),
        *((f"main.{n}", "main") for n in (1, 2, 3, 4)),
    ]


async def test_siblings_are_sampled_at_once_and_act_in_a_fixed_order(play):
    script = following(
        main=[ask("a", "b", "c"), "."], **{g: [call("add", n=1) + LOOK] * 2 + ["."] for g in "abc"}
    )
    answered = {(goal, turn): asyncio.Event() for goal in "abc" for turn in range(3)}

    async def last_first(prompt, sampling):
        goal, turn = goal_and_turn(prompt)
        if goal != "main":
            if later := {"a": "b", "b": "c"}.get(goal):
                await answered[later, turn].wait()
            answered[goal, turn].set()
        return script(prompt, sampling)

    rollout = await play(last_first)
    totals = [[text[-2] for text in seen(agent)[1::2]] for agent in rollout["agents"][1:]]
    assert totals == [["1", "4"], ["2", "5"], ["3", "6"]]


@pytest.mark.parametrize("env", ["Team", SANDBOXED])
async def test_a_fork_that_saw_what_has_since_changed_is_not_kept_at_all(play, env):
    main = [
        ask("a", "b", "c", world="fork"),
        call("keep", names=["main.1", "main.3", "main.2"]),
        ".",
    ]
    script = following(main=main, c=[call("add", n=500), LOOK, "."], **ADDERS)
    rollout = await play(script, env)
    assert [line for line in seen(rollout)[1].splitlines() if line.startswith("[")] == [
        "[main.1: kept]",
        "[main.3: conflict]",
        "[main.2: kept]",
    ]
    assert (rollout["reward"], rollout["incidents"]) == (11, {"keep_conflict": 1})


async def test_the_end_of_a_fork_ends_the_episode_only_if_it_is_kept(play):
    main = [ask("a", world="fork") + LOOK, call("keep", names=["main.1"]), call("add", n=99)]
    rollout = await play(following(main=main, a=[call("add", n=7), SUBMIT]))
    assert seen(rollout)[1] == "The total is 0." and outcomes(rollout) == {"main.1": "done"}
    assert (rollout["reward"], rollout["stop_reason"], len(seen(rollout))) == (7, "done", 3)


async def test_nobody_acts_after_a_shared_subagent_ends_the_episode(play):
    rollout = await play(following(main=[ask("c", "b"), call("add", n=99)], c=[SUBMIT], **ADDERS))
    assert (rollout["reward"], rollout["stop_reason"]) == (0, "done")
    assert outcomes(rollout) == {"main.1": "done", "main.2": "done"}


@pytest.mark.parametrize(
    ("child", "settings", "outcome"),
    [
        ([LOOK], {"max_turns": 3}, "max_turns"),
        ([LOOK], {"max_subagent_tokens": 100}, "max_tokens"),
        (["x" * 500], {"max_tokens": 200}, "max_tokens"),
        ([call("look", padding=9000)], {}, "context_length"),
        ([LOOK], {"max_subagent_depth": 0}, "max_depth"),
    ],
)
async def test_a_limit_is_told_to_the_parent(play, child, settings, outcome):
    rollout = await play(following(main=[ask("a"), "."], a=child), **settings)
    assert seen(rollout)[0].startswith(f"[main.1: {outcome}]") and rollout["stop_reason"] == "done"
    assert rollout["incidents"].keys() & {"subagent_limit", "subagent_refused"}


async def test_a_prompt_that_the_parent_made_too_long_is_no_failure(play):
    script = following(main=[ask("a " + "x" * 900), "."])
    first_prompt = len((await play(following(main=["."])))["sequences"][0]["token_ids"])
    rollout = await play(script, max_prompt_tokens=first_prompt)
    assert (seen(rollout), rollout["failure"]) == (["[main.1: context_length]"], None)


async def test_depth_number_worlds_and_tools_are_limited(play):
    main = [ask("r"), ask("a", "a", "a"), ask("a", world="fork"), ask("b", only=["look"]), "."]
    script = following(main=main, r=[ask("r"), "back"], **ADDERS)
    rollout = await play(script, "SharedOnly", max_subagents=2)
    agents = {agent["name"]: agent for agent in rollout["agents"]}
    assert agents["main.1.1"]["parent"] == "main.1"
    assert seen(agents["main.1.1"])[0].startswith("[main.1.1.1: max_depth]")
    assert "[main.4: max_subagents]" in seen(rollout)[1] and "not_allowed" in seen(rollout)[2]
    assert seen(agents["main.6"]) == ["Error: You have no tool 'add'. Nothing was run."]
    assert rollout["reward"] == 2


async def test_score_group_gives_subagents_advantages_of_their_own(play):
    rollout = await play(following(main=[ask("a", "b"), "."], **ADDERS), "RatedTeam")
    assert [(a["reward"], a["advantage"]) for a in rollout["agents"][1:]] == [(3, -3), (9, 3)]
    for sequence, advantage in zip(rollout["sequences"], (0, -3, 3), strict=True):
        assert sequence["advantages"] == [advantage * flag for flag in sequence["loss_mask"]]


async def test_keeping_a_fork_keeps_what_a_second_model_said_in_it(play):
    async with ChatServer().running() as user:
        script = following(main=[call("best", goals=["c"]), "."], c=[LOOK + call("add", n=1), "."])
        rollout = await play(script, "AdvisedTeam", {"second_models": {"user": {"url": user.url}}})
    assert (seen(rollout), rollout["reward"], len(user.requests)) == (["[main.1: kept]"], 1, 1)


@pytest.mark.parametrize(
    ("before", "since", "outcome"), [(1, 1, "kept"), (1, 10, "conflict"), (0, 1, "kept")]
)
async def test_a_second_model_is_asked_again_if_keeping_changes_the_request(
    play, before, since, outcome
):
    main = [call("add", n=before), ask("c", world="fork"), call("add", n=since)]
    script = following(main=[*main, call("keep", names=["main.1"]), "."], c=[LOOK, "."])
    async with ChatServer().running() as user:
        user.script = lambda body: "no" if "11" in body["messages"][0]["content"] else "yes"
        rollout = await play(script, "ReviewedTeam", {"second_models": {"user": {"url": user.url}}})
    assert seen(rollout)[-1].startswith(f"[main.1: {outcome}]")
    assert user.requests[-1]["messages"][0]["content"] == f"Is {before + since} small?"


async def test_a_hosted_model_plays_subagents_within_their_tokens(tmp_path):
    def reply(body):
        name, arguments = "add", {"n": 1}
        if body["messages"][0]["content"] == "Goal main.":
            if len(body["messages"]) > 1:
                return "Done."
            name, arguments = "ask", {"goals": ["a"], "worlds": ["shared"]}
        function = {"name": name, "arguments": json.dumps(arguments)}
        return {
            "content": "",
            "tool_calls": [{"id": "1", "type": "function", "function": function}],
        }

    async with ChatServer().running() as provider:
        provider.script = reply
        folders = {"state_dir": tmp_path / "state", "cache_dir": tmp_path / "cache"}
        settings = Settings(port=0, engine="openai", model_url=provider.url, model="any", **folders)
        async with serving(Service([f"{TEAM}:Team"], settings)) as url, AsyncClient(url) as client:
            (group,) = await listed(await client.start_run("team", max_subagent_tokens=7))
    (rollout,) = group["rollouts"]  # The provider says that each reply has three tokens.
    assert (seen(rollout), rollout["reward"]) == (["[main.1: max_tokens]"], 3)
    assert [body["max_tokens"] for body in provider.requests[1:4]] == [7, 4, 1]


async def test_tools_that_change_in_a_fork_change_for_the_parent_once_it_is_kept(play):
    retool = call("misuse", how="retool")
    rollout = await play(following(main=[call("best", goals=["c"]), "."], c=[retool, LOOK, "."]))
    assert "You have no tool 'look'" in seen(rollout["agents"][1])[1]
    assert [tool["function"]["name"] for tool in rollout["tools"]] == ["submit"]
    assert [s["agent"] for s in rollout["sequences"]] == ["main", "main", "main.1", "main.1"]


async def test_an_action_cannot_delegate_for_ever(play):
    rollout = await play(following(main=[call("misuse", how="loop"), call("add", n=1), "."]))
    assert "was stopped" in seen(rollout)[0] and rollout["reward"] == 1


@pytest.mark.parametrize("world", ["shared", "fork"])
@pytest.mark.parametrize("kind", ["engine_error", "environment_error"])
async def test_a_subagents_failure_fails_the_rollout(searching, world, kind):
    script = following(
        main=[ask("a", "c", world=world), "."], c=[call("misuse", how="raise")], **ADDERS
    )

    def reply(prompt, sampling):
        if kind == "engine_error" and goal_and_turn(prompt)[0] == "c":
            raise EngineError("It is down.")
        return script(prompt, sampling)

    async with searching(reply, f"{TEAM}:Team", 8192) as gym:
        with pytest.raises(GymError, match="1 of 1 rollouts failed"):
            await listed(run := await gym.start("linear"))
        assert {attempt["failure"]["kind"] for attempt in (await run.status())["failures"]} == {
            kind
        }
        assert len(gym.service.pool) == 0


@pytest.mark.parametrize(
    ("env", "how", "advice"),
    [
        ("Team", "closure", "must be a method of the environment"),
        ("Team", "world", "must be 'shared' or 'fork'"),
        ("Team", "prompt", "one user message"),
        ("Team", "bare", "a list of forkgym.Subagent"),
        ("Team", "keep", "a list of names"),
        ("Undeclared", "loop", "subagent_worlds"),
    ],
)
async def test_an_environments_mistake_is_explained(play, env, how, advice):
    with pytest.raises(GymError, match=advice):
        await play(following(main=[call("misuse", how=how)]), env)


async def test_a_sandbox_gains_nothing_by_asking_for_undeclared_subagents(play):
    rollout = await play(following(main=[ask("a"), "."]), "UndeclaredSandbox")
    assert (rollout["failure"], rollout["incidents"]) == (None, {"refused": 1})


async def test_a_lost_step_undoes_only_itself(play):
    crash = call("misuse", how="exit")
    main = [call("misuse", how="exit later"), call("best", goals=["c"]), "."]
    script = following(main=main, c=[call("add", n=10), crash, call("add", n=100), "."], **ADDERS)
    rollout = await play(script, "SandboxedTeam")
    assert "The rest was kept." in seen(rollout)[0]
    assert (rollout["reward"], rollout["incidents"]) == (111, {"crash": 2})


@pytest.mark.slow
async def test_waiting_for_subagents_is_not_a_steps_time(play):
    script = following(main=[ask("a"), "."], a=[call("add", n=1), "one"])

    async def slow(prompt, sampling):
        await asyncio.sleep(0.4 * (goal_and_turn(prompt)[0] == "a"))
        return script(prompt, sampling)

    rollout = await play(slow, "SandboxedTeam", {"code_timeout": 0.5})
    assert (rollout["reward"], rollout["incidents"]) == (1, {})


@pytest.mark.slow
async def test_time_spent_in_forks_that_are_thrown_away_counts(play):
    script = following(main=[ask("c", world="fork")], c=[call("misuse", how="dawdle"), "."])
    rollout = await play(script, "SandboxedTeam", rollout_timeout=4, max_turns=30)
    assert rollout["stop_reason"] == "timeout" and rollout["incidents"]["rollout_timeout"]


async def test_rollouts_that_fill_the_service_still_get_their_forks(searching):
    script = following(main=[call("best", goals=["a", "b"]), "."], **ADDERS)
    async with searching(script, f"{TEAM}:Team", 8192, max_episodes=2) as gym:
        group = await gym.group("linear", group_size=6)
    assert [rollout["reward"] for rollout in group["rollouts"]] == [10] * 6


async def test_a_client_that_meets_a_subagent_gets_a_failure_and_no_zero(scripted):
    async with scripted(["."], f"{TEAM}:Team") as client:
        episode = await client.reset("team", "sum")
        arguments = json.dumps({"goals": ["a"], "worlds": ["shared"]})
        state = await episode.step(Action(tool_calls=(ToolCall("ask", arguments, "1"),)))
    assert state.failure["kind"] == "invalid_request" and "only a run" in state.failure["message"]


@pytest.mark.slow
async def test_rollouts_with_subagents_are_rescored_without_a_model(searching, tmp_path):
    main = [ask("a"), call("best", goals=["a", "b"]), ask("c", "h")]
    script = following(
        main=main, c=[LOOK, LOOK], h=[call("add", n=100), call("misuse", how="hang")], **ADDERS
    )
    async with searching(script, env := f"{TEAM}:ForkedTeam", 8192) as gym:
        group = await gym.group("linear", step_timeout=3)
    (rollout,) = group["rollouts"]
    assert (rollout["reward"], rollout["stop_reason"]) == (111, "timeout")

    def rescore():
        (tmp_path / "old.jsonl").write_text(json.dumps(group) + "\n")
        return run_gym(
            "rescore", env, "old.jsonl", "--out", "new.jsonl", "--option", "bonus=5", cwd=tmp_path
        )

    assert (done := rescore()).returncode == 0, done.stderr
    (new,) = read_groups(tmp_path / "new.jsonl")[0]["rollouts"]
    assert new["reward"] == 116
    (tmp_path / "new.jsonl").unlink()
    rollout["subagent_steps"][1]["message"]["tool_calls"][0]["function"]["arguments"] = '{"n": 2}'
    assert "a step of main.4 now has another outcome" in rescore().stderr
