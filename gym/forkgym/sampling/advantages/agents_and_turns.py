"""Gives each agent of a group its advantage, and each token that of its agent and its turn.

An agent with a reward of its own is compared with the group's agents of the same role. Any other
agent is credited with its parent's reward, and in the end with the rollout's. The functions here
read only records, so they serve both a run and `gym rescore`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from statistics import fmean
from typing import Any

from forkgym.records import MAIN_AGENT, is_trained, players_of
from forkgym.sampling.advantages.group_baselines import Rewards, advantages, has_variance
from forkgym.sampling.advantages.tree_and_turn import turn_returns
from forkgym.sampling.sampler_settings import GroupSettings

Record = Any
"""This is a `Rollout`, or a saved one, which may lack the fields that later versions added."""


@dataclass
class Credited:
    """Stands for one reward of one scored rollout, and for the agents that share it."""

    member: int
    """This is the rollout's index in its group."""
    reward: float
    is_subagent: bool = False
    agents: list[str] = field(default_factory=list)
    advantage: float = 0.0


Estimator = Callable[[Sequence[Credited]], Sequence[float]]


def rewards_of(rollouts: Sequence[Record]) -> Rewards:
    return [rollout["reward"] if is_trained(rollout) else None for rollout in rollouts]


def has_own_rewards(rollout: Record) -> bool:
    return any(agent["reward"] is not None for agent in rollout.get("agents") or ())


def has_turn_rewards(rollout: Record) -> bool:
    return any(turn["reward"] for turn in rollout.get("turns") or ())


def can_teach(rollouts: Sequence[Record]) -> bool:
    """Return whether some reward differs within a group whose advantages have been set."""
    scored = [*filter(is_trained, rollouts)]
    if not any(map(players_of, scored)) and has_variance(rewards_of(scored)):
        return True
    if any(agent["advantage"] for rollout in scored for agent in rollout.get("agents") or ()):
        return True
    sequences = (sequence for rollout in scored for sequence in rollout["sequences"])
    return any(map(has_turn_rewards, scored)) and any(
        any(sequence.get("advantages") or ()) for sequence in sequences
    )


def set_advantages(rollouts: Sequence[Record], settings: GroupSettings) -> None:
    """Set a group's advantages. Those of a tree or of GiGPO then replace some of them."""
    kind = settings.baseline
    for rollout, gain in zip(rollouts, advantages(rewards_of(rollouts), kind), strict=True):
        rollout["advantage"] = gain
    by_turn = settings.advantage == "turn_returns" and any(map(has_turn_rewards, rollouts))
    if not by_turn and not any(rollout.get("agents") for rollout in rollouts):
        return
    roles = credit_agents(rollouts, settings, lambda role: advantages(_rewards(role), kind))
    for role in roles:
        bonuses = _turn_bonuses(rollouts, role, settings) if by_turn else [{}] * len(role)
        for credited, bonus in zip(role, bonuses, strict=True):
            if by_turn or has_own_rewards(rollouts[credited.member]):
                _set_tokens(rollouts[credited.member], credited, bonus)


def rewards_by_role(rollouts: Sequence[Record]) -> list[list[Credited]]:
    """Return the rewards of the trained rollouts, in sets that share a baseline."""
    roles: dict[str | None, list[Credited]] = defaultdict(list)
    for member, rollout in enumerate(rollouts):
        for role, credited in _credited(member, rollout) if is_trained(rollout) else ():
            roles[role].append(credited)
    return list(roles.values())


def credit_agents(
    rollouts: Sequence[Record], settings: GroupSettings, estimate: Estimator
) -> list[list[Credited]]:
    """Set the `advantage` of every agent's record, and return the group's rewards by role."""
    roles = rewards_by_role(rollouts)
    of_agent: dict[tuple[int, str], float] = {}
    for same_role in roles:
        for credited, gain in zip(same_role, estimate(same_role), strict=True):
            if credited.is_subagent and settings.agent_baseline == "rollout":
                gain = _against_rollouts(credited, rewards_of(rollouts), settings)
            credited.advantage = gain
            of_agent |= {(credited.member, name): gain for name in credited.agents}
    for member, rollout in enumerate(rollouts):
        for agent in rollout.get("agents") or ():
            agent["advantage"] = of_agent.get((member, agent["name"]), 0.0)
    return roles


def _credited(member: int, rollout: Record) -> Iterator[tuple[str | None, Credited]]:
    """Yield each reward of a rollout with its role. The role of the rollout's own is None."""
    whole = Credited(member, rollout["reward"])
    owners: dict[str | None, Credited] = {None: whole}
    if not rollout.get("agents"):
        whole.agents.append(MAIN_AGENT)
    for agent in rollout.get("agents") or ():
        if agent["reward"] is None:
            owner = owners[agent["parent"]]
        else:
            owner = Credited(member, agent["reward"], is_subagent=bool(agent["parent"]))
            yield agent["role"], owner
        owners[agent["name"]] = owner
        owner.agents.append(agent["name"])
    if whole.agents:
        yield None, whole


def _rewards(role: Sequence[Credited]) -> list[float]:
    return [credited.reward for credited in role]


def _against_rollouts(credited: Credited, rewards: Rewards, settings: GroupSettings) -> float:
    skipped = credited.member if settings.baseline == "leave_one_out" else None
    others = [r for member, r in enumerate(rewards) if r is not None and member != skipped]
    return credited.reward - fmean(others) if others else 0.0


def _turn_bonuses(
    rollouts: Sequence[Record], role: Sequence[Credited], settings: GroupSettings
) -> list[dict[int, float]]:
    """Return what each turn adds to the advantage, by the turn's index in its rollout.

    The n-th turns of a role are compared with each other. An agent that had fewer turns has
    nothing left to earn, and counts with a return of 0.
    """
    numbers, returns = [], []
    for credited in role:
        turns = rollouts[credited.member].get("turns") or ()
        numbers.append([n for n, turn in enumerate(turns) if turn["agent"] in credited.agents])
        rewards = [turns[number]["reward"] or 0.0 for number in numbers[-1]]
        returns.append(turn_returns(rewards, settings.discount))
    gaps = [advantages(nth) for nth in zip_longest(*returns, fillvalue=0.0)]
    return [
        {number: settings.step_weight * gaps[nth][at] for nth, number in enumerate(own)}
        for at, own in enumerate(numbers)
    ]


def _set_tokens(rollout: Record, credited: Credited, bonuses: Mapping[int, float]) -> None:
    """Write the advantage of each token that the agents of `credited` sampled.

    A sub-agent's token that led to no turn gets the bonus of the turn in which the sub-agent ran.
    """
    sequences = rollout["sequences"]
    ran_in = {agent["name"]: agent["turn"] for agent in rollout.get("agents") or ()}
    for sequence in sequences:
        if (name := sequence.get("agent", MAIN_AGENT)) in credited.agents:
            value = credited.advantage + bonuses.get(ran_in.get(name, -1), 0.0)
            sequence["advantages"] = [value if mask else 0.0 for mask in sequence["loss_mask"]]
    for number, bonus in bonuses.items():
        for span in rollout["turns"][number]["spans"]:
            values = [credited.advantage + bonus] * (span["end"] - span["start"])
            sequences[span["sequence"]]["advantages"][span["start"] : span["end"]] = values
