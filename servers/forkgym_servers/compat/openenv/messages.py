"""Defines the messages that OpenEnv's clients send and receive."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, Field

from forkgym.agents.rollout_settings import Seed
from forkgym.environment import Action
from forkgym.episode import State, action_from
from forkgym.user_input_validation import validated
from forkgym_servers.api.request_limits import Items
from forkgym_servers.api.request_schemas import Body, Text, ToolCall

Json = dict[str, Any]


class Reset(Body):
    task_id: Text | None = None
    split: Text | None = None
    seed: Seed | None = None
    max_turns: int | None = Field(default=None, ge=1)
    # OpenEnv's callers may propose an id, but the service always chooses its own.
    episode_id: Any = None


class Act(Body):
    """One turn of the assistant."""

    text: Text = Field(default="", description="The assistant's reply.")
    tool_calls: Items[ToolCall] | None = Field(default=None, description="As OpenAI writes them.")
    metadata: Json = Field(default={}, description="Ignored.")


class CallTool(Body):
    type: Literal["call_tool"]
    tool_name: Text
    arguments: Json = {}
    metadata: Json = {}


class Observation(BaseModel):
    text: str = Field(description="The messages as one text, without any images.")
    messages: list[Json] = Field(description="Chat messages to add to the conversation.")
    tools: list[Json] = Field(default=[], description="OpenAI's function schemas, after a reset.")
    metadata: Json


class Progress(BaseModel):
    """`reward` and `rewards` are null until the episode is scored, and after a failure."""

    episode_id: str | None = None
    step_count: int = 0
    done: bool = False
    reward: float | None = None
    rewards: dict[str, float] | None = None
    failure: dict[str, str] | None = None


def action_of(data: Json) -> Action:
    text = data.get("text")
    if len(data) == 1 and isinstance(text, str) and text.isascii():
        return Action(text)  # Most actions are plain text, which needs no validation.
    act = validated(Act, data).model_dump()
    return action_from({"content": act["text"], "tool_calls": act["tool_calls"]})


def observation(state: State, reward: float | None, metadata: Json) -> Json:
    """Build OpenEnv's reply to a reset or a step."""
    messages = state.observation
    text = messages[0]["content"] if len(messages) == 1 else None
    observed = {
        "text": text if isinstance(text, str) else state.text,
        "messages": messages,
        "metadata": metadata,
    }
    if state.tools is not None:
        observed["tools"] = state.tools
    data = {"observation": observed, "reward": reward, "done": state.terminated or state.truncated}
    if metadata:
        data["metadata"] = metadata
    return data


def after_step(state: State) -> Json:
    """Build the reply to a step.

    OpenEnv's callers sum the rewards of all steps, so only the last step carries the total.
    """
    metadata: Json = {"info": state.info} if state.info else {}
    if state.turn_reward is not None:
        metadata["turn_reward"] = state.turn_reward
    if not state.done:
        return observation(state, 0.0, metadata)
    for key in ("rewards", "terminated", "truncated", "stop_reason", "incidents"):
        metadata[key] = getattr(state, key)
    return observation(state, state.reward, metadata)


def progress(state: State) -> Json:
    """Build the reply to OpenEnv's `state` request."""
    return Progress(
        episode_id=state.episode_id,
        step_count=state.turn,
        done=state.done,
        reward=state.reward if state.scored else None,
        rewards=state.rewards if state.scored else None,
        failure=state.failure,
    ).model_dump()
