"""Calls to a worker in batches, over a stand-in for Ray that delays and reorders its calls."""

import asyncio
import concurrent.futures
import contextlib
import random
import threading
from types import SimpleNamespace

import pytest
from tests.storage.format_1 import made_up_group

from forkgym import Task, group_packing
from forkgym.errors import BadRequest, GymError, Unavailable
from forkgym.run_data.settings import RunRequest
from forkgym.runs.finished_group import GroupHeading
from forkgym.sampling.sampler import Assignment, Sample
from forkgym_servers.cluster import batched_calls, worker_sample_cache
from forkgym_servers.cluster.actor_calls import Actor, NodeLost
from forkgym_servers.cluster.batched_calls import BatchCallee, BatchCaller
from forkgym_servers.cluster.remote_sampler import ClusterSampler
from forkgym_servers.cluster.worker import Worker
from forkgym_servers.cluster.worker_sample_cache import PickledSample


class Echo(BatchCallee):
    def __init__(self):
        super().__init__()
        self.heard, self.held, self.cancelled = [], asyncio.Event(), asyncio.Event()

    async def echo(self, value, seconds=0):
        self.heard.append(value)
        await asyncio.sleep(seconds)
        return value

    async def hold(self):
        self.held.set()
        try:
            await asyncio.Event().wait()
        finally:
            self.cancelled.set()

    async def refuse(self):
        raise BadRequest("No.", code="refused")

    async def lock(self):
        return threading.Lock()


@contextlib.asynccontextmanager
async def connected(callee, seed=0):
    chance, loop, methods = random.Random(seed), asyncio.get_running_loop(), []

    async def carry(*arguments):
        await asyncio.sleep(chance.random() / 200)
        reply = await callee.answer(*arguments)
        await asyncio.sleep(chance.random() / 200)
        return reply

    def remote(call, method, *arguments):
        methods.append(method)
        future, task = (
            concurrent.futures.Future(),
            loop.create_task(carry(call, method, *arguments)),
        )
        task.add_done_callback(lambda _: task.cancelled() or future.set_result(task.result()))
        return SimpleNamespace(future=lambda: future)

    actor = Actor.of(SimpleNamespace(answer=SimpleNamespace(remote=remote)), "The worker")
    caller = BatchCaller(actor)
    running = asyncio.create_task(caller.run())
    yield SimpleNamespace(call=caller.call, batched=caller, actor=actor, ray_calls=methods)
    running.cancel()
    await asyncio.wait([running])


@pytest.mark.parametrize("batch_bytes", [100, 1 << 24])
async def test_each_call_runs_once_and_gets_its_own_reply(monkeypatch, batch_bytes):
    monkeypatch.setattr(batched_calls, "GATHER_SECONDS", 0.003)
    monkeypatch.setattr(batched_calls, "BATCH_BYTES", batch_bytes)
    chance = random.Random(0)

    async def in_turn(numbers):
        for number in numbers:
            await asyncio.sleep(chance.choice([0, 0.01]))
            assert await worker.call("echo", number, chance.random() / 100) == number

    async with connected(echo := Echo()) as worker:
        await asyncio.gather(*(in_turn(range(first, 200, 20)) for first in range(20)))
    assert sorted(echo.heard) == list(range(200))


async def test_calls_share_a_call_of_ray_and_none_waits_for_an_idle_worker(monkeypatch):
    monkeypatch.setattr(batched_calls, "GATHER_SECONDS", 3600)
    async with connected(Echo()) as worker:
        for _ in range(3):
            replies = await asyncio.gather(*(worker.call("echo", n) for n in range(100)))
            assert replies == list(range(100))
        assert worker.ray_calls == ["exchange"] * 3


async def test_a_call_fails_or_is_cancelled_alone_and_a_lost_worker_fails_all():
    async with connected(echo := Echo()) as worker:
        held = asyncio.create_task(worker.call("hold"))
        calls = [("refuse",), ("lock",), ("echo", threading.Lock()), ("echo", 1)]
        refused, unsent, unpickled, fine = await asyncio.gather(
            *(worker.call(*call) for call in calls), return_exceptions=True
        )
        assert (type(refused), refused.code, fine) == (BadRequest, "refused", 1)
        assert isinstance(unsent, GymError) and "could not be sent" in str(unsent)
        assert isinstance(unpickled, TypeError)
        held.cancel()
        await echo.cancelled.wait()

        echo.held.clear()
        held = asyncio.create_task(worker.call("hold"))
        await echo.held.wait()
        unsent = asyncio.create_task(worker.call("echo", 2))
        await asyncio.sleep(0)
        worker.actor.give_up("was cut off")
        for call in (held, unsent, worker.call("echo", 3)):
            with pytest.raises(NodeLost, match="The worker was cut off"):
                await call


async def test_a_group_is_the_same_whoever_finishes_it(monkeypatch):
    fields = made_up_group("a", 0, 3, 2000)
    rollouts = [each | {"reward": float(n)} for n, each in enumerate(fields.pop("rollouts"))]
    contents = [PickledSample.of(Sample([rollout])) for rollout in rollouts]
    assignment = Assignment(SimpleNamespace(name="tally"), "train", Task("t0"))

    async def finished():
        sampler = ClusterSampler(pool, "a", RunRequest(env="tally", group_size=3))
        return await sampler.finish(GroupHeading(0, fields), assignment, contents)

    async def choose(task, patience):
        if not pool.members:
            raise Unavailable("The cluster has no worker.")
        return pool.members[0]

    async with connected(callee := Worker()) as worker:
        pool = SimpleNamespace(choose=choose, members=[worker])
        for content in reversed(contents):
            callee.recent_samples.add(content)
        group = await finished()
        assert worker.ray_calls == ["exchange"]
        monkeypatch.setattr(worker_sample_cache, "MAX_BYTES", 2.5 * len(contents[0].pickled))
        for content in contents:  # The worker forgets the first, and is sent them all.
            callee.recent_samples.add(content)
        assert await finished() == group
        assert worker.ray_calls == ["exchange"] * 3
        delivered = group_packing.unpack(group.packed, 1)["rollouts"]
        assert delivered == [each | {"advantage": each["reward"] - 1} for each in rollouts]
        monkeypatch.setattr(callee, "finish", lambda *_: stuck.hold())
        stuck, finishing = Echo(), asyncio.create_task(finished())
        await stuck.held.wait()
        worker.actor.give_up("was cut off while it packed the group")
        assert await finishing == group
        assert await finished() == group
        pool.members.clear()
        assert await finished() == group
