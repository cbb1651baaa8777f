"""Grows a search tree by querying the model at a node and taking the action that it returns.

A `stop` text that spans the end of a step cuts the reply's text there, but its tokens run on to the
end of the next step.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from forkgym.agents.model_session import TokenSession
from forkgym.agents.protocol import ForkableAgent
from forkgym.agents.rollout import LimitedEpisode, failure_from, finish_rollout
from forkgym.episode import Failure
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.episodes.search_capacity_reservation import Reservation
from forkgym.records import Rollout, TreeNode
from forkgym.runtimes.forking.replay import Diverged
from forkgym.sampling.retries import with_retries
from forkgym.sampling.sampler_settings import SamplerSettings
from forkgym.sampling.search.delivered_tree import new_node
from forkgym.sampling.search.live_episode_limit import LiveForks
from forkgym.sampling.search.node import Node
from forkgym.seeds import derive_seed

T = TypeVar("T")

Priority = Callable[[Node], float]
"""Given a new node, this returns how much the search wants to keep a fork of its parent."""


class TreeExpansion:
    """Adds nodes to a tree, wherever a search directs it to.

    A branch that fails is retried from its last node. If it fails again, it ends in a failed leaf.
    """

    def __init__(
        self,
        agent: ForkableAgent,
        episode: LiveEpisode,
        reservation: Reservation,
        settings: SamplerSettings,
    ) -> None:
        self.root = Node(None, "root", agent, settings.rollout.seed)
        self._settings = settings.rollout
        self.forks = LiveForks(reservation, self.root, episode, settings.rollout.step_timeout)
        self.leaves: list[Node] = []
        self.calls = self.tokens = 0
        self.seconds = {"model": 0.0, "environment": 0.0, "forks": 0.0}
        """These add up the work of all branches. `forks` includes the replays of lost states."""

    @property
    def has_scored_leaf(self) -> bool:
        return not all(leaf.failed for leaf in self.leaves)

    async def sample_child(self, parent: Node) -> Node:
        """Query the model at `parent`, and return a child that `follow` has yet to attach."""
        seed = derive_seed(parent.seed, parent.queries)
        parent.queries += 1

        async def query() -> Node:
            node = Node(parent, "end", parent.agent.fork(seed), seed)
            try:
                await node.agent.query()
            except Exception as error:
                node.failure = failure_from(error)
            self.seconds["model"] += node.agent.model.seconds - parent.agent.model.seconds
            return node

        node = await with_retries(query, lambda node: node.failure)
        agent, before = node.agent, parent.agent.model
        if node.failure:
            return node
        calls = agent.model.model_calls()[len(before.model_calls()) :]
        node.tokens = sum(len(call.sampled) for call in calls)
        self.tokens += node.tokens
        if agent.stop_reason:
            return node
        self.calls += len(calls) or 1
        kind, call = "turn" if agent.action else "step", calls[-1] if calls else None
        return Node(parent, kind, agent, seed, call, agent.action, node.tokens)

    async def follow(self, node: Node, more: int | None, priority_of: Priority) -> Node:
        """Attach and play a new child, then continue for up to `more` nodes, and return the last.

        If `more` is None, the branch continues to the end of the episode.
        """
        episode = None
        try:
            while True:
                assert node.parent
                node.parent.children.append(node)
                turn = node.parent.last_turn
                turn.priority = max(turn.priority, priority_of(node))
                if node.kind != "step":
                    episode = await self._play(node, episode)
                if node.rollout or more == 0:
                    break
                node, more = await self.sample_child(node), more and more - 1
            if episode and not node.rollout:
                node.last_turn.priority = max(node.last_turn.priority, priority_of(node))
                await self._timed("forks", self.forks.offer(node, episode))
        finally:
            if episode:
                await episode.discard()
        return node

    def export(self) -> tuple[list[TreeNode], list[Rollout]]:
        """Return the nodes in the form that a group delivers, and the rollouts of the leaves."""
        numbers: dict[Node | None, int] = {}
        nodes: list[TreeNode] = []
        rollouts: list[Rollout] = []
        for number, node in enumerate(self.root.subtree()):
            numbers[node] = number
            inherited = len(node.parent.agent.model.messages) if node.parent else 0
            exported = new_node(
                numbers.get(node.parent),
                node.kind,
                messages=node.agent.model.messages[inherited:],
                text=_partial_text(node),
                tokens=node.tokens,
            )
            exported["samples"], exported["visits"] = node.samples, node.visits
            exported["value"] = node.trained_value
            exported["process_reward"], exported["lost"] = node.process_reward, node.lost
            if node.parent and (player := node.parent.agent.state.player):
                exported["player"] = player
            tools = node.agent.state.tools
            if node.parent and tools is not None and tools != node.parent.agent.state.tools:
                exported["tools"] = tools
            if node.lost:
                exported["lost_reason"] = node.lost_reason
            if node.rollout:
                exported["rollout"] = len(rollouts)
                rollouts.append(node.rollout.copy())
                rollouts[-1]["id"] += f"-{number}"
            nodes.append(exported)
        return nodes, rollouts

    async def _play(self, node: Node, episode: LiveEpisode | None) -> LiveEpisode | None:
        """Take the node's action, and return the episode, or score it and return None if it ends.

        `episode` is in the state of the node's parent. If it is None, a fork is made.
        """
        parent, before = node.parent, node.agent
        assert parent

        async def attempt() -> None:
            nonlocal episode
            agent = node.agent = before.fork(node.seed)
            node.environment_seconds = parent.environment_seconds
            earlier = node.rollout["failure"] if node.rollout else None
            node.rollout, failure = None, None
            try:
                episode = episode or await self._timed("forks", self.forks.take(parent))
                if agent.action:
                    await self._timed("forks", self.forks.offer(parent, episode))
                    await self._step(node, episode)
                    node.service_calls = episode.last_calls
            except Diverged as error:  # If only the retry diverged, report the first failure.
                failure = earlier or failure_from(error)
            except Exception as error:
                failure = failure_from(error)
            if failure or agent.stop_reason:
                node.rollout, episode = await self._finish(node, episode, failure), None

        if node.failure:
            node.rollout = await self._finish(node, None, node.failure)
        else:
            try:
                await with_retries(
                    attempt, lambda _: node.rollout["failure"] if node.rollout else None
                )
            except asyncio.CancelledError:
                if episode:
                    await episode.discard()
                raise
        if node.rollout:
            self.leaves.append(node)
        return episode

    async def _step(self, node: Node, episode: LiveEpisode) -> None:
        limited = LimitedEpisode(episode, self._settings, node.agent)
        before = node.agent.model.subagents.waited
        try:
            await node.agent.step(limited)
        finally:
            node.environment_seconds += limited.seconds
            waited = node.agent.model.subagents.waited - before
            self.seconds["model"] += waited
            self.seconds["environment"] += limited.seconds - waited

    async def _finish(
        self, node: Node, episode: LiveEpisode | None, failure: Failure | None
    ) -> Rollout:
        first, agent = self.root.agent.state, node.agent
        finishing = finish_rollout(
            first, agent.model, episode, agent.stop_reason, failure, node.environment_seconds
        )
        return await self._timed("environment", finishing)

    async def _timed(self, part: str, work: Awaitable[T]) -> T:
        began = time.monotonic()
        try:
            return await work
        finally:
            self.seconds[part] += time.monotonic() - began


def _partial_text(node: Node) -> str:
    """Return the text that this node sampled, if its reply is split over several nodes."""
    model, in_parts = node.agent.model, node.parent and "step" in (node.kind, node.parent.kind)
    if in_parts and node.call and isinstance(model, TokenSession):
        return model.text_of(node.call)
    return ""
