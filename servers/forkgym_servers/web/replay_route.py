"""Replays a stored rollout as a live episode, which the user then forks and goes on with."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request, Response

from forkgym.analysis.rollout_replay import Replayer
from forkgym.analysis.saved_groups import Saved
from forkgym.environment import Action, Message
from forkgym.episode import State, message_from
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.episodes.registry import EpisodeRegistry
from forkgym.errors import BadRequest, GymError
from forkgym.runtimes.forking.replay import Diverged
from forkgym_servers.api.idempotency import Key, reply_once
from forkgym_servers.api.route_helpers import service_of
from forkgym_servers.web.run_routes import Number, Run, read_member

router = APIRouter()


class _FarEnough(Exception):
    """Stops a replay that has played the turns that were asked for."""


class _WatchedReplay(Replayer):
    """Keeps each turn's state and a fork of it, and notes a difference without stopping."""

    def __init__(
        self, pool: EpisodeRegistry, episode: LiveEpisode, rollout: Saved, limit: int | None
    ) -> None:
        super().__init__(episode, rollout, episode.env.volatile)
        self._pool, self._id, self._limit = pool, episode.id, limit
        self.turns: list[dict[str, Any]] = [{"state": episode.state}]

    async def play(self, action: Action) -> State:
        if len(self.turns) - 1 == self._limit:
            raise _FarEnough
        with contextlib.suppress(GymError, OSError):  # Without a fork, going back is a replay.
            self.turns[-1]["standby"] = (await self._pool.fork(self._id, 1))[0].episode_id
        state = await super().play(action)
        self.turns.append({"action": message_from(action), "state": state})
        return state

    def check(self, what: str, saved: Sequence[Message], fresh: Sequence[Message]) -> None:
        try:
            super().check(what, saved, fresh)
        except Diverged:
            self.turns[-1]["before"] = saved

    @property
    def standbys(self) -> list[str]:
        return [turn["standby"] for turn in self.turns if "standby" in turn]


@router.post("/replay")
async def replay(
    request: Request,
    run: Run,
    number: Number,
    member: Number,
    turns: Number | None = None,
    key: Key = None,
) -> Response:
    """Replay a rollout, or only its first `turns`. `stopped` says why a replay went no further."""
    service = service_of(request)

    async def work() -> dict[str, Any]:
        group = await read_member(run, number, member)
        rollout = group["rollouts"][member]
        if "agent" in rollout["timings"]:
            raise BadRequest(
                "An outside agent played this rollout, so its messages are not the episode's "
                "actions, and cannot be replayed. Reset its task instead."
            )
        env = service.env(group["env"])
        split, task = await env.task(group["task_id"], group["split"])
        first = await service.pool.reset(env, split, task, group["seed"])
        episode = service.pool.get(first.episode_id)
        watched, stopped = _WatchedReplay(service.pool, episode, rollout, turns), None
        try:
            await watched.run()
            if turns is None:
                await episode.reward()
        except _FarEnough:
            pass
        except Diverged as error:
            stopped = str(error)
        except BaseException:
            await service.pool.discard([episode.id, *watched.standbys])
            raise
        state = episode.state
        if state.turn >= len(watched.turns):  # A sub-agent's step diverged within a turn.
            await service.pool.discard([episode.id])
            last = watched.turns[-1]
            state = replace(last["state"], episode_id=last.pop("standby", episode.id))
        return {
            "task": {name: group[name] for name in ("env", "split", "task_id", "seed")},
            "state": state,
            "turns": watched.turns,
            "stopped": stopped,
        }

    return await reply_once(request, key, work)
