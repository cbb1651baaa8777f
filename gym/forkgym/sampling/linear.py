"""The episode loop: observe, act, step, until something ends it; then score."""

from __future__ import annotations

import logging
import secrets
import time
from typing import Any

from forkgym.environment import Message
from forkgym.episode import Episode, Failure, State, action_from
from forkgym.errors import GymError
from forkgym.policy.clock import Clock
from forkgym.policy.engine import Engine, EngineError
from forkgym.records import Rollout, TokenSequence
from forkgym.sampling.pace import Pace
from forkgym.sampling.players import ModelPlayer, OutOfMoves, Player
from forkgym.sampling.settings import RolloutSettings
from forkgym.validation import validated

log = logging.getLogger("forkgym")


async def rollout(episode: Episode, engine: Engine, **settings: Any) -> Rollout:
    """Let `engine` play `episode` to its end, close it, and return the scored record.

    `settings` are a run's sampling values and budgets, such as `max_turns` and `temperature`.
    Without a `seed`, each call samples differently. A fault of the engine or the environment is
    not raised: the record's `failure` names it.
    """
    checked = validated(RolloutSettings, {"seed": secrets.randbits(32), **settings})
    player = ModelPlayer(engine, checked, episode.tools, session=episode.state.episode_id)
    return await play(episode, player, checked)


async def play(
    episode: Episode, player: Player, settings: RolloutSettings, pace: Pace | None = None
) -> Rollout:
    first = episode.state  # Not scored yet, so it holds the default rewards.
    messages: list[Message] = []
    timings = {"model": 0.0, "environment": 0.0}
    stop_reason, failure = "", None
    try:
        stop_reason = await _take_turns(episode, player, settings, pace, messages, timings)
    except Exception as error:
        failure = _failure(error)
    began = time.monotonic()
    try:
        last = await episode.close()
    except Exception as error:
        last, failure = first, failure or _failure(error)
    timings["environment"] += time.monotonic() - began
    finished = record(first, last, messages, player.sequences(), stop_reason, failure)
    finished["timings"] = {part: round(seconds, 4) for part, seconds in timings.items()}
    if player.cut_off:
        finished["incidents"]["cut_off"] = player.cut_off
    return finished


def record(
    first: State,
    last: State,
    messages: list[Message],
    sequences: list[TokenSequence],
    stop_reason: str,
    failure: Failure | None,
) -> Rollout:
    """An episode's rollout. A failed one has the rewards of `first`, and nothing to train on."""
    incidents = dict(last.incidents)
    if failure := failure or last.failure:
        stop_reason, last = "failed", first
        for sequence in sequences:
            sequence["loss_mask"] = [0] * len(sequence["token_ids"])
            sequence["logprobs"] = [0.0] * len(sequence["token_ids"])
    return {
        "id": first.episode_id,
        "messages": messages,
        "reward": last.reward,
        "rewards": dict(last.rewards),
        "advantage": 0.0,
        "stop_reason": stop_reason,
        "failure": failure,
        "incidents": incidents,
        "info": dict(last.info),
        "timings": {},
        "has_tokens": bool(sequences),
        "sequences": sequences,
    }


async def _take_turns(
    episode: Episode,
    player: Player,
    settings: RolloutSettings,
    pace: Pace | None,
    messages: list[Message],
    timings: dict[str, float],
) -> str:
    """Play, adding to `messages` and `timings`, and return the stop reason."""
    clock = Clock()
    now = clock.now
    last_call = now() + settings.rollout_timeout
    state = episode.state
    messages += player.see(state.observation)
    for turn in range(settings.max_turns):
        if state.done:
            break
        if turn and now() >= last_call:
            return "timeout"
        if pace:
            clock.waited += await pace.wait()
        began = now()
        try:
            async with clock.timeout_at(
                began + min(settings.step_timeout, settings.rollout_timeout)
            ):
                message = await player.act()
        except OutOfMoves as out:
            return str(out)
        except TimeoutError:
            raise _engine_too_slow() from None
        finally:
            timings["model"] += (thought_for := now() - began)
        messages.append(message)
        try:
            async with clock.timeout_at(began + settings.step_timeout):
                state = await episode.step(action_from(message))
        except TimeoutError:
            if thought_for > settings.step_timeout / 2:  # The action was left too little time.
                raise _engine_too_slow() from None
            return "timeout"
        finally:
            timings["environment"] += now() - began - thought_for
        messages += player.see(state.observation)
    return state.stop_reason or "max_turns"


def _engine_too_slow() -> EngineError:
    return EngineError(
        "The engine did not answer in time. Check that it is running, lower the concurrency, or "
        "raise step_timeout and rollout_timeout.",
        code="engine_timeout",
    )


def _failure(error: Exception) -> Failure:
    if isinstance(error, GymError):
        return {"kind": error.code, "message": str(error)}
    log.warning("A rollout failed.", exc_info=error)
    return {"kind": "internal_error", "message": f"{type(error).__name__}: {error}"}
