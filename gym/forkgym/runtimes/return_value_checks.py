"""Checks what an environment returns, so that nothing malformed reaches a client or trainer."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import orjson

from forkgym.delegation import STOPPED_WAITING, WORLDS, Delegation, Subagent
from forkgym.environment import Action, Message, Rewards, Step
from forkgym.errors import GymError
from forkgym.images.decoding import model_image
from forkgym.images.parts import BadImage, image_urls, with_frames
from forkgym.runtimes.env_adapter.plain_results import checked_tools
from forkgym.runtimes.protocol import EnvironmentFailure
from forkgym.tools.call_runner import TURN_PASSED

TEXT_KEYS = ("role", "tool_call_id", "name")
MAX_CONFINED_IMAGES = 64
MAX_CONFINED_SUBAGENTS = 256
MAX_CONFINED_PIXELS = 64_000_000


def _text(value: str) -> str:
    """Return `value` without lone surrogates, which neither JSON nor a tokenizer accepts."""
    return value if value.isascii() else value.encode(errors="replace").decode()


def _part(part: Any) -> dict[str, Any]:
    match part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": _text(text)}
        case {"type": "image_url", "image_url": {"url": str(url)} as image}:
            detail = {"detail": _text(str(image["detail"]))} if "detail" in image else {}
            return {"type": "image_url", "image_url": {"url": _text(url), **detail}}
    raise EnvironmentFailure(
        "A part of a message must be {'type': 'text', 'text': ...} or {'type': 'image_url', "
        f"'image_url': {{'url': ...}}}}, unlike {part!r:.80}."
    )


def _content(content: str | list[Any]) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return _text(content)
    return [_part(part) for part in with_frames(content)]


def _check_confined_images(messages: list[Message]) -> None:
    """Refuse a sandbox's images unless each is a whole file, and together they are few enough.

    A provider would fetch a URL, which would be a way out of the sandbox. A broken file must be
    refused now, while the step can be undone, or the policy could turn its zero into a failure.
    """
    urls, pixels = [url for message in messages for url in image_urls(message)], 0
    try:
        for number, url in enumerate(urls, 1):
            _, width, height = model_image(url)
            if (pixels := pixels + width * height) > MAX_CONFINED_PIXELS or (
                number > MAX_CONFINED_IMAGES
            ):
                raise BadImage(
                    f"An observation may have {MAX_CONFINED_IMAGES} images, with "
                    f"{MAX_CONFINED_PIXELS:,} pixels in all. Show fewer or smaller ones."
                )
    except BadImage as error:
        raise EnvironmentFailure(f"A sandboxed episode's image was refused. {error}") from None


def _messages(observation: Any, roles: tuple[str, ...], confined: bool) -> list[Message]:
    if isinstance(observation, str):
        return [{"role": "user", "content": _text(observation)}]
    if not isinstance(observation, list | tuple) or not observation:
        raise EnvironmentFailure(
            f"An observation must be text or a list of chat messages, not {observation!r:.80}."
        )
    for message in observation:
        if (
            not isinstance(message, Mapping)
            or message.get("role") not in roles
            or not isinstance(message.get("content"), str | list)
            or not all(isinstance(message.get(key, ""), str) for key in TEXT_KEYS)
        ):
            raise EnvironmentFailure(
                f"Each message of this observation needs a role ({', '.join(roles)}) and text or "
                f"a list of parts as its content, unlike {message!r:.80}."
            )
    messages = [
        {key: _text(m[key]) for key in TEXT_KEYS if key in m} | {"content": _content(m["content"])}
        for m in observation
    ]
    if confined:
        _check_confined_images(messages)
    return messages


def opening(observation: Any, *, confined: bool = False) -> list[Message]:
    """Check the result of `reset`, and return it as messages. `confined` checks its images."""
    return _messages(observation, ("system", "user", "assistant"), confined)


def answer(action: Action, text: str) -> list[Message]:
    """Return `text` as the reply to `action`: from each tool that it called, or from the user."""
    if not action.tool_calls:
        return [{"role": "user", "content": text}]
    return [{"role": "tool", "content": text, "tool_call_id": c.id} for c in action.tool_calls]


def refusal_of_other_tools(action: Action, offered: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Return the answer to an action that calls a tool which is not `offered`, or else nothing."""
    names = {tool["function"]["name"] for tool in offered}
    for call in action.tool_calls:
        if call.name not in names:
            return answer(action, f"Error: You have no tool {call.name!r:.60}. Nothing was run.")
    return []


def step_from(result: Mapping[str, Any], action: Action, *, confined: bool = False) -> Step:
    """Check the result of `plain_step`, and return a `Step` whose observation is messages."""
    observation, reward, player = result["observation"], result.get("reward"), result.get("player")
    if (delegation := result.get("delegation")) is not None:
        # The agent sees this only if the action is never played to its end.
        delegation, observation = _delegation(delegation, confined), STOPPED_WAITING
    if isinstance(observation, str) and action.tool_calls:
        shown = [{"role": "user", "content": observation}] if player else []
        observation = answer(action, TURN_PASSED if player else observation) + shown
    if reward is not None and not (isinstance(reward, float) and math.isfinite(reward)):
        raise EnvironmentFailure(f"Step.reward must be a finite number, not {reward!r:.80}.")
    roles = ("system", "user", "tool") if player else ("user", "tool")
    try:
        info = dict(result["info"])
        if info:  # It is tested as deeply nested as any reply nests it, so it can always be sent.
            (((info,),),) = orjson.loads(orjson.dumps([[[info]]]))
    except TypeError as error:
        raise EnvironmentFailure(f"Step.info must hold only JSON values: {error}.") from None
    return Step(
        _messages(observation, roles, confined),
        bool(result["done"]),
        truncated=bool(result["truncated"]),
        info=info,
        reward=reward,
        player=player,
        tools=None if "tools" not in result else _tools(result["tools"]),
        delegation=delegation,
    )


def _delegation(plain: Mapping[str, Any], confined: bool) -> Delegation:
    subagents, keep = plain["subagents"], _names(plain["keep"], "Delegation.keep")
    if confined and len(subagents) + len(keep) > MAX_CONFINED_SUBAGENTS:
        raise EnvironmentFailure(f"A sandbox may name {MAX_CONFINED_SUBAGENTS} sub-agents at once.")
    checked = [_subagent(**each) for each in subagents]
    if confined:
        _check_confined_images([message for each in checked for message in each.prompt])
    return Delegation(checked, keep=keep)


def _subagent(prompt: Any, world: Any, tools: Any, action_marker: Any) -> Any:
    messages = _messages(prompt, ("system", "user"), confined=False)
    if [message["role"] for message in messages] not in (["user"], ["system", "user"]):
        raise EnvironmentFailure(
            "A sub-agent's prompt must be a text, or one user message after at most one system "
            "message."
        )
    if world not in WORLDS:
        raise EnvironmentFailure(f"Subagent.world must be 'shared' or 'fork', not {world!r:.80}.")
    if not isinstance(action_marker, str | None):
        raise EnvironmentFailure(f"Subagent.action_marker must be text, not {action_marker!r:.80}.")
    tools = None if tools is None else _names(tools, "Subagent.tools")
    marker = action_marker and _text(action_marker)
    return Subagent(messages, world=world, tools=tools, action_marker=marker)


def _names(names: Any, what: str) -> list[str]:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise EnvironmentFailure(f"{what} must be a list of names, not {names!r:.80}.")
    return [_text(name) for name in names]


def _tools(tools: object) -> list[dict[str, Any]]:
    """Check `Step.tools` again, because a sandbox may have forged it."""
    try:
        return checked_tools(tools, "Step.tools")
    except GymError as error:
        raise EnvironmentFailure(str(error)) from None


def check_player(step: Step, players: Collection[str]) -> None:
    """Refuse a `Step.player` that the environment does not declare, or shows nothing to."""
    if (player := step.player) is None:
        return
    if not (isinstance(player, str) and player in players):
        known = f"are {', '.join(players)}" if players else "are not declared"
        raise EnvironmentFailure(
            f"Step.player must be one of the players, which {known}, not {player!r:.80}."
        )
    assert isinstance(step.observation, list)
    if not (step.done or step.truncated) and all(m["role"] == "tool" for m in step.observation):
        raise EnvironmentFailure(
            f"Step.player must come with a user message for {player}, since tool results go to "
            "the player that called the tools."
        )


def complete(rewards: Rewards, defaults: Rewards) -> dict[str, float]:
    """Return every declared reward, after checking that `rewards` are declared and finite."""
    for key, value in rewards.items():
        if key not in defaults:
            raise EnvironmentFailure(f"The reward {key!r} is not declared in reward_defaults.")
        if not math.isfinite(value):
            raise EnvironmentFailure(f"The reward {key!r} is {value}, not a finite number.")
    return {**defaults, **rewards}
