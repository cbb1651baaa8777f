"""Measures the time that a command uses in a container."""

from __future__ import annotations

from collections.abc import Callable

from forkgym.runtimes.time_limits import procfs
from forkgym.runtimes.time_limits.fair_timeout import Sample


class ContainerUsage:
    """This charges the CPU time of all the container's programs, divided by its `cpus`.

    The wall clock does not cap the charge, or parallel work would cost more on a busy machine than
    on an idle one. The init's work is ours and is free, but the container is not asleep during it.
    """

    def __init__(
        self, init: int, cpus: float, waits_for_service: Callable[[], bool], cpu: float | None
    ) -> None:
        self._init, self._cpus, self._waits_for_service = init, cpus, waits_for_service
        self._cpu_before = self.cpu = self._read_cpu() if cpu is None else cpu
        """This is the container's CPU time at the last reading. `cpu` saves the first one."""

    def sample(self) -> Sample:
        busy = procfs.process_tree(self._init, may_park=True).busy
        return Sample(not busy and not self._waits_for_service(), self.cpu == self._read_cpu())

    def seconds(self, slept: float, elapsed: float) -> float:
        self.cpu = self._read_cpu()
        return (self.cpu - self._cpu_before) / self._cpus + slept

    def _read_cpu(self) -> float:
        return procfs.descendants_cpu(self._init)
