"""Engines that can hold an evaluation half way, and a service that evaluates on them."""

import asyncio
import contextlib
from pathlib import Path

import httpx
from tests.runs.tagging_engine import TaggingEngine, version_folder
from tests.servers.model.fake_sglang import FakeSglang
from tests.servers.model.fake_vllm import FakeVllm
from tests.support import ENVS, listed

from forkgym.client import AsyncClient
from forkgym.engines.scripted import byte_tokenizer

HELD_OUT = ENVS / "held_out.py"
TRAINING = {
    "epochs": 0,
    "group_size": 2,
    "groups_per_version": 2,
    "max_staleness": 0,
    "max_tokens": 3,
}
EVALUATED = TRAINING | {"eval_every": 2, "eval_split": "test"}


class Stalls:
    """While `goes_on` is clear, the second turn of the task test-3 waits."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.goes_on, self.has_stalled = asyncio.Event(), asyncio.Event()
        self.goes_on.set()

    async def delay(self, prompt):
        if "test 3" in prompt and "again" in prompt and not self.goes_on.is_set():
            self.has_stalled.set()
            await self.goes_on.wait()


class StallingVllm(Stalls, TaggingEngine):
    async def _complete(self, request, body):
        is_probe = body["top_k"] == 1
        return await (FakeVllm if is_probe else TaggingEngine)._complete(self, request, body)


class StallingSglang(Stalls, FakeSglang):
    async def _generate(self, body):
        await self.delay(byte_tokenizer().decode(body["input_ids"]))
        return await super()._generate(body)


class Trainer:
    """Does to a service what a trainer does. The weights of version `v` say the token 100 + v."""

    def __init__(self, gym, http, engines, folder):
        self.gym, self.http, self.engines, self.folder = gym, http, engines, folder

    async def post(self, route, **body):
        return (await self.http.post(route, json=body)).raise_for_status()

    async def from_disk(self, version):
        await self.gym.update_weights(version, version_folder(self.folder, version))

    async def by_transfer(self, version):
        for route in ("start_weight_update", "update_weights", "finish_weight_update"):
            await self.post(route, update_info=100 + version)
        await self.gym.update_weights(version)
        await self.post("resume")

    async def by_push(self, version):
        await self.post("pause")
        for engine in self.engines:
            engine.token = 100 + version
        await self.gym.update_weights(version)
        await self.post("resume")

    async def in_sleep(self, version):
        await self.post("sleep?level=2")
        await self.post("wake_up?tags=weights")
        await self.from_disk(version)
        await self.post("wake_up?tags=kv_cache")

    async def start_stalled(self, env="held_out", **settings):
        """Start a run, and return it once its evaluation, or the run itself, is stuck half way."""
        for engine in self.engines:
            engine.goes_on.clear()
            engine.has_stalled.clear()
        run = await self.gym.start_run(env, **settings)
        while not any(engine.has_stalled.is_set() for engine in self.engines):
            await asyncio.sleep(0.005)
        return run

    def let_go(self):
        for engine in self.engines:
            engine.goes_on.set()

    async def versions_in(self, run_id):
        """Return the pairs of a label and of the weights that really sampled the labelled token."""
        return {
            (span["version"], sequence["token_ids"][span["start"] + 1] - 100)
            for group in await listed(self.gym.run(run_id))
            for rollout in group["rollouts"]
            for sequence in rollout["sequences"]
            for span in sequence["policy_versions"]
        }


@contextlib.asynccontextmanager
async def trainer_at(url, engines, folder: Path, **options):
    async with (
        AsyncClient(url, **options) as gym,
        httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http,
    ):
        yield Trainer(gym, http, engines, folder)
