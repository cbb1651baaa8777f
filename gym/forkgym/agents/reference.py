"""Implements the agent that takes the actions of a task's reference solution."""

from forkgym.agents.default import DefaultAgent
from forkgym.agents.model_session import ModelSession
from forkgym.agents.protocol import AgentSetup, LimitReached
from forkgym.endings import StopReason
from forkgym.environment import Message
from forkgym.episode import message_from


class SolutionSession(ModelSession):
    """Stands in for a model by replying with the solution's next action."""

    def __init__(self, setup: AgentSetup) -> None:
        super().__init__(setup)
        self._solution = setup.solution
        self.turn = 0

    async def _reply(self) -> Message:
        if self.turn >= len(self._solution):
            raise LimitReached(StopReason.MAX_TURNS)
        return message_from(self._solution[self.turn])


class ReferenceAgent(DefaultAgent):
    """Samples nothing, so its rollouts have messages and rewards but no tokens."""

    session_type = SolutionSession

    async def query(self) -> None:
        assert isinstance(self.model, SolutionSession)
        self.model.turn = self.state.turn  # In a game, the solution has every player's actions.
        await super().query()
