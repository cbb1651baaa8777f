"""Finds the turn of a trajectory that solves its task, since a prefix must end before that turn.

Many trajectories go on after it, with a check of the result or a closing reply. A group that was
given the solving turn would earn its full reward for nothing.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from forkgym.episode import State
from forkgym.records import is_solved

ScoreAfter = Callable[[int], Awaitable[State]]
"""Plays this many turns of the trajectory on a new episode, and returns its scored state."""


async def turns_before_solved(
    reached: State, length: int, score_after: ScoreAfter, min_reward: float | None
) -> int:
    """Return the most turns, up to those that led to `reached`, that leave something to earn.

    `length` is the number of turns in the whole trajectory.
    """
    if not is_solved(vars(reached), min_reward):
        return reached.turn
    # A reward that adds up over the turns can pass while the rest would still raise it.
    final = await score_after(length)
    if not final.done and final.turn < length:  # The rest needs sub-agents, and cannot be scored.
        return reached.turn

    def is_complete(state: State) -> bool:
        return is_solved(vars(state), min_reward) and state.reward >= final.reward

    # A task that begins with its full reward asks the model to keep it.
    if not is_complete(reached) or is_complete(await score_after(0)):
        return reached.turn
    usable, most = 0, reached.turn - 1
    trial = most
    while usable < most:
        usable, most = (
            (usable, trial - 1) if is_complete(await score_after(trial)) else (trial, most)
        )
        trial = (usable + most + 1) // 2
    return usable
