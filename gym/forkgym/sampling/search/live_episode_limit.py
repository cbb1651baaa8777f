"""Keeps the live episodes of one search within the number that the search has reserved."""

from __future__ import annotations

import contextlib
import math
from collections import Counter

from forkgym.endings import StopReason
from forkgym.environment import Action
from forkgym.episode import State, TimeLimits
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.episodes.search_capacity_reservation import Reservation
from forkgym.episodes.subagent_episode_access import replay_turn
from forkgym.errors import GymError
from forkgym.runtimes.forking.replay import (
    ADVICE,
    Diverged,
    RecordedTurn,
    replay_turns,
    same_outcome,
)
from forkgym.runtimes.protocol import InstanceLost
from forkgym.sampling.search.node import Node


class LiveForks:
    """Gives a search an episode in the state of any node.

    Some nodes hold a fork of the episode. Any other node is reached by replaying the actions from
    its nearest ancestor that holds one.
    """

    def __init__(
        self, reservation: Reservation, root: Node, episode: LiveEpisode, timeout: float
    ) -> None:
        self._reservation, self._root, self._timeout = reservation, root, timeout
        self._held = {root: episode}
        self._being_copied: Counter[Node] = Counter()
        self._claims: Counter[Node] = Counter()
        self._fork_errors: dict[Node, str] = {}

    @property
    def can_claim(self) -> bool:
        """True if a claim still leaves one episode for the root and one to play in."""
        return len(self._claims) < self._reservation.size - 2

    async def claim(self, node: Node) -> bool:
        """Keep a fork of `node` until one more branch has copied it. Return False if it is lost."""
        if (alive := await self.restore(node)) and node.last_turn is not self._root:
            self._claims[node.last_turn] += 1
        return alive

    def drop_claims(self) -> None:
        """Drop the claims of branches that failed before they copied their fork."""
        self._claims.clear()

    async def take(self, node: Node) -> LiveEpisode:
        """Return a new episode in the state of `node`. The caller must discard it."""
        while not self._reservation.free:
            spare, in_use = self._lowest_priority(), len(self._held) < self._reservation.size
            if spare and (spare.priority < math.inf or not in_use):
                await self._held.pop(spare).discard()
            else:
                await self._reservation.changed()
        episode, turns, base = self._reservation.episode(), [], node.last_turn
        while base not in self._held:
            assert base.parent
            turns.append(base)
            base = base.parent.last_turn
        try:
            await self._copy(base, episode)
            await self._replay(turns[::-1], episode, self._fork_errors.get(node.last_turn))
        except BaseException:
            await episode.discard()
            raise
        if node.last_turn in self._claims:
            self._claims -= Counter([node.last_turn])
            if node.last_turn not in self._claims:  # The waiting branches need its place.
                node.last_turn.priority = -math.inf
                self._reservation.wake()
        return episode

    async def offer(self, node: Node, episode: LiveEpisode) -> None:
        """Keep a fork of `episode` for `node`, if there is room or `node` outranks a holder."""
        node = node.last_turn
        if node in self._held:
            return
        spare = None if self._reservation.free else self._lowest_priority()
        if spare and spare.priority < node.priority:
            await self._held.pop(spare).discard()
        if self._reservation.free:
            twin = self._reservation.episode()
            try:
                await episode.branch([twin])
            except (GymError, OSError) as error:  # `take` reports this if it needs the node.
                self._fork_errors[node] = str(error)
                await twin.discard()
            else:
                await self._hold(node, twin)

    async def restore(self, node: Node) -> bool:
        """Make `node` hold a fork. Return False if it has none and the replay diverges."""
        if node.last_turn not in self._held:
            with contextlib.suppress(GymError, OSError):  # The branch will fail and report these.
                try:
                    await self._hold(node.last_turn, await self.take(node))
                except Diverged as error:
                    node.lost_reason = str(error)
        return not node.lost

    async def _hold(self, node: Node, episode: LiveEpisode) -> None:
        if self._held.setdefault(node, episode) is not episode:
            await episode.discard()
        self._reservation.wake()

    def _lowest_priority(self) -> Node | None:
        """Return the node whose fork should be given up next, if any can be."""
        kept = {self._root, *self._claims}
        spare = (n for n in self._held if n not in kept and not self._being_copied[n])
        return min(spare, key=lambda node: node.priority, default=None)

    async def _copy(self, node: Node, episode: LiveEpisode) -> None:
        self._being_copied[node] += 1
        try:
            await self._held[node].branch([episode])
        finally:
            self._being_copied[node] -= 1
            self._reservation.wake()

    async def _replay(self, path: list[Node], episode: LiveEpisode, fork_error: str | None) -> None:
        """Replay the actions on `path`, and check that each gives the same outcome as before.

        `fork_error` says why the target node has no fork. It is None if there was just no room.
        """

        async def play(action: Action) -> object:
            steps = path[-1].agent.model.subagents.steps
            state = await replay_turn(episode, action, steps, TimeLimits(self._timeout, math.inf))
            if state.stop_reason == StopReason.TIMEOUT:
                raise InstanceLost(
                    "A step that was replayed for a search did not return within step_timeout."
                )
            if state.failure:
                raise GymError(state.failure["message"], code=state.failure["kind"])
            return _outcome(state)

        turns, check = map(_recorded_turn, path), same_outcome(episode.env.volatile)
        try:
            await replay_turns(turns, play, check, episode.state.turn + 1)
        except Diverged as error:
            diverged = f"replay diverged {error}"
            if fork_error:
                raise Diverged(
                    f"A node could not be forked. {fork_error} The search's {diverged}"
                ) from None
            raise Diverged(
                f"A search had no room to keep a fork of a node, and its {diverged} Raise "
                f"max_forks, or make replays exact. {ADVICE}"
            ) from None


def _recorded_turn(node: Node) -> RecordedTurn:
    assert node.action
    return RecordedTurn(node.action, _outcome(node.agent.state), node.service_calls)


def _outcome(state: State) -> object:
    """Return the part of `state` that a replay must reproduce."""
    return (state.observation, state.done, *filter(None, [state.player]))
