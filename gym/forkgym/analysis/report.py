"""Summarizes groups, with one summary for each environment and split."""

from __future__ import annotations

import contextlib
import functools
import inspect
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import orjson

from forkgym.analysis import statistics as estimates
from forkgym.analysis.opening_messages import OpeningMessages
from forkgym.analysis.role_summary import RoleSummary
from forkgym.analysis.saved_groups import Saved
from forkgym.analysis.search_summary import SearchSummary
from forkgym.endings import FailureKind
from forkgym.episodes.environment_discovery import installed
from forkgym.records import count_replies, env_reward, is_solved, sampled_tokens
from forkgym.sampling.advantages.agents_and_turns import can_teach


class _Outcome(NamedTuple):
    """Holds what a report keeps of one scored rollout. `answer` is a hash."""

    seed: int | None
    reward: float
    rewards: Mapping[str, float]
    solved: bool
    answer: int | None


class _Tally:
    """Accumulates the groups of one environment and split. A failed rollout's outcome is None."""

    def __init__(self, min_reward: float | None) -> None:
        self.tasks: dict[str, list[_Outcome | None]] = defaultdict(list)
        self.labels: dict[str, Mapping[str, str]] = {}
        self.stop_reasons: Counter[str] = Counter()
        self.failure_kinds: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        self.incidents: Counter[str] = Counter()
        self.lengths: dict[str, array[int]] = defaultdict(lambda: array("q"))
        self.timings: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self.openings = OpeningMessages()
        self.roles = RoleSummary()
        self.searches = SearchSummary(min_reward)
        self.groups = self.groups_without_variance = self.sampled_tokens = self.skipped_rows = 0

    def scored(self) -> dict[str, list[_Outcome]]:
        """Return the scored outcomes of each task that has any."""
        return {task: kept for task, each in self.tasks.items() if (kept := [*filter(None, each)])}


class Report:
    """Accumulates groups. Each task weighs the same, and failed rollouts stay out of every mean.

    `min_reward` says what counts as solved. `ks` are the values of k for pass@k and majority@k.
    """

    def __init__(self, min_reward: float | None = None, ks: Sequence[int] = ()) -> None:
        self._min_reward, self._ks = min_reward, sorted(set(ks))
        self._tallies: dict[tuple[str, str], _Tally] = defaultdict(lambda: _Tally(min_reward))

    def add(self, group: Mapping[str, Any]) -> None:
        tally = self._tallies[group["env"], group["split"]]
        outcomes, scored = tally.tasks[group["task_id"]], 0
        if isinstance(labels := group.get("labels"), dict):
            tally.labels[group["task_id"]] = labels
        if searched := tally.searches.add(group):  # The rollouts of a search share tokens.
            tally.sampled_tokens += group["tree"]["tokens"]
        for rollout in group["rollouts"]:
            tally.stop_reasons[rollout["stop_reason"]] += 1
            tally.incidents.update(rollout.get("incidents", {}))
            tally.openings.add(group["task_id"], group.get("seed"), rollout)
            if failure := rollout["failure"]:
                tally.failure_kinds[failure.get("kind", FailureKind.UNKNOWN.value)] += 1
                tally.failures[failure.get("message", "")] += 1
                outcomes.append(None)
                continue
            outcomes.append(self._outcome(rollout, group.get("seed")))
            scored += 1
            tally.roles.add(rollout)
            lengths = _lengths(rollout)
            tally.sampled_tokens += 0 if searched else lengths.get("sampled_tokens", 0)
            for name, length in lengths.items():
                tally.lengths[name].append(length)
            for name, seconds in rollout.get("timings", {}).items():
                tally.timings[name].append(seconds)
        tally.groups += 1
        tally.skipped_rows = max(tally.skipped_rows, group.get("skipped_rows", 0))
        tally.groups_without_variance += scored > 1 and not can_teach(group["rollouts"])

    def summaries(self) -> list[dict[str, Any]]:
        return [_summary(*key, tally, self._ks) for key, tally in self._tallies.items()]

    def task_rewards(self) -> dict[tuple[str, str], dict[str, float]]:
        """Return the mean reward of each scored task, by environment and split."""
        return {
            key: {task: fmean(o.reward for o in each) for task, each in tally.scored().items()}
            for key, tally in self._tallies.items()
        }

    def searched(self, env: str, split: str) -> bool:
        """Return whether a search made any of the groups of this environment and split."""
        return bool(self._tallies[env, split].searches.summary())

    def openings(self, env: str, split: str) -> OpeningMessages:
        return self._tallies[env, split].openings

    def _outcome(self, rollout: Saved, seed: int | None) -> _Outcome:
        answer = rollout.get("info", {}).get("answer")
        if not isinstance(answer, str | None):  # 7 and "7" are one answer.
            answer = orjson.dumps(answer, option=orjson.OPT_SORT_KEYS).decode()
        return _Outcome(
            seed,
            env_reward(rollout),
            _intern_rewards(tuple(rollout["rewards"].items())),
            is_solved(rollout, self._min_reward),
            hash(answer) if answer else None,  # An answer may be a whole program.
        )


@functools.lru_cache(maxsize=1024)
def _intern_rewards(rewards: tuple[tuple[str, float], ...]) -> Mapping[str, float]:
    """Return one shared dict for rewards that a long run may repeat a million times."""
    return dict(rewards)


def _lengths(rollout: Saved) -> dict[str, int]:
    lengths = {"turns": count_replies(rollout)}
    if sequences := rollout["sequences"]:
        lengths["sampled_tokens"] = sampled_tokens(rollout)
        lengths["context_tokens"] = max(len(sequence["token_ids"]) for sequence in sequences)
    if critical_path := (rollout.get("tokens") or {}).get("critical_path"):
        lengths["critical_path_tokens"] = critical_path
    return lengths


def _summary(env: str, split: str, tally: _Tally, ks: Sequence[int]) -> dict[str, Any]:
    tasks = tally.scored()
    outcomes = [outcome for each in tasks.values() for outcome in each]
    means = [fmean(outcome.reward for outcome in each) for each in tasks.values()]
    binary = all(outcome.reward in (0, 1) for outcome in outcomes)
    keys = dict.fromkeys(key for outcome in outcomes for key in outcome.rewards)
    attempts = [_by_seed(each) for each in tasks.values()]
    ks = ks or _default_ks(max((len(tries) for task in attempts for tries in task), default=0))
    if search := tally.searches.summary():  # pass@k and shares need independent tries.
        ks, binary = (), False
    voted = any(outcome.answer is not None for outcome in outcomes)
    return {
        "env": env,
        "split": split,
        "tasks": len(tally.tasks),
        "skipped_rows": tally.skipped_rows,
        "groups": tally.groups,
        "groups_without_variance": tally.groups_without_variance,
        "rollouts": tally.stop_reasons.total(),
        "failed": tally.failures.total(),
        "reward": fmean(means) if means else None,
        "reward_interval": (
            estimates.share_interval(means, len(outcomes))
            if binary
            else estimates.mean_interval(means)
        ),
        "rewards": {key: _mean_reward_key(key, tasks.values()) for key in keys},
        **tally.roles.fields(),
        "pass_at": _estimates_at(ks, attempts, _pass_at),
        "majority_at": _estimates_at(ks, attempts, _majority_at) if voted else {},
        "always_solved": sorted(t for t, each in tasks.items() if all(o.solved for o in each)),
        "never_solved": sorted(t for t, each in tasks.items() if not any(o.solved for o in each)),
        "never_scored": sorted(tally.tasks.keys() - tasks.keys()),
        "prompts": tally.openings.prompts(),
        "total_sampled_tokens": tally.sampled_tokens,
        "lengths": {name: estimates.distribution(each) for name, each in tally.lengths.items()},
        "timings": {name: estimates.distribution(each) for name, each in tally.timings.items()},
        "stop_reasons": dict(tally.stop_reasons.most_common()),
        "cut_off": tally.incidents["cut_off"],
        "incidents": {name: n for name, n in tally.incidents.most_common() if name != "cut_off"},
        "failure_kinds": dict(tally.failure_kinds.most_common()),
        "failures": dict(tally.failures.most_common(5)),
        "search": search,
        "metrics": {} if search else _environment_metrics(env, split, tally),
    }


def _mean_reward_key(key: str, tasks: Iterable[list[_Outcome]]) -> float:
    values = ([o.rewards[key] for o in each if key in o.rewards] for each in tasks)
    return fmean(fmean(each) for each in values if each)


def _by_seed(outcomes: list[_Outcome]) -> list[list[_Outcome]]:
    """Group a task's outcomes by their seed, since another seed may pose another problem."""
    tries = defaultdict(list)
    for outcome in outcomes:
        tries[outcome.seed].append(outcome)
    return list(tries.values())


def _default_ks(most: int) -> list[int]:
    """Return the powers of two up to `most`, and `most` itself."""
    return sorted({2**power for power in range(most.bit_length())} | {most}) if most else []


def _pass_at(k: int, tries: list[_Outcome]) -> float:
    return estimates.pass_at(k, [o.solved for o in tries])


def _majority_at(k: int, tries: list[_Outcome]) -> float:
    return estimates.majority_at(k, [o.solved for o in tries], [o.answer for o in tries])


def _estimates_at(
    ks: Sequence[int],
    attempts: list[list[list[_Outcome]]],
    estimate: Callable[[int, list[_Outcome]], float],
) -> dict[str, dict[str, Any]]:
    """Return, for each k, the mean estimate and the number of tasks that have k scored rollouts."""
    results = {}
    for k in ks:
        values = ([estimate(k, tries) for tries in task if len(tries) >= k] for task in attempts)
        means = [fmean(each) for each in values if each]
        results[str(k)] = {"value": fmean(means) if means else None, "tasks": len(means)}
    return results


def _environment_metrics(env: str, split: str, tally: _Tally) -> dict[str, Any]:
    """Return the metrics that an installed environment computes with its own `summarize`."""
    if entry_point := installed().get(env):
        rewards = {t: [o.rewards if o else None for o in each] for t, each in tally.tasks.items()}
        # A user's file may have the name of an installed environment, and other reward keys.
        with contextlib.suppress(ImportError, KeyError):
            summarize = entry_point.load().summarize
            if "labels" in inspect.signature(summarize).parameters:
                return dict(summarize(split, rewards, labels=tally.labels))
            return dict(summarize(split, rewards))
    return {}
