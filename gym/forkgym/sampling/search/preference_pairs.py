"""Finds preference pairs in a tree: a better and a worse reply to the same conversation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import Any

from forkgym.records import Pair, Tree, TreeNode
from forkgym.sampling.search.delivered_tree import blended_value, reply_key


def preference_pairs(tree: Tree, gap: float) -> list[Pair]:
    """Pair the best and the worst child of each node, if their values differ by at least `gap`.

    A step is only a part of a reply, and would teach a model to stop there. So it is followed to
    the end of its turn: along the best values if it is chosen, and the worst if it is rejected.
    """
    nodes, weight = tree["nodes"], tree["process_reward_weight"]
    if any(node.get("player") for node in nodes):
        return []  # A path mixes the players' conversations, and a value is no one player's.
    values: dict[int, float] = {}
    children: dict[int | None, list[int]] = defaultdict(list)
    for number in reversed(range(len(nodes))):
        node = nodes[number]
        value = blended_value(node["value"], node["process_reward"], weight)
        failed = node["rollout"] is not None and node["value"] is None
        leads_to_reply = node["kind"] == "turn" or (node["kind"] == "step" and number in children)
        if value is not None and not failed and leads_to_reply:
            values[number] = value
            children[node["parent"]].insert(0, number)
    for siblings in children.values():
        values |= _pooled_values(nodes, siblings, values)

    def follow_to_turn_end(siblings: list[int], pick: Callable[..., Any]) -> tuple[int, int]:
        first = last = pick(siblings, key=values.__getitem__)
        while nodes[last]["kind"] != "turn":
            last = pick(children[last], key=values.__getitem__)
        return first, last

    pairs: list[Pair] = []
    for siblings in reversed([group for group in children.values() if len(group) > 1]):
        good, chosen = follow_to_turn_end(siblings, max)
        bad, rejected = follow_to_turn_end(siblings, min)
        margin = min(values[good] - values[bad], values[chosen] - values[rejected])
        differ = reply_key(nodes[chosen]["messages"][0]) != reply_key(
            nodes[rejected]["messages"][0]
        )
        if margin >= gap and margin > 0 and differ:
            pairs.append({"chosen": chosen, "rejected": rejected, "gap": margin})
    return pairs


def _pooled_values(
    nodes: list[TreeNode], siblings: list[int], values: dict[int, float]
) -> dict[int, float]:
    """Return a shared mean value for each set of siblings that gave the same reply.

    Only `mcts` merges equal replies while it samples. If they kept separate values, the luckiest
    reply would be chosen instead of the best.
    """
    equal = defaultdict(list)
    for number in siblings:
        if nodes[number]["kind"] == "turn":
            equal[reply_key(nodes[number]["messages"][0])].append(number)
    pooled: dict[int, float] = {}
    for same in (group for group in equal.values() if len(group) > 1):
        visits = [nodes[number].get("visits") or 1 for number in same]
        pooled |= dict.fromkeys(same, fmean([values[number] for number in same], visits))
    return pooled
