"""A trainer that takes one reward for an episode gets the right one, or a refusal."""

import httpx
import pytest
from tests.sampling.credit import NIM, env

from forkgym import GymError, ScriptedEngine
from forkgym.trainers.shared_rollout_runner import TaskRef, check_settings, only_sequence, play_task


async def test_turn_rewards_need_a_decision(searching):
    async with searching(["0"], env("Coins")) as run:

        async def play(**settings):
            task, engine = TaskRef(env="coins", task_id="only"), ScriptedEngine(["2", "3", "0"])
            return await play_task(run.url, task, engine, **check_settings(settings, {}))

        assert (await play(turn_rewards="sum"))["reward"] == 6
        rollout = await play(turn_rewards="ignore")
        assert rollout["reward"] == 1
        with pytest.raises(GymError, match="set turn_rewards to sum"):
            await play()
        with pytest.raises(GymError, match="must be sum or ignore"):
            await play(turn_rewards="mean")
    with pytest.raises(GymError, match="has 2 sequences"):
        only_sequence(rollout | {"sequences": rollout["sequences"] * 2}, "TRL")


@pytest.mark.parametrize(
    ("spec", "task", "message"),
    [(NIM, "5", "rewards of their own"), (env("Contest"), "only", "scores whole groups")],
)
async def test_players_and_group_scores_are_refused(searching, spec, task, message):
    async with searching(["1"], spec) as run, httpx.AsyncClient(trust_env=False) as http:
        (name,) = run.service.envs
        with pytest.raises(GymError, match=message):
            await play_task(run.url, TaskRef(env=name, task_id=task), ScriptedEngine(["1"]))
        for route in ("/run", "/seed_session"):
            reply = await http.post(run.url + route, json={"task_id": task})
            assert reply.status_code == 400 and message in reply.text
        assert not len(run.service.pool)
