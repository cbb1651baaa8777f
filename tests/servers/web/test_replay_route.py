"""A replay for Play that cannot reach the end leaves a usable episode, and no others."""

import httpx
from tests.agents.teams import TEAM, ask, call, following
from tests.servers.web.serving import site


async def test_a_replay_stops_before_a_turn_in_which_a_sub_agent_diverges(tmp_path, monkeypatch):
    team = following(main=[call("add", n=2), ask("a"), "Done."], a=[call("look"), "Seen."])
    async with site(tmp_path, [f"{TEAM}:Team"], team) as web:
        run, _ = await web.finished("team")
        reset = (cls := web.service.env("team").cls).reset

        def start_higher(self, task, seed):
            opening, self.total = reset(self, task, seed), 100
            return opening

        monkeypatch.setattr(cls, "reset", start_higher)
        async with httpx.AsyncClient(base_url=web.url, trust_env=False) as http:
            place = {"run": run, "number": 0}
            refused = await http.post("/page/replay", params=place | {"member": 1})
            assert refused.status_code == 404 and not len(web.service.pool)

            replay = (await http.post("/page/replay", params=place | {"member": 0})).json()
            assert "In turn 2, a step of main.1 now has another outcome" in replay["stopped"]
            assert [turn["state"]["turn"] for turn in replay["turns"]] == [0, 1]
            assert len(web.service.pool) == 2  # The episode, and the fork of its turn 0.
            step = f"/v1/episodes/{replay['state']['episode_id']}/step"
            last = (await http.post(step, json={"action": "Done.", "turn": 1})).json()
            assert last["reward"] == 102
