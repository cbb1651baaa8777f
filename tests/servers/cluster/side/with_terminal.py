"""The environment `terminal`, with its episodes and searches on a cluster's workers."""

import asyncio

import pytest
from aiohttp import web
from tests.environments.terminal import searched_task
from tests.environments.terminal.task_folders import SOLVE, bash, small_image_option
from tests.runs.tagging_engine import END
from tests.servers.cluster.local import local_cluster
from tests.servers.model.fake_vllm import FakeVllm, save_model
from tests.support import eventually, metric, read_groups, run_gym, served

from forkgym.client import Client
from forkgym.engines.scripted import byte_tokenizer


class RandomCommands(FakeVllm):
    async def _complete(self, request, body):
        text = searched_task.reply(body["seed"] or 0)
        said = [*byte_tokenizer().encode(text), END][: body["max_tokens"]]
        choice = {"token_ids": said, "logprobs": {"token_logprobs": [-1.0] * len(said)}}
        return web.json_response({"choices": [choice | {"finish_reason": "stop"}]})


@pytest.fixture(scope="module")
def cluster():
    with local_cluster() as cluster:
        cluster.add()
        cluster.add()
        yield cluster


def play(cluster, engine, folder):
    for name in ("first", "second"):
        searched_task.write_searched_task(folder / "tasks" / name)
    flags = ("--data", folder / "tasks", *small_image_option(), "--model-url", engine.url)
    # The cache is empty, so both workers build the same image at once.
    flags += ("--cache-dir", folder / "cache", "--container-dir", folder / "containers")
    with (
        served("terminal", *flags, "--ray", cluster.address, env=cluster.variables) as service,
        Client(service.url) as gym,
    ):
        eventually(lambda: metric(service, "workers") == 2, seconds=120)
        for sampler, settings in searched_task.SEARCHES.items():
            groups = list(gym.start_run("terminal", sampler=sampler, seed=1, **settings).groups())
            assert len(groups) == 2
            for group in groups:
                searched_task.check_rewards(group)
        episode = gym.reset("terminal", "first")
        episode.step(bash(searched_task.SERVE))
        (fork,) = episode.fork()
        fork.step(bash(SOLVE))
        for node in list(cluster.nodes):
            cluster.add()
            cluster.kill(node)
        eventually(lambda: metric(service, "workers") == 2, seconds=120)
        assert (fork.step("Done.").reward, episode.step("Done.").reward) == (1, 0)
    eventually(lambda: not list(folder.glob("containers/*/*")))


async def test_searches_forks_and_lost_nodes_give_true_rewards(cluster, tmp_path):
    engine = await RandomCommands(save_model(tmp_path / "model")).start()
    try:
        await asyncio.to_thread(play, cluster, engine, tmp_path)
    finally:
        await engine.stop()


def test_every_starter_task_is_won_by_its_solution(cluster, tmp_path):
    flags = ("--policy", "reference", "--group-size", 1, "--out", tmp_path / "out.jsonl")
    done = run_gym("rollout", "terminal", *flags, "--ray", cluster.address, env=cluster.variables)
    rewards = [group["rollouts"][0]["reward"] for group in read_groups(tmp_path / "out.jsonl")]
    assert rewards == [1] * 14, done.stderr
