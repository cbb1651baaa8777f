"""Finds out what a chat template can show, by rendering small conversations through it."""

from __future__ import annotations

import functools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from forkgym.errors import BadRequest
from forkgym.tokens.chat_template import IMAGE_MARK, ChatTemplate

Message = dict[str, Any]

# These words are unguessable, so a template's own text cannot hold them.
QUESTION, REPLY, THOUGHT, VALUE, OTHER_VALUE, RESULT = (
    f"x{secrets.token_hex(8)}" for _ in range(6)
)
TOOL_NAME = f"look_up_{secrets.token_hex(4)}"
PARAMETERS = {"word": "string", "count": "integer", "exact": "boolean", "tags": "array"}
FUNCTION: Message = {
    "name": TOOL_NAME,
    "description": "Look a word up.",
    "parameters": {
        "type": "object",
        "properties": {
            key: {"type": kind, "description": f"The {key}."}
            | ({"items": {"type": "string"}} if kind == "array" else {})
            for key, kind in PARAMETERS.items()
        },
        "required": ["word"],
    },
}
TOOL: Message = {"type": "function", "function": FUNCTION}
REFERRING = {
    "type": "object",
    "properties": {"word": {"$ref": "#/$defs/Word"}},
    "$defs": {"Word": {"type": "string", "description": VALUE}},
}
THINKING_ON = {"enable_thinking": True, "thinking": True}
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
THOUGHT_PART = "part"
"""As a `thought_key`, this says that a thought is a part of the content."""

USER: Message = {"role": "user", "content": QUESTION}
ANSWER: Message = {"role": "assistant", "content": REPLY}


class TemplateTraits:
    """Each attribute holds one finding."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._reads: dict[str, bool] = {}
        self.wants_parts = self.wants_text_arguments = False
        if QUESTION not in self._render([USER]):
            self.wants_parts = True
            self.wants_parts = QUESTION in self._render([USER])
        self.shows_system = REPLY in self._render([{"role": "system", "content": REPLY}, USER])
        self.shows_names = REPLY in self._render([USER | {"name": REPLY}])
        self.shows_tools = TOOL_NAME in self._render([USER])
        plain = {key: value for key, value in FUNCTION.items() if key != "description"}
        self.wants_descriptions = self.shows_tools and not self._shows_tool(plain, TOOL_NAME)
        referring = FUNCTION | {"parameters": REFERRING}
        self.hides_definitions = self.shows_tools and not self._shows_tool(referring, VALUE)

        result = result_of(tool_call(0, {}))
        called = self._after_call([result]) or self._after_call([])
        if VALUE not in called or repr({"word": VALUE}) in called:
            self.wants_text_arguments = True
            as_text = self._after_call([result])
            self.wants_text_arguments = VALUE in as_text
            called = as_text if VALUE in as_text else called
        self.shows_calls = VALUE in called

        after_text = self._render([USER, ANSWER, result]).partition(REPLY)[2]
        self.shows_results = RESULT in (called if self.shows_calls else after_text)
        self.results_need_calls = (
            self.shows_calls
            and self.shows_results
            and not (RESULT in after_text and called.endswith(after_text))
        )
        """Whether a result is shown properly only after the call that it answers."""

        second = tool_call(1, {"word": OTHER_VALUE})
        self.shows_parallel_calls = OTHER_VALUE in self._after_call(
            [result, result_of(second)], more_calls=[second]
        )
        beside = self._after_call([result], content=REPLY).partition(RESULT)[0]
        apart = self._render([USER, ANSWER, self._calling(), result, ANSWER, USER])
        self.wants_text_apart = REPLY not in beside and apart.count(REPLY) == 2
        """Whether the text beside a call is shown only as a message of its own."""
        self.hides_text = REPLY not in beside and not self.wants_text_apart
        """Whether the text beside a call is shown in neither way."""
        self.thought_key = next(filter(self._shows_thought, (*THOUGHT_KEYS, THOUGHT_PART)), None)

    @functools.cached_property
    def shows_later_system(self) -> bool:
        """Whether a system message that is not the first message is shown where it stands."""
        first, later = ({"role": "system", "content": text} for text in (VALUE, RESULT))
        conversations = [first, later, USER], [first, USER, later], [USER, ANSWER, later, USER]
        orders = (VALUE, RESULT), (QUESTION, RESULT), (REPLY, RESULT)
        return all(
            after in self._render(messages).partition(before)[2]
            for messages, (before, after) in zip(conversations, orders, strict=True)
        )

    @functools.cached_property
    def shows_repeated_user(self) -> bool:
        """Whether a message from the user may follow another one."""
        return RESULT in self._render([USER, USER | {"content": RESULT}]).partition(QUESTION)[2]

    def reads(self, variable: str, *values: Any) -> bool:
        """Return whether these values of a template variable give different prompts."""
        if variable not in self._reads:
            prompts = {self._render([USER], {variable: value}) for value in values}
            self._reads[variable] = len(prompts) > 1
        return self._reads[variable]

    def accepts(self, variable: str, value: Any) -> bool:
        return bool(self._render([USER], {variable: value}))

    def _shows_tool(self, function: Message, word: str) -> bool:
        return word in self._render([USER], tool={"type": "function", "function": function})

    def _shows_thought(self, key: str) -> bool:
        answer, calling = (with_thought(m, key, THOUGHT) for m in (ANSWER, self._calling()))
        conversations = [USER, answer], [USER, calling, result_of(tool_call(0, {}))]
        shown = [self._render(each, THINKING_ON) for each in conversations]
        # A template that knows no parts may print the list as it is.
        return any(re.search(f"{THOUGHT}(?![\"'])", text) for text in shown)

    def _calling(self, content: str = "", more_calls: Sequence[Message] = ()) -> Message:
        calls = [tool_call(0, {"word": VALUE}), *more_calls]
        if self.wants_text_arguments:
            calls = [*map(with_text_arguments, calls)]
        return {"role": "assistant", "content": content, "tool_calls": calls}

    def _after_call(self, results: list[Message], **call: Any) -> str:
        return self._render([USER, self._calling(**call), *results])

    def _render(
        self,
        messages: list[Message],
        variables: Mapping[str, Any] | None = None,
        tool: Message = TOOL,
    ) -> str:
        """Return the rendered messages, or nothing if the template refuses them."""
        if self.wants_parts:
            messages = [*map(with_parts, messages)]
        generation_prompt = messages[-1]["role"] != "assistant"
        for tools in ([tool], []):
            try:
                return self._template.render(
                    messages, tools, variables or {}, generation_prompt=generation_prompt
                )
            except BadRequest:
                continue
        return ""


def tool_call(index: int, arguments: Mapping[str, Any]) -> Message:
    function = {"name": TOOL_NAME, "arguments": arguments}
    return {"id": f"call0000{index}", "type": "function", "function": function}


def result_of(call: Message) -> Message:
    return {"role": "tool", "content": RESULT, "tool_call_id": call["id"]}


def with_parts(message: Message) -> Message:
    """Return the message with its text as a part. `ChatTemplate` splits a text that has images."""
    if not isinstance(text := message["content"], str) or IMAGE_MARK in text:
        return message
    return message | {"content": [{"type": "text", "text": text}]}


def with_text_arguments(call: Message) -> Message:
    if isinstance(arguments := call["function"].get("arguments", {}), str):
        return call
    text = json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}


def with_thought(message: Message, key: str, thought: str) -> Message:
    if key != THOUGHT_PART:
        return message | {key: thought}
    parts = with_parts(message)["content"] if message["content"] else []
    return message | {"content": [{"type": "thinking", "thinking": thought}, *parts]}
