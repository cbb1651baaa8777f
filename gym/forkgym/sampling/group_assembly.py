"""Combines a group's samples: it computes advantages and token weights, and builds one tree."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from forkgym.records import MAIN_AGENT, Rollout, Shaping, Tree, is_solved
from forkgym.sampling.advantages import tree_and_turn
from forkgym.sampling.advantages.agents_and_turns import (
    Credited,
    credit_agents,
    has_own_rewards,
    rewards_by_role,
    rewards_of,
    set_advantages,
)
from forkgym.sampling.advantages.spread_values_over_tokens import TokenParts
from forkgym.sampling.sampler import Sample
from forkgym.sampling.sampler_settings import GroupSettings, SamplerSettings
from forkgym.sampling.search.delivered_tree import average_leaves, leaf_paths, merge_trees, new_tree
from forkgym.sampling.search.preference_pairs import preference_pairs
from forkgym.sampling.shaping import shape

PREFIX_WEIGHT_POWERS = {"once": 1.0, "sqrt": 0.5, "each": 0.0}


def assemble_group(
    samples: Sequence[Sample], settings: SamplerSettings, shaping: Shaping | None
) -> tuple[list[Rollout], Tree | None]:
    """Return the group's rollouts, shaped and with advantages, and its tree if it has one."""
    rollouts = [rollout for sample in samples for rollout in sample.rollouts]
    if shaping:
        for rollout in rollouts:
            shape(rollout, shaping)
    tree = _group_tree([sample.tree for sample in samples if sample.tree], rollouts, settings)
    set_advantages(rollouts, settings.group)
    if settings.group.advantage == "gigpo":
        _set_gigpo(samples, rollouts, settings.group)
    elif tree and settings.group.searches:
        _set_from_tree(tree, rollouts, settings)
    return rollouts, tree


def _set_from_tree(tree: Tree, rollouts: list[Rollout], settings: SamplerSettings) -> None:
    """Set the weights of shared tokens, and the advantages that depend on the tree's shape."""
    nodes, rewards, group = tree["nodes"], rewards_of(rollouts), settings.group
    paths = leaf_paths(nodes)
    power = PREFIX_WEIGHT_POWERS[settings.search.prefix_weight or "once"]
    tokens = []
    for rollout, path, weights in zip(
        rollouts, paths, tree_and_turn.prefix_weights(paths, rewards, power), strict=True
    ):
        turns = [depth for depth, node in enumerate(path) if nodes[node]["kind"] == "turn"]
        tokens.append(TokenParts(rollout, [nodes[node]["tokens"] for node in path], turns))
        tokens[-1].spread("weights", weights)

    def paths_and_rewards(role: Sequence[Credited]) -> tuple[list[list[int]], list[float]]:
        return [paths[each.member] for each in role], [each.reward for each in role]

    if group.advantage == "tree_grpo":
        for rollout, gain in zip(rollouts, tree_and_turn.tree_grpo(paths, rewards), strict=True):
            rollout["advantage"] = gain
        roles = credit_agents(
            rollouts, group, lambda role: tree_and_turn.tree_grpo(*paths_and_rewards(role))
        )
        for each in itertools.chain(*roles):
            if has_own_rewards(rollouts[each.member]):
                values = [each.advantage] * len(paths[each.member])
                tokens[each.member].spread("advantages", values, each.agents)
    elif group.advantage == "tree_rl":
        for parts, path in zip(tokens, paths, strict=True):
            parts.spread("advantages", [0.0] * len(path))  # A failed rollout keeps these.
        for role in rewards_by_role(rollouts):
            by_node = tree_and_turn.tree_rl(*paths_and_rewards(role))
            for each, values in zip(role, by_node, strict=True):
                tokens[each.member].spread("advantages", values, each.agents)


def _set_gigpo(samples: Sequence[Sample], rollouts: list[Rollout], group: GroupSettings) -> None:
    """Set GiGPO's advantages. A sub-agent with its own reward keeps those of its role."""
    sharing = {
        each.member: each.agents
        for role in rewards_by_role(rollouts)
        for each in role
        if MAIN_AGENT in each.agents
    }
    seen = [[observation for observation, _ in sample.turns] for sample in samples]
    earned = [
        _main_turn_rewards(rollout, len(seen[member]), sharing.get(member, ()))
        for member, rollout in enumerate(rollouts)
    ]
    by_turn = tree_and_turn.gigpo(
        seen, rewards_of(rollouts), group.discount, group.step_weight, earned
    )
    for member, (sample, values) in enumerate(zip(samples, by_turn, strict=True)):
        parts = TokenParts(rollouts[member], [n for _, n in sample.turns], range(len(values)))
        parts.spread("advantages", values, sharing.get(member))


def _main_turn_rewards(rollout: Rollout, count: int, agents: Sequence[str]) -> list[float]:
    """Return what `agents` earned during each of the main agent's `count` turns."""
    earned, number = [0.0] * count, -1
    for turn in rollout.get("turns", ()):
        number += turn["agent"] == MAIN_AGENT
        if turn["reward"] and turn["agent"] in agents and 0 <= number < count:
            earned[number] += turn["reward"]
    return earned


def _group_tree(
    trees: list[Tree], rollouts: list[Rollout], settings: SamplerSettings
) -> Tree | None:
    """Merge the samples' trees, and add node values, correct leaves and preference pairs."""
    if not trees:
        return None
    tree = trees[0]
    if not settings.group.searches:
        calls, tokens = sum(part["calls"] for part in trees), sum(part["tokens"] for part in trees)
        nodes = merge_trees([part["nodes"] for part in trees])
        tree = new_tree(tree["sampler"], nodes, tree["stopped"], calls, tokens)
    if settings.group.sampler == "mcts":
        tree["process_reward_weight"] = settings.search.process_reward_weight or 0.0
    else:
        average_leaves(tree["nodes"], rollouts)
    for number, rollout in enumerate(rollouts):
        if not rollout["failure"]:
            solved = is_solved(rollout, settings.search.min_reward)
            (tree["correct"] if solved else tree["incorrect"]).append(number)
    tree["pairs"] = preference_pairs(tree, settings.search.value_gap)
    return tree
