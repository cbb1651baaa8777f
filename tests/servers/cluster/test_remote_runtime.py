"""A client's episode on stand-in workers, some of which have died unnoticed."""

import itertools
from types import SimpleNamespace

import pytest

from forkgym import Action, Step, Task
from forkgym.runtimes.forking.volatile_text import VolatileText
from forkgym_servers.cluster.actor_calls import NodeLost
from forkgym_servers.cluster.remote_runtime import MAX_LOST_WORKERS, ClusterRuntime


class Worker:
    def __init__(self):
        self.dead = self.lost = False
        self.load, self.played, self.rewards = 0, [], itertools.repeat(1.0)

    async def call(self, method, name, *arguments):
        if self.dead:
            self.lost = True
            raise NodeLost("It died.")
        if method == "open":
            return [{"role": "user", "content": "Go."}], None
        if method == "score":
            return {"reward/success": next(self.rewards)}
        if method == "close":
            return None
        self.played.append(arguments[0].text)
        return Step([{"role": "user", "content": "Yes."}]), "", 0.0, None

    def tell(self, *arguments):
        pass


async def opened(workers):
    async def choose(*_):
        return next(worker for worker in workers if not worker.lost)

    local = SimpleNamespace(task_source=None, sandboxed=False)
    runtime = ClusterRuntime("env", local, SimpleNamespace(choose=choose), VolatileText())
    return (await runtime.open("train", Task("a"), 0))[0]


async def test_an_episode_is_restored_past_other_workers_that_died_with_its_own():
    workers = [Worker() for _ in range(MAX_LOST_WORKERS + 1)]
    instance = await opened(workers)
    await instance.step(Action("one"))
    for worker in workers[:-1]:
        worker.dead = True
    assert (await instance.step(Action("two"))).info == {"restored": True}
    assert workers[-1].played == ["one", "one", "two"]
    assert [worker.load for worker in workers] == [0] * MAX_LOST_WORKERS + [1]


@pytest.mark.parametrize("scoring", [False, True])
async def test_an_episode_whose_replays_earn_different_rewards_is_not_restored(scoring):
    lost, other = workers = [Worker(), Worker()]
    instance = await opened(workers)
    await instance.step(Action("one"))
    lost.dead, other.rewards = True, itertools.count(0.0)
    with pytest.raises(NodeLost, match="diverged at its rewards"):
        await (instance.score() if scoring else instance.step(Action("two")))
    assert other.load == 0


async def test_a_reset_that_kills_every_worker_is_given_up():
    workers = [Worker() for _ in range(MAX_LOST_WORKERS + 1)]
    for worker in workers:
        worker.dead = True
    with pytest.raises(NodeLost):
        await opened(workers)
    assert not workers[-1].lost
