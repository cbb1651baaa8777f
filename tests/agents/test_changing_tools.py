"""Tools that depend on the task, or change in the middle of an episode."""

import httpx
import pytest
from tests.agents.teams import call, check_each_call_is_trained_once
from tests.sampling.searching import Witness
from tests.support import ENVS, served

import forkgym
from forkgym.client import Client

FILE = ENVS / "changing_tools.py"


def names(tools):
    return [tool.get("function", tool)["name"] for tool in tools]


@pytest.mark.parametrize("settings", [{}, {"history": "template"}, {"compaction": "summarize"}])
async def test_each_reply_is_sampled_and_trained_with_the_tools_of_its_turn(scripted, settings):
    replies = iter([call("saw"), call("glue"), "Done."])
    engine = Witness(lambda *_: next(replies), max_model_len=10**5)
    async with scripted(["."], f"{FILE}:Workshop") as client:
        episode = await client.reset("workshop", "saw")
        assert names(episode.tools) == ["saw"]
        rollout = await forkgym.rollout(episode, engine, **settings)
    assert (rollout["reward"], rollout["failure"]) == (1, None)
    assert names(rollout["tools"]) == names(episode.tools) == ["saw", "glue"]
    heads = [engine.tokenizer.decode(prompt).partition("Build it.")[0] for prompt, _ in engine.said]
    assert [("saw" in head, "glue" in head) for head in heads] == [(1, 0), (1, 1), (1, 1)]
    assert len(rollout["sequences"]) == 2 or settings.get("history")
    check_each_call_is_trained_once([rollout], engine)


def test_forks_mcp_and_runs_see_an_episodes_own_tools():
    def listed(episode):
        url = httpx.get(f"{service.url}/v1/episodes/{episode.state.episode_id}/mcp").json()["url"]
        reply = httpx.post(url, json={"jsonrpc": "2.0", "id": 1, "method": "tools/list"})
        return names(reply.json()["result"]["tools"])

    envs = (f"{FILE}:Workshop", f"{FILE}:ConfinedWorkshop", f"{FILE}:Forger")
    with served(*envs, "--no-model") as service, Client(service.url) as client:
        forged = client.reset("forger", "forge").step("forge")
        assert (forged.tools, forged.failure, forged.info) == (None, None, {"lost": "error"})
        for env in [info["name"] for info in client.envs() if info["name"] != "forger"]:
            episode = client.reset(env, "hammer")
            (before,) = episode.fork()
            episode.step({"tool_calls": [{"function": {"name": "hammer"}}]})
            (after,) = episode.fork()
            assert listed(before) == names(before.state.tools) == ["hammer"]
            assert listed(after) == names(after.state.tools) == ["hammer", "glue"]
            run = client.start_run(env, policy="reference", limit=2, group_size=1)
            assert {
                (*names(group["tools"]), *names(group["rollouts"][0]["tools"]))
                for group in run.groups()
            } == {("hammer", "hammer", "glue"), ("saw", "saw", "glue")}
        for state in (
            client.reset("workshop", "broken").state,
            client.reset("workshop", "saw").step("nonsense"),
        ):
            assert "must be a list of schemas" in state.failure["message"]


async def test_methods_can_be_offered_and_do_not_run_while_they_are_withheld(scripted):
    async with scripted(["."], f"{FILE}:Vault") as client:
        episode, seen = await client.reset("vault", "gold"), []
        for name in ("take", "unlock", "unlock", "take"):
            state = await episode.step({"tool_calls": [{"function": {"name": name}}]})
            seen.append((state.text.partition(".")[0], *names(state.tools)))
    assert seen == [
        ("Error: You have no tool 'take'", "unlock"),
        ("It is open", "take"),
        ("Error: You have no tool 'unlock'", "take"),
        ("It is yours", "take"),
    ]
    assert state.reward == 1
