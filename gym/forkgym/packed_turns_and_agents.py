"""Shortens a rollout's `turns` and `agents` for a packed group, and restores them.

- A turn is `[agent, reward, info, model seconds, environment seconds, *spans]`, where each span is
  three numbers: its sequence, start and end. Its `info` is null if it equals the rollout's. Any
  `tool_names` come last, as one list. A turn that has other fields stays an object.
- An agent's `messages`, and then each of its `earlier_conversations`, start with a number. That
  many messages are the same as in the conversation before, which at first is the rollout's.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

_TURN_FIELDS = {"agent", "reward", "info", "timings", "spans"}
_SHORTENED = (_TURN_FIELDS, {*_TURN_FIELDS, "tool_names"})
_TIMINGS = {"model", "environment"}


def shorten(rollout: dict[str, Any]) -> None:
    """Replace the two fields of `rollout`. What they referred to is not changed."""
    if turns := rollout.get("turns"):
        rollout["turns"] = [_short_turn(turn, rollout.get("info")) for turn in turns]
    if rollout.get("agents"):
        _convert_conversations(rollout, _without_prefix)


def restore(rollout: dict[str, Any]) -> None:
    if turns := rollout.get("turns"):
        rollout["turns"] = [_whole_turn(turn, rollout.get("info")) for turn in turns]
    if rollout.get("agents"):
        _convert_conversations(rollout, _with_prefix)


def _short_turn(turn: Mapping[str, Any], last_info: object) -> Any:
    if turn.keys() not in _SHORTENED or turn["timings"].keys() != _TIMINGS:
        return turn
    info, timings = turn["info"], turn["timings"]
    # A repr tells 1 from 1.0 and True, which are equal.
    repeated = info and info == last_info and repr(info) == repr(last_info)
    row = [turn["agent"], turn["reward"], None if repeated else info]
    row += timings["model"], timings["environment"]
    for span in turn["spans"]:
        row += span["sequence"], span["start"], span["end"]
    if "tool_names" in turn:
        row.append(turn["tool_names"])
    return row


def _whole_turn(row: Any, last_info: Any) -> Any:
    if not isinstance(row, list):
        return row
    turn = {
        "agent": row[0],
        "reward": row[1],
        "info": dict(last_info) if row[2] is None else row[2],
        "timings": {"model": row[3], "environment": row[4]},
        "spans": [
            {"sequence": row[at], "start": row[at + 1], "end": row[at + 2]}
            for at in range(5, len(row) - 2, 3)
        ],
    }
    if isinstance(row[-1], list):
        turn["tool_names"] = row[-1]
    return turn


def _convert_conversations(
    rollout: dict[str, Any], convert: Callable[[Sequence[Any], list[Any]], tuple[Any, Any]]
) -> None:
    """Apply `convert`, which returns a conversation's new form and its whole form."""
    previous, agents = rollout["messages"], []
    for agent in rollout["agents"]:
        forms = []
        for conversation in (agent["messages"], *agent["earlier_conversations"]):
            form, previous = convert(previous, conversation)
            forms.append(form)
        agents.append(agent | {"messages": forms[0], "earlier_conversations": forms[1:]})
    rollout["agents"] = agents


def _without_prefix(previous: Sequence[Any], messages: list[Any]) -> tuple[Any, Any]:
    differing = (n for n, (a, b) in enumerate(zip(previous, messages, strict=False)) if a != b)
    shared = next(differing, min(len(previous), len(messages)))
    return [shared, *messages[shared:]], messages


def _with_prefix(previous: Sequence[Any], packed: list[Any]) -> tuple[Any, Any]:
    messages = [*map(dict, previous[: packed[0]]), *packed[1:]]
    return messages, messages
