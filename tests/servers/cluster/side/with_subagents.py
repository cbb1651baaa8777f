"""Sub-agents and their forks, in rollouts that run on a node."""

import asyncio
import json

from aiohttp import web
from tests.agents.teams import TEAM, ask, call, following
from tests.runs.tagging_engine import END
from tests.servers.cluster.local import local_cluster
from tests.servers.model.fake_vllm import FakeVllm, save_model
from tests.support import served

from forkgym import Action, ToolCall
from forkgym.client import Client
from forkgym.engines.scripted import byte_tokenizer

SCRIPT = following(
    main=[ask("a"), call("best", goals=["a", "b"]), "Done."],
    a=[call("add", n=1), "one"],
    b=[call("add", n=10), "it is ten"],
)


class Scripted(FakeVllm):
    async def _complete(self, request, body):
        tokenizer = byte_tokenizer()
        text = SCRIPT(tokenizer.decode(body["prompt"]), None)
        said = [*tokenizer.encode(text), END]  # This model spells its tags out.
        choice = {"token_ids": said, "logprobs": {"token_logprobs": [-1.0] * len(said)}}
        return web.json_response({"choices": [choice | {"finish_reason": "stop"}]})


def play(cluster, engine):
    flags = ("--model-url", engine.url, "--ray", cluster.address)
    with (
        served(f"{TEAM}:SandboxedTeam", *flags, env=cluster.variables) as service,
        Client(service.url) as gym,
    ):
        (group,) = gym.start_run("sandboxedteam", group_size=2).groups()
        for rollout in group["rollouts"]:
            assert (rollout["reward"], len(rollout["sequences"])) == (11, 4)
        arguments = json.dumps({"goals": ["a"], "worlds": ["fork"]})
        action = Action(tool_calls=(ToolCall("ask", arguments, "1"),))
        assert "only a run" in gym.reset("sandboxedteam", "sum").step(action).failure["message"]


async def test_a_worker_plays_subagents_and_keeps_their_forks(tmp_path):
    engine = await Scripted(save_model(tmp_path / "model")).start()
    try:
        with local_cluster() as cluster:
            cluster.add()
            await asyncio.to_thread(play, cluster, engine)
    finally:
        await engine.stop()
