"""Works out which agents made the calls that an outside program sent.

A call may name its agent. Otherwise, in a game, it belongs to the player that it names as its
model, or to the one whose turn it was. If no call of another episode names an agent, conversations
that open alike are one agent's, and the main agent is the one that made the last call.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from forkgym.agents.traces import AgentTrace
from forkgym.environment import Action
from forkgym.episode import PlayedTurn, State, message_from
from forkgym.records import MAIN_AGENT, SUBAGENT_ROLE
from forkgym.tokens.conversation_matching import Exchange
from forkgym.tokens.prompt_building import arguments_of, text_of

RECENT_CALLS = 64


class Caller(NamedTuple):
    """Holds what a request says of who sent it. A text is empty if the request does not say."""

    agent: str = ""
    parent: str = ""
    role: str = ""
    model: str = ""


def outside_traces(
    exchanges: Sequence[Exchange],
    turns: Sequence[PlayedTurn],
    last: State,
    seconds: Mapping[Exchange, float],
    callers: Mapping[Exchange, Caller],
) -> list[AgentTrace]:
    """Return a trace for each agent. `seconds` and `callers` give each call's time and sender."""
    roots = list(last.player_rewards) or [MAIN_AGENT]
    if last.player_rewards:
        usual = _players_of(exchanges, turns, last, callers)
    elif any(caller.agent for caller in callers.values()):
        usual, callers = [MAIN_AGENT] * len(exchanges), _with_a_main_agent(callers)
    else:
        usual = _agents_of(exchanges)
    parents: dict[str, str | None] = dict.fromkeys(roots)
    roles, owners = dict.fromkeys(roots, ""), [MAIN_AGENT]
    own: dict[str, list[Exchange]] = defaultdict(list)
    for exchange, unnamed in zip(exchanges, usual, strict=True):
        caller = callers[exchange]
        owners.append(name := caller.agent or unnamed)
        own[name].append(exchange)
        if name not in parents:
            root = unnamed if last.player_rewards else MAIN_AGENT
            if caller.parent and caller.parent != name and caller.parent not in parents:
                parents[caller.parent], roles[caller.parent] = root, SUBAGENT_ROLE
            parents[name] = caller.parent if caller.parent in parents else root
            roles[name] = caller.role or SUBAGENT_ROLE
    finished = [exchange.call.finished for exchange in exchanges]
    played: dict[str, list[PlayedTurn]] = defaultdict(list)
    for turn in turns:
        count = bisect_left(finished, turn.began)
        if len(parents) > 1 and not turn.player and turn.action:
            count = _calls_until_source(exchanges, count, turn.action)
        played[turn.player or owners[count]].append(turn)
    return [
        _trace(name, own[name], played[name], seconds)._replace(parent=parent, role=roles[name])
        for name, parent in parents.items()
    ]


def without_subagents(
    callers: Mapping[Exchange, Caller], players: Collection[str]
) -> list[Exchange]:
    """Return the exchanges that do not say that a sub-agent made them, oldest first."""
    roots = {"", *(players or [MAIN_AGENT])}
    named = callers if players else _with_a_main_agent(callers)
    return [each for each, caller in named.items() if caller.agent in roots and not caller.parent]


def _with_a_main_agent(callers: Mapping[Exchange, Caller]) -> Mapping[Exchange, Caller]:
    """If every call names another agent, rename the last one that has no parent to `main`."""
    names = [caller.agent for caller in callers.values() if not caller.parent]
    if not names or {"", MAIN_AGENT} & {*names}:
        return callers
    new = {names[-1]: MAIN_AGENT}
    return {
        each: it._replace(agent=new.get(it.agent, it.agent), parent=new.get(it.parent, it.parent))
        for each, it in callers.items()
    }


def _calls_until_source(exchanges: Sequence[Exchange], count: int, action: Action) -> int:
    """Return how many calls there are up to the one whose reply `action` came from.

    That is the latest of the first `count` calls that has the action's text or arguments, or else
    the last of them. A harness may make other calls, such as for a title, before it acts.
    """
    arguments = [*map(arguments_of, message_from(action).get("tool_calls", ()))]
    text = action.text.strip()
    for number in range(count, max(count - RECENT_CALLS, 0), -1):
        reply = exchanges[number - 1].messages[-1]
        if any(arguments_of(call) in arguments for call in reply.get("tool_calls") or ()):
            return number
        if not arguments and text and text in text_of(reply):
            return number
    return count


def _trace(
    name: str, exchanges: list[Exchange], turns: list[PlayedTurn], seconds: Mapping[Exchange, float]
) -> AgentTrace:
    starts, waited = [turn.began for turn in turns], [0.0] * (len(turns) + 1)
    for exchange in exchanges:
        waited[bisect_left(starts, exchange.call.finished)] += seconds.get(exchange, 0.0)
    continued = {exchange.parent for exchange in exchanges}
    conversations = [each.conversation() for each in exchanges if each not in continued]
    return AgentTrace(
        name,
        conversations[-1] if conversations else [],
        [exchange.call for exchange in exchanges],
        [turn._replace(model_seconds=waited[number]) for number, turn in enumerate(turns)],
        earlier_conversations=conversations[:-1],
    )


def _players_of(
    exchanges: Sequence[Exchange],
    turns: Sequence[PlayedTurn],
    last: State,
    callers: Mapping[Exchange, Caller],
) -> list[str]:
    starts = [turn.began for turn in turns]
    to_move = [*(turn.player for turn in turns), last.player]
    owners: dict[Exchange | None, str] = {}
    for exchange in exchanges:
        number = bisect_left(starts, exchange.call.finished)
        if (name := callers[exchange].model) in last.player_rewards:
            owners[exchange] = name
        elif number == len(turns) and exchange.parent in owners:  # No move followed this call.
            owners[exchange] = owners[exchange.parent]
        else:
            owners[exchange] = to_move[number] or next(iter(last.player_rewards))
    return list(owners.values())


def _agents_of(exchanges: Sequence[Exchange]) -> list[str]:
    openings: dict[Exchange, tuple[str, ...]] = {}
    for exchange in exchanges:
        root = exchange
        while root not in openings and root.parent:
            root = root.parent
        openings[exchange] = openings[root] if root in openings else _opening(root)
    names = {openings[exchanges[-1]]: MAIN_AGENT} if exchanges else {}
    return [names.setdefault(key, f"{MAIN_AGENT}.{len(names)}") for key in openings.values()]


def _opening(root: Exchange) -> tuple[str, ...]:
    """Return the texts before the first assistant message."""
    return tuple(map(text_of, takewhile(lambda m: m["role"] != "assistant", root.messages)))
