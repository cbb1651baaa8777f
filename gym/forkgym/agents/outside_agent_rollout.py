"""Referees one rollout of an outside agent: its steps, its time, and what its ending means.

The agent is another process, which calls the model and the episode whenever it likes. This module
knows nothing of how that process is started or how its calls arrive.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import replace
from typing import NamedTuple, Protocol, cast

from forkgym.agents.message_clipping import clipped
from forkgym.agents.outside_agent_budgets import BudgetedRecording
from forkgym.agents.outside_agent_clock import AgentClock
from forkgym.agents.protocol import AgentSetup
from forkgym.agents.rollout import failure_from
from forkgym.endings import FailureKind, StopReason
from forkgym.engines.protocol import Engine
from forkgym.environment import Action
from forkgym.episode import Episode, Failure, PlayedTurn, State, TimeLimits, action_from
from forkgym.errors import BadRequest, GymError
from forkgym.records import Rollout

EPISODE_ENDED = "episode_ended"
EXIT_SECONDS = 5.0
"""An agent has this long to exit by itself once nothing can change its rollout."""
ANSWER_SECONDS = 30.0
"""After a budget has run out, an agent that is silent for this long is ended."""
# An agent that has been turned away is ended when it only keeps trying.
MAX_REPEATS, MAX_REFUSALS = 3, 32


class AgentExit(NamedTuple):
    """Says how an agent's process ended. `answer` is played if the episode is still open."""

    answer: Action | None = None
    crash: str | None = None


AgentProcess = Callable[["asyncio.Future[None]"], Awaitable[AgentExit]]
"""Runs the agent until it exits or the future is done, and returns once its processes are gone."""


class ServiceEpisode(Episode, Protocol):
    """Is an episode in this process, which times and notes its own steps."""

    turns: list[PlayedTurn]

    async def step(self, action: Action, *, limits: TimeLimits | None = None) -> State: ...


class OutsideRollout:
    """Is the `Referee` of the agent's model calls, and the only way to its episode."""

    def __init__(self, name: str, episode: ServiceEpisode, setup: AgentSetup) -> None:
        self.episode, self.engine = episode, cast(Engine, setup.engine)
        self.clock, self.recording = AgentClock(), BudgetedRecording(setup, self)
        self.limits = TimeLimits(setup.settings.step_timeout, setup.settings.rollout_timeout)
        self.unresolved: Failure | None = None
        """This fails the rollout, unless it is cleared before the end."""
        self._name, self._settings = name, setup.settings
        self._failure = episode.state.failure  # The reset may have failed.
        self._limit: StopReason | None = None
        self._overflowed = False  # The latest model call did not fit in the context.
        self._told_to_stop = False
        self._refusals: Counter[Hashable] = Counter()
        self._environment_seconds = 0.0
        self._stepping = asyncio.Lock()
        self._loop = asyncio.get_running_loop()
        self._stop: asyncio.Future[None] = self._loop.create_future()
        self._timer: asyncio.TimerHandle | None = None
        self._exit_by: float | None = None

    async def run(self, agent: AgentProcess) -> Rollout:
        """Run the agent, play its answer, and then close and score the episode."""
        ending = AgentExit()
        try:
            if not self.episode.state.done:
                self._check_time()
                ending = await agent(self._stop)
        except (GymError, OSError) as error:
            self.fail(error)
        finally:
            was_ended = self._stop.done()
            self._end_agent()
        self._judge(ending, was_ended)
        if ending.answer is not None and not self._failure:
            with contextlib.suppress(BadRequest):  # The episode has ended, or has no turn left.
                await self.step(ending.answer)
        return await self._finish()

    async def step(self, action: Action) -> State:
        """Play one action, within the run's limits. Concurrent steps take turns."""
        with self.clock.stopped():
            async with self._stepping:
                try:
                    self.check_open()
                    if self._is_out_of_steps:
                        self._limit = self._limit or StopReason.MAX_TURNS
                        raise _ended("it has used up its turns")
                except BadRequest:
                    self.turned_away("step", None)
                    raise
                state = await self.wait_for(self.episode.step(action, limits=self.limits))
        return self.as_seen(state)

    def as_seen(self, state: State) -> State:
        """Return the state after a step as the agent may see it, under `max_observation_tokens`."""
        if limit := self._settings.max_observation_tokens:
            seen = [clipped([each], self.engine.tokenizer, limit)[0] for each in state.observation]
            return replace(state, observation=seen)
        return state

    async def wait_for(self, call: Awaitable[State]) -> State:
        """Wait for a call into the episode or into a fork of it. The failure of either is ours."""
        began = time.monotonic()
        with self.clock.stopped():
            state = await call
        self._environment_seconds += time.monotonic() - began
        self._failure = self._failure or state.failure
        if self._failure or self.episode.state.done:
            self._expect_exit()
        return state

    def unplayed_reply(self) -> Action | None:
        """Return the model's last reply if it is an answer that the episode has not been given.

        A harness that has tools makes side calls without them, such as for a title. Those do not
        count, and nor do the calls of a sub-agent that names itself.
        """
        exchanges = self.recording.without_subagents()
        with_tools = [each for each in exchanges if each.prompter.tools]
        if not exchanges:
            return None
        last = (with_tools or exchanges)[-1]
        action, turns = action_from(last.conversation()[-1]), self.episode.turns
        was_acted_on = turns and turns[-1].began > last.call.finished
        return None if action.tool_calls or was_acted_on else action

    @property
    def is_stopping(self) -> bool:
        return self._told_to_stop or self._overflowed or self._stop.done()

    def check_open(self) -> None:
        if self._failure:
            raise _ended("it has failed")
        if self.episode.state.done:
            raise _ended(str(self.episode.state.stop_reason))

    def turned_away(self, request: Hashable, reason: StopReason | None) -> None:
        if reason == StopReason.CONTEXT_LENGTH:  # The agent may shorten its context and go on.
            self._overflowed = True
        else:
            self._limit, self._told_to_stop = self._limit or reason, True
        refusals = self._refusals
        refusals[request] += 1
        keeps_trying = refusals[request] >= MAX_REPEATS or refusals.total() >= MAX_REFUSALS
        if keeps_trying and (self.clock.is_running or request == "step"):
            self._end_agent()
        else:
            self._check_time()

    def answered(self) -> None:
        self._overflowed = False
        self._refusals.clear()

    def fail(self, error: Exception) -> None:
        """Make the rollout a failure, whatever the agent does about the error."""
        self._failure = self._failure or failure_from(error)
        self._expect_exit()

    @property
    def _is_out_of_steps(self) -> bool:
        allowed = self._settings.max_turns + self.recording.extra_tool_calls
        return self.episode.state.turn >= allowed

    def _judge(self, ending: AgentExit, was_ended: bool) -> None:
        """Fail the rollout for a crash, unless the agent had been told that it cannot go on."""
        if was_ended or self._told_to_stop or self._overflowed:
            self.recording.excuse_calls_in_flight()
        elif ending.crash:
            self._blame(FailureKind.AGENT_ERROR, f"crashed. {ending.crash}")
        elif not (self.recording.exchanges.in_order or self.episode.state.turn or ending.answer):
            self._blame(
                FailureKind.AGENT_ERROR,
                "ended without a reply from the model or a step. Check that it calls the base URL "
                "that it was given.",
            )
        self._failure = self._failure or self.unresolved

    async def _finish(self) -> Rollout:
        last, recording = await self.wait_for(self.episode.close()), self.recording
        if self._failure:
            last = replace(last, failure=self._failure)
        elif last.stop_reason == StopReason.CLOSED:
            if self._overflowed:
                self._limit = self._limit or StopReason.CONTEXT_LENGTH
            elif self._is_out_of_steps:
                self._limit = self._limit or StopReason.MAX_TURNS
            last = replace(last, stop_reason=self._limit or StopReason.CLOSED)
        rollout = recording.finish(last, self.episode.turns)
        rollout["failure"] = self._failure or rollout["failure"]  # Ours says more.
        rollout["timings"] = {
            "model": round(recording.seconds, 4),
            "environment": round(self._environment_seconds, 4),
            "agent": round(self.clock.seconds, 4),
        }
        incidents = {"cut_off": recording.cut_off, "no_action": int(not last.turn)}
        rollout["incidents"] |= {name: n for name, n in incidents.items() if n}
        return rollout

    def _expect_exit(self) -> None:
        if self._exit_by is None:
            self._exit_by = time.monotonic() + EXIT_SECONDS
            self._check_time()

    def _check_time(self) -> None:
        """End the agent if its time is up, and otherwise look again when it could be."""
        if self._stop.done():
            return
        if self._timer:
            self._timer.cancel()
        limits, clock = self.limits, self.clock
        silence = min(limits.step, ANSWER_SECONDS) if self._told_to_stop else limits.step
        left = {
            "step_timeout": silence - clock.silence,
            "rollout_timeout": limits.rollout - clock.seconds,
        }
        if self._exit_by is not None:
            left["exit"] = self._exit_by - time.monotonic()
        limit = min(left, key=left.__getitem__)
        if left[limit] > 0:
            self._timer = self._loop.call_later(max(left[limit], 0.01), self._check_time)
            return
        if self._exit_by is None and not self._told_to_stop:
            # Nothing shows whether the policy or the harness used the time, so it is not a zero.
            how = "at a stretch" if limit == "step_timeout" else "in all"
            self._blame(
                FailureKind.AGENT_TIMEOUT,
                f"spent {getattr(self._settings, limit):g} s {how} without calling the model or "
                f"the episode. Check whether it hangs, or raise {limit}.",
            )
        self._end_agent()

    def _end_agent(self) -> None:
        if self._timer:
            self._timer.cancel()
        if not self._stop.done():
            self._stop.set_result(None)

    def _blame(self, kind: FailureKind, what: str) -> None:
        failure = {"kind": kind.value, "message": f"The agent {self._name} {what}"}
        self._failure = self._failure or failure


def _ended(why: str) -> BadRequest:
    """Return the error for a call that comes too late. Clients retry a 409, so this is a 400."""
    return BadRequest(f"The episode has ended ({why}). Stop here.", code=EPISODE_ENDED)
