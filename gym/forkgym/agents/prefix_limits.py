"""Applies a rollout's token limits to a prefix, which is the turns that it is given to start from.

A prefix is part of the first prompt, but it counts as if it was played. So the limits are measured
from the opening, which is the messages before the prefix.
"""

from __future__ import annotations

from collections.abc import Sequence

from forkgym.agents.compaction import new_compactor
from forkgym.agents.rollout_settings import RolloutSettings
from forkgym.environment import Message
from forkgym.tokens.prompt import TooManyImages, check_image_count
from forkgym.tokens.prompt_building import PromptBuilder


def needs_opening_length(settings: RolloutSettings) -> bool:
    """Return whether any limit is measured from the opening."""
    return bool(settings.max_prompt_tokens or settings.max_response_tokens or settings.compaction)


def prompt_length(builder: PromptBuilder, messages: Sequence[Message]) -> int:
    """Count the tokens of a prompt of `messages`. Raise `TooManyImages` if it cannot be sent."""
    context = builder.render(None, messages)
    check_image_count([image.url for image in context.images])
    return context.length


def leaves_room_for_reply(
    builder: PromptBuilder,
    settings: RolloutSettings,
    opening: Sequence[Message],
    messages: Sequence[Message],
    window: int,
) -> bool:
    """Return whether a reply fits after `messages`, which are the opening and the prefix.

    A reply is sure of `max_tokens`, or of a quarter of what the opening leaves free.
    """
    try:
        start, whole = prompt_length(builder, opening), prompt_length(builder, messages)
    except TooManyImages:
        return False
    end = min(window, start + (settings.max_response_tokens or window))
    if compactor := new_compactor(builder, settings, opening, start, window):
        end = min(end, window - compactor.reserve)
    return whole + min(settings.max_tokens, max((end - start) // 4, 1)) <= end
