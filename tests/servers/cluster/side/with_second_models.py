"""Second models on two nodes, one of which is lost."""

import asyncio

from tests.second_models.chat_server import ChatServer
from tests.servers.cluster.local import local_cluster
from tests.support import ENVS, eventually, metric, served

from forkgym.client import Client

NODE = "self.heard.append(__import__('ray').get_runtime_context().get_node_id())"


def play(cluster, model):
    named = f'{{"user": {{"url": "{model.url}"}}}}'
    flags = ("--no-model", "--ray", cluster.address, "--second-models", named)
    env = cluster.variables | {"GYM_USER_API_KEY": "made-up"}
    with (
        served(f"{ENVS / 'asking.py'}:Asks", *flags, env=env) as service,
        Client(service.url) as gym,
    ):
        eventually(lambda: metric(service, "workers") == 2, seconds=120)
        episode = gym.reset("asks", "one", seed=0)
        assert episode.step("ask('Hi.')").text == "reply 1 | reply 2"
        (twin,) = episode.fork()
        assert "made-up" not in twin.step("self.heard.append(repr(os.environ))").text
        cluster.kill(twin.step(NODE).text.rpartition(" | ")[2])
        state = episode.step("ask('Hi.')")
        assert (state.text, state.info) == ("reply 1 | reply 2 | reply 3", {"restored": True})
        assert gym.reset("asks", "one", seed=0).state.text == "reply 1"  # It is on the other node.
        assert episode.step("self.swallow('401')").failure["kind"] == "second_model_error"
    assert model.keys == {"Bearer made-up"}


async def test_workers_share_openings_replay_recorded_replies_and_hold_no_key():
    async with ChatServer().running() as model:
        with local_cluster() as cluster:
            cluster.add(), cluster.add()
            await asyncio.to_thread(play, cluster, model)
