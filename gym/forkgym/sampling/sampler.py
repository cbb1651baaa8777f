"""Turns a task into rollouts by running an agent or a search. It neither stores nor streams."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

import orjson

from forkgym.agents.catalog import RunFacts, agent_for
from forkgym.agents.model_session import ModelSession, TokenSession
from forkgym.agents.parallel_threads_agent import ThreadedSession
from forkgym.agents.protocol import Agent, AgentSetup, ForkableAgent
from forkgym.agents.rollout import build_rollout, failure_from, run_rollout
from forkgym.agents.subagents import play_with_subagents
from forkgym.concurrency import gather_or_cancel
from forkgym.endings import StopReason
from forkgym.engines.hosted_api import HostedModel
from forkgym.engines.protocol import Engine
from forkgym.engines.rate_limiter import RateLimiter
from forkgym.environment import Action, Task
from forkgym.episode import Episode, Failure, State, TimeLimits
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.episodes.registry import EpisodeRegistry
from forkgym.episodes.search_capacity_reservation import Reservation
from forkgym.episodes.served_environment import ServedEnvironment
from forkgym.episodes.subagent_episode_access import LiveWorld
from forkgym.errors import BadRequest, GymError
from forkgym.records import Rollout, Shaping, Tree
from forkgym.runtimes.forking.volatile_text import VolatileText
from forkgym.sampling.prefixes.member_episodes import member_episode
from forkgym.sampling.prefixes.playback import PrefixPlayer, Start
from forkgym.sampling.prefixes.trajectory import GivenPrefix, Prefix
from forkgym.sampling.retries import with_retries
from forkgym.sampling.sampler_settings import SamplerSettings
from forkgym.sampling.search.delivered_tree import new_node, new_tree
from forkgym.sampling.search.expansion import TreeExpansion
from forkgym.sampling.search.mcts import Mcts
from forkgym.sampling.search.process_reward import ProcessReward, ProcessRewardError
from forkgym.sampling.search.tree_sampler import TreeSampler
from forkgym.sampling.thread_tree import thread_tree
from forkgym.seeds import derive_seed


@dataclass(frozen=True, slots=True)
class Assignment:
    """Names the task of one group. `solution` is set only in a run of reference solutions."""

    env: ServedEnvironment
    split: str
    task: Task
    solution: Sequence[Action] | None = None
    shaping: Shaping | None = None
    prefix: Prefix | None = None
    part: int = 0
    """This numbers the part of the run's mix that the task belongs to."""


@dataclass
class Sample:
    """Holds a single rollout, all the leaves of a search, or all the members after one prefix."""

    rollouts: list[Rollout]
    tree: Tree | None = None
    turns: list[tuple[bytes, int]] = field(default_factory=list)
    """For GiGPO, this holds each turn's observation and the number of tokens in its reply."""
    members: Sequence[Sample] = ()
    """If the rollouts were forked from a prefix, this has the sample of each."""
    prefix: GivenPrefix | None = None

    @property
    def failure(self) -> Failure | None:
        """The first rollout's failure if every rollout failed, and otherwise None."""
        failures = [rollout["failure"] for rollout in self.rollouts]
        return failures[0] if all(failures) else None


OutsideAgent = Callable[[LiveEpisode, AgentSetup], Awaitable[Rollout]]
"""Lets a program outside this process play an episode, and returns the scored rollout."""


class Sampler:
    """Samples the members of one run's groups in this process."""

    def __init__(
        self,
        settings: SamplerSettings,
        registry: EpisodeRegistry,
        engine: Engine | HostedModel | None,
        process_reward: ProcessReward | None = None,
        outside_agent: OutsideAgent | None = None,
    ) -> None:
        self._settings, self._registry, self._engine = settings, registry, engine
        self._process_reward, self._outside_agent = process_reward, outside_agent
        rate = settings.group.request_rate
        self.rate_limiter = RateLimiter(rate) if rate else None

    async def sample(self, assignment: Assignment, seed: int, sampling_seed: int) -> Sample:
        """Sample one member. The environment gets `seed`, and the model gets `sampling_seed`."""
        settings = self._settings.replace(seed=sampling_seed)
        if settings.group.searches:
            return await self._search(assignment, seed, settings)
        if assignment.prefix:
            return await self._fork_group(assignment, seed, settings)
        env, split, task = assignment.env, assignment.split, assignment.task
        began = time.monotonic()
        async with self._registry.borrowed(env, split, task, seed) as episode:
            reset = round(time.monotonic() - began, 4)
            if self._outside_agent:
                setup = AgentSetup(
                    episode.state, episode.tools, settings.rollout, self._engine, self.rate_limiter
                )
                rollout = await self._outside_agent(episode, setup)
                rollout["timings"]["reset"] = reset
                return Sample([rollout])
            agent = self._new_agent(assignment, episode, settings)
            sample = await self._play(agent, episode, settings)
        sample.rollouts[0]["timings"]["reset"] = reset
        return sample

    async def _fork_group(
        self, assignment: Assignment, seed: int, settings: SamplerSettings
    ) -> Sample:
        """Play the prefix once, and then every member on a fork. A retry takes another fork."""
        env, split, task = assignment.env, assignment.split, assignment.task
        size, began = settings.group.group_size, time.monotonic()

        async def attempt(number: int) -> Sample:
            own, asked = settings.replace(seed=derive_seed(first_seed, number)), time.monotonic()
            try:
                async with member_episode(reservation, start, split, task) as episode:
                    waited = time.monotonic() - asked + played
                    at = replace(start, episode=episode)
                    sample = await self._play(self._agent_at(at, assignment, own), episode, own)
            except (GymError, OSError) as error:
                return failed_sample(env, settings, failure_from(error))
            sample.rollouts[0]["timings"]["reset"] = round(waited, 4)
            return sample

        async with self._registry.reserved(env, size + 1) as reservation:
            start = await self._start(reservation, assignment, seed, settings)
            first_seed, played = settings.rollout.seed, time.monotonic() - began
            members = await gather_or_cancel(
                with_retries(partial(attempt, number), lambda sample: sample.failure)
                for number in range(size)
            )
        rollouts = [member.rollouts[0] for member in members]
        start.note_in(rollouts, [member.tree for member in members])
        return Sample(rollouts, members=members, prefix=start.given)

    async def _start(
        self, reservation: Reservation, assignment: Assignment, seed: int, settings: SamplerSettings
    ) -> Start:
        """Reset an episode, and play the assignment's prefix on it if there is one."""

        async def has_room(start: Start) -> bool:
            return await self._agent_at(start, assignment, settings).model.has_room_after_prefix()

        split, task = assignment.split, assignment.task
        player = PrefixPlayer(reservation, split, task, settings, has_room)
        return await player.start(assignment.prefix, seed)

    def _agent_at(
        self,
        start: Start,
        assignment: Assignment,
        settings: SamplerSettings,
        pauses: Sequence[str] = (),
    ) -> Agent:
        if not start.turns:
            return self._new_agent(assignment, start.episode, settings, pauses)
        first = replace(start.episode.state, observation=start.opening.observation)
        agent = self._new_agent(assignment, start.episode, settings, pauses, first)
        agent.model.give(start.turns)
        return agent

    async def _play(self, agent: Agent, episode: LiveEpisode, settings: SamplerSettings) -> Sample:
        sample = Sample([rollout := await run_rollout(agent, episode, settings.rollout)])
        if isinstance(model := agent.model, ThreadedSession):
            sample.tree = tree = thread_tree(model)
            rollout["tokens"] = {"total": tree["tokens"], "critical_path": model.critical_path}
        elif settings.group.advantage == "gigpo" and isinstance(model, TokenSession):
            turns = model.given_turns + len(model.reply_indexes)
            if not rollout["failure"] and turns != episode.state.turn:
                raise BadRequest(
                    f"The agent {type(agent).__name__} does not play each reply as one turn, "
                    "which gigpo needs. Choose another advantage."
                )
            sample.turns = _gigpo_turns(model, episode.env.volatile)
        return sample

    async def _search(self, assignment: Assignment, seed: int, settings: SamplerSettings) -> Sample:
        env, task, scorer = assignment.env, assignment.task, self._process_reward
        name, began = settings.group.sampler, time.monotonic()
        async with self._registry.reserved(env, settings.search.max_forks) as reservation:
            start = await self._start(reservation, assignment, seed, settings)
            episode, reset = start.episode, time.monotonic() - began
            pauses = [*filter(None, settings.search.step_stop or env.step_stop)]
            agent = self._agent_at(start, assignment, settings, pauses)
            if not isinstance(agent, ForkableAgent):
                raise BadRequest(
                    f"The agent {type(agent).__name__} cannot be forked, so the sampler "
                    f"{name} cannot search with it. Use the sampler linear."
                )
            tree = TreeExpansion(agent, episode, reservation, settings)
            failure, timeout = episode.state.failure, settings.rollout.step_timeout
            score = partial(scorer.score, env.name, task, timeout=timeout) if scorer else None
            mcts = (
                Mcts(tree, settings.search, score, assignment.shaping) if name == "mcts" else None
            )
            try:
                if not failure:
                    stopped = await (mcts or TreeSampler(tree, settings)).run()
            except ProcessRewardError as error:
                failure = failure_from(error)
        if failure:
            return failed_sample(env, settings, failure)
        nodes, rollouts = tree.export()
        delivered = new_tree(name, nodes, stopped, tree.calls, tree.tokens)
        seconds = tree.seconds | {"reset": reset}
        delivered["timings"] = {part: round(spent, 4) for part, spent in seconds.items()}
        start.note_in(rollouts, [delivered])
        return Sample(rollouts, delivered, prefix=start.given)

    def _new_agent(
        self,
        assignment: Assignment,
        episode: LiveEpisode,
        settings: SamplerSettings,
        pauses: Sequence[str] = (),
        first: State | None = None,
    ) -> Agent:
        delegates = assignment.env.subagent_worlds and self._engine
        setup = AgentSetup(
            first=first or episode.state,
            tools=episode.tools,
            settings=settings.rollout,
            engine=self._engine,
            rate_limiter=self.rate_limiter,
            solution=assignment.solution or (),
            seed_was_given="seed" in self._settings.rollout.model_fields_set,
            pauses=pauses,
            threads=settings.search,
            step_with_subagents=self._step_with_subagents if delegates else None,
        )
        return agent_for(RunFacts(assignment.env.name, self._engine, settings.group.sampler), setup)

    async def _step_with_subagents(
        self, model: ModelSession, episode: Episode, action: Action, limits: TimeLimits
    ) -> State:
        return await play_with_subagents(model, LiveWorld(self._registry, episode, limits), action)


def failed_sample(env: ServedEnvironment, settings: SamplerSettings, failure: Failure) -> Sample:
    """Return a placeholder for a member that failed and left nothing worth keeping."""
    blank = LiveEpisode(env, lambda _: None).state
    sample = Sample([build_rollout(blank, blank, [], StopReason.FAILED, failure)])
    if settings.group.sampler != "linear":
        nodes = [new_node(None, "root"), new_node(0, "end")]
        nodes[1]["rollout"] = 0
        sample.tree = new_tree(settings.group.sampler, nodes, "failed", 0, 0)
    return sample


def lost_sample(assignment: Assignment, settings: SamplerSettings, failure: Failure) -> Sample:
    """Return a placeholder for all that `Sampler.sample` would have returned."""
    if not assignment.prefix or settings.group.searches:
        return failed_sample(assignment.env, settings, failure)
    size = settings.group.group_size
    members = [failed_sample(assignment.env, settings, failure) for _ in range(size)]
    return Sample([member.rollouts[0] for member in members], members=members)


def _gigpo_turns(model: TokenSession, volatile: VolatileText) -> list[tuple[bytes, int]]:
    """Return each turn's observation as a comparable key, with the length of its reply."""
    turns, start = [], 0
    if model.given_turns and model.reply_indexes:  # Only the prefix's last observation is a state.
        before = model.messages[: model.reply_indexes[0]]
        start = max(n for n, message in enumerate(before) if message["role"] == "assistant") + 1
    # A summary that no reply followed counts with the last turn.
    ends = pairwise([0, *model.turn_ends[:-1], len(model.calls)])
    for end, (first_call, last_call) in zip(model.reply_indexes, ends, strict=False):
        seen = [(m["role"], volatile.removed_from(m["content"])) for m in model.messages[start:end]]
        tokens = sum(len(call.sampled) for call in model.calls[first_call:last_call])
        turns.append((orjson.dumps(seen), tokens))
        start = end + 1
    return turns
