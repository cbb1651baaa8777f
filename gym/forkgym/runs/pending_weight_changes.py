"""Counts a trainer's changes to the weights that are waiting or under way.

`weight_update_holds.py` keeps these counts. Runs and evaluations read them, so that none takes a
version that is about to be replaced.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from typing import Literal

from forkgym.runs.model_protocol import Policy
from forkgym.runs.run_state import RunState

Change = Literal["update", "stop", "other"]
"""This is POST /v1/weights, a request that stops the engines, or any other of a trainer's."""

POLL_SECONDS = 0.02


class WeightChanges:
    """Tells whether the model's weights are about to change."""

    def __init__(self, policy: Policy | None) -> None:
        self._policy = policy
        self.in_progress: Counter[Change] = Counter()
        self.waiting = 0
        """This many changes are waiting for held runs."""
        self.waited = 0.0
        """Changes have waited this many seconds in all for held runs."""

    @property
    def is_changing(self) -> bool:
        """Return whether a change has stopped waiting, and has not finished yet."""
        return bool(self.in_progress["update"] or self.in_progress["stop"])

    @property
    def weights_are_steady(self) -> bool:
        """Return whether the weights stay for now. Sleeping engines may wake with other weights."""
        return not (self.is_changing or (self._policy and self._policy.trainer_wanted()))

    async def wait_for_steady_weights(self) -> None:
        """Wait until no change is waiting or under way, so that a run can take the version."""
        while self.waiting or not self.weights_are_steady:
            await asyncio.sleep(POLL_SECONDS)


def waiting_message(run: RunState) -> str:
    """Say that a change is waiting for this run."""
    training = run.metadata.evaluation_of
    return (
        f"A change of the weights waits for run {run.id}, which "
        + (f"evaluates run {training} at" if training else "is held to")
        + f" version {run.progress.version} and has {run.progress.released} of its "
        f"{run.metadata.groups_total} groups."
    )
