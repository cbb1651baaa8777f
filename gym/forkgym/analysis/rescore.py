"""Scores saved groups again with the current grader. It needs no model, and changes no token."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections import Counter, deque
from collections.abc import AsyncGenerator, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from forkgym.analysis.rollout_replay import replay
from forkgym.analysis.saved_groups import Saved
from forkgym.concurrency import gather_or_cancel
from forkgym.endings import StopReason
from forkgym.environment import Message
from forkgym.episode import Failure, State
from forkgym.episodes.registry import EpisodeRegistry
from forkgym.episodes.served_environment import ServedEnvironment
from forkgym.errors import BadRequest, GymError, NotFound
from forkgym.runtimes.forking.replay import Diverged
from forkgym.runtimes.protocol import EnvironmentFailure
from forkgym.runtimes.recovery import LOSSES
from forkgym.sampling.advantages.group_baselines import Kind, advantages
from forkgym.sampling.retries import with_retries

NOT_REPLAYED = (
    *("cut_off", "unreadable_call", "step_timeout", "rollout_timeout"),
    *("compaction", "no_summary", "summary_cut_off"),
    *("subagent_refused", "subagent_limit", "keep_conflict"),
)
"""These incidents come from a run's own limits and its model's tokens, which a replay lacks."""


@dataclass(kw_only=True)
class Rescorer:
    """Replays in `env` the groups saved under the name `saved_as`. Other groups pass unchanged.

    Without `advantage`, a group gets the kind of advantage that its run in `runs` had.
    """

    env: ServedEnvironment
    pool: EpisodeRegistry
    saved_as: str
    concurrency: int
    advantage: Kind | None = None
    runs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    keep_going: bool = False
    new_last_observation: bool = False
    counts: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._slots = asyncio.Semaphore(self.concurrency)
        self._last_failure = ""

    async def rescored(self, groups: Iterable[Saved]) -> AsyncGenerator[Saved, None]:
        """Yield the groups in their order, holding only about twice `concurrency` rollouts."""
        pending: deque[tuple[asyncio.Task[Saved], int]] = deque()
        held, names = 0, set()
        try:
            for group in groups:
                names.add(group["env"])
                size = len(group["rollouts"]) or 1
                pending.append((asyncio.create_task(self._rescore_group(group)), size))
                held += size
                while held >= 2 * self.concurrency:
                    yield await pending[0][0]
                    held -= pending.popleft()[1]
            while pending:
                yield await pending[0][0]
                pending.popleft()
        finally:
            for task, _ in pending:
                task.cancel()
            await asyncio.gather(*(task for task, _ in pending), return_exceptions=True)
        if self.saved_as not in names:
            raise BadRequest(
                f"These groups are of {', '.join(sorted(names))}, not of {self.saved_as}. If the "
                "environment was renamed, give its old name with --saved-as."
            )
        scored = sum(self.counts[how] for how in ("changed", "unchanged", "recovered"))
        if self.counts["failed now"] and not scored:
            raise GymError(f"Every replay failed. The last cause: {self._last_failure}")

    async def _rescore_group(self, group: Saved) -> Saved:
        if group["env"] != self.saved_as:
            self.counts["of other environments"] += len(group["rollouts"])
            return group
        _check_replayable(group)
        kind = self.advantage or self._advantage_kind(group)
        rollouts = await gather_or_cancel(
            self._rescore_rollout(group, each) for each in group["rollouts"]
        )
        for rollout, advantage in zip(rollouts, advantages(_rewards(rollouts), kind), strict=True):
            rollout["advantage"] = advantage
        with contextlib.suppress(NotFound):  # With keep_going, its rollouts have failed.
            _, task = await self.env.task(group["task_id"], group["split"])
            group = group | self.env.labels_field(task)
        return group | {"rollouts": rollouts}

    def _advantage_kind(self, group: Saved) -> Kind:
        """Return the kind of advantage that a group has, and check it against the saved values.

        A file does not name its kind, and another kind would silently scale the gradients.
        """
        settings = self.runs.get(str(group.get("run_id")), {}).get("settings", {})
        kind: Kind = settings.get("advantage", "centered")
        rollouts = group["rollouts"]
        for rollout, expected in zip(rollouts, advantages(_rewards(rollouts), kind), strict=True):
            if not math.isclose(rollout.get("advantage", expected), expected, abs_tol=1e-6):
                raise BadRequest(
                    f"The advantages of {_label(group)} are not of the kind {kind}. Say which "
                    "kind to compute with --advantage."
                )
        return kind

    async def _rescore_rollout(self, group: Saved, rollout: Saved) -> Saved:
        if rollout["failure"]:
            if _is_recoverable(rollout):
                async with self._slots:
                    with contextlib.suppress(GymError):
                        fresh = await self._replay_and_score(group, rollout)
                        self.counts["recovered"] += 1
                        return fresh
            self.counts["failed before"] += 1
            return self._mark_failed(rollout, rollout["failure"])
        async with self._slots:
            try:
                fresh = await self._replay_and_score(group, rollout)
            except GymError as error:
                return self._give_up(group, rollout, error)
        same = all(fresh[key] == rollout[key] for key in ("reward", "rewards"))
        self.counts["unchanged" if same else "changed"] += 1
        return fresh

    async def _replay_and_score(self, group: Saved, rollout: Saved) -> Saved:
        """Replay and score a rollout. A grader's failure is retried, but a divergence is not."""
        split, task = await self.env.task(group["task_id"], group["split"])

        async def attempt() -> tuple[State, list[Message]]:
            async with self.pool.borrowed(self.env, split, task, group["seed"]) as episode:
                return await replay(
                    episode,
                    rollout,
                    self.env.volatile,
                    new_last_observation=self.new_last_observation,
                )

        last, messages = await with_retries(attempt, lambda result: result[0].failure, permanent=())
        if last.failure:
            raise GymError(last.failure["message"], code=last.failure["kind"])
        scores: Saved = {"reward": last.reward, "rewards": last.rewards, "info": last.info}
        if rollout["failure"]:
            scores |= {"failure": None, "stop_reason": last.stop_reason}
        # A replay does not repeat what happened in the forks that sub-agents threw away.
        lacks = (*NOT_REPLAYED, *LOSSES, "refused") if "subagent_steps" in rollout else NOT_REPLAYED
        kept = {k: n for k, n in rollout.get("incidents", {}).items() if k in lacks}
        return rollout | scores | {"messages": messages, "incidents": last.incidents | kept}

    def _give_up(self, group: Saved, rollout: Saved, error: GymError) -> Saved:
        """Raise for a rollout that cannot be replayed, or with `keep_going` mark it as failed."""
        if not self.keep_going:
            setup_differs = isinstance(error, Diverged | NotFound)
            fix = "Give the options and --data that the run had" if setup_differs else "Fix that"
            raise GymError(
                f"A rollout of {_label(group)} cannot be scored again, so nothing was written. "
                f"{error}\n{fix}, or pass --keep-going to mark such rollouts as failed."
            )
        self.counts["failed now"] += 1
        self._last_failure = str(error)
        return self._mark_failed(rollout, {"kind": error.code, "message": str(error)})

    def _mark_failed(self, rollout: Saved, failure: Failure) -> Saved:
        """Mark a rollout as failed, as a run would: default rewards, and nothing to train on."""
        defaults = self.env.reward_defaults
        sequences = [
            each | {"loss_mask": [0] * length, "logprobs": [0.0] * length}
            for each in rollout["sequences"]
            for length in [len(each["token_ids"])]
        ]
        scores = {"reward": self.env.total(defaults), "rewards": dict(defaults), "info": {}}
        ending = {"stop_reason": StopReason.FAILED.value, "failure": failure}
        return rollout | scores | ending | {"sequences": sequences}


def _is_recoverable(rollout: Saved) -> bool:
    """Return whether a replay can turn a failed rollout into a scored one.

    A rollout with tokens cannot recover, because its loss mask is gone. Nor can one that the model
    failed in, because its episode is unfinished.
    """
    return not rollout["sequences"] and rollout["failure"].get("kind") == EnvironmentFailure.code


def _rewards(rollouts: list[Saved]) -> list[float | None]:
    return [None if rollout["failure"] else rollout["reward"] for rollout in rollouts]


def _label(group: Saved) -> str:
    name = f" (group {group['group_id']})" if group.get("group_id") else ""
    return f"task {group['task_id']!r}{name}"


def _check_replayable(group: Saved) -> None:
    if "seed" not in group:
        raise BadRequest(f"The group of {_label(group)} has no seed. Add its episodes' `seed`.")
    sequences = (each for rollout in group["rollouts"] for each in rollout["sequences"])
    if group.get("tree") or any(each.get("advantages") for each in sequences):
        raise BadRequest(
            f"The group of {_label(group)} has a tree or per-token advantages, which follow from "
            "the old rewards. Only independent rollouts can be scored again: sample it anew."
        )
