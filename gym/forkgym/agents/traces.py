"""Turns what each agent of an episode did into a rollout's `sequences`, `turns` and `agents`.

A model call belongs to the next turn that its agent took. Calls and turns are matched by their
times, so whoever records them needs no shared numbering.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from forkgym.environment import Message
from forkgym.episode import PlayedTurn
from forkgym.records import MAIN_AGENT, AgentRecord, TokenSequence, Turn
from forkgym.tokens.call_tree import ModelCall, placed_sequences


class AgentTrace(NamedTuple):
    """Holds what one agent did in an episode. `AgentRecord` explains most of the fields."""

    name: str
    messages: Sequence[Message]
    calls: Sequence[ModelCall] = ()
    """These are all the calls to train on, oldest first."""
    turns: Sequence[PlayedTurn] = ()
    parent: str | None = None
    role: str | None = None
    reward: float | None = None
    stop_reason: str | None = None
    info: Mapping[str, Any] = {}
    earlier_conversations: Sequence[Sequence[Message]] = ()


def sequences_and_turns(
    traces: Sequence[AgentTrace], by_time: bool = False
) -> tuple[list[TokenSequence], list[Turn]]:
    """Return every agent's sequences, and all turns in the order in which they began.

    The sequences are in the order of `traces`, or with `by_time` in that of their last calls.
    """
    placed = [placed_sequences(trace.calls) for trace in traces]
    sequences = [sequence for own, _ in placed for sequence in own]
    if by_time:
        ended = {id(own[n]): call.finished for own, places in placed for call, n in places.items()}
        sequences.sort(key=lambda sequence: ended[id(sequence)])
    numbers = {id(sequence): number for number, sequence in enumerate(sequences)}
    timed: list[tuple[float, Turn]] = []
    undone: set[str] = set()  # These agents acted in a fork that was thrown away.
    for trace, (own, places) in zip(traces, placed, strict=True):
        starts = [played.began for played in trace.turns]
        turns = [_turn(trace.name, played) for played in trace.turns]
        if trace.parent in undone or trace.info.get("kept") is False:
            undone.add(trace.name)
            for turn in turns:  # Or a policy could earn one reward again in each new fork.
                turn["reward"] = None
        for call in trace.calls:
            if (number := bisect_left(starts, call.finished)) < len(turns):
                place, start = numbers[id(own[places[call]])], call.end - len(call.sampled)
                turns[number]["spans"].append({"sequence": place, "start": start, "end": call.end})
        for sequence in own:
            sequence["agent"], sequence["parent"] = trace.name, trace.parent
        timed += zip(starts, turns, strict=True)
    timed.sort(key=lambda pair: pair[0])
    return sequences, [turn for _, turn in timed]


def agent_records(traces: Sequence[AgentTrace], failed: bool) -> list[AgentRecord]:
    """Return the rollout's `agents`, or none if its other fields already say everything."""
    if len(traces) <= 1 and all(
        trace.name == MAIN_AGENT and trace.reward is None and not trace.earlier_conversations
        for trace in traces
    ):
        return []
    turns = [(trace.name, played) for trace in traces for played in trace.turns]
    turns.sort(key=lambda pair: pair[1].began)
    return [
        {
            "name": trace.name,
            "parent": trace.parent,
            "role": trace.role or trace.name,
            "turn": _enclosing_turn(trace, turns),
            "reward": None if failed or trace.reward is None else float(trace.reward),
            "advantage": 0.0,
            "stop_reason": trace.stop_reason and str(trace.stop_reason),
            "info": dict(trace.info),
            "messages": list(trace.messages),
            "earlier_conversations": [list(earlier) for earlier in trace.earlier_conversations],
        }
        for trace in traces
    ]


def _turn(agent: str, played: PlayedTurn) -> Turn:
    turn: Turn = {
        "agent": agent,
        "reward": played.reward,
        "info": dict(played.info),
        "timings": {
            "model": round(played.model_seconds, 4),
            "environment": round(played.seconds, 4),
        },
        "spans": [],
    }
    if played.action and played.action.tool_calls:
        turn["tool_names"] = [call.name for call in played.action.tool_calls]
    return turn


def _enclosing_turn(trace: AgentTrace, turns: list[tuple[str, PlayedTurn]]) -> int | None:
    """Return the number of the parent's turn during which the agent first got a reply."""
    for number, (agent, played) in enumerate(turns if trace.calls else ()):
        if agent == trace.parent and 0 <= trace.calls[0].finished - played.began <= played.seconds:
            return number
    return None
