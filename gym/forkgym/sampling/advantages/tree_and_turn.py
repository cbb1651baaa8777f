"""Computes advantages from the tree that a rollout grew in, or from its individual turns.

A path lists the nodes from the root to a rollout's leaf. The reward of a failed rollout is None.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from statistics import fmean

from forkgym.sampling.advantages.group_baselines import Rewards, centered, standardized

Paths = Sequence[Sequence[int]]


def tree_grpo(paths: Paths, rewards: Rewards) -> list[float]:
    """Return each leaf's z-score within its own tree plus its z-score among all leaves.

    Each child of the root starts one tree.

    >>> [round(a, 2) for a in tree_grpo([[0, 1, 2], [0, 1, 3], [0, 4]], [1.0, 0.0, 0.0])]
    [1.86, -1.28, -0.58]
    """
    within = _by_key([tuple(path[:2]) for path in paths], rewards, standardized)
    return [own + among for own, among in zip(within, standardized(rewards), strict=True)]


def tree_rl(paths: Paths, rewards: Rewards) -> list[list[float]]:
    """Return (V - V_root) + (V - V_parent) for each node of each path.

    V is the mean reward of the leaves below a node. The nodes between two forks form one segment,
    whose parent is the fork above it.

    >>> tree_rl([[0, 1, 2], [0, 1, 3], [0, 4, 5], [0, 6]], [1.0, 0.0, 0.0, 0.0])
    [[0.0, 0.5, 1.25], [0.0, 0.5, -0.75], [0.0, -0.5, -0.5], [0.0, -0.5]]
    """
    below = defaultdict(list)
    for path, gain, reward in zip(paths, centered(rewards), rewards, strict=True):
        for node in () if reward is None else path:
            below[node].append(gain)  # The rewards are centered, so V_root is 0.
    values = {node: fmean(gains) for node, gains in below.items()}
    result = []
    for path, reward in zip(paths, rewards, strict=True):
        gains, parent = [0.0], path[0]
        for above, node in pairwise(path):
            if reward is not None and len(below[node]) < len(below[above]):
                parent = above
            gains.append(0.0 if reward is None else 2 * values[node] - values[parent])
        result.append(gains)
    return result


def turn_returns(rewards: Sequence[float], discount: float) -> list[float]:
    """Return, for each turn, the discounted sum of its reward and the later ones.

    >>> turn_returns([1.0, 0.0, 4.0], discount=0.5)
    [2.0, 2.0, 4.0]
    """
    returns = [0.0]
    for reward in reversed(rewards):
        returns.append(reward + discount * returns[-1])
    return returns[:0:-1]


def gigpo(
    observations: Sequence[Sequence[Hashable]],
    rewards: Rewards,
    discount: float,
    weight: float,
    turn_rewards: Sequence[Sequence[float]] = (),
) -> list[list[float]]:
    """Return, for each turn, its rollout's centered reward plus `weight` times its step advantage.

    The step advantage is the turn's discounted return, minus the mean return of all turns that saw
    the same observation. The return counts the rollout's reward at the last turn, and any
    `turn_rewards`.

    >>> gigpo([["a", "b"], ["a", "c"]], [1.0, 0.0], discount=0.5, weight=1.0)
    [[0.75, 0.5], [-0.75, -0.5]]
    """
    earned = turn_rewards or [[0.0] * len(seen) for seen in observations]
    returns = [
        None if reward is None else ahead + reward * discount ** (len(own) - 1 - turn)
        for own, reward in zip(earned, rewards, strict=True)
        for turn, ahead in enumerate(turn_returns(own, discount))
    ]
    steps = iter(_by_key([key for seen in observations for key in seen], returns, centered))
    return [
        [whole + weight * next(steps) for _ in seen]
        for seen, whole in zip(observations, centered(rewards), strict=True)
    ]


def prefix_weights(paths: Paths, rewards: Rewards, power: float) -> list[list[float]]:
    """Return 1 / N ** power for each node of each path, where N scored rollouts share the node.

    >>> prefix_weights([[0, 1, 2], [0, 1, 3], [0, 1, 4]], [1.0, 0.0, None], power=1)
    [[0.5, 0.5, 1.0], [0.5, 0.5, 1.0], [0.0, 0.0, 0.0]]
    """
    scored = list(zip(paths, (reward is not None for reward in rewards), strict=True))
    shared = Counter(node for path, counts in scored if counts for node in path)
    return [[1 / shared[n] ** power if counts else 0.0 for n in path] for path, counts in scored]


def _by_key(
    keys: Sequence[Hashable], values: Rewards, measure: Callable[[Rewards], list[float]]
) -> list[float]:
    """Apply `measure` to each set of values that share a key, and keep the original order."""
    members = defaultdict(list)
    for key, value in zip(keys, values, strict=True):
        members[key].append(value)
    measured = {key: iter(measure(group)) for key, group in members.items()}
    return [next(measured[key]) for key in keys]
