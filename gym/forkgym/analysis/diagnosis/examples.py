"""Counts the rollouts that share a trait, and keeps the first of them as an example."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from forkgym.analysis.diagnosis.error_messages import without_numbers

MAX_KINDS = 10_000
SHOWN = 5


def example_of(group: Mapping[str, Any], member: int) -> dict[str, Any]:
    """Say where a rollout is. `member` is its index in the group's `rollouts`."""
    return {"group_id": group.get("group_id"), "task_id": group["task_id"], "member": member}


class CommonMessages:
    """Counts messages, taking those that differ only in their numbers for one."""

    def __init__(self) -> None:
        self._rows: dict[str, dict[str, Any]] = {}

    def add(self, message: str, example: Mapping[str, Any], **fields: Any) -> None:
        if (key := without_numbers(message)) not in self._rows:
            if len(self._rows) >= MAX_KINDS:  # A model can cause new messages without end.
                self._rows = dict(self._by_count()[: MAX_KINDS // 2])
            self._rows[key] = {"message": message, "rollouts": 0, "example": example, **fields}
        self._rows[key]["rollouts"] += 1

    def commonest(self) -> list[dict[str, Any]]:
        """Return the commonest messages, each as it was first worded."""
        return [dict(row) for _, row in self._by_count()[:SHOWN]]

    def count(self, message: str) -> int:
        return int(self._rows.get(without_numbers(message), {}).get("rollouts", 0))

    def _by_count(self) -> list[tuple[str, dict[str, Any]]]:
        return sorted(self._rows.items(), key=lambda pair: -pair[1]["rollouts"])
