"""Sums the rewards of all runs for Prometheus.

Its own counters cannot go down, as a negative reward needs, and would take a lock for each key.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import SummaryMetricFamily
from prometheus_client.registry import Collector

from forkgym import metrics
from forkgym.tracking.group_figures import GroupFigures

log = logging.getLogger("forkgym")

MAX_LABEL_SETS = 1000
REWARD_NAMES = ("mean_reward", "shaped_reward", "pass_rate", "reward/", "reward_key/")


class RewardCollector(Collector):
    """Keeps a count of groups and a sum of their means, for at most `MAX_LABEL_SETS` label sets."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, str, str, str], list[float]] = {}
        self._is_full = False

    def add(self, figures: GroupFigures, *, is_evaluation: bool = False) -> None:
        kind = "evaluation" if is_evaluation else figures.kind
        for key, mean in figures.means.items():
            labels = figures.env, figures.split, kind, key
            if sums := self._sums.get(labels):
                sums[0] += 1
                sums[1] += mean
            elif key.startswith(REWARD_NAMES):
                self._begin(labels, mean)

    def collect(self) -> Iterator[Metric]:
        family = SummaryMetricFamily(
            "forkgym_reward",
            "Each group's mean over its scored rollouts, dropped groups included.",
            labels=["env", "split", "kind", "key"],
        )
        for labels, (count, total) in list(self._sums.items()):
            family.add_metric(labels, int(count), total)
        yield family

    def _begin(self, labels: tuple[str, str, str, str], mean: float) -> None:
        if len(self._sums) < MAX_LABEL_SETS:
            self._sums[labels] = [1, mean]
        elif not self._is_full:
            self._is_full = True
            log.warning(
                "The metric forkgym_reward has %d label sets, so it leaves out %s and any other "
                "new one. Use fewer reward keys or splits.",
                MAX_LABEL_SETS,
                labels,
            )


REWARD_SUMS = RewardCollector()
metrics.REGISTRY.register(REWARD_SUMS)
