"""Players, turn rewards and group scores, with the rollouts on a cluster's worker."""

import asyncio

import pytest
from aiohttp import web
from tests.runs.tagging_engine import END
from tests.sampling.credit import NIM, by_turn, env
from tests.servers.cluster.local import local_cluster
from tests.servers.model.fake_vllm import FakeVllm, save_model
from tests.support import eventually, metric, served

from forkgym.client import Client
from forkgym.engines.scripted import byte_tokenizer


class Digits(FakeVllm):
    async def _complete(self, request, body):
        text = ["1", "2", "I pass."][(body["seed"] or 0) % 3]
        said = [*byte_tokenizer().encode(text), END][: body["max_tokens"]]
        choice = {"token_ids": said, "logprobs": {"token_logprobs": [-1.0] * len(said)}}
        return web.json_response({"choices": [choice | {"finish_reason": "stop"}]})


def play(cluster, engine):
    flags = ("--model-url", engine.url, "--ray", cluster.address)
    with (
        served(NIM, env("Contest"), *flags, env=cluster.variables) as service,
        Client(service.url) as gym,
    ):
        eventually(lambda: metric(service, "workers") == 1, seconds=120)
        state = gym.reset("nim", "5").step("1")
        assert (state.player, state.turn_reward) == ("second", None)
        assert gym.reset("nim", "5").step("no").turn_reward == -0.5

        for sampler in ("linear", "tree"):
            settings = {"group_size": 9, "advantage": "turn_returns", "discount": 1}
            (group,) = gym.start_run("nim", limit=1, sampler=sampler, **settings).groups()
            rollouts = group["rollouts"]
            earned = [
                r["reward"] + sum(t["reward"] or 0 for t in r["turns"] if t["agent"] == "first")
                for r in rollouts
            ]
            assert len(set(earned)) > 1
            assert [by_turn(rollout)[0] for rollout in rollouts] == pytest.approx(
                [each - sum(earned) / 9 for each in earned]
            )

        (group,) = gym.start_run("contest", group_size=9).groups()
        lengths = [rollout["rewards"]["reward/length"] for rollout in group["rollouts"]]
        assert set(lengths) == {1, 7}
        assert [rollout["reward"] for rollout in group["rollouts"]] == [
            2 * lengths.count(1) * (length == 7) for length in lengths
        ]


async def test_credit_is_the_same_on_a_cluster(tmp_path):
    engine = await Digits(save_model(tmp_path / "model")).start()
    try:
        with local_cluster() as cluster:
            cluster.add()
            await asyncio.to_thread(play, cluster, engine)
    finally:
        await engine.stop()
