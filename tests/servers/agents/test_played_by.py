"""Tests an environment that names the only agent that can play it."""

import pytest
from tests.support import COUNTER

from forkgym import GymError

SOURCE = """
from forkgym import Environment, Step, Task

class Own(Environment):
    played_by = f"{__file__}:its_agent"
    said = ""

    def tasks(self, split):
        return [Task("one")]

    def reset(self, task, seed):
        return "Speak."

    def step(self, action):
        self.said = action.text
        return Step("", done=True)

    def reward(self):
        return {"reward/success": float(self.said == "the agent")}

def its_agent(episode, model):
    return "the agent"
"""


async def test_its_agent_plays_it_and_no_other_can(scripted, tmp_path):
    (own := tmp_path / "own.py").write_text(SOURCE)
    async with scripted(["10"], env=[own, COUNTER]) as client:
        for env in ("own", "counter"):
            run = await client.start_run(env, limit=1)
            ((rollout,),) = [group["rollouts"] async for group in run.groups()]
            assert (rollout["reward"], bool(rollout["sequences"])) == (1.0, env == "counter")
        with pytest.raises(GymError, match="Only its own agent"):
            await client.start_run("own", agent="builtin")
        with pytest.raises(GymError, match="Only its own agent"):
            await client.start_run(mix=[{"env": "counter"}, {"env": "own"}])
