"""Holds the state of one OpenEnv connection, which has one episode at a time."""

from __future__ import annotations

import contextlib
import secrets
from dataclasses import replace
from itertools import islice

from forkgym.endings import StopReason
from forkgym.environment import Action, Task
from forkgym.episode import State, check_one_reward, current_tools
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.episodes.registry import EpisodeRegistry
from forkgym.episodes.served_environment import ServedEnvironment
from forkgym.errors import BadRequest, Conflict, NotFound
from forkgym.user_input_validation import validated
from forkgym_servers.compat import mcp
from forkgym_servers.compat.openenv import messages
from forkgym_servers.compat.openenv.messages import Json


class Session:
    def __init__(self, pool: EpisodeRegistry, env: ServedEnvironment) -> None:
        self._pool, self.env = pool, env
        self._episode_id: str | None = None
        self._max_turns: int | None = None
        self._tools: mcp.Tools = env.tools

    async def reset(self, data: Json) -> Json:
        asked = validated(messages.Reset, data)
        split, task, seed = await self._choose_task(asked)
        # The old episode is released only now, so that a mistyped reset loses nothing.
        await self.release()
        state = await self._pool.reset(self.env, split, task, seed)
        self._episode_id, self._max_turns = state.episode_id, asked.max_turns
        self._tools = current_tools(state, self.env.tools)
        about = {"episode_id": state.episode_id, "task_id": task.id, "split": split, "seed": seed}
        reply = messages.observation(mcp.raise_if_failed(state), None, about)
        if self._tools:
            reply["observation"]["tools"] = self._tools
        return reply

    async def step(self, data: Json) -> Json:
        """Take an assistant's turn, or one of OpenEnv's `list_tools` and `call_tool` actions."""
        if "type" not in data:
            return messages.after_step(await self._take_step(messages.action_of(data)))
        if data["type"] == "list_tools":
            return {
                "observation": {"tools": mcp.tools_of(self._tools)},
                "reward": 0.0,
                "done": False,
            }
        asked = validated(messages.CallTool, data)
        call = mcp.Call(name=asked.tool_name, arguments=asked.arguments)
        reply = messages.after_step(await self._take_step(mcp.action_of(self._tools, call)))
        seen = reply["observation"]
        content = mcp.content_of(seen["messages"])
        seen |= {"tool_name": call.name, "result": content if _has_image(content) else seen["text"]}
        return reply

    def state(self) -> Json:
        if self._episode_id is None:
            return messages.Progress().model_dump()
        return messages.progress(self._episode().state)

    async def rpc(self, rpc: mcp.Rpc) -> Json:
        """Answer an MCP request against the current episode."""
        reply = await mcp.answer(rpc, self.env.name, self._tools, self._take_step)
        if rpc.method == "tools/call" and (result := reply.get("result")):
            # OpenEnv's call_tool() returns this field.
            content = result["content"]
            texts = (part["text"] for part in content)
            result["data"] = content if _has_image(content) else "\n\n".join(texts)
        return reply

    async def release(self) -> None:
        """Free the episode without grading it, since no client is left to read the score."""
        episode_id, self._episode_id = self._episode_id, None
        if episode_id:
            # The episode may have expired, or been deleted over REST.
            with contextlib.suppress(NotFound):
                if not (episode := self._pool.get(episode_id)).busy:
                    await episode.discard()
                await self._pool.delete(episode_id)

    async def _take_step(self, action: Action) -> State:
        episode = self._episode()
        state = await mcp.step_or_raise(episode, action)
        self._tools = current_tools(state, self._tools)
        if self._max_turns and state.turn >= self._max_turns and not state.done:
            last = mcp.raise_if_failed(await episode.close())
            return replace(last, stop_reason=StopReason.MAX_TURNS.value)
        return state

    def _episode(self) -> LiveEpisode:
        if self._episode_id is None:
            raise Conflict(
                "This connection has no episode. Call reset() first, also after a reconnect.",
                code="no_episode",
            )
        return self._pool.get(self._episode_id)

    async def _choose_task(self, asked: messages.Reset) -> tuple[str, Task, int]:
        """Return the split, task and seed for a reset.

        OpenEnv's callers seldom name a task, and expect the seed to choose one.
        """
        check_one_reward(self.env.name, self.env.players, self.env.scores_groups)
        if asked.task_id is not None:
            return *await self.env.task(asked.task_id, asked.split), asked.seed or 0
        split = self.env.split(asked.split)
        tasks = await self.env.tasks(split)
        if not tasks:
            raise BadRequest(f"{self.env.name} has no tasks in {split}. Name another split.")
        seed = secrets.randbits(31) if asked.seed is None else asked.seed
        return split, next(islice(tasks.values(), seed % len(tasks), None)), seed


def _has_image(content: list[Json]) -> bool:
    return any(part["type"] != "text" for part in content)
