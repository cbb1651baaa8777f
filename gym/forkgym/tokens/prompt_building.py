"""Builds a conversation's next prompt, by appending to its tokens or by rendering it again."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from forkgym.errors import BadRequest
from forkgym.tokens.call_tree import Context, ModelCall
from forkgym.tokens.prompt import Prompt, images_of
from forkgym.tokens.template_adapter import CALLED
from forkgym.tokens.tokenizer import Tokenizer

History = Literal["append", "template"]
Messages = Sequence[Mapping[str, Any]]


class PromptBuilder(NamedTuple):
    """Builds the prompts of one conversation, whose tools and template variables stay the same."""

    tokenizer: Tokenizer
    tools: Sequence[Mapping[str, Any]] = ()
    chat_template_kwargs: Mapping[str, Any] | None = None

    def append(self, parent: ModelCall, reply: Mapping[str, Any], new: Messages) -> Context:
        """Return the unchanged tokens of `parent`, whose message is `reply`, and then `new`."""
        if calls := reply.get("tool_calls"):
            new = _with_called_tools(calls, new)
        prompt = self._prompt(new, after=parent.sampled[-1])
        return Context(parent, prompt.token_ids, prompt.thinking, images_of(prompt))

    def render(self, parent: ModelCall | None, messages: Messages) -> Context:
        """Render all the messages. The result continues `parent` only if it begins with it."""
        prompt = self._prompt(messages)
        images = images_of(prompt)
        if parent and prompt.token_ids[: parent.end] == parent.token_ids():
            # Different images have the same placeholder tokens, so the ids alone prove nothing.
            earlier = tuple(image for image in images if image.start < parent.end)
            if earlier == parent.images:
                new = tuple(image.shifted(-parent.end) for image in images[len(earlier) :])
                return Context(parent, prompt.token_ids[parent.end :], prompt.thinking, new)
        return Context(None, prompt.token_ids, prompt.thinking, images)

    def _prompt(self, messages: Messages, after: int | None = None) -> Prompt:
        messages = [_with_parsed_arguments(message) for message in messages]
        try:
            return self._encode(messages, after)
        except BadRequest:
            return self._encode(
                [self._with_renderable_calls(message) for message in messages], after
            )

    def _encode(self, messages: Messages, after: int | None = None) -> Prompt:
        return self.tokenizer.prompt(
            messages, tools=self.tools, chat_template_kwargs=self.chat_template_kwargs, after=after
        )

    def _with_renderable_calls(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """Rewrite as text any calls that the template refuses, such as one with broken JSON."""
        if not message.get("tool_calls"):
            return message
        try:
            self._encode([{"role": "user", "content": "?"}, message])
        except BadRequest:
            lines = [json.dumps(c["function"], ensure_ascii=False) for c in message["tool_calls"]]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            return rest | {"content": "\n".join(filter(None, [text_of(message), *lines]))}
        return message


def text_of(message: Mapping[str, Any]) -> str:
    """Return the text of a message's content, whether that is a string or a list of parts."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part.get("text", "") for part in content)


def arguments_of(call: Mapping[str, Any]) -> Any:
    """Return a tool call's arguments as a dict, or unchanged if they are not a JSON object."""
    arguments = call["function"].get("arguments", "")
    try:
        parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments
    return parsed if isinstance(parsed, dict) else arguments


def _with_called_tools(calls: Messages, messages: Messages) -> Messages:
    """Tell each result which tool it answers, by its call's id or else by its position."""
    names = [call["function"]["name"] for call in calls]
    by_id, in_order = dict(zip((c.get("id") for c in calls), names, strict=True)), iter(names)
    return [
        {**message, CALLED: by_id.get(message.get("tool_call_id"), next(in_order, None))}
        if message["role"] == "tool"
        else message
        for message in messages
    ]


def _with_parsed_arguments(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not message.get("tool_calls"):
        return message
    calls = [
        {**call, "function": {**call["function"], "arguments": arguments_of(call)}}
        for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}
