"""Scores saved groups again with the current grader. It needs no model, and changes no token."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
from collections import Counter, deque
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from forkgym.analysis.rollout_replay import replay
from forkgym.analysis.saved_groups import Saved
from forkgym.concurrency import gather_or_cancel
from forkgym.environment import Message
from forkgym.episode import Failure, PlayedTurn, State
from forkgym.episodes.registry import EpisodeRegistry
from forkgym.episodes.served_environment import ServedEnvironment
from forkgym.errors import BadRequest, GymError, NotFound
from forkgym.records import Shaping, count_replies, players_of
from forkgym.runtimes.forking.replay import Diverged
from forkgym.runtimes.protocol import EnvironmentFailure
from forkgym.runtimes.recovery import LOSSES
from forkgym.sampling.advantages.agents_and_turns import (
    has_own_rewards,
    has_turn_rewards,
    set_advantages,
)
from forkgym.sampling.group_scoring import mark_failed, score_group, set_rewards
from forkgym.sampling.retries import with_retries
from forkgym.sampling.sampler_settings import CREDIT_SETTINGS, RESCORED_ADVANTAGES, GroupSettings
from forkgym.sampling.shaping import ShapingSettings, shape, unshaped
from forkgym.user_input_validation import validated

NOT_REPLAYED = (
    *("cut_off", "unreadable_call", "step_timeout", "rollout_timeout"),
    *("compaction", "no_summary", "summary_cut_off"),
    *("subagent_refused", "subagent_limit", "keep_conflict"),
    "bad_prefix",
)
"""These incidents come from a run's own limits and its model's tokens, which a replay lacks."""


@dataclass(kw_only=True)
class Rescorer:
    """Replays in `env` the groups saved under the name `saved_as`. Other groups pass unchanged.

    `credit` may give some of `CREDIT_SETTINGS`. For the others, a group gets what its run in `runs`
    had. Likewise, `shaping` may replace some of the shaping settings that a group records.
    """

    env: ServedEnvironment
    pool: EpisodeRegistry
    saved_as: str
    concurrency: int
    credit: dict[str, Any] = field(default_factory=dict)
    shaping: dict[str, Any] = field(default_factory=dict)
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
        settings, shaping = self._credit_settings(group), self._shaping_of(group)
        rollouts = await gather_or_cancel(
            self._rescore_rollout(group, unshaped(each)) for each in group["rollouts"]
        )
        if self.env.scores_groups:
            await self._score_together(group, rollouts)
        group = {name: value for name, value in group.items() if name != "shaping"}
        if shaping:
            group["shaping"] = shaping
            for rollout in rollouts:
                shape(rollout, shaping)
        set_advantages(rollouts := [*map(_without_advantages, rollouts)], settings)
        for before, now in zip(group["rollouts"], rollouts, strict=True):
            self._count(before, now)
        with contextlib.suppress(NotFound):  # With keep_going, its rollouts have failed.
            _, task = await self.env.task(group["task_id"], group["split"])
            group = group | self.env.labels_field(task)
        return group | {"rollouts": rollouts}

    def _shaping_of(self, group: Saved) -> Shaping | None:
        values = group.get("shaping", {}) | self.shaping
        settings = validated(ShapingSettings, values, where=f"The shaping of {_label(group)}")
        if not settings.mask_truncated and any(r.get("masked") for r in group["rollouts"]):
            raise BadRequest(
                f"A masked rollout of {_label(group)} has lost its logprobs, so it must stay "
                "masked. Leave mask_truncated out."
            )
        is_new = settings.length_penalty not in (0, group.get("shaping", {}).get("length_penalty"))
        if is_new and _lack_tokens(group["rollouts"]):
            raise BadRequest(
                f"The group of {_label(group)} has no tokens for length_penalty to count, as with "
                "a hosted model or reference solutions. Leave length_penalty out."
            )
        return settings.for_environment(
            self.env.name, self.env.reward_defaults, has_players=bool(self.env.players)
        )

    def _credit_settings(self, group: Saved) -> GroupSettings:
        """Return how to compute a group's advantages, checked against the saved values if unsure.

        A file does not name its settings, and others would silently scale the gradients.
        """
        run = self.runs.get(str(group.get("run_id")), {}).get("settings", {})
        stored = {name: run[name] for name in CREDIT_SETTINGS if name in run}
        settings = GroupSettings(**stored | self.credit)
        settings.check_agent_baseline()
        if settings.advantage not in RESCORED_ADVANTAGES:
            raise BadRequest(
                f"Only a run can compute {settings.advantage}, which {_label(group)} has. Choose "
                "another kind with --advantage."
            )
        if settings.advantage == "turn_returns" and any(
            "turns" not in r for r in group["rollouts"]
        ):
            raise BadRequest(
                f"A rollout of {_label(group)} has no `turns`, which turn_returns needs. Choose "
                "another --advantage, or sample it anew."
            )
        known = self.credit.keys() | (stored.keys() - {"advantage"})
        assumed = [name for name in _settings_in_use(group, settings) if name not in known]
        if assumed and not any(_explains(each, group) for each in self._run_may_have_had(stored)):
            values = " and ".join(f"{name} {getattr(settings, name)}" for name in assumed)
            flags = " and ".join("--" + name.replace("_", "-") for name in assumed)
            raise BadRequest(
                f"The saved advantages of {_label(group)} do not follow from {values}, so its run "
                f"had other settings. Pass {flags}, either as the run had or as you now want."
            )
        return settings

    def _run_may_have_had(self, stored: Mapping[str, Any]) -> Iterator[GroupSettings]:
        """Yield the settings to check. A value in `credit` may repeat the run's, or replace it."""
        usual = GroupSettings(**stored)
        choices = {name: [value, getattr(usual, name)] for name, value in self.credit.items()}
        if "advantage" in choices:
            choices["advantage"] += RESCORED_ADVANTAGES
        for values in itertools.product(*map(dict.fromkeys, choices.values())):
            yield usual.model_copy(update=dict(zip(choices, values, strict=True)))

    async def _score_together(self, group: Saved, rollouts: list[Saved]) -> None:
        """Let the environment score the replayed rollouts as a group."""
        with contextlib.suppress(NotFound):  # With keep_going, its rollouts have failed.
            _, task = await self.env.task(group["task_id"], group["split"])
            async with self._slots:
                failure = await score_group(self.env, task, rollouts)
            if failure:
                self._note_failure(group, GymError(failure["message"]))

    def _count(self, before: Saved, now: Saved) -> None:
        if now["failure"]:
            self.counts["failed before" if before["failure"] else "failed now"] += 1
        elif before["failure"]:
            self.counts["recovered"] += 1
        else:
            self.counts["unchanged" if _scores(before) == _scores(now) else "changed"] += 1

    async def _rescore_rollout(self, group: Saved, rollout: Saved) -> Saved:
        if rollout["failure"]:
            if _is_recoverable(rollout):
                async with self._slots:
                    with contextlib.suppress(GymError):
                        return await self._replay_and_score(group, rollout)
            return self._mark_failed(rollout, rollout["failure"])
        async with self._slots:
            try:
                return await self._replay_and_score(group, rollout)
            except GymError as error:
                self._note_failure(group, error)
                return self._mark_failed(rollout, {"kind": error.code, "message": str(error)})

    async def _replay_and_score(self, group: Saved, rollout: Saved) -> Saved:
        """Replay and score a rollout. A grader's failure is retried, but a divergence is not."""
        split, task = await self.env.task(group["task_id"], group["split"])

        async def attempt() -> tuple[State, list[Message], list[PlayedTurn]]:
            async with self.pool.borrowed(self.env, split, task, group["seed"]) as episode:
                replayed = await replay(
                    episode,
                    rollout,
                    self.env.volatile,
                    new_last_observation=self.new_last_observation,
                )
                return *replayed, episode.turns

        last, messages, played = await with_retries(
            attempt, lambda result: result[0].failure, permanent=()
        )
        if last.failure:
            raise GymError(last.failure["message"], code=last.failure["kind"])
        scores: Saved = {"info": last.info}
        if "turns" in rollout:
            scores["turns"] = _with_new_turns(rollout, played[group.get("prefix_turns", 0) :])
        if rollout["failure"]:
            scores |= {"failure": None, "stop_reason": last.stop_reason}
        # A replay does not repeat what happened in the forks that sub-agents threw away.
        lacks = (*NOT_REPLAYED, *LOSSES, "refused") if "subagent_steps" in rollout else NOT_REPLAYED
        kept = {k: n for k, n in rollout.get("incidents", {}).items() if k in lacks}
        fresh = rollout | scores | {"messages": messages, "incidents": last.incidents | kept}
        if [player["name"] for player in players_of(rollout)] != list(self.env.players):
            raise Diverged(f"The players are now {', '.join(self.env.players) or 'none'}.")
        if agents := rollout.get("agents"):
            fresh["agents"] = [agents[0] | {"messages": messages}, *agents[1:]]
        set_rewards(self.env, fresh, last.rewards, {})
        return fresh

    def _note_failure(self, group: Saved, error: GymError) -> None:
        """Raise for a rollout that cannot be scored again, unless `keep_going` is set."""
        if not self.keep_going:
            setup_differs = isinstance(error, Diverged | NotFound)
            fix = "Give the options and --data that the run had" if setup_differs else "Fix that"
            raise GymError(
                f"A rollout of {_label(group)} cannot be scored again, so nothing was written. "
                f"{error}\n{fix}, or pass --keep-going to mark such rollouts as failed."
            )
        self._last_failure = str(error)

    def _mark_failed(self, rollout: Saved, failure: Failure) -> Saved:
        mark_failed(self.env, failed := dict(rollout), failure)
        return failed


def _with_new_turns(rollout: Saved, played: Sequence[PlayedTurn]) -> list[Saved]:
    """Return the saved turns with the replay's rewards and infos. Sub-agents' turns stay."""
    subagents = {agent["name"] for agent in rollout.get("agents", ()) if agent["parent"]}
    fresh, turns = iter(played), []
    for turn in rollout["turns"]:
        if turn["agent"] in subagents and turn["reward"] is not None:
            raise BadRequest(
                f"A replay cannot renew the turn rewards of the sub-agent {turn['agent']}. Sample "
                "the group anew."
            )
        if turn["agent"] not in subagents and (new := next(fresh, None)):
            if new.player not in (None, turn["agent"]):
                raise Diverged(f"A turn of {turn['agent']} is now one of {new.player}.")
            turn = turn | {"reward": new.reward, "info": dict(new.info)}
        turns.append(turn)
    return turns


def _scores(rollout: Saved) -> object:
    earned = [turn["reward"] for turn in rollout.get("turns", ())]
    of_agents = [agent["reward"] for agent in rollout.get("agents", ())]
    return rollout["reward"], rollout["rewards"], rollout.get("masked"), earned, of_agents


def _without_advantages(rollout: Saved) -> Saved:
    """Return a copy in which advantages can be set anew."""
    copy = rollout | {"sequences": [dict(each) for each in rollout["sequences"]]}
    for sequence in copy["sequences"]:
        sequence.pop("advantages", None)
    return copy | {"agents": [*map(dict, copy["agents"])]} if "agents" in copy else copy


def _settings_in_use(group: Saved, settings: GroupSettings) -> Iterator[str]:
    """Yield those of `CREDIT_SETTINGS` on which the group's new advantages can depend."""
    yield "advantage"
    if settings.advantage == "turn_returns":
        yield from ("discount", "step_weight")
    agents = (agent for rollout in group["rollouts"] for agent in rollout.get("agents") or ())
    if any(agent["parent"] and agent["reward"] is not None for agent in agents):
        yield "agent_baseline"


def _explains(settings: GroupSettings, group: Saved) -> bool:
    """Return whether these settings turn the group's saved rewards into its saved advantages."""
    set_advantages(expected := [*map(_without_advantages, group["rollouts"])], settings)
    return all(map(_same_advantages, group["rollouts"], expected))


def _same_advantages(saved: Saved, expected: Saved) -> bool:
    def values(rollout: Saved) -> list[Any]:
        tokens = (value for each in rollout["sequences"] for value in each.get("advantages", ()))
        return [rollout.get("advantage", expected["advantage"]), *tokens]

    before, now = values(saved), values(expected)
    return len(before) == len(now) and all(map(partial(math.isclose, abs_tol=1e-6), before, now))


def _lack_tokens(rollouts: Sequence[Saved]) -> bool:
    replied = [rollout for rollout in rollouts if not rollout["failure"] and count_replies(rollout)]
    return bool(replied) and not any(rollout["sequences"] for rollout in replied)


def _is_recoverable(rollout: Saved) -> bool:
    """Return whether a replay can turn a failed rollout into a scored one.

    A rollout with tokens cannot recover, because its loss mask is gone. Nor can one that the model
    failed in, because its episode is unfinished.
    """
    return not rollout["sequences"] and rollout["failure"].get("kind") == EnvironmentFailure.code


def _label(group: Saved) -> str:
    name = f" (group {group['group_id']})" if group.get("group_id") else ""
    return f"task {group['task_id']!r}{name}"


def _check_replayable(group: Saved) -> None:
    if "seed" not in group:
        raise BadRequest(f"The group of {_label(group)} has no seed. Add its episodes' `seed`.")
    rollouts = group["rollouts"]
    if any("agent" in rollout.get("timings", {}) for rollout in rollouts):
        raise BadRequest(
            f"An outside agent played the group of {_label(group)}, so its messages are not the "
            "episode's actions, and cannot be replayed. Sample it anew."
        )
    by_token = any(each.get("advantages") for rollout in rollouts for each in rollout["sequences"])
    explained = any(has_own_rewards(rollout) or has_turn_rewards(rollout) for rollout in rollouts)
    if group.get("tree") or (by_token and not explained):
        raise BadRequest(
            f"The group of {_label(group)} has a tree or per-token advantages, which follow from "
            "the old rewards. Only independent rollouts can be scored again: sample it anew."
        )
