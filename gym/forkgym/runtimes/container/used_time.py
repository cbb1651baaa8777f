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

    def __init__(self, init: int, cpus: float, waits_for_service: Callable[[], bool]) -> None:
        self._init, self._cpus, self._waits_for_service = init, cpus, waits_for_service
        self._cpu_before = self._last_cpu = self._activity().cpu
        self._is_fresh = False

    def sample(self) -> Sample:
        last, (self._last_cpu, busy) = self._last_cpu, self._activity()
        self._is_fresh = True
        asleep = not busy and not self._waits_for_service()
        return Sample(asleep, still=abs(self._last_cpu - last) < 1e-4)

    def seconds(self, slept: float, elapsed: float) -> float:
        cpu, self._is_fresh = self._last_cpu if self._is_fresh else self._activity().cpu, False
        return (cpu - self._cpu_before) / self._cpus + slept

    def _activity(self) -> procfs.Activity:
        cpu, busy = procfs.process_tree(self._init, may_park=True)
        return procfs.Activity(cpu - procfs.process_cpu(self._init), busy)
