"""Lets one model take every seat of a game, with a conversation for each player."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from forkgym.agents.model_session import ModelSession
from forkgym.agents.protocol import Agent, AgentSetup, ForkableAgent
from forkgym.agents.traces import AgentTrace
from forkgym.endings import StopReason
from forkgym.environment import Action, Message
from forkgym.episode import Episode, State
from forkgym.errors import BadRequest
from forkgym.records import MAIN_AGENT
from forkgym.seeds import derive_seed
from forkgym.tokens.call_tree import ModelCall


def seated(build: Callable[[AgentSetup], Agent], setup: AgentSetup) -> Agent:
    """Return the agent that `build` makes, or in a game one that holds such an agent per player."""
    return SelfPlayAgent(build, setup) if setup.first.player else build(setup)


class SelfPlayAgent:
    """Gives each turn to the agent of the player who is to move. It is a `ForkableAgent`.

    `build` makes a player's agent when that player gets its first observation.
    """

    def __init__(self, build: Callable[[AgentSetup], Agent], setup: AgentSetup) -> None:
        self._build, self._setup, self._seed = build, setup, setup.settings.seed
        self.model = GameSession(setup)
        self.state, self.stop_reason = setup.first, setup.first.stop_reason
        self.action: Action | None = None
        self._show(setup.first.observation)
        self.model.observe(setup.first.observation)

    async def run(self, episode: Episode) -> str:
        while not self.stop_reason:
            await (self.step(episode) if self.action else self.query())
        return self.stop_reason

    async def query(self) -> None:
        mover = self.model.mover
        calls, replies = len(mover.model.model_calls()), len(mover.model.reply_indexes)
        try:
            await mover.query()
        finally:
            self.model.add_up(mover.model.model_calls()[calls:])
        if len(mover.model.reply_indexes) > replies:
            self.model.add_reply(mover.model.messages[mover.model.reply_indexes[-1]])
        self.action, self.stop_reason = mover.action, mover.stop_reason

    async def step(self, episode: Episode) -> None:
        mover, self.action = self.model.mover, None
        await mover.step(_MoversView(episode, self.model.player))
        self.model.add_up()
        self.state = state = episode.state
        self.model.observe(state.observation)
        if state.player != self.model.player:
            self._show([message for message in state.observation if message["role"] != "tool"])
        if state.done or len(self.model.reply_indexes) >= self._setup.settings.max_turns:
            self.stop_reason = state.stop_reason or StopReason.MAX_TURNS

    def fork(self, seed: int) -> Self:
        twin = copy.copy(self)
        twin.model, twin._seed = self.model.fork(seed), seed
        return twin

    def _show(self, messages: list[Message]) -> None:
        """Pass the turn to the player that the state names, and show it `messages`."""
        session, player, tools = self.model, self.state.player, self.state.tools
        assert player
        session.player = player
        if player in session.agents:
            if tools is not None and tools != session.mover.state.tools:
                session.mover.model.offer(tools)
            session.mover.model.observe(messages)
            session.mover.state = self.state
            return
        seed = derive_seed(self._seed, session.names.index(player))
        settings = self._setup.settings.model_copy(update={"seed": seed})
        first = replace(self.state, observation=messages)
        setup = self._setup._replace(first=first, settings=settings, pauses=())
        agent = self._build(setup if tools is None else setup._replace(tools=tools))
        if not isinstance(agent, ForkableAgent):
            raise BadRequest(
                f"The agent {type(agent).__name__} runs a loop of its own, so it cannot take turns "
                "with other players. Use the built-in loop."
            )
        session.agents = session.agents | {player: agent}


class GameSession(ModelSession):
    """Adds up the players' sessions. Its `messages` are the whole game's, which no player sees."""

    def __init__(self, setup: AgentSetup) -> None:
        super().__init__(setup)
        self.names = list(setup.first.player_rewards)
        self.player = self.names[0]
        self.agents: dict[str, ForkableAgent] = {}
        self._calls: tuple[ModelCall, ...] = ()

    @property
    def mover(self) -> ForkableAgent:
        return self.agents[self.player]

    def add_reply(self, message: Message) -> None:
        self.reply_indexes += (len(self.messages),)
        self.messages += (message,)

    def add_up(self, new_calls: Sequence[ModelCall] = ()) -> None:
        """Bring the totals up to date after a player has queried the model or acted."""
        sessions = [agent.model for agent in self.agents.values()]
        self._calls += tuple(new_calls)
        self.seconds = sum(session.seconds for session in sessions)
        self.incidents = dict(sum((Counter(each.incidents) for each in sessions), Counter()))

    def note_turn(self, action: Action, state: State, began: float, seconds: float) -> None:
        self.mover.model.note_turn(action, state, began, seconds)

    def model_calls(self) -> Sequence[ModelCall]:
        return self._calls

    def traces(self) -> list[AgentTrace]:
        traces = []
        for name in self.names:
            agent = self.agents.get(name)
            for trace in agent.model.traces() if agent else [AgentTrace(MAIN_AGENT, ())]:
                parent = trace.parent and trace.parent.replace(MAIN_AGENT, name, 1)
                own_name = trace.name.replace(MAIN_AGENT, name, 1)
                traces.append(trace._replace(name=own_name, parent=parent))
        return traces

    def fork(self, seed: int) -> Self:
        twin = super().fork(seed)
        twin.agents = {
            name: agent.fork(derive_seed(seed, self.names.index(name)))
            for name, agent in self.agents.items()
        }
        return twin

    async def _reply(self) -> Message | None:
        raise TypeError("Only the session of a player can be queried.")


class _MoversView:
    """Hides from the player who moves the messages and tools that are for the next player."""

    def __init__(self, episode: Episode, player: str) -> None:
        self._episode, self._player = episode, player

    @property
    def state(self) -> State:
        return self._episode.state

    @property
    def tools(self) -> Sequence[Mapping[str, Any]]:
        return self._episode.tools

    async def step(self, action: Action) -> State:
        tools, state = self.state.tools, await self._episode.step(action)
        if state.player == self._player:
            return state
        results = [message for message in state.observation if message["role"] == "tool"]
        return replace(state, observation=results, tools=tools)

    async def close(self) -> State:
        return await self._episode.close()
