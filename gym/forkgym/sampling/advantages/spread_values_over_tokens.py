"""Spreads values that are given for each node of a path, or each turn, over a rollout's tokens."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from itertools import chain, compress, count, repeat
from typing import Literal

from forkgym.records import MAIN_AGENT, Rollout, is_trained


class TokenParts:
    """Knows which part of a rollout, such as a node, each sampled token belongs to.

    `sizes` gives the tokens that the agents without a parent sampled in each part, and `turn_parts`
    gives the part of each of their turns. A sub-agent's tokens belong to the turn that it ran in.
    """

    def __init__(self, rollout: Rollout, sizes: Sequence[int], turn_parts: Sequence[int]) -> None:
        self._sequences = sequences = rollout["sequences"]
        self._parts = [[-1] * len(sequence["loss_mask"]) for sequence in sequences]
        if not (is_trained(rollout) and sequences):
            return
        parts = chain.from_iterable(map(repeat, count(), sizes))
        for (number, position), part in zip(_in_sampled_order(rollout), parts, strict=True):
            self._parts[number][position] = part
        of_subagent = _subagent_parts(rollout, turn_parts, len(sizes) - 1)
        for number, sequence in enumerate(sequences):
            if sequence.get("parent"):
                part = of_subagent[sequence["agent"]]
                self._parts[number] = [part if mask else -1 for mask in sequence["loss_mask"]]

    def spread(
        self,
        name: Literal["advantages", "weights"],
        values: Sequence[float],
        agents: Container[str] | None = None,
    ) -> None:
        """Give each token of `agents`, or of all, its part's value. Other tokens get 0."""
        padded = [*values, 0.0]
        for sequence, parts in zip(self._sequences, self._parts, strict=True):
            if agents is None or sequence.get("agent", MAIN_AGENT) in agents:
                sequence[name] = [padded[part] for part in parts]


def _in_sampled_order(rollout: Rollout) -> Iterator[tuple[int, int]]:
    """Yield the sequence and position of each token of the agents that have no parent."""
    roots = [agent["name"] for agent in rollout.get("agents", ()) if not agent["parent"]]
    masks = [list(sequence["loss_mask"]) for sequence in rollout["sequences"]]
    for turn in rollout["turns"] if len(roots) > 1 else ():  # Only turns tell the players' order.
        for span in turn["spans"] if turn["agent"] in roots else ():
            for position in range(span["start"], span["end"]):
                masks[span["sequence"]][position] = 0
                yield span["sequence"], position
    for number, sequence in enumerate(rollout["sequences"]):
        if not sequence.get("parent"):
            yield from zip(repeat(number), compress(count(), masks[number]))


def _subagent_parts(rollout: Rollout, turn_parts: Sequence[int], last: int) -> dict[str, int]:
    agents = rollout.get("agents", ())
    roots = {agent["name"] for agent in agents if not agent["parent"]}
    numbers = (n for n, turn in enumerate(rollout.get("turns", ())) if turn["agent"] in roots)
    of_turn: dict[int | None, int] = dict(zip(numbers, turn_parts, strict=False))
    parts: dict[str, int] = {}
    for agent in agents:
        if parent := agent["parent"]:
            parts[agent["name"]] = parts.get(parent, of_turn.get(agent["turn"], last))
    return parts
