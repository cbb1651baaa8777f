"""Lists the agents, each with the condition under which a run uses it."""

from collections.abc import Callable
from typing import NamedTuple

from forkgym.agents.default import DefaultAgent
from forkgym.agents.hosted_model import HostedAgent
from forkgym.agents.parallel_threads_agent import ThreadedAgent
from forkgym.agents.protocol import Agent, AgentSetup
from forkgym.agents.reference import ReferenceAgent
from forkgym.agents.self_play import seated
from forkgym.engines.hosted_api import HostedModel
from forkgym.engines.protocol import Engine


class RunFacts(NamedTuple):
    """Holds what the choice of an agent may depend on."""

    env: str
    """The name of the task's environment."""
    engine: Engine | HostedModel | None
    """The model, or None in a run of reference solutions."""
    sampler: str


class AgentEntry(NamedTuple):
    """Says how an agent is built, and when it applies."""

    build: Callable[[AgentSetup], Agent]
    matches: Callable[[RunFacts], bool]


# The first match wins. An agent that samples tokens belongs just above the last entry.
AGENTS = [
    AgentEntry(ReferenceAgent, lambda run: run.engine is None),
    AgentEntry(HostedAgent, lambda run: isinstance(run.engine, HostedModel)),
    AgentEntry(ThreadedAgent, lambda run: run.sampler == "threads"),
    AgentEntry(DefaultAgent, lambda run: True),
]


def agent_for(run: RunFacts, setup: AgentSetup) -> Agent:
    """Build the first agent in `AGENTS` that matches `run`, for each player if there are any."""
    return seated(next(entry for entry in AGENTS if entry.matches(run)).build, setup)
