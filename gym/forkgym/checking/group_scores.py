"""Checks an environment's `score_group` on small groups of played episodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from forkgym.agents.protocol import AgentSetup
from forkgym.agents.reference import ReferenceAgent
from forkgym.agents.rollout import run_rollout
from forkgym.agents.rollout_settings import RolloutSettings
from forkgym.agents.self_play import seated
from forkgym.checking.environment_under_test import EnvironmentUnderTest
from forkgym.checking.error_advice import Failure
from forkgym.checking.sample_actions import SHRUG
from forkgym.environment import Action, Task
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.runtimes.protocol import EnvironmentFailure
from forkgym.sampling.group_scoring import group_rewards

ANY_GROUP = (
    "Correct the error above. score_group() gets one or more rollouts, which may be equal or have "
    "no reply, and returns a dict of declared rewards for each."
)


async def scores_any_group(subject: EnvironmentUnderTest) -> None:
    task = subject.tasks[0]
    best = subject.solution(task) or [SHRUG]
    await group_successes(subject, task, "a mixed group", [[SHRUG], best, []])
    await group_successes(subject, task, "equal rollouts", [[SHRUG], [SHRUG]])
    await group_successes(subject, task, "a group of one", [best])


async def group_successes(
    subject: EnvironmentUnderTest,
    task: Task,
    name: str,
    plays: Sequence[Sequence[Action]],
    seed: int = 0,
) -> list[float] | None:
    """Return the score of each play in the group `name`, or None if an episode failed.

    Raise `Broken` if `score_group` fails.
    """
    rollouts = [await _rollout(subject, task, actions, seed) for actions in plays]
    if any(rollout["failure"] for rollout in rollouts):
        return None  # Another check explains why.
    try:
        scores = await subject.in_time("score_group", group_rewards(subject.env, task, rollouts))
    except EnvironmentFailure as error:
        failure = Failure.of("score_group", error, subject.private_keys(task))
        raise subject.broken(f"score_group() failed for {name}", failure, ANY_GROUP) from None
    return [subject.success(score.rewards) for score in scores]


async def _rollout(
    subject: EnvironmentUnderTest, task: Task, actions: Sequence[Action], seed: int
) -> Any:
    episode = LiveEpisode(subject.env, lambda _: None)
    settings = RolloutSettings(max_turns=len(actions) + 1)
    await episode.reset(subject.split, task, seed)
    setup = AgentSetup(episode.state, episode.tools, settings, None, solution=actions)
    return await run_rollout(seated(ReferenceAgent, setup), episode, settings)
