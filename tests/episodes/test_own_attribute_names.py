"""An environment keeps its own attributes, even those whose names forkgym also reads."""

import pytest

SOURCE = """
from forkgym import Environment, Step, Task

class Table(Environment):
    players = {players}

    def tasks(self, split):
        return [Task("deal")]

    def reset(self, task, seed):
        return "Your move."

    def step(self, action):
        return Step(repr(self.players), done=True)

    def reward(self):
        return {{"reward/success": 1.0}}
"""


@pytest.mark.parametrize("players", [2, ["ann", "bo"], {"ann": 100}, {"ann": "white"}])
async def test_players_that_name_no_reward_are_the_environments_own(scripted, tmp_path, players):
    (file := tmp_path / "table.py").write_text(SOURCE.format(players=players))
    async with scripted(["."], str(file)) as client:
        state = await (await client.reset("table", "deal")).step("Pass.")
    assert (state.text, state.reward, state.player) == (repr(players), 1, None)
