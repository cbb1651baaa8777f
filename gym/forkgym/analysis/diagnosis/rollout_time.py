"""Adds up what rollouts spent their time on: the model, or the environment and its tools."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from forkgym.analysis.diagnosis.examples import example_of
from forkgym.endings import StopReason
from forkgym.sampling.search.delivered_tree import is_search, path

MAX_TOOLS, SHOWN_TOOLS = 1000, 8
TEXT_ACTION, OTHER_TOOLS = "text actions", "other tools"
PARTS = {
    "model": (
        "the model",
        "Add replicas or lower max_tokens. If the engines are often idle, raise concurrency.",
    ),
    "environment": (
        "the environment",
        "Make its slowest step faster. If that step waits rather than computes, raise concurrency.",
    ),
    "reset": (
        "resetting the environment",
        "Make reset faster. This includes any wait for room under max_episodes.",
    ),
    "forks": (
        "forking the environment",
        "Raise max_forks, so that a search restores fewer states by replay.",
    ),
    "agent": ("the outside agent's own code", "Profile the agent, or raise concurrency."),
}


class RolloutTime:
    """Accumulates the seconds of rollouts, including failed ones. They overlap in wall time."""

    def __init__(self) -> None:
        self._parts: dict[str, float] = defaultdict(float)
        self._tools: dict[tuple[str, bool], dict[str, Any]] = {}
        self._counts: Counter[str] = Counter()

    def add(self, group: Mapping[str, Any]) -> None:
        rollouts, searched = group["rollouts"], is_search(group)
        if searched:  # Its leaves share turns, so their own timings cannot be added up.
            self._add_parts(group["tree"].get("timings"), rollouts)
            if not group["tree"].get("timings"):
                return
        seen: set[int] = set()
        for member, rollout in enumerate(rollouts):
            if not (searched or self._add_parts(rollout.get("timings"), [rollout])):
                continue
            nodes = _turn_nodes(group["tree"], member) if searched else None
            stepped = 0.0
            for turn, is_scored in _new_turns(rollout, nodes, seen):
                self._add_step(turn, is_scored, group, member)
                stepped += turn["timings"].get("environment", 0.0)
            if not searched and rollout.get("agents"):
                self._move_steps_in_forks(rollout, stepped)

    def summary(self) -> dict[str, Any] | None:
        """Return the parts and the tools, slowest first, or None if no time was recorded."""
        if not (total := sum(self._parts.values())):
            return None
        parts = sorted(self._parts.items(), key=lambda pair: -pair[1])
        tools = sorted(self._tools.values(), key=lambda row: -row["seconds"])
        slowest, counts = parts[0][0], self._counts
        name, advice = PARTS.get(slowest, (slowest, ""))
        finding = f"The largest share, {parts[0][1] / total:.0%}, went to {name}."
        rest = max(self._parts.get("environment", 0) - sum(row["seconds"] for row in tools), 0)
        if slowest == "environment" and not counts["without_turns"]:
            is_steps = tools and tools[0]["seconds"] >= rest
            finding += f" The most costly part was {tools[0]['label'] if is_steps else 'scoring'}."
        return {
            "slowest": slowest,
            "finding": finding,
            "advice": advice,
            "seconds": {part: round(seconds, 4) for part, seconds in parts},
            "tools": [row | {"seconds": round(row["seconds"], 4)} for row in tools[:SHOWN_TOOLS]],
            "scoring": None if counts["without_turns"] else round(rest, 4),
            "unknown": [
                f"{what} is not known for {count} of {counts['rollouts']} rollouts, which did "
                "not record it."
                for what, count in (
                    ("The time", counts["untimed"]),
                    ("The time by tool", counts["without_turns"]),
                    ("The time of the reset", counts["without_reset"]),
                )
                if count
            ],
        }

    def _add_parts(self, timings: Mapping[str, float] | None, rollouts: list[Any]) -> bool:
        """Add the `timings` that cover `rollouts`, and return whether there are any."""
        self._counts["rollouts"] += len(rollouts)
        if not timings:
            self._counts["untimed"] += len(rollouts)
            return False
        self._counts["without_reset"] += len(rollouts) * ("reset" not in timings)
        self._counts["without_turns"] += sum("turns" not in rollout for rollout in rollouts)
        for part, seconds in timings.items():
            self._parts[part] += seconds
        return True

    def _add_step(
        self, turn: Mapping[str, Any], is_scored: bool, group: Mapping[str, Any], member: int
    ) -> None:
        """The calls of one action are timed together, and so is scoring with the last step."""
        tool = " + ".join(sorted({name[:60] for name in turn.get("tool_names", ())})) or TEXT_ACTION
        if (tool, is_scored) not in self._tools and len(self._tools) >= MAX_TOOLS:
            tool = OTHER_TOOLS
        if not (row := self._tools.get((tool, is_scored))):
            label = f"{tool} with scoring" if is_scored else tool
            row = {"tool": tool, "label": label, "steps": 0, "seconds": 0.0, "max": -1.0}
            self._tools[tool, is_scored] = row
        seconds = turn["timings"].get("environment", 0.0)
        row["steps"] += 1
        row["seconds"] += seconds
        if seconds > row["max"]:
            row["max"], row["example"] = seconds, example_of(group, member)

    def _move_steps_in_forks(self, rollout: Mapping[str, Any], stepped: float) -> None:
        """A rollout counts all of its wait for sub-agents in forks as the model's time."""
        timings = rollout["timings"]
        replies = sum(turn["timings"].get("model", 0.0) for turn in rollout.get("turns", ()))
        moved = min(stepped - timings.get("environment", 0.0), timings.get("model", 0.0) - replies)
        if moved > 0:
            self._parts["model"] -= moved
            self._parts["environment"] += moved


def _turn_nodes(tree: Mapping[str, Any], member: int) -> Iterator[int]:
    """Yield the nodes at which a leaf of a search took its turns."""
    nodes = tree["nodes"]
    leaf = next((number for number, node in enumerate(nodes) if node["rollout"] == member), 0)
    steps = path([node["parent"] for node in nodes], leaf) if nodes else ()
    return (number for number in steps if nodes[number]["kind"] == "turn")


def _new_turns(
    rollout: Mapping[str, Any], nodes: Iterator[int] | None, seen: set[int]
) -> Iterator[tuple[Mapping[str, Any], bool]]:
    """Yield each step that no earlier leaf had, and whether it included the scoring.

    A step that ran sub-agents is left out, because its time is that of their replies and steps.
    """
    turns = rollout.get("turns", ())
    subagents = {a["name"]: a["turn"] for a in rollout.get("agents", ()) if a["parent"]}
    ended = rollout["stop_reason"] in (StopReason.DONE, StopReason.TRUNCATED)
    is_new = True
    for number, turn in enumerate(turns):
        if nodes is not None and turn["agent"] not in subagents:
            is_new = (node := next(nodes, -1)) not in seen
            seen.add(node)
        if is_new and number not in subagents.values():
            yield turn, ended and number == len(turns) - 1
