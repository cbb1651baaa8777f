"""Rebuilds an episode's state after the process or container that held it has been lost.

A step counts only once its state can be rebuilt: by replaying the step, or from a standby, which
is an idle fork taken after the step. A step that loses its process is therefore simply undone.
Any runtime can use this for anything that it can fork.

A standby can cost more than the step itself, because the episode must then copy every memory page
that it writes. So replay is preferred for the steps that allow it.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Awaitable, Callable
from typing import Any, Generic, Protocol, Self, TypeVar

from forkgym.environment import Action, Step
from forkgym.runtimes.forking.replay import Diverged, RecordedTurn, replay_turns, same_outcome
from forkgym.runtimes.protocol import BackendFailure, EnvironmentFailure
from forkgym.runtimes.return_value_checks import answer
from forkgym.runtimes.service_calls.call_scope_and_replay import calls_of_last_step

MAX_REPLAY_SECONDS = 2.0  # A standby is due once the steps since the last one took this long.
LOSSES = ("timeout", "crash", "memory", "error", "unrestorable")  # The values of info["lost"].
UNDONE = "Nothing that it did was kept: the episode goes on from its state before this step."
UNDONE_AFTER_WAIT = "What it did after its sub-agents returned was undone. The rest was kept."


class Unrestorable(Exception):
    """No standby is left, and a replay does not lead to the same state."""


class Forkable(Protocol):
    """Holds an episode's state, as a process does. It ends when its last holder releases it."""

    async def fork(self) -> Self: ...

    def hold(self) -> object: ...

    def release(self) -> None: ...


F = TypeVar("F", bound=Forkable)


class Recovery(Generic[F]):
    """Keeps one episode's turns and its latest standby.

    `start` resets a new process with the episode's task and seed. `play` plays one action in a
    process and returns its outcome, which must equal the outcome that was given to `record`.
    """

    def __init__(
        self, start: Callable[[], Awaitable[F]], play: Callable[[F, Action], Awaitable[Any]]
    ) -> None:
        self._start, self._play = start, play
        self._turns: tuple[RecordedTurn, ...] = ()
        self.standby: F | None = None
        self._standby_turn = 0
        self._replay_seconds = 0.0

    def replay_is_too_slow(self, step_seconds: float) -> bool:
        """Return whether one more step of this duration calls for a new standby."""
        return self._replay_seconds + step_seconds > MAX_REPLAY_SECONDS

    def record(self, action: Action, outcome: Any, step_seconds: float) -> None:
        self._turns += (RecordedTurn(action, outcome, calls_of_last_step()),)
        self._replay_seconds += step_seconds

    def keep_standby(self, standby: F) -> None:
        """Take over a fork that is in the state after the last recorded turn."""
        self.release()
        self.standby, self._standby_turn, self._replay_seconds = standby, len(self._turns), 0.0

    async def restore(self) -> F:
        """Return a new process in the state after the last recorded turn."""
        process, turn = None, 0
        if self.standby:
            with contextlib.suppress(EnvironmentFailure):
                process, turn = await self.standby.fork(), self._standby_turn
        if process is None:
            process = await self._start()
        play = functools.partial(self._play, process)
        try:
            await replay_turns(self._turns[turn:], play, same_outcome(), turn + 1)
        except BaseException as error:
            process.release()
            if isinstance(error, Diverged):
                raise Unrestorable(f"the replay diverged {error}") from None
            if isinstance(error, EnvironmentFailure) and not isinstance(error, BackendFailure):
                raise Unrestorable(f"the replay failed: {error}") from None
            raise
        return process

    def fork(self) -> Recovery[F]:
        """Return the recovery for a fork of the episode. The two share the current standby."""
        if self.standby:
            self.standby.hold()
        return copy.copy(self)

    def release(self) -> None:
        standby, self.standby = self.standby, None
        if standby:
            standby.release()


def undone_step(action: Action, cause: str, explanation: str) -> Step:
    """Return the step that tells the policy that its action was undone. `cause` is in `LOSSES`."""
    undone = UNDONE if action.results is None else UNDONE_AFTER_WAIT
    return Step(answer(action, f"{explanation} {undone}"), info={"lost": cause})


def unrestorable_step(action: Action) -> Step:
    """Return the step that ends an episode whose state could not be rebuilt."""
    text = "The episode's process was lost and cannot be restored, so the episode ends."
    return Step(answer(action, text), truncated=True, info={"lost": "unrestorable"})
