"""Replays a saved rollout on a new episode, and checks that it gives the same observations."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Sequence

from forkgym.analysis.saved_groups import Saved
from forkgym.endings import StopReason
from forkgym.environment import Action, Message
from forkgym.episode import State, action_from
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.episodes.observation_comparison import check_same
from forkgym.episodes.subagent_episode_access import from_saved, replay_turn
from forkgym.errors import BadRequest
from forkgym.records import players_of
from forkgym.runtimes.forking.replay import Diverged, RecordedTurn, replay_turns
from forkgym.runtimes.forking.volatile_text import VolatileText

ENVIRONMENT_STOP_REASONS = (StopReason.DONE, StopReason.TRUNCATED)


class _EpisodeFailed(Exception):
    """Stops a replay whose episode has failed. The episode's final state holds the failure."""


async def replay(
    episode: LiveEpisode,
    rollout: Saved,
    volatile: VolatileText,
    *,
    new_last_observation: bool = False,
) -> tuple[State, list[Message]]:
    """Replay `rollout` on a new episode. Return the final state and the rollout's messages.

    The state is scored or has failed. The messages differ from the saved ones only in the last
    observation, and only if that was missing or if `new_last_observation` allows a new one.
    """
    is_game = bool(players_of(rollout))
    if is_game and new_last_observation:
        raise BadRequest("A game's last observation cannot be replaced. Leave that flag out.")
    replayer = Replayer(episode, rollout, volatile, new_last_observation)
    await replayer.run()
    return await episode.close(), rollout["messages"] if is_game else replayer.messages


def _whole_game(rollout: Saved) -> list[Message]:
    """Merge the players' conversations into one, in which an observation follows each action."""
    movers = [turn["agent"] for turn in rollout["turns"]]
    unread = {player["name"]: deque(player["messages"]) for player in players_of(rollout)}
    movers = [name for name in movers if name in unread]
    merged: list[Message] = []
    for number, name in enumerate(movers):
        own, moves_left = unread[name], movers[number:].count(name)
        # An opening may hold example replies, so a move is found by counting from the end.
        while own and sum(message["role"] == "assistant" for message in own) >= moves_left:
            merged.append(own.popleft())
        while own and own[0]["role"] == "tool":
            merged.append(own.popleft())
    return [*merged, *(message for own in unread.values() for message in own)]


class Replayer:
    """Plays a saved rollout's actions, and leaves the episode open.

    A subclass can watch each turn in `play`, and go on after a difference in `check`.
    """

    def __init__(
        self,
        episode: LiveEpisode,
        rollout: Saved,
        volatile: VolatileText,
        new_last_observation: bool = False,
    ) -> None:
        self._episode, self._rollout, self._volatile = episode, rollout, volatile
        self._new_last_observation = new_last_observation
        self._subagent_steps = [*map(from_saved, rollout.get("subagent_steps", ()))]
        self.messages = _whole_game(rollout) if players_of(rollout) else rollout["messages"]

    async def run(self) -> None:
        """Replay to the end, or until the episode fails. Raise `Diverged` at a difference."""
        with contextlib.suppress(_EpisodeFailed):
            await self._replay_all()

    async def play(self, action: Action) -> State:
        """Play one action of the main agent or a player, with what its sub-agents did."""
        return await replay_turn(self._episode, action, self._subagent_steps)

    def check(self, what: str, saved: Sequence[Message], fresh: Sequence[Message]) -> None:
        """Raise `Diverged` if the latest observation is not the saved one."""
        check_same(what, saved, fresh, self._volatile)

    async def _replay_all(self) -> None:
        state = self._episode.state
        if state.failure:
            raise _EpisodeFailed
        opening, turns = split_into_turns(self.messages, len(state.observation))
        self.check("The first observation", opening, state.observation)
        if turns:
            await replay_turns(turns[:-1], self._play, self._check_turn)
            await self._replay_last_turn(turns[-1])
        self._check_ending()

    async def _play(self, action: Action) -> list[Message]:
        self._check_not_over()
        state = await self.play(action)
        if state.failure:
            raise _EpisodeFailed
        return state.observation

    async def _replay_last_turn(self, turn: RecordedTurn) -> None:
        """The last observation may be missing or be replaced, as the policy never acted on it."""
        action, saved = turn.action, turn.outcome
        if not saved and self._rollout["stop_reason"] == StopReason.TIMEOUT:
            self._check_not_over()
            return  # This step was cut off and undone, so it earned nothing.
        observation = await self._play(action)
        state = self._episode.state
        if not saved and self._rollout["failure"]:  # This is the step that had failed.
            if not state.done:
                raise Diverged(f"The policy never saw what follows turn {state.turn}.")
        else:
            try:
                self._check_turn(state.turn, saved, observation)
                return
            except Diverged as error:
                if not self._new_last_observation:
                    raise Diverged(
                        f"{error} The policy never acted on it, so if the new grader words it "
                        "differently, pass --new-last-observation."
                    ) from None
        self.messages = [*self.messages[: len(self.messages) - len(saved)], *observation]

    def _check_not_over(self) -> None:
        if (state := self._episode.state).done:
            raise Diverged(f"The episode now ends after turn {state.turn}, and it went on before.")

    def _check_ending(self) -> None:
        state, stop_reason = self._episode.state, self._rollout["stop_reason"]
        before = stop_reason if stop_reason in ENVIRONMENT_STOP_REASONS else None
        if not self._rollout["failure"] and state.stop_reason != before:
            raise Diverged(
                f"After turn {state.turn} the episode is now {state.stop_reason or 'not over'}, "
                f"and it was {before or 'not over'}."
            )

    def _check_turn(self, turn: int, saved: Sequence[Message], fresh: Sequence[Message]) -> None:
        self.check(f"The observation after turn {turn}", saved, fresh)


def split_into_turns(
    messages: Sequence[Message], opening_length: int
) -> tuple[list[Message], list[RecordedTurn]]:
    """Return the first observation, which may hold example replies, and the turns."""
    opening = observation = list(messages[:opening_length])
    turns = []
    for message in messages[opening_length:]:
        if message["role"] == "assistant":
            observation = []
            turns.append(RecordedTurn(action_from(message), observation))
        else:
            observation.append(message)
    return opening, turns
