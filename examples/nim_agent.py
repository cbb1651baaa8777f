"""An outside agent that takes every seat of a game, and keeps a conversation for each player."""

from collections import defaultdict
from typing import Any

from openai import OpenAI


def play(episode: Any, model: Any) -> None:
    client = OpenAI(**model)
    conversations: dict[str, list[Any]] = defaultdict(list)
    while not episode.state.done:
        messages = conversations[episode.state.player]
        messages += episode.state.observation
        reply = client.chat.completions.create(model="any", messages=messages).choices[0].message
        messages.append(reply)
        episode.step(reply.content)
