from forkgym.agents.model_session import TokenSession
from forkgym.agents.protocol import AgentSetup
from forkgym.episode import Episode, action_from


class ImpatientAgent:
    """Plays every reply, and gives up once the model repeats its last action."""

    def __init__(self, setup: AgentSetup) -> None:
        self.model = TokenSession(setup)
        self.model.observe(setup.first.observation)

    async def run(self, episode: Episode) -> None:
        previous = None
        while not episode.state.done:
            action = action_from(await self.model.query())
            tools = episode.tools
            state = await episode.step(action)
            if episode.tools != tools:
                self.model.offer(episode.tools)
            self.model.observe(state.observation)
            if action == previous:
                return
            previous = action
