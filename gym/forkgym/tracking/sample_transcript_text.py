"""Writes a sample of a group as plain text of bounded length, for a person to read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from forkgym.records import env_reward, players_of

MESSAGE_CHARACTERS = 2000
ROLLOUT_CHARACTERS = 12_000


def transcript_of(group: Mapping[str, Any], version: int | None) -> str:
    """Show the group's best rollout, and its worst if that has another reward.

    If none was scored, show the first failure.
    """
    shown = group["rollouts"][:1]
    if scored := [rollout for rollout in group["rollouts"] if not rollout["failure"]]:
        worst, best = min(scored, key=env_reward), max(scored, key=env_reward)
        shown = [best] if env_reward(best) == env_reward(worst) else [best, worst]
    title = f"Group {group['group_id']}, task {group['task_id']}"
    if version is not None:
        title += f", weight version {version}"
    if given := group.get("prefix_turns"):
        title += f", of which the first {given} turns were given"
    texts = (shortened("\n\n".join(_paragraphs(each)), ROLLOUT_CHARACTERS) for each in shown)
    return "\n\n".join([title, *texts]).encode(errors="replace").decode()


def shortened(text: str, most: int) -> str:
    """Cut the middle out of a text that has more than `most` characters.

    >>> shortened("abcdefgh", 4)
    'ab [4 characters left out] gh'
    """
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [{len(text) - most} characters left out] {text[-(most // 2) :]}"


def _paragraphs(rollout: Mapping[str, Any]) -> Iterator[str]:
    if failure := rollout["failure"]:
        yield f"=== Failed with {failure['kind']}: {failure['message']}"
    else:
        yield f"=== Reward {env_reward(rollout):g}, stop reason {rollout['stop_reason']}"
    players: Sequence[Mapping[str, Any]] = players_of(rollout)
    for player in players or [rollout]:
        if player is not rollout:
            yield f"--- Player {player['name']}"
        for message in player["messages"]:
            text = "\n".join(filter(None, _parts(message)))
            yield f"[{message['role']}]\n{shortened(text, MESSAGE_CHARACTERS)}"


def _parts(message: Mapping[str, Any]) -> Iterator[str]:
    """An environment's own messages can have any shape, and must not fail the run here."""
    if thought := message.get("reasoning_content"):
        yield f"(thinking) {thought}"
    content, calls = message.get("content"), message.get("tool_calls")
    for part in content if isinstance(content, list) else [content or ""]:
        yield str(part.get("text", "(image)") if isinstance(part, dict) else part)
    for call in calls if isinstance(calls, list) else ():
        match call:
            case {"function": {"name": name, "arguments": arguments}}:
                yield f"(call) {name} {arguments}"
