"""Shortens the text of chat messages to a number of tokens."""

from __future__ import annotations

from collections.abc import Sequence

from forkgym.environment import Message
from forkgym.images.parts import image_urls
from forkgym.tokens.tokenizer import Tokenizer, with_text_content


def clipped(messages: Sequence[Message], tokenizer: Tokenizer, limit: int) -> list[Message]:
    """Cut the messages' texts to `limit` tokens in all. Images stay whole, and do not count."""
    result, places = [], []
    for message in messages:
        if image_urls(message):
            parts = [dict(part) for part in message["content"]]
            result.append(message | {"content": parts})
            places += [(part, "text") for part in parts if part["type"] == "text"]
        else:
            result.append(with_text_content(message))
            places.append((result[-1], "content"))
    places.sort(key=lambda place: len(place[0][place[1]]))
    for done, (holder, key) in enumerate(places):
        holder[key] = tokenizer.clip(holder[key], limit // (len(places) - done))
        if done + 1 < len(places):  # What a short text leaves of its share goes to the others.
            limit -= len(tokenizer.encode(holder[key]))
    return result
