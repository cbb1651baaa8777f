"""Tracks a live episode's turns, rewards and ending, whichever runtime it runs on."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from forkgym import metrics
from forkgym.delegation import Delegation
from forkgym.endings import FailureKind, StopReason
from forkgym.environment import MAIN_AGENT, Action, Message, Step, Task
from forkgym.episode import PlayedTurn, State, TimedEpisode, TimeLimits, current_tools
from forkgym.episodes.served_environment import ServedEnvironment
from forkgym.errors import BadRequest, Conflict, Full, GymError
from forkgym.runtimes import return_value_checks
from forkgym.runtimes.env_adapter.plain_results import plain_error
from forkgym.runtimes.protocol import (
    CountedStep,
    EnvInstance,
    EnvironmentFailure,
    HasBackend,
    Scores,
)
from forkgym.runtimes.recovery import LOSSES
from forkgym.runtimes.service_calls.instance_wrapper import last_calls, unwrapped
from forkgym.runtimes.service_calls.recording import RecordedCalls
from forkgym.runtimes.time_limits.fair_timeout import Starved, StepBudget, StepTimedOut, step_budget

log = logging.getLogger("forkgym")

REMEMBERED_TURNS = 64
NO_SUBAGENTS = "This environment has no sub-agents."


class LiveEpisode(TimedEpisode):
    """Turns calls into an environment instance into `State`s, and its errors into failures.

    `on_end` is called once, when the episode lets go of its environment instance. The final state
    can still be read after that.
    """

    def __init__(self, env: ServedEnvironment, on_end: Callable[[LiveEpisode], None]) -> None:
        self.env = env
        self._default_reward = env.total(env.reward_defaults)
        self.id = secrets.token_hex(12)
        player, scores = next(iter(env.players), None), self._default_scores()
        self.state = State(episode_id=self.id, turn=0, observation=[], player=player, **scores)
        self.turns: list[PlayedTurn] = []
        self.delegation: Delegation | None = None
        """This is what the last step asked for, if it waits for sub-agents."""
        self.is_scored = True
        """If false, the episode is a sub-agent's fork, which keeps its instance when it ends."""
        self.last_used = time.monotonic()
        self._on_end: Callable[[LiveEpisode], None] | None = on_end
        self._instance: EnvInstance | None = None
        self._lock = asyncio.Lock()
        self._seconds_used = 0.0
        self._recent_turns: deque[tuple[Action, State]] = deque(maxlen=REMEMBERED_TURNS)

    @property
    def tools(self) -> Sequence[Mapping[str, Any]]:
        return current_tools(self.state, self.env.tools)

    @property
    def busy(self) -> bool:
        return self._lock.locked()

    @property
    def backend(self) -> HasBackend | None:
        """Return a handle on the episode's backend, if it has one. The handle outlives the end."""
        instance = unwrapped(self._instance)
        return instance if isinstance(instance, HasBackend) else None

    @property
    def last_calls(self) -> RecordedCalls:
        """Return the service calls of the last step, for a replay of that step."""
        return last_calls(self._instance)

    async def reset(self, split: str, task: Task, seed: int) -> None:
        """Start the episode. `Full` is raised, and any other error makes the episode a failure."""
        async with self._lock:
            try:
                self._instance, observation = await self.env.open(split, task, seed)
                self._change(observation=observation, tools=self.env.own_tools(task))
            except Full:
                raise
            except Exception as error:
                await self._fail_and_discard(error)
        self.last_used = time.monotonic()
        self.env.resets.inc()

    async def step(
        self,
        action: Action,
        turn: int | None = None,
        limits: TimeLimits | None = None,
        may_delegate: bool = False,
    ) -> State:
        """Play one action. If it exceeds `limits`, the episode is scored and ends as a `timeout`.

        A caller that gives `turn` can safely repeat a request: it gets the same result again.
        Without `may_delegate`, the caller has no model for sub-agents, and asking for one fails.
        """
        async with self._lock:
            if turn is not None and turn != self.state.turn:
                return self._repeat_earlier_result(action, turn)
            instance = self._open_instance()
            self._change(
                turn=self.state.turn + (action.agent == MAIN_AGENT and action.results is None),
                observation=[],
                info={},
                turn_reward=None,
                **self._default_scores(),
            )
            began, player = time.monotonic(), self.state.player
            try:  # This inlines `_exclusive`, which costs more than a small step.
                await self._advance(instance, action, limits, may_delegate)
            except Exception as error:
                await self._fail_and_discard(error)
            finally:
                self.last_used = time.monotonic()
                self.env.step_seconds.observe(seconds := self.last_used - began)
            self._recent_turns.append((action, state := self.state))
            if action.agent == MAIN_AGENT:
                played = PlayedTurn(
                    began, seconds, state.turn_reward, state.info, player, 0, action
                )
                is_new = action.results is None
                self.turns.append(played if is_new else self.turns.pop().continued_by(played))
            return state

    async def reward(self) -> State:
        """Score the episode so far, without ending it."""
        async with self._exclusive():
            await self._score()
        return self.state

    async def branch(self, twins: Sequence[LiveEpisode]) -> None:
        """Make each of the new episodes `twins` a copy of this one.

        A fork that the runtime or the system refuses leaves this episode as it was. After any
        other error its state is unknown, so it fails. Both kinds of error are raised.
        """
        async with self._lock:
            for twin in twins:
                try:
                    twin._instance = await self._open_instance().fork()
                except (GymError, OSError):
                    raise
                except Exception as error:
                    await self._fail_and_discard(error)
                    raise
                twin.state = replace(self.state, episode_id=twin.id)
                twin._seconds_used, twin.turns = self._seconds_used, list(self.turns)
                metrics.EPISODES.labels(self.env.name, "fork").inc()

    def charge_for(self, twin: LiveEpisode) -> None:
        """Count the time that a fork's actions used. Of parallel forks, the slowest counts."""
        self._seconds_used = max(self._seconds_used, twin._seconds_used)

    async def adopt(self, twin: LiveEpisode) -> None:
        """Go on from the state of `twin`, a fork of this episode. The caller discards it."""
        async with self._exclusive():
            self._instance, twin._instance = twin._instance, self._instance
            taken = ("terminated", "truncated", "stop_reason", "info", "tools")
            self._change(**{name: getattr(twin.state, name) for name in taken})
            if self.state.done and self.is_scored:
                await self._score()
                await self.discard()

    async def close(self) -> State:
        """End the episode, and return its final, scored state."""
        if self.state.done and not self._on_end and not self.busy:  # Its last step closed it.
            return self.state
        try:
            async with self._exclusive():
                await self._score()
                if not self.state.done:
                    self._change(truncated=True, stop_reason=StopReason.CLOSED.value)
        finally:
            await self.discard()
        return self.state

    async def discard(self) -> None:
        """Close the environment instance without scoring it."""
        instance, self._instance = self._instance, None
        on_end, self._on_end = self._on_end, None
        try:
            if instance:
                await instance.close()
        except (EnvironmentFailure, Starved) as error:
            self._warn("did not close", error)
        except Exception as error:
            if self.state.failure:
                self._warn("did not close", error)
            else:
                self._fail(error)
        finally:
            if on_end:
                on_end(self)

    async def _advance(
        self, instance: EnvInstance, action: Action, limits: TimeLimits | None, may_delegate: bool
    ) -> None:
        self.delegation = None
        if self.state.tools is not None and (refusal := self._refusal_of_withheld_tools(action)):
            self._change(observation=refusal)
            return
        try:
            step = await self._step_within_limits(instance, action, limits)
        except StepTimedOut:
            self._time_out("step_timeout")
        except asyncio.CancelledError:
            if self.env.step_timeout_is_failure or not self.env.sandboxed:
                self._end_as_failure(  # Only a sandbox can undo an unfinished step.
                    EnvironmentFailure.code,
                    f"A step of {self.env.name} was cancelled, because its caller left or it did "
                    "not return within step_timeout. Reset a new episode.",
                )
            raise
        else:
            assert isinstance(step.observation, list)
            self._change(
                observation=step.observation,
                info=dict(step.info),
                turn_reward=step.reward,
                **_ending_of(step),
            )
            if step.tools is not None:
                self._change(tools=step.tools)
            if step.player is not None:
                return_value_checks.check_player(step, self.env.players)
                self._change(player=step.player)
            if self.env.sandboxed and (cause := step.info.get("lost")) in LOSSES:
                self._count({cause: 1})
            if isinstance(step, CountedStep):
                self._count(step.incidents)
            if not self.state.done and limits and self._seconds_used >= limits.rollout:
                self._time_out("rollout_timeout")
            if step.delegation and not self.state.done:
                self._note_delegation(step.delegation, action, may_delegate)
        if self.state.done and self.is_scored:
            await self._score()
            await self.discard()

    def _refusal_of_withheld_tools(self, action: Action) -> list[Message]:
        """`call_tools` would run any of the environment's `tools`, even one that is not offered."""
        offered = {tool["function"]["name"] for tool in self.tools}
        withholds = any(tool["function"]["name"] not in offered for tool in self.env.tools)
        if not withholds or action.results is not None:
            return []
        return return_value_checks.refusal_of_other_tools(action, self.tools)

    def _note_delegation(self, delegation: Delegation, action: Action, may_delegate: bool) -> None:
        if self.env.subagent_worlds and may_delegate:
            self.delegation = delegation
        elif self.env.subagent_worlds:
            raise BadRequest(
                f"{self.env.name} asked for a sub-agent, and only a run of the built-in loop with "
                "a model can play one. Start such a run, or turn the environment's sub-agents off."
            )
        elif (
            self.env.sandboxed
        ):  # The policy's code forged it, and must not escape a zero that way.
            self._change(observation=return_value_checks.answer(action, NO_SUBAGENTS))
            self._count({"refused": 1})
        else:
            raise EnvironmentFailure(
                f"{self.env.name} asked for a sub-agent. To allow that, give its class "
                'subagent_worlds = ["shared"], ["fork"] or both.'
            )

    async def _step_within_limits(
        self, instance: EnvInstance, action: Action, limits: TimeLimits | None
    ) -> Step:
        budget = StepBudget(limits.step, resolution=limits.rollout) if limits else None
        token = step_budget.set(budget)
        try:
            return await instance.step(action)
        finally:
            step_budget.reset(token)
            self._seconds_used += budget.used if budget else 0.0

    def _time_out(self, limit: str) -> None:
        if self.env.step_timeout_is_failure:
            what = "A step" if limit == "step_timeout" else "The steps"
            raise EnvironmentFailure(
                f"{what} of {self.env.name} did not return within {limit}. Check the server that "
                f"it calls, or raise {limit}."
            )
        self._change(truncated=True, stop_reason=StopReason.TIMEOUT.value)
        self._count({limit: 1})

    async def _score(self) -> None:
        if self._instance and not self.state.scored and not self.state.failure:
            try:
                scores = await self._instance.score()
                rewards = return_value_checks.complete(scores, self.env.reward_defaults)
                if isinstance(scores, Scores):
                    self._count(scores.incidents)
            except EnvironmentFailure as error:
                if error.kind != "ungradable":
                    raise
                self._warn("cannot be graded, and gets the default rewards", error)
                rewards = dict(self.env.reward_defaults)
                self._count({**error.incidents, "ungraded": 1})
            total, own = self.env.total(rewards), self.env.player_rewards(rewards)
            self._change(rewards=rewards, reward=total, player_rewards=own, scored=True)

    def _open_instance(self) -> EnvInstance:
        """Return the environment instance, or raise `Conflict` if the episode has ended."""
        if self._instance is None or self.state.done:
            failure = self.state.failure
            how = f"failed: {failure['message']}" if failure else self.state.stop_reason
            raise Conflict(
                f"Episode {self.id} has ended ({how}). Read its reward, or reset a new one.",
                code="episode_ended",
            )
        return self._instance

    def _repeat_earlier_result(self, action: Action, turn: int) -> State:
        for earlier, state in self._recent_turns:
            if state.turn == turn + 1 and earlier == action:
                return state
        raise Conflict(
            f"Episode {self.id} is at turn {self.state.turn}, and this is not the action that it "
            f"remembers for turn {turn}. Send turn {self.state.turn}, or fork before you act.",
            code="turn_conflict",
        )

    def _default_scores(self) -> dict[str, Any]:
        defaults = self.env.reward_defaults
        scores = {"rewards": dict(defaults), "reward": self._default_reward, "scored": False}
        if self.env.players:
            scores["player_rewards"] = self.env.player_rewards(defaults)
        return scores

    def _change(self, **changes: Any) -> None:
        self.state = State(**vars(self.state) | changes)

    def _count(self, incidents: Mapping[str, int]) -> None:
        if incidents:
            self._change(incidents=dict(Counter(self.state.incidents) + Counter(incidents)))

    def _warn(self, what: str, error: Exception) -> None:
        cause = error.for_log() if isinstance(error, EnvironmentFailure) else error
        about = {"fields": {"episode_id": self.id, "env": self.env.name}}
        log.warning("Episode %s of %s %s: %s", self.id, self.env.name, what, cause, extra=about)

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, GymError | OSError):
            report = EnvironmentFailure.reported(plain_error(error))
            self._warn("failed", report)
            error = GymError(str(report), code=FailureKind.INTERNAL_ERROR.value)
        else:
            self._warn("failed", error)
        kind = error.code if isinstance(error, GymError) else FailureKind.OS_ERROR.value
        metrics.EPISODE_FAILURES.labels(self.env.name, kind).inc()
        self._end_as_failure(kind, str(error))

    async def _fail_and_discard(self, error: Exception) -> None:
        self._fail(error)
        await self.discard()

    def _end_as_failure(self, kind: str, message: str) -> None:
        self._change(
            terminated=False,
            truncated=True,
            stop_reason=StopReason.FAILED.value,
            failure={"kind": kind, "message": message.encode(errors="replace").decode()},
            **self._default_scores(),
        )

    @contextlib.asynccontextmanager
    async def _exclusive(self) -> AsyncIterator[None]:
        """Hold the episode's lock. An error in the block fails the episode, and not the request."""
        async with self._lock:
            try:
                yield
            except Exception as error:
                await self._fail_and_discard(error)
            finally:
                self.last_used = time.monotonic()


def _ending_of(step: Step) -> dict[str, Any]:
    """Return the fields of `State` that say how a step ended its episode, if it did."""
    if step.done:
        return {"terminated": True, "stop_reason": StopReason.DONE.value}
    return {"truncated": True, "stop_reason": StopReason.TRUNCATED.value} if step.truncated else {}
