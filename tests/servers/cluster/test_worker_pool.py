"""The choice of a worker, among stand-ins whose reports a test can hold back."""

import asyncio
import pickle

import pytest

from forkgym.errors import Unavailable
from forkgym_servers.cluster import worker_pool
from forkgym_servers.cluster.worker import Report
from forkgym_servers.cluster.worker_pool import OVERDUE_SECONDS, WorkerPool

NODES = [{"NodeID": name, "Alive": True, "Resources": {"CPU": 1}} for name in "abc"]


class StandIn:
    lost, load = None, 0

    def __init__(self, node, number):
        self.node = self.name = node["NodeID"]
        self.batched, self.reports = self, asyncio.Semaphore(0)

    async def call(self, method, seconds, timeout):
        await self.reports.acquire()
        return Report(0, [], pickle.dumps([]), [])

    async def run(self, *_):
        await asyncio.Event().wait()

    async def stop(self):
        pass

    def relay_log(self, lines):
        pass


async def test_workers_that_seem_cut_off_get_no_work_until_they_report(monkeypatch):
    monkeypatch.setattr(worker_pool, "WorkerHandle", StandIn)
    monkeypatch.setattr(worker_pool.ray, "nodes", lambda: NODES)
    pool = WorkerPool(1, StandIn.stop, StandIn.run)
    running = asyncio.create_task(pool.run())
    await pool.ready()
    first = await pool.choose("task", 0)
    for member in pool.members:
        member.report_asked_at -= OVERDUE_SECONDS
    with pytest.raises(Unavailable):
        await pool.choose("task", 0)
    other = next(member for member in pool.members if member is not first)
    other.load = 1000
    other.reports.release()
    assert await pool.choose("task", 600) is other
    running.cancel()
    await asyncio.wait([running])
