"""Turns the named numbers that a verifier writes into an episode's rewards."""

from __future__ import annotations

import functools
import logging
import statistics
from collections.abc import Mapping, Sequence

from forkgym import GymError

log = logging.getLogger("forkgym")

MAIN_NAMES = ("reward", "success")
SWE_NAMES = ("fail_to_pass", "pass_to_pass")


def reward_keys(declared: Sequence[str]) -> dict[str, float]:
    return {f"reward/{name}": 0.0 for name in ("success", *declared)}


def success_of(rewards: Mapping[str, float], main: str | None) -> float:
    """Return the number named `main`, `reward` or `success`, or else the mean of all."""
    for name in (main, *MAIN_NAMES):
        if name is not None and name in rewards:
            return rewards[name]
    if main or (len(rewards) > 1 and not all(0 <= value <= 1 for value in rewards.values())):
        raise GymError(
            f"The verifier wrote the rewards {dict(rewards)!r:.300}. Say which of them measures "
            "success with --option main_reward=NAME."
        )
    return statistics.fmean(rewards.values())


def episode_rewards(
    rewards: Mapping[str, float], main: str | None, declared: Sequence[str]
) -> dict[str, float]:
    if len(rewards) > 1:
        _mention_once(frozenset(rewards.keys() - {main, *MAIN_NAMES, *SWE_NAMES, *declared}))
        if main and main not in rewards:
            _mention_missing_once(main, frozenset(rewards))
    named = {f"reward/{name}": rewards[name] for name in declared if name in rewards}
    return named | {"reward/success": success_of(rewards, main)}


@functools.lru_cache(maxsize=100)
def _mention_once(undeclared: frozenset[str]) -> None:
    if undeclared:
        log.warning(
            "A verifier wrote the rewards %.200r. To record each of them, list it in the option "
            "`rewards`.",
            sorted(undeclared),
        )


@functools.lru_cache(maxsize=100)
def _mention_missing_once(main: str, written: frozenset[str]) -> None:
    log.warning(
        "main_reward is %r, but a verifier wrote only %.200r. Check the option's spelling.",
        main,
        sorted(written),
    )
