"""Builds the shorter conversation that replaces one which nearly fills the model's context.

The shorter conversation always has the first observation and the latest turn. This module samples
nothing: the session asks for the summary, and starts a new sequence from the result.
"""

from __future__ import annotations

import copy
import json
import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from forkgym.agents.message_clipping import clipped
from forkgym.agents.rollout_settings import RolloutSettings
from forkgym.environment import Message
from forkgym.images.parts import image_urls
from forkgym.tokens.prompt import MAX_IMAGES, TooManyImages
from forkgym.tokens.prompt_building import PromptBuilder, text_of

SUMMARY_NOTE = "You have already worked on this. Here is your own summary of that work:\n\n{}"
TURNS_DROPPED = "[Your earliest turns were removed to save space.]"
OBSERVATION_DROPPED = "[Removed to save space.]"
IMAGE_DROPPED = "[An image was removed to save space.]"
SHOWN_LATER = "[Shown after the summary.]"
MARKUP_TOKENS = 64  # A template's markup around a few messages takes about this many tokens.


class Turn(NamedTuple):
    reply: Message
    observation: list[Message]


class Shortened(NamedTuple):
    messages: list[Message]
    observation_tokens: int
    """The length of the latest observation, as the model will see it."""


class Compactor:
    """Divides one conversation's context, and shortens the conversation to fit. It never changes.

    Of the tokens that the first prompt leaves free, a reply is sure of a quarter and a summary of
    an eighth, unless their own limits are lower.
    """

    def __init__(
        self,
        builder: PromptBuilder,
        settings: RolloutSettings,
        opening: Sequence[Message],
        opening_tokens: int,
        window: int,
    ) -> None:
        self._builder, self._tokenizer, self._opening = builder, builder.tokenizer, list(opening)
        self._request = settings.summary_prompt
        free = window - opening_tokens
        self.summary_tokens = self.reserve = 0
        """The summary's limit, and the end of the context that is kept for it and its request."""
        if settings.compaction == "summarize":
            self.summary_tokens = min(settings.max_summary_tokens, free // 8)
            request = len(self._tokenizer.encode(self._request + SHOWN_LATER)) + MARKUP_TOKENS
            self.reserve = self.summary_tokens + request
        self.limit = window - self.reserve - min(settings.max_tokens, free // 4)
        """A prompt that is longer than this is compacted."""
        self.has_room = self.limit - opening_tokens - self.summary_tokens >= 4 * MARKUP_TOKENS
        """If false, the first prompt leaves too little of the context for compaction to help."""

    def using(self, builder: PromptBuilder) -> Compactor:
        """Return a compactor with the same limits, for prompts that `builder` renders."""
        twin = copy.copy(self)
        twin._builder = builder
        return twin

    def turns(self, messages: Sequence[Mapping[str, Any]]) -> list[Turn]:
        """Split a conversation into its turns. Thinking is left out."""
        turns: list[Turn] = []
        for message in messages[len(self._opening) :]:
            if message["role"] == "assistant":
                reply = {key: value for key, value in message.items() if key != "reasoning_content"}
                turns.append(Turn(reply, []))
            elif turns:
                turns[-1].observation.append(dict(message))
        return turns

    def summary_requests(self, observation: Sequence[Message]) -> list[list[Message]]:
        """Return ways to ask for a summary in place of `observation`, which may be of any size.

        Each tool call still gets a result. The second way is for a template that lets no user
        speak after a tool.
        """
        results = [m | {"content": SHOWN_LATER} for m in observation if m["role"] == "tool"]
        ways = [[*results, {"role": "user", "content": self._request}]]
        if results:
            ways.append([*results[:-1], results[-1] | {"content": self._request}])
        return ways

    def after_summary(self, summary: str, last: Turn) -> Shortened | None:
        """Return the first observation, the summary and the last turn, or None if none can fit."""
        return self._with_last_turn(self._head(summary), last)

    def after_dropping(self, summary: str, turns: Sequence[Turn]) -> Shortened | None:
        """Drop the oldest observations, and then the oldest turns, until half the room is free.

        Freeing less would soon need another compaction, and each one starts a new sequence.
        """
        *old, last = turns
        target = (self._size(self._head(summary)) + self.limit) // 2

        def history(drops: int) -> list[Message]:
            removed = max(drops - len(old), 0)
            messages = self._head(summary, turns_dropped=bool(removed))
            for number, (reply, observation) in enumerate(old[removed:], removed):
                messages += [
                    reply,
                    *(map(_dropped, observation) if number < drops else observation),
                ]
            return messages

        def fits(drops: int) -> bool:
            messages = history(drops)
            if sum(len(image_urls(message)) for message in messages) > MAX_IMAGES // 2:
                return False
            return self._size([*messages, *_blank(last)]) <= target

        return self._with_last_turn(history(bisect_left(range(2 * len(old)), True, key=fits)), last)

    def _head(self, summary: str, turns_dropped: bool = False) -> list[Message]:
        """Return the first observation with a note in its last message, so that roles alternate."""
        notes = [SUMMARY_NOTE.format(summary)] * bool(summary) + [TURNS_DROPPED] * turns_dropped
        if not (note := "\n\n".join(notes)):
            return list(self._opening)
        *before, last = self._opening
        if last["role"] != "user":
            return [*before, last, {"role": "user", "content": note}]
        content = last["content"]
        added = f"\n\n{note}" if isinstance(content, str) else [{"type": "text", "text": note}]
        return [*before, last | {"content": content + added}]

    def _with_last_turn(self, history: list[Message], last: Turn) -> Shortened | None:
        """Add the last turn, cut down as far as it must be."""
        base = self._size([*history, *_blank(last)])
        if (size := self._size([*history, last.reply, *last.observation])) <= self.limit:
            return Shortened([*history, last.reply, *last.observation], int(size - base))
        if base > (halfway := (self._size(history) + self.limit) // 2):
            last = self._as_text(last, int(self.limit - halfway) // 2)
            base = self._size([*history, *_blank(last)])
        if base >= self.limit:
            return None
        before, room = [*history, last.reply], int(self.limit - base)

        def shown(images_dropped: int, text_tokens: int) -> list[Message]:
            observation = _without_first_images(last.observation, images_dropped)
            return [*before, *clipped(observation, self._tokenizer, text_tokens)]

        images = range(sum(len(image_urls(message)) for message in last.observation))
        drops = bisect_left(
            images, True, key=lambda drops: self._size(shown(drops, room // 4)) <= self.limit
        )
        while room > 0:
            messages = shown(drops, room)
            if (size := self._size(messages)) <= self.limit:
                return Shortened(messages, int(size - base))
            room = int(max(room - (size - self.limit), room // 2))
        return None

    def _as_text(self, turn: Turn, reply_tokens: int) -> Turn:
        """Cut a long reply. Tool calls cannot be cut, so they and their results become text."""
        calls = turn.reply.get("tool_calls") or ()
        lines = [
            text_of(turn.reply),
            *(json.dumps(c["function"], ensure_ascii=False) for c in calls),
        ]
        reply = self._tokenizer.clip("\n".join(filter(None, lines)), max(reply_tokens, 0))
        parts = [part for message in turn.observation for part in _parts(message)]
        return Turn({"role": "assistant", "content": reply}, [{"role": "user", "content": parts}])

    def _size(self, messages: Sequence[Message]) -> float:
        try:
            return self._builder.render(None, messages).length
        except TooManyImages:
            return math.inf


def _blank(turn: Turn) -> list[Message]:
    """Return a turn's messages with next to nothing in its observation."""
    return [turn.reply, *(message | {"content": "."} for message in turn.observation)]


def _dropped(message: Message) -> Message:
    is_short = len(text_of(message)) <= len(OBSERVATION_DROPPED) and not image_urls(message)
    return message if is_short else message | {"content": OBSERVATION_DROPPED}


def _parts(message: Message) -> list[dict[str, Any]]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _without_first_images(messages: Sequence[Message], count: int) -> list[Message]:
    result = []
    for message in messages:
        parts = _parts(message)
        places = [at for at, part in enumerate(parts) if part["type"] != "text"][:count]
        for at in places:
            parts[at] = {"type": "text", "text": IMAGE_DROPPED}
        count -= len(places)
        result.append(message | {"content": parts} if places else message)
    return result


def new_compactor(
    builder: PromptBuilder,
    settings: RolloutSettings,
    opening: Sequence[Message],
    opening_tokens: int,
    window: int,
) -> Compactor | None:
    """Return a compactor, unless compaction is off or the first prompt leaves it no room."""
    if not settings.compaction:
        return None
    compactor = Compactor(builder, settings, opening, opening_tokens, window)
    return compactor if compactor.has_room else None
