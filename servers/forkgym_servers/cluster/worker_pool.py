"""Starts workers as nodes join the cluster, watches them, and chooses one for each task."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import pickle
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Any

import ray

from forkgym.engines.busy_time import Span
from forkgym.errors import GymError, Unavailable
from forkgym_servers.cluster.actor_calls import Actor, NodeLost, on_node
from forkgym_servers.cluster.batched_calls import BatchCaller
from forkgym_servers.cluster.worker import Report, Worker

log = logging.getLogger("forkgym")

CHECK_SECONDS = 1.0
LIST_NODES_SECONDS = 5.0
OVERDUE_SECONDS = 15.0
REPORT_SECONDS = 5
SILENT_SECONDS = 30.0
START_AGAIN_SECONDS = 30.0
SUSPECT_SECONDS = 5.0
STOP_SECONDS = 10.0  # This is longer than a worker gives its episodes to close.
CPUS_FOR_A_WORKER = 32
# A task moves to another worker when its own has this many episodes more than twice the least load.
LOAD_SLACK = 64
MAX_REMEMBERED_TASKS = 65_536


class WorkerHandle(Actor):
    """The service holds one handle for each worker, with its load and latest report."""

    def __init__(self, node: dict[str, Any], number: int) -> None:
        self.node: str = node["NodeID"]
        self.label = f"{node['NodeManagerAddress']}/{self.node[:8]}/{number}"
        super().__init__(
            Worker,
            f"The worker {self.label}",
            scheduling_strategy=on_node(self.node),
            enable_task_events=False,  # Ray would report each call to its head.
        )
        self.batched = BatchCaller(self)
        self.load = 0
        self.report_asked_at = time.monotonic()
        self.report = Report(0, [], pickle.dumps([]), [])

    def relay_log(self, lines: list[dict[str, Any]]) -> None:
        """Write a worker's log lines to the service's log."""
        for line in lines:
            line["fields"]["worker"] = self.label
            log.handle(logging.makeLogRecord(line))

    async def stop(self) -> None:
        try:
            self.relay_log(await self.call("stop", timeout=STOP_SECONDS))
        except GymError as error:
            log.warning("A worker's episodes may not have been closed: %s", error)


Hook = Callable[[WorkerHandle], Awaitable[None]]


class WorkerPool:
    """The pool keeps workers running on every node that has CPUs.

    The hook `prepare` gets a new worker ready, and `attend` runs beside each worker for as long as
    it lives.
    """

    def __init__(self, per_node: int | None, prepare: Hook, attend: Hook) -> None:
        self.members: list[WorkerHandle] = []
        self.on_report: Callable[[Report], None] = lambda _: None
        self.on_busy: Callable[[Sequence[list[Span]]], None] = lambda _: None
        self._per_node, self._prepare, self._attend = per_node, prepare, attend
        self._supervisors: dict[tuple[str, int], asyncio.Task[None]] = {}
        self._start_errors: dict[tuple[str, int], GymError] = {}
        self._suspect_until: dict[str, float] = {}
        self._worker_of_task: OrderedDict[Hashable, WorkerHandle] = OrderedDict()

    async def run(self) -> None:
        """Follow the cluster's nodes until cancelled, and then stop every worker."""
        try:
            while True:
                try:
                    nodes = await asyncio.to_thread(ray.nodes)
                except Exception as error:
                    log.warning("Ray's head did not list the nodes: %s", error)
                else:
                    self._sync_with_nodes([node for node in nodes if node["Alive"]])
                await asyncio.sleep(LIST_NODES_SECONDS if self.members else CHECK_SECONDS)
        finally:
            stopping = [member.stop() for member in self.members]
            for supervisor in self._supervisors.values():
                supervisor.cancel()
            await asyncio.gather(*self._supervisors.values(), *stopping, return_exceptions=True)

    async def ready(self) -> None:
        """Wait for the first worker, or raise if a worker has failed to start on every node."""
        waited = 0
        while not self.members:
            if self._supervisors and self._start_errors.keys() >= self._supervisors.keys():
                raise next(iter(self._start_errors.values()))
            if (waited := waited + 1) == 50 and not self._supervisors:
                log.warning("No node of the cluster has CPUs for episodes. Waiting for one.")
            await asyncio.sleep(0.1)

    async def choose(
        self, task: Hashable, patience: float, full: WorkerHandle | None = None
    ) -> WorkerHandle:
        """Return the worker that last ran this task, or else the least busy worker.

        The former is preferred because it already has the task process. `full` names a worker to
        avoid, and `patience` is how many seconds to wait if there is no worker.

        A worker whose report is overdue gets no work. Workers that are cut off together are given
        up one by one, and a rollout could otherwise spend all its retries on them.
        """
        deadline = time.monotonic() + patience
        while not (alive := self._responsive()):
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"The cluster has had no worker for {patience:g} s. Check `ray status`.",
                    code=NodeLost.code,
                )
            await asyncio.sleep(0.1)
        self.suspect([member for member in self.members if member.lost])
        now = time.monotonic()
        trusted = [m for m in alive if self._suspect_until.get(m.node, 0) < now and m is not full]
        trusted = trusted or alive
        least = min(trusted, key=lambda member: member.load)
        chosen = self._worker_of_task.pop(task, None)
        if chosen is None or chosen not in trusted or chosen.load > 2 * least.load + LOAD_SLACK:
            chosen = least
        self._worker_of_task[task] = chosen
        if len(self._worker_of_task) > MAX_REMEMBERED_TASKS:
            self._worker_of_task.popitem(last=False)
        return chosen

    def _responsive(self) -> list[WorkerHandle]:
        overdue = time.monotonic() - OVERDUE_SECONDS
        return [m for m in self.members if not m.lost and m.report_asked_at > overdue]

    def suspect(self, failed: list[WorkerHandle]) -> None:
        """Avoid these workers' nodes for a while, or a faulty node would use up a rollout's
        retries.
        """
        for member in failed:
            self._suspect_until[member.node] = time.monotonic() + SUSPECT_SECONDS

    def _sync_with_nodes(self, nodes: list[dict[str, Any]]) -> None:
        """Start workers on new nodes, and give up the workers of nodes that have gone."""
        wanted = {
            (node["NodeID"], number): node
            for node in nodes
            if (cpus := int(node["Resources"].get("CPU", 0)))
            for number in range(self._per_node or max(cpus // CPUS_FOR_A_WORKER, 1))
        }
        for slot in self._supervisors.keys() - wanted.keys():
            self._supervisors.pop(slot).cancel()
            self._start_errors.pop(slot, None)
            for member in self.members:
                if member.node == slot[0]:
                    member.give_up("was lost with its node")
        for slot in wanted.keys() - self._supervisors.keys():
            self._supervisors[slot] = asyncio.create_task(self._supervise(wanted[slot], slot[1]))

    async def _supervise(self, node: dict[str, Any], number: int) -> None:
        """Keep one worker running on a node, replacing it whenever it fails."""
        while True:
            member = WorkerHandle(node, number)
            try:
                await self._prepare(member)
            except Exception as error:
                start_error = GymError(f"{member.name} could not start. {error}")
                self._start_errors[member.node, number] = start_error
                member.give_up("could not start")
                log.error("%s", start_error)
                await asyncio.sleep(START_AGAIN_SECONDS)
                continue
            self._start_errors.pop((member.node, number), None)
            await self._serve(member)
            member.give_up("has stopped working")
            await asyncio.sleep(CHECK_SECONDS)

    async def _serve(self, member: WorkerHandle) -> None:
        """Put a worker in the pool, and collect its reports until it is lost."""
        log.info("%s is ready.", member.name)
        self.members.append(member)
        # Otherwise the new worker would get only tasks that no worker has run.
        self._worker_of_task.clear()
        attending = asyncio.ensure_future(self._attend(member))
        exchanging = asyncio.create_task(member.batched.run())
        try:
            with contextlib.suppress(GymError):
                seconds = 0  # A worker that is ready must show in the metrics at once.
                while not attending.done():
                    member.report_asked_at = time.monotonic()
                    member.report = await member.call("report", seconds, timeout=SILENT_SECONDS)
                    seconds = REPORT_SECONDS
                    self.on_report(member.report)
                    member.relay_log(member.report.log)
        finally:
            attending.cancel()
            exchanging.cancel()
            self.members.remove(member)
            self.suspect([member])
            if member.lost:
                log.warning(
                    "%s Its work goes to the others. The episodes that it held cannot be closed.",
                    member.lost,
                )
