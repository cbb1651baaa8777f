"""Shows progress, as a bar on a terminal and as an occasional line in a log."""

import time
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from forkgym.records import Group, RunStatus, env_reward
from forkgym_servers.cli.output_and_signals import messages

LINE_SECONDS = 5


class ProgressBar:
    """This bar counts units up to `total`, which is None for work without an end."""

    def __init__(self, unit: str, total: int | None) -> None:
        self._unit, self._total = unit, total
        self._done, self._last_line = 0, 0.0
        self._bar = Progress(
            *(TextColumn(unit), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()),
            TextColumn("{task.description}"),
            console=messages,
            disable=not messages.is_terminal,
        )
        self._task = self._bar.add_task("", total=total)

    def count_one(self, figures: str) -> None:
        """Count one more unit, and show `figures` beside the count."""
        self._done += 1
        self._bar.update(self._task, completed=self._done, description=figures)
        due = self._done == self._total or time.monotonic() - self._last_line > LINE_SECONDS
        if self._bar.disable and due:
            messages.print(f"{self._done}/{self._total or '?'} {self._unit}, {figures}")
            self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()


class RunProgress(ProgressBar):
    """This bar counts a run's groups, and shows their mean reward and their failures."""

    def __init__(self, status: RunStatus) -> None:
        super().__init__("groups", status["groups_total"])
        self._scored = self._failed = 0
        self._reward = 0.0
        settings, count = status["settings"], status["groups_total"] or "unlimited"
        what = (
            "searches" if settings["sampler"] == "mcts" else f"groups of {settings['group_size']}"
        )
        messages.print(f"Run {status['run_id']}: {count} {what}.")

    def advance(self, group: Group) -> None:
        scored = [env_reward(rollout) for rollout in group["rollouts"] if not rollout["failure"]]
        self._scored += len(scored)
        self._failed += len(group["rollouts"]) - len(scored)
        self._reward += sum(scored)
        mean = f"{self._reward / self._scored:.3f}" if self._scored else "none"
        self.count_one(f"mean reward {mean}, {self._failed} failed")
