"""Plays an episode's actions again, and checks that each leads to the same outcome as before.

Forks by replay, recovery of a lost instance, search and `gym rescore` all use `replay_turns`.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

from forkgym.endings import FailureKind
from forkgym.environment import Action, Message, Step
from forkgym.errors import Conflict
from forkgym.runtimes.forking.volatile_text import VolatileText
from forkgym.runtimes.protocol import BackendFailure, EnvironmentFailure, InstanceLost
from forkgym.runtimes.service_calls.call_scope_and_replay import calls_of_last_step
from forkgym.runtimes.service_calls.recording import RecordedCalls, replayed_calls

ADVICE = (
    "Make the environment depend only on its task, seed and actions, and list text that may "
    "differ, such as timings, in its volatile_patterns. `gym check` tests this."
)

Play = Callable[[Action], Awaitable[Any]]
"""Plays one action, and returns its outcome in the form in which outcomes were recorded."""

Check = Callable[[int, Any, Any], None]
"""Gets a turn's number, its recorded outcome and its new one. Raises `Diverged` if they differ."""


class Diverged(Conflict):
    """The same actions led to another state, so a fork or a score would be of another episode."""

    code = FailureKind.REPLAY_DIVERGED.value


class RecordedTurn(NamedTuple):
    action: Action
    outcome: Any
    calls: RecordedCalls | None = None
    """A replay gets the replies to these service calls. With None, it makes its calls anew."""


async def replay_turns(
    turns: Iterable[RecordedTurn], play: Play, check: Check, first_turn: int = 1
) -> None:
    """Play each turn again, and raise `Diverged` at the first that differs or that raises.

    `InstanceLost` and `BackendFailure` are passed on, because they say nothing about whether the
    episode is repeatable.
    """
    for number, (action, recorded, calls) in enumerate(turns, first_turn):
        token = replayed_calls.set(calls)
        try:
            outcome = await play(action)
        except (InstanceLost, BackendFailure):
            raise
        except EnvironmentFailure as error:
            raise Diverged(f"at turn {number}: it raised {error!s:.300}.") from None
        finally:
            replayed_calls.reset(token)
        check(number, recorded, outcome)


def same_outcome(volatile: VolatileText | None = None) -> Check:
    """Return the usual check. Its message continues the words "the replay diverged"."""
    return lambda turn, before, now: compare(f"at turn {turn}: the step", before, now, volatile)


class ReplayLog:
    """Records an episode's first observation and its turns, to replay them on a new instance."""

    def __init__(self, opening: list[Message], volatile: VolatileText) -> None:
        self._opening, self._volatile = [dict(message) for message in opening], volatile
        self.turns: list[RecordedTurn] = []

    def record(self, action: Action, outcome: Any, calls: RecordedCalls | None = None) -> None:
        """Add the step that has just returned. Give its `calls` if another process served them."""
        self.turns.append(RecordedTurn(action, outcome, calls or calls_of_last_step()))

    def copy(self) -> ReplayLog:
        log = ReplayLog(self._opening, self._volatile)
        log.turns = list(self.turns)
        return log

    async def replay(self, opening: list[Message], play: Play) -> None:
        """Check a new instance's first observation, and then replay every turn through `play`."""
        compare("at the reset: the first observation", self._opening, opening, self._volatile)
        await replay_turns(self.turns, play, same_outcome(self._volatile))


def outcome_of(step: Step) -> dict[str, Any]:
    """Return what a replay must repeat. `info` often holds timings, and the model never sees it."""
    assert isinstance(step.observation, list)
    messages = [dict(message) for message in step.observation]
    outcome: dict[str, Any] = {
        "observation": messages,
        "done": step.done,
        "truncated": step.truncated,
    }
    if step.delegation:
        outcome["delegation"] = dataclasses.asdict(step.delegation)
    return outcome | {"player": step.player} if step.player else outcome


def ungradable_after_timeout(divergence: Diverged) -> EnvironmentFailure:
    """Return the error for an episode that hung in a step and cannot be replayed up to that step.

    The episode gets the default rewards. A failure would let a policy avoid a zero by hanging.
    """
    return EnvironmentFailure(
        "Its last step did not finish, so the earlier steps were replayed to score them, but "
        f"the replay diverged {divergence} {ADVICE}",
        kind="ungradable",
    )


def compare(what: str, before: Any, now: Any, volatile: VolatileText | None = None) -> None:
    """Raise `Diverged` if the two values differ in more than volatile text."""
    if volatile and before != now:
        before, now = volatile.removed_from(before), volatile.removed_from(now)
    if before != now:
        was, found = _excerpts(before, now)
        raise Diverged(f"{what} is now {found}, and was {was}.")


def difference(first: Any, second: Any) -> str:
    """Show the two values, starting a little before the first place where they differ.

    >>> difference("x" * 99 + "a", "x" * 99 + "b")
    "...xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxa' against ...xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxb'"
    """
    return " against ".join(_excerpts(first, second))


def _excerpts(first: Any, second: Any) -> list[str]:
    texts = [repr(first), repr(second)]
    start = max(0, len(os.path.commonprefix(texts)) - 30)  # noqa: RUF071
    return [
        f"{'...' * bool(start)}{text[start : start + 90]}{'...' * (len(text) > start + 90)}"
        for text in texts
    ]
