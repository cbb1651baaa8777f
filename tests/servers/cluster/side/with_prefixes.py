"""Starting from the middle and a curriculum, with the rollouts on a cluster's worker."""

import asyncio
import json

from tests.runs.curriculum.cracking import SAFE, CoinEngine
from tests.servers.cluster.local import local_cluster
from tests.servers.model.fake_vllm import save_model
from tests.support import ENVS, eventually, metric, served

from forkgym.client import Client
from forkgym.engines.scripted import byte_tokenizer


def play(cluster, engine, journal):
    flags = ("--model-url", engine.url, "--ray", cluster.address)
    own = {"safe": {"options": {"journal": str(journal), "ids": "4a 4easy"}}}
    variables = cluster.variables | {"GYM_ENVS": json.dumps(own)}
    with (
        served(SAFE, f"{ENVS}/safe.py:RankedSafe", *flags, env=variables) as service,
        Client(service.url) as gym,
    ):
        eventually(lambda: metric(service, "workers") == 1, seconds=120)
        names = [env["name"] for env in gym.envs()]
        for name, sampler in [(names[0], "linear"), (names[0], "tree"), (names[1], "linear")]:
            asked = {"start_from": "reference", "group_size": 9, "limit": 1, "sampler": sampler}
            (group,) = gym.start_run(name, **asked).groups()
            assert (group["prefix_turns"], len(group["rollouts"])) == (3, 9)
            assert {rollout["reward"] for rollout in group["rollouts"]} == {0, 1}
            for rollout in group["rollouts"]:
                (sequence,) = rollout["sequences"]
                trained = sequence["token_ids"][sequence["loss_mask"].index(1) :]
                assert byte_tokenizer().decode(trained) in ("4<|im_end|>", "no<|im_end|>")
        assert journal.read_text().count("given") == 2 * 3

        earlier = gym.start_run("safe", task_ids=["4easy"], seed=5)
        list(earlier.groups())
        asked = {"start_from": "successes", "success_runs": [earlier.id], "curriculum": True}
        run = gym.start_run("safe", task_ids=["4easy"], epochs=3, max_unacked=1, **asked)
        starts = []
        for group in run.groups(consumer="test"):
            starts.append((group.get("prefix_turns"), group["seed"]))
            run.ack("test", group["seq"])
        assert starts == [(3, 5), (2, 5), (None, 2)]


async def test_prefixes_are_the_same_on_a_cluster(tmp_path):
    engine = await CoinEngine(save_model(tmp_path / "model")).start()
    try:
        with local_cluster() as cluster:
            cluster.add()
            await asyncio.to_thread(play, cluster, engine, tmp_path / "journal")
    finally:
        await engine.stop()
