"""Defines an episode as an agent sees it, both inside the service and through the client."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from forkgym.environment import Action, Message, ToolCall, assistant_message
from forkgym.errors import BadRequest

Failure = dict[str, str]
"""Explains, in a `kind` and a `message`, why the service could not finish an episode.

A failure is never the policy's doing. `forkgym.endings.FailureKind` lists the common kinds.
"""


ONLY_IN_RUNS = "Only a run gives each its advantage, so train on a run's stream."


def check_one_reward(env: str, players: object, scores_groups: object) -> None:
    """Refuse an environment whose reward is not one number for each episode, played alone."""
    if players:
        raise BadRequest(f"The players of {env} have rewards of their own. {ONLY_IN_RUNS}")
    if scores_groups:
        raise BadRequest(
            f"{env} scores whole groups, and here each episode is played alone. Only a run calls "
            "its score_group, so train on a run's stream."
        )


@dataclass(frozen=True, kw_only=True)
class State:
    """Describes an episode after `turn` actions. Until it is `scored`, rewards are the defaults."""

    episode_id: str
    turn: int
    observation: list[Message]
    reward: float
    rewards: dict[str, float]
    scored: bool = False
    terminated: bool = False
    truncated: bool = False
    stop_reason: str | None = None
    """Once the episode has ended, this is one of the values of `forkgym.endings.StopReason`."""
    failure: Failure | None = None
    incidents: dict[str, int] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)
    turn_reward: float | None = None
    """This is the last step's own reward, if it gave one. It is no part of `reward`."""
    player: str | None = None
    """If the environment has players, this one gets the observation and acts next."""
    player_rewards: dict[str, float] = field(default_factory=dict)
    """This gives each player's own entry of `rewards`, by the player's name."""
    tools: list[dict[str, Any]] | None = None
    """These are the episode's tools, if its task or a step has replaced the environment's."""

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated

    @property
    def text(self) -> str:
        """Return the observation's messages as one text, without any images."""
        return "\n\n".join(_text_of(message["content"]) for message in self.observation)


def current_tools(
    state: State, earlier: Sequence[Mapping[str, Any]]
) -> Sequence[Mapping[str, Any]]:
    """Return the tools that `state` offers, which are the `earlier` ones unless it has its own."""
    return earlier if state.tools is None else state.tools


def _text_of(content: str | list[dict[str, Any]]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part["type"] == "text")


class PlayedTurn(NamedTuple):
    """Notes one step while its episode goes on. `began` is a reading of `time.monotonic`."""

    began: float
    seconds: float
    reward: float | None
    info: Mapping[str, Any]
    player: str | None = None
    model_seconds: float = 0.0
    action: Action | None = None

    def continued_by(self, later: PlayedTurn) -> PlayedTurn:
        """Add a step in which the same action went on after it had waited for sub-agents."""
        rewards = [reward for reward in (self.reward, later.reward) if reward is not None]
        return self._replace(
            seconds=later.began + later.seconds - self.began,
            reward=sum(rewards) if rewards else None,
            info={**self.info, **later.info},
        )


@dataclass(frozen=True)
class TimeLimits:
    """Limits the seconds that one action may use, and that all actions of an episode may use."""

    step: float
    rollout: float


class Episode(Protocol):
    """Lists what an agent needs of an episode, wherever that episode runs."""

    @property
    def state(self) -> State: ...

    @property
    def tools(self) -> Sequence[Mapping[str, Any]]: ...

    async def step(self, action: Action) -> State: ...

    async def close(self) -> State:
        """End the episode, and return its final state, scored."""
        ...


class TimedEpisode(ABC):
    """Marks an episode that enforces time limits itself, by measuring what each action uses.

    Any other `Episode` can be timed only by the wall clock.
    """

    @abstractmethod
    async def step(self, action: Action, *, limits: TimeLimits | None = None) -> State:
        """Play one action. If it exceeds `limits`, score the episode and end it as a `timeout`."""


def action_from(message: str | Mapping[str, Any] | Action) -> Action:
    """Return the action in an assistant's text, or in a message in OpenAI's format.

    >>> action_from({"content": None, "tool_calls": [{"function": {"name": "f", "arguments": {}}}]})
    Action(text='', tool_calls=(ToolCall(name='f', arguments='{}', id='call_0'),))
    """
    if isinstance(message, Action):
        return message
    if isinstance(message, str):
        return Action(message)
    calls = []
    for index, call in enumerate(message.get("tool_calls") or ()):
        name, arguments = call["function"]["name"], call["function"].get("arguments", "{}")
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        calls.append(ToolCall(name, text, call.get("id") or f"call_{index}"))
    return Action(message.get("content") or "", tuple(calls))


def message_from(action: Action) -> Message:
    """Return `action` as an assistant message in OpenAI's format."""
    return assistant_message(action.text, action.tool_calls)
