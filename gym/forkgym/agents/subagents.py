"""Plays an action that asks for sub-agents: runs them, and hands their results back.

Each session keeps the record of its own sub-agents, so a search forks the record with the session.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from forkgym.agents.hosted_model import HostedSession
from forkgym.agents.model_session import ModelSession, PromptTooLong, TokenSession
from forkgym.agents.protocol import LimitReached
from forkgym.agents.subagent_records import World
from forkgym.agents.subagent_turn_order import TurnOrder
from forkgym.agents.traces import AgentTrace
from forkgym.concurrency import gather_or_cancel
from forkgym.delegation import FINISHED, KEPT, Delegation, Subagent, SubagentResult
from forkgym.endings import StopReason
from forkgym.engines.hosted_api import HostedModel, HostedOverflow
from forkgym.engines.protocol import ContextOverflow
from forkgym.environment import MAIN_AGENT, Action, Message
from forkgym.episode import PlayedTurn, State, action_from
from forkgym.runtimes.forking.replay import RecordedTurn
from forkgym.runtimes.return_value_checks import refusal_of_other_tools
from forkgym.seeds import derive_seed
from forkgym.tokens.prompt import TooManyImages

MAX_DELEGATIONS = 100  # One action may ask this often. A refusal costs no token, so it could loop.
REFUSALS = {
    "not_allowed": "It was not started, because this environment does not allow its `world`.",
    "max_depth": "It was not started, because you may not start sub-agents. Do the work yourself.",
    "max_subagents": "It was not started, because too many were asked for at once.",
    "max_tokens": "It was not started, because the tokens for sub-agents are used up.",
}
LIMITS = (
    StopReason.MAX_TURNS,
    StopReason.MAX_TOKENS,
    StopReason.CONTEXT_LENGTH,
    StopReason.TIMEOUT,
)
NO_FORK = "It is not a sub-agent of yours with a fork that can still be kept."
CONFLICT = "Its actions no longer give the results that it saw, so none of them was kept."


async def play_with_subagents(model: ModelSession, world: World, action: Action) -> State:
    """Play an action of the main agent to its end, and return the state that this agent sees."""
    began = time.monotonic()
    try:
        return await _Agent(MAIN_AGENT, model, world, TurnOrder(MAIN_AGENT)).act(action)
    finally:
        record, waited = model.subagents, time.monotonic() - began - world.seconds
        steps = (*record.steps, *world.steps)
        model.subagents = replace(record, steps=steps, waited=record.waited + waited)


@dataclass
class _Agent:
    """Takes the turns of one agent in one world, among the other agents that act there."""

    name: str
    model: ModelSession
    world: World
    order: TurnOrder
    tool_names: frozenset[str] | None = None
    """If set, the agent and its sub-agents may call only these tools."""

    async def act(self, action: Action) -> State:
        """Play `action`, and play it again with the results each time that it delegates."""
        action = replace(action, agent=self.name)
        states: list[State] = []
        for asked in range(MAX_DELEGATIONS + 1):
            await self.order.wait_for_turn(self.name)
            if states and self.world.ending:
                self.order.end_turn()
                break
            state, request = await self.world.play(action)
            states.append(state)
            if not request or asked == MAX_DELEGATIONS:
                self.order.end_turn()
                break
            action = replace(action, results=await self._delegate(request))
        steps = (PlayedTurn(0.0, 0.0, state.turn_reward, state.info) for state in states)
        whole = functools.reduce(PlayedTurn.continued_by, steps)
        return replace(
            self.world.state,
            observation=states[-1].observation or states[0].observation,
            info=dict(whole.info),
            turn_reward=whole.reward,
        )

    async def _delegate(self, request: Delegation) -> tuple[SubagentResult, ...]:
        """Meet a request. The agent has the turn, so all its forks start from one state."""
        results = [await self._keep(name) for name in request.keep]
        model, first = self.model, self.model.subagents.started + 1
        model.subagents = replace(model.subagents, started=first - 1 + len(request.subagents))
        specs = {f"{self.name}.{n}": spec for n, spec in enumerate(request.subagents, first)}
        ended = self._refusals(specs)
        model.count_incident("subagent_refused", len(ended))
        children: list[_Subagent] = []
        async with contextlib.AsyncExitStack() as forks:
            forks.callback(self._record, children)
            share = self._share(len(specs) - len(ended))
            for name in (name for name in specs if name not in ended):
                children.append(await self._new_child(name, specs[name], share, forks))
            in_this_world = [child.name for child in children if child.world is self.world]
            self.order.replace(in_this_world or [self.name])
            for result in await gather_or_cancel(
                child.run(self.name, in_this_world) for child in children
            ):
                ended[result.agent] = result
        return (*results, *(ended[name] for name in specs))

    def _refusals(self, specs: dict[str, Subagent]) -> dict[str, SubagentResult]:
        settings, refused, admitted = self.model.setup.settings, {}, 0
        for name, spec in specs.items():
            reasons = {
                "not_allowed": spec.world not in self.world.allowed,
                "max_depth": name.count(".") > settings.max_subagent_depth,
                "max_subagents": admitted == settings.max_subagents,
                "max_tokens": self._share(admitted + 1) < 1,
            }
            if ending := self.world.ending:  # A fork that was kept has ended the episode.
                refused[name] = SubagentResult(name, "", ending)
            elif reason := next((reason for reason in reasons if reasons[reason]), None):
                refused[name] = SubagentResult(name, REFUSALS[reason], reason)
            else:
                admitted += 1
        return refused

    def _share(self, children: int) -> int:
        """Return the tokens that each of `children` may sample, its own sub-agents' included.

        Shares are fixed in advance, or the engine's load would decide who gets cut off. A
        sub-agent keeps one share back, so that it can still answer.
        """
        model = self.model
        if model.tokens_allowed is not None:
            return model.tokens_allowed // (children + 1)
        left = model.setup.settings.max_subagent_tokens - model.subagents.tokens
        return left // (children or 1)

    async def _new_child(
        self, name: str, spec: Subagent, share: int, forks: contextlib.AsyncExitStack
    ) -> _Subagent:
        setup, names = self.model.setup, self.tool_names
        if spec.tools is not None:
            names = frozenset(spec.tools) if names is None else names.intersection(spec.tools)
        tools = self._current_tools(names)
        first = replace(setup.first, episode_id=f"{self.world.state.episode_id}-{name}")
        settings = setup.settings.model_copy(update={"seed": derive_seed(self.model.seed, name)})
        setup = setup._replace(first=first, tools=tools, settings=settings, pauses=())
        model = (HostedSession if isinstance(setup.engine, HostedModel) else TokenSession)(setup)
        model.tokens_allowed = share
        assert isinstance(spec.prompt, list)
        model.observe(spec.prompt)
        if spec.world == "shared":
            return _Subagent(name, model, self.world, self.order, names, spec=spec, share=share)
        holder = await forks.enter_async_context(contextlib.AsyncExitStack())
        world = await holder.enter_async_context(self.world.fork())
        return _Subagent(
            name, model, world, TurnOrder(name), names, spec=spec, share=share, fork_holder=holder
        )

    def _current_tools(self, names: frozenset[str] | None) -> list[Mapping[str, Any]]:
        """Return the episode's tools that have these names. A step may have changed them."""
        changed = self.world.state.tools
        tools = self.model.setup.tools if changed is None else changed
        return [tool for tool in tools if names is None or tool["function"]["name"] in names]

    def _record(self, children: Sequence[_Subagent]) -> None:
        """Add the sub-agents to their parent's session, also if the rollout is about to fail."""
        model, record = self.model, self.model.subagents
        traces, forks, tokens = list(record.traces), dict(record.forks), 0
        for child in children:
            own, *descendants = child.model.traces()
            info: dict[str, object] = {"world": child.spec.world}
            incidents = Counter(child.model.incidents)
            if child.world is not self.world:
                forks[child.name], info["kept"] = tuple(child.world.steps), False
                incidents += child.world.new_incidents
            own = own._replace(name=child.name, parent=self.name, role="subagent", info=info)
            traces += [own._replace(stop_reason=child.outcome), *descendants]
            tokens += child.share - (child.model.tokens_allowed or 0)
            for name, count in incidents.items():
                model.count_incident(name, count)
        model.subagents = replace(
            record, traces=tuple(traces), forks=forks, tokens=record.tokens + tokens
        )
        if model.tokens_allowed is not None:
            model.tokens_allowed -= tokens

    async def _keep(self, name: str) -> SubagentResult:
        record = self.model.subagents
        if name not in record.forks:
            return SubagentResult(name, NO_FORK, "no_fork")
        steps = record.forks[name]
        if self.world.ending or (rewards := await self.world.keep(steps)) is None:
            self.model.count_incident("keep_conflict")
            return SubagentResult(name, CONFLICT, "conflict")
        traces = tuple(
            trace._replace(info={**trace.info, "kept": True}) if trace.name == name else trace
            for trace in (_with_rewards(trace, steps, rewards) for trace in record.traces)
        )
        forks = {other: steps for other, steps in record.forks.items() if other != name}
        self.model.subagents = replace(record, traces=traces, forks=forks)
        return SubagentResult(name, "", KEPT)


def _with_rewards(
    trace: AgentTrace, steps: Sequence[RecordedTurn], rewards: Sequence[float | None]
) -> AgentTrace:
    """Give an agent's turns in a kept fork the rewards that they earned when they were kept.

    With the fork's own rewards, a reward that is given once could be earned once in each fork.
    """
    turns, number = list(trace.turns), -1
    for step, reward in zip(steps, rewards, strict=True):
        if step.action.agent != trace.name:
            continue
        if step.action.results is None:
            number += 1
            turns[number] = turns[number]._replace(reward=reward)
        elif reward is not None:
            turns[number] = turns[number]._replace(reward=(turns[number].reward or 0.0) + reward)
    return trace._replace(turns=tuple(turns))


@dataclass(kw_only=True)
class _Subagent(_Agent):
    """Runs the built-in loop until a reply is the result, or a limit is reached."""

    spec: Subagent
    share: int
    fork_holder: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)
    outcome: str = StopReason.FAILED.value

    async def run(self, parent: str, in_parents_world: list[str]) -> SubagentResult:
        """`in_parents_world` lists the siblings still there. The last lets the parent back in."""
        self.outcome = str(await self._converse())
        self.model.count_incident("subagent_limit", self.outcome in LIMITS)
        if self.name in in_parents_world:
            await self.order.wait_for_turn(self.name)
            in_parents_world.remove(self.name)
            self.order.replace([] if in_parents_world else [parent])
        await self.fork_holder.aclose()
        replies = self.model.reply_indexes
        text = self.model.messages[replies[-1]]["content"] if replies else ""
        return SubagentResult(self.name, text or "", self.outcome)

    async def _converse(self) -> str:
        model, marker = self.model, self.spec.action_marker
        while not (ending := self.world.ending):
            if len(model.reply_indexes) >= model.setup.settings.max_turns:
                return StopReason.MAX_TURNS
            try:
                reply = await model.query()
            except LimitReached as limit:
                return limit.reason
            except (ContextOverflow, HostedOverflow, PromptTooLong, TooManyImages):
                return StopReason.CONTEXT_LENGTH  # The parent wrote this first prompt.
            assert reply
            action = action_from(reply)
            if not action.tool_calls and (marker is None or marker not in action.text):
                return StopReason.MAX_TOKENS if model.last_reply_was_cut else FINISHED
            model.observe(await self._observation(action))
        return ending

    async def _observation(self, action: Action) -> list[Message]:
        if refusal := refusal_of_other_tools(action, self.model.setup.tools):
            return refusal
        await self.order.wait_for_turn(self.name)
        if self.world.ending:
            self.order.end_turn()
            return []
        began = time.monotonic()
        state = await self.act(action)
        self.model.note_turn(action, state, began, time.monotonic() - began)
        if (tools := self._current_tools(self.tool_names)) != self.model.setup.tools:
            self.model.offer(tools)
        return state.observation
