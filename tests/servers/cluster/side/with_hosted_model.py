"""A hosted model that a worker calls."""

import asyncio

from tests.second_models.chat_server import ChatServer
from tests.servers.cluster.local import local_cluster
from tests.support import COUNTER, served

from forkgym.client import Client


def play(cluster, model):
    flags = ("--engine", "openai", "--model", "big", "--model-url", model.url)
    with (
        served(COUNTER, *flags, "--ray", cluster.address, env=cluster.variables) as service,
        Client(service.url) as gym,
    ):
        for given in ({}, {"temperature": 1, "seed": 0}):
            list(gym.start_run("counter", limit=1, group_size=1, max_turns=1, **given).groups())


async def test_a_worker_sends_only_the_values_that_the_user_set():
    async with ChatServer().running() as model:
        with local_cluster() as cluster:
            cluster.add()
            await asyncio.to_thread(play, cluster, model)
    sent = [body.keys() - {"model", "messages", "max_tokens"} for body in model.requests]
    assert sent == [set(), {"temperature", "seed"}]
