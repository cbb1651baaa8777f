"""Implements the built-in agent loop: query the model, step the episode, and repeat."""

from __future__ import annotations

import copy
from typing import ClassVar, Self

from forkgym.agents.model_session import ModelSession, TokenSession
from forkgym.agents.protocol import AgentSetup, LimitReached
from forkgym.endings import StopReason
from forkgym.environment import Action
from forkgym.episode import Episode, action_from


class DefaultAgent:
    """Takes each reply of the model as an action. It is a `ForkableAgent`.

    A subclass gets its replies from somewhere else by naming another `session_type`.
    """

    session_type: ClassVar[type[ModelSession]] = TokenSession

    def __init__(self, setup: AgentSetup) -> None:
        self.model = self.session_type(setup)
        self.model.observe(setup.first.observation)
        self.state, self.stop_reason = setup.first, setup.first.stop_reason
        self.action: Action | None = None
        self._max_turns = setup.settings.max_turns

    async def run(self, episode: Episode) -> str:
        while not self.stop_reason:
            await (self.step(episode) if self.action else self.query())
        return self.stop_reason

    async def query(self) -> None:
        try:
            if message := await self.model.query():
                self.action = action_from(message)
        except LimitReached as limit:
            self.stop_reason = limit.reason

    async def step(self, episode: Episode) -> None:
        assert self.action
        action, self.action = self.action, None
        tools, self.state = self.state.tools, await episode.step(action)
        if self.state.tools is not None and self.state.tools != tools:
            self.model.offer(self.state.tools)
        self.model.observe(self.state.observation)  # A step that timed out has none.
        turns = self.model.given_turns + len(self.model.reply_indexes)
        if self.state.done or turns >= self._max_turns:
            self.stop_reason = self.state.stop_reason or StopReason.MAX_TURNS

    def fork(self, seed: int) -> Self:
        twin = copy.copy(self)
        twin.model = self.model.fork(seed)
        return twin
