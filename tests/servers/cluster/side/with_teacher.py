"""Shaping and a teacher, with the rollouts on a cluster's worker."""

import asyncio
import json

import pytest
from aiohttp import web
from tests.runs.tagging_engine import END
from tests.sampling.searching import leaves
from tests.second_models.teacher_server import TeacherServer, check_taught
from tests.servers.cluster.local import local_cluster
from tests.servers.cluster.side.with_credit import Digits
from tests.servers.model.fake_vllm import save_model
from tests.support import ENVS, eventually, metric, served

from forkgym.client import Client


class CutDigits(Digits):
    async def _complete(self, request, body):
        reply = json.loads((await super()._complete(request, body)).text)
        (choice,) = reply["choices"]
        choice["finish_reason"] = "stop" if choice["token_ids"][-1] == END else "length"
        return web.json_response(reply)


def play(cluster, engine, teacher):
    flags = ("--model-url", engine.url, "--ray", cluster.address, "--teacher", "big")
    flags += ("--second-models", json.dumps({"big": {"url": teacher.url}}))
    mix = [{"env": "walk", "reward_weights": {"reward/trail": 2}}]
    shaping = {"length_penalty": 0.5, "mask_truncated": True, "max_tokens": 4}
    with (
        served(ENVS / "walk.py", *flags, env=cluster.variables) as service,
        Client(service.url) as gym,
    ):
        eventually(lambda: metric(service, "workers") == 1, seconds=120)
        for sampler in ("linear", "tree", "mcts"):
            run = gym.start_run(mix=mix, limit=1, group_size=24, sampler=sampler, **shaping)
            (group,) = run.groups()
            check_taught(group)
            kept = [rollout for rollout in group["rollouts"] if "masked" not in rollout]
            assert 0 < len(kept) < len(group["rollouts"])
            assert [r["reward"] for r in kept] == [
                2 * r["rewards"]["reward/trail"] - 3 for r in kept
            ]
            assert sum(rollout["advantage"] for rollout in kept) == pytest.approx(0, abs=1e-9)
        for rollout, path in leaves(group):
            assert path[-1]["value"] == (None if "masked" in rollout else rollout["reward"])


async def test_shaping_and_a_teacher_are_the_same_on_a_cluster(tmp_path):
    folder = save_model(tmp_path / "model")
    engine, teacher = await CutDigits(folder).start(), await TeacherServer(folder).start()
    try:
        with local_cluster() as cluster:
            cluster.add()
            await asyncio.to_thread(play, cluster, engine, teacher)
    finally:
        await asyncio.gather(engine.stop(), teacher.stop())
