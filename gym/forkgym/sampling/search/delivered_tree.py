"""Builds and reads the tree that a group delivers: a list of nodes, each after its parent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import orjson

from forkgym.environment import Message
from forkgym.records import Rollout, Tree, TreeNode, is_trained
from forkgym.sampling.sampler_settings import SEARCHES


def is_search(group: Mapping[str, Any]) -> bool:
    """Return whether a search made this group.

    A group of parallel threads has a tree too, but its rollouts are independent, because threads
    never fork the environment.
    """
    return bool((tree := group.get("tree")) and tree["sampler"] in SEARCHES)


def new_node(
    parent: int | None,
    kind: str,
    *,
    messages: Sequence[Message] = (),
    text: str = "",
    tokens: int = 0,
) -> TreeNode:
    return {
        "parent": parent,
        "kind": kind,
        "messages": list(messages),
        "text": text,
        "tokens": tokens,
        "samples": 1,
        "visits": 0,
        "value": None,
        "process_reward": None,
        "lost": False,
        "rollout": None,
    }


def new_tree(sampler: str, nodes: list[TreeNode], stopped: str, calls: int, tokens: int) -> Tree:
    return {
        "sampler": sampler,
        "stopped": stopped,
        "calls": calls,
        "tokens": tokens,
        "process_reward_weight": 0.0,
        "nodes": nodes,
        "correct": [],
        "incorrect": [],
        "pairs": [],
    }


def path(parents: Sequence[int | None], node: int) -> list[int]:
    """Return the nodes from the root to `node`.

    >>> path([None, 0, 0, 2], 3)
    [0, 2, 3]
    """
    steps = [node]
    while (parent := parents[steps[-1]]) is not None:
        steps.append(parent)
    return steps[::-1]


def leaf_paths(nodes: Sequence[TreeNode]) -> list[list[int]]:
    """Return the path to each rollout's leaf, in the order of the rollouts."""
    parents = [node["parent"] for node in nodes]
    leaves = {node["rollout"]: n for n, node in enumerate(nodes) if node["rollout"] is not None}
    return [path(parents, leaves[rollout]) for rollout in range(len(leaves))]


def average_leaves(nodes: Sequence[TreeNode], rollouts: Sequence[Rollout]) -> None:
    """Set each node's value to the mean reward of the trained rollouts that pass through it."""
    below: list[list[float]] = [[] for _ in nodes]
    for steps, rollout in zip(leaf_paths(nodes), rollouts, strict=True):
        for step in steps if is_trained(rollout) else ():
            below[step].append(rollout["reward"])
    for node, rewards in zip(nodes, below, strict=True):
        node["visits"], node["value"] = len(rewards), fmean(rewards) if rewards else None


def merge_trees(trees: Sequence[list[TreeNode]]) -> list[TreeNode]:
    """Put several trees, each of one rollout, under one root.

    An environment that ignores its seed may give each rollout a different first observation. Then
    the root is empty and has an `opening` node for each, so that every reply follows the
    observation that it answered.
    """
    openings: list[list[Message]] = []
    for tree in trees:
        if tree[0]["messages"] and tree[0]["messages"] not in openings:
            openings.append(tree[0]["messages"])
    nodes = [new_node(None, "root", messages=openings[0] if len(openings) == 1 else ())]
    if len(openings) > 1:
        nodes += [new_node(0, "opening", messages=opening) for opening in openings]
    starts = [node["messages"] for node in nodes]
    for rollout, tree in enumerate(trees):
        offset, opening = len(nodes) - 1, tree[0]["messages"]
        start = starts.index(opening) if opening else 0
        for node in tree[1:]:
            nodes.append(moved := node.copy())
            moved["parent"] = node["parent"] + offset if node["parent"] else start
            moved["rollout"] = None if node["rollout"] is None else rollout
    return nodes


def reply_key(reply: Message) -> bytes:
    """Return a key that is equal for equal replies. It ignores the random ids of tool calls."""
    calls = [call["function"] for call in reply.get("tool_calls") or ()]
    return orjson.dumps(reply | {"tool_calls": calls}, option=orjson.OPT_SORT_KEYS)


def blended_value(value: float | None, process_reward: float | None, weight: float) -> float | None:
    """Blend a node's value with its process reward. If one of them is missing, use the other.

    >>> blended_value(1.0, 0.5, 0.2), blended_value(None, 0.5, 0.2)
    (0.9, 0.5)
    >>> blended_value(1.0, None, 0.2), blended_value(None, None, 0.2)
    (1.0, None)
    """
    if value is None or process_reward is None:
        return process_reward if value is None else value
    return weight * process_reward + (1 - weight) * value
