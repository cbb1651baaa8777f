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
from forkgym.analysis.diagnosis import advice
from forkgym.analysis.diagnosis.examples import CommonMessages, example_of
from forkgym.analysis.diagnosis.rollout_time import RolloutTime
from forkgym.analysis.diagnosis.zero_rewards import ZeroRewards
from forkgym.analysis.opening_messages import OpeningMessages
from forkgym.analysis.role_summary import RoleSummary
from forkgym.analysis.saved_groups import Saved
from forkgym.analysis.search_summary import SearchSummary
from forkgym.analysis.task_means import TaskMeans
from forkgym.analysis.version_summary import VersionSummary, version_span
from forkgym.endings import FailureKind
from forkgym.episodes.environment_discovery import installed
from forkgym.records import env_reward, is_solved, sampled_tokens, sampled_turns
from forkgym.sampling.advantages.agents_and_turns import can_teach

ONE_VERSION = "To evaluate one version, set hold_weights, or give a training run eval_every."


class _Outcome(NamedTuple):
    """Holds what a report keeps of one scored rollout. `answer` is a hash."""

    seed: int | None
    reward: float
    rewards: Mapping[str, float]
    solved: bool
    answer: int | None


class _Tally:
    """Accumulates the groups of one environment and split. A failed rollout's outcome is None."""

    def __init__(self, min_reward: float | None, reward_range: estimates.Range | None) -> None:
        self.tasks: dict[str, list[_Outcome | None]] = defaultdict(list)
        self.labels: dict[str, Mapping[str, str]] = {}
        self.stop_reasons: Counter[str] = Counter()
        self.failure_kinds: Counter[str] = Counter()
        self.failures = CommonMessages()
        self.incidents: Counter[str] = Counter()
        self.lengths: dict[str, array[int]] = defaultdict(lambda: array("q"))
        self.timings: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self.openings = OpeningMessages()
        self.roles = RoleSummary()
        self.searches = SearchSummary(min_reward)
        self.means = TaskMeans(reward_range)
        self.versions = VersionSummary(min_reward, reward_range)
        self.zeros, self.time = ZeroRewards(min_reward), RolloutTime()
        self.prefix_turns: array[int] = array("q")
        self.masked = 0
        self.groups = self.groups_without_variance = self.sampled_tokens = self.skipped_rows = 0

    def scored(self) -> dict[str, list[_Outcome]]:
        """Return the scored outcomes of each task that has any."""
        return {task: kept for task, each in self.tasks.items() if (kept := [*filter(None, each)])}


class Report:
    """Accumulates groups. Each task weighs the same, and failed rollouts stay out of every mean.

    `min_reward` says what counts as solved. `ks` are the values of k for pass@k and majority@k.
    With `diagnose`, a summary also says why rewards are zero and where the time went, which takes
    reading the conversations. Groups that began in the middle of an episode are summarized apart.
    `reward_range` bounds the intervals. Without it, they take their bounds from the rewards.
    """

    def __init__(
        self,
        min_reward: float | None = None,
        ks: Sequence[int] = (),
        *,
        diagnose: bool = False,
        reward_range: estimates.Range | None = None,
    ) -> None:
        self._min_reward, self._ks, self._diagnose = min_reward, sorted(set(ks)), diagnose
        new_tally = functools.partial(_Tally, min_reward, reward_range)
        self._from_middle: dict[tuple[str, str], _Tally] = defaultdict(new_tally)
        self._tallies: dict[tuple[str, str], _Tally] = defaultdict(new_tally)

    def add(self, group: Mapping[str, Any]) -> None:
        tally = self._tallies[key := (group["env"], group["split"])]
        tally.skipped_rows = max(tally.skipped_rows, group.get("skipped_rows", 0))
        if self._diagnose:  # Every group takes time, wherever it began.
            tally.time.add(group)
        if given := group.get("prefix_turns", 0):
            (tally := self._from_middle[key]).prefix_turns.append(given)
        if self._diagnose:
            tally.zeros.add(group)
        tally.versions.add(group)
        outcomes, rewards = tally.tasks[group["task_id"]], []
        if isinstance(labels := group.get("labels"), dict):
            tally.labels[group["task_id"]] = labels
        if searched := tally.searches.add(group):  # The rollouts of a search share tokens.
            tally.sampled_tokens += group["tree"]["tokens"]
        for member, rollout in enumerate(group["rollouts"]):
            tally.stop_reasons[rollout["stop_reason"]] += 1
            tally.incidents.update(rollout.get("incidents", {}))
            tally.openings.add(group["task_id"], group.get("seed"), rollout)
            if failure := rollout["failure"]:
                tally.failure_kinds[kind := failure.get("kind", FailureKind.UNKNOWN.value)] += 1
                tally.failures.add(failure.get("message", ""), example_of(group, member), kind=kind)
                outcomes.append(None)
                continue
            outcomes.append(self._outcome(rollout, group.get("seed")))
            rewards.append(env_reward(rollout))
            tally.roles.add(rollout)
            tally.masked += rollout.get("masked", False)
            lengths = _lengths(rollout, given)
            tally.sampled_tokens += 0 if searched else lengths.get("sampled_tokens", 0)
            for name, length in lengths.items():
                tally.lengths[name].append(length)
            for name, seconds in rollout.get("timings", {}).items():
                tally.timings[name].append(seconds)
        tally.groups += 1
        tally.means.add(group["task_id"], rewards, searched=searched)
        tally.groups_without_variance += len(rewards) > 1 and not can_teach(group["rollouts"])

    def summaries(self) -> list[dict[str, Any]]:
        return [self._whole_summary(key, tally) for key, tally in self._tallies.items()]

    def notes(self) -> list[str]:
        """Return a warning for each summary whose scores are not those of one policy's tries."""
        notes = []
        for key, tally in self._tallies.items():
            name = " ".join(key)
            if tally.versions.is_mixed:
                notes.append(
                    f"The rollouts of {name} mix {version_span(tally.versions.seen)}, so their "
                    "overall figures describe no single model. See the figures by version. "
                    + ONE_VERSION
                )
            if middle := self._from_middle.get(key):
                notes.append(_from_middle_note(name, middle.groups, tally.groups))
        parts = {" ".join(key): tally.versions.seen for key, tally in self._tallies.items()}
        unmixed = {name: min(seen) for name, seen in parts.items() if len(seen) == 1}
        if len(versions := set(unmixed.values())) > 1:
            each = ", ".join(f"{name} at version {version}" for name, version in unmixed.items())
            notes.append(
                f"These summaries come from {version_span(versions)}, so they do not describe the "
                f"same model: {each}. {ONE_VERSION}"
            )
        return notes

    def task_means(self) -> dict[tuple[str, str], TaskMeans]:
        """Return the rewards of the tasks from their true start, by environment and split."""
        return {key: tally.means for key, tally in self._tallies.items()}

    def versions(self, env: str, split: str) -> VersionSummary:
        return self._tallies[env, split].versions

    def searched(self, env: str, split: str) -> bool:
        """Return whether a search made any of the groups of this environment and split."""
        return bool(self._tallies[env, split].searches.summary(env))

    def openings(self, env: str, split: str) -> OpeningMessages:
        return self._tallies[env, split].openings

    def _whole_summary(self, key: tuple[str, str], tally: _Tally) -> dict[str, Any]:
        summary = _summary(*key, tally, self._ks) | {"from_middle": None}
        if self._diagnose:
            summary |= _diagnosis(tally) | {"time": tally.time.summary()}
        if middle := self._from_middle.get(key):
            summary["from_middle"] = {
                **_summary(*key, middle, ()),
                **(_diagnosis(middle) if self._diagnose else {}),
                "prefix_turns": estimates.distribution(middle.prefix_turns),
            }
        return summary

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


def _lengths(rollout: Saved, given_turns: int) -> dict[str, int]:
    lengths = {"turns": sampled_turns(rollout, given_turns)}
    if sequences := rollout["sequences"]:
        lengths["sampled_tokens"] = sampled_tokens(rollout)
        lengths["context_tokens"] = max(len(sequence["token_ids"]) for sequence in sequences)
    if critical_path := (rollout.get("tokens") or {}).get("critical_path"):
        lengths["critical_path_tokens"] = critical_path
    return lengths


def _summary(env: str, split: str, tally: _Tally, ks: Sequence[int]) -> dict[str, Any]:
    tasks = tally.scored()
    outcomes = [outcome for each in tasks.values() for outcome in each]
    keys = dict.fromkeys(key for outcome in outcomes for key in outcome.rewards)
    attempts = [_by_seed(each) for each in tasks.values()]
    ks = ks or _default_ks(max((len(tries) for task in attempts for tries in task), default=0))
    search = tally.searches.summary(env)
    if is_helped := bool(search or tally.prefix_turns):  # A score needs whole, independent tries.
        ks = ()
    voted = any(outcome.answer is not None for outcome in outcomes)
    return {
        "env": env,
        "split": split,
        "tasks": len(tally.tasks),
        "skipped_rows": tally.skipped_rows,
        "groups": tally.groups,
        "groups_without_variance": tally.groups_without_variance,
        "rollouts": tally.stop_reasons.total(),
        "failed": tally.failure_kinds.total(),
        "masked": tally.masked,
        "reward": tally.means.mean(),
        "reward_interval": tally.means.interval(),
        "mixes_versions": tally.versions.is_mixed,
        "versions": tally.versions.rows(),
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
        "failures": {row["message"]: row["rollouts"] for row in tally.failures.commonest()},
        "search": search,
        "metrics": {} if is_helped or not tally.groups else _environment_metrics(env, split, tally),
    }


def _diagnosis(tally: _Tally) -> dict[str, Any]:
    failures = [row | advice.for_failure(row["kind"]) for row in tally.failures.commonest()]
    return {"zero_rewards": tally.zeros.summary(), "failure_causes": failures}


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


def _from_middle_note(name: str, groups: int, others: int) -> str:
    if not others:
        return (
            f"In {name}, every group began in the middle of an episode, so these scores do not say "
            "how well the model does on whole tasks. To measure that, sample without start_from."
        )
    return (
        f"In {name}, {groups} group{'s' * (groups != 1)} began in the middle of an episode. Such "
        "groups are summarized apart, and left out of any comparison. The others are no fair "
        "sample, because a task moves to its true start only as it gets solved."
    )
