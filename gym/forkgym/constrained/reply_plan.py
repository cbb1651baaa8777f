"""Turns what a request demands of a reply into a plan for sampling it in the model's own format."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from forkgym.constrained import grammar as g
from forkgym.constrained.call_grammar import ANY_OBJECT, CallGrammar, markup
from forkgym.constrained.enforceable_schema import Schema, enforceable
from forkgym.constrained.llguidance_matcher import compile_error
from forkgym.constrained.template_variant_detection import habits_of
from forkgym.engines.protocol import EngineError
from forkgym.errors import BadRequest
from forkgym.formats.protocol import ReplyOptions, Tools
from forkgym.tokens.prompt import Prompt
from forkgym.tokens.tokenizer import Tokenizer, format_of

MAX_GRAMMAR_BYTES = 4 << 20
# XGrammar takes up to seconds to compile each limit on a string's length that is above 128.
MAX_LONG_STRINGS = 40
CLOSING_TAG = re.compile(r"([^\n}`]*>)(\s*)$")
LENGTH_LIMIT = re.compile(r'"m(?:in|ax)Length":(\d+)')

Answer = Callable[[Callable[[str], str]], g.Grammar]
"""Builds an answer's grammar. Its argument rewrites the markup with which the answer begins."""


@dataclass(frozen=True, kw_only=True)
class Demands:
    """What a request demands of its reply."""

    tools: Tools = ()
    """The tools that the reply may call. A named `tool_choice` leaves only that one."""
    calls: Literal["auto", "none", "required"] = "auto"
    parallel: bool = True
    schema: Mapping[str, Any] | None = None
    """If given, a reply that makes no call is JSON of this schema."""

    @property
    def need_grammar(self) -> bool:
        """Whether only a grammar can meet these. Unwanted calls can also be left unread."""
        return self.calls == "required" or self.schema is not None

    @property
    def limit_calls(self) -> bool:
        return bool(self.tools) and (self.calls == "none" or not self.parallel)


@dataclass(frozen=True)
class ReplyPlan:
    """Says how long a reply is sampled freely, and which grammar it then follows.

    Without a `trigger`, only the thought is free. With one, the reply is free until the model
    writes that marker outside its thought.
    """

    tokenizer: Tokenizer
    demands: Demands
    prompt: Prompt
    answer: Answer
    trigger: str | None = None
    after_call: str | None = None
    """If the trigger closes a call, this is the markup that ends the calls after it."""

    @property
    def thinking(self) -> bool:
        return self.prompt.thinking

    @property
    def thought(self) -> tuple[str, str]:
        return format_of(self.tokenizer).thought

    @property
    def keeps_marker(self) -> bool:
        """Whether the marker that ends the free stage stays. One that opens a banned call goes."""
        return not (self.trigger and self.demands.calls == "none")

    def ends_free_stage(self, token_ids: list[int]) -> bool:
        """Return whether the marker that ends these tokens stands in a place where it counts."""
        if not self.trigger:
            return True
        if self.after_call is not None:
            ending = self.tokenizer.encode(self.after_call, control_tokens=True)
            return "tool_calls" in self._read(token_ids + ending)
        text, (opening, closing) = self.tokenizer.decode(token_ids), self.thought
        return closing in text or not (self.thinking or text.lstrip().startswith(opening))

    def grammar(self, *, after_thought: bool, has_marker: bool) -> str:
        """Return the grammar of the rest. `has_marker` says that the free stage's marker stays."""

        def beginning(text: str) -> str:
            if self.trigger:
                return text.removeprefix(self.trigger if has_marker else "")
            closing = self.thought[1]
            # With thinking turned off, some prompts end with an empty thought.
            if not (
                after_thought
                or self.tokenizer.decode(self.prompt.token_ids[-32:]).endswith(closing)
            ):
                return text
            habits = habits_of(self.tokenizer)
            is_text = text == format_of(self.tokenizer).answer_frame[0]
            space = habits.space_before_text if is_text else habits.space_before_calls
            return (closing if after_thought and not has_marker else "") + space + text

        return g.structural_tag(self.answer(beginning))

    def check(self, token_ids: Sequence[int]) -> None:
        """Raise if a finished reply breaks the demands, as when a server ignores the grammar."""
        demands = self.demands
        if not demands.need_grammar:
            return
        message = self._read(token_ids)
        if names := {call["function"]["name"] for call in message.get("tool_calls", ())}:
            if names <= _functions(demands.tools).keys():
                return
        elif demands.calls != "required" and _is_json(message["content"]):
            return
        raise EngineError(
            "The engine's reply is not the call or the JSON that was asked for, so the engine may "
            "have ignored the grammar. A server of your own needs the xgrammar backend, and no "
            "reasoning parser."
        )

    def _read(self, token_ids: Sequence[int]) -> dict[str, Any]:
        tools = self.demands.tools
        may_call = tools and self.demands.calls != "none"
        is_json = self.demands.schema is not None
        options = ReplyOptions(self.thinking, "call" if may_call else None, tools, is_json=is_json)
        reader = format_of(self.tokenizer).reader(options)
        reader.read(token_ids, last=True)
        return reader.message()


def plan_reply(demands: Demands, tokenizer: Tokenizer, prompt: Prompt) -> ReplyPlan | None:
    """Return a plan, or None if the reply can be sampled freely. Refuse what cannot be enforced."""
    plan = functools.partial(ReplyPlan, tokenizer, demands, prompt)
    if demands.calls == "required":
        return _compiled(plan(_calls(demands, tokenizer)))
    if demands.schema is not None:
        schema = enforceable(demands.schema, "The reply's schema")
        answers = [_content(tokenizer, g.json_value(schema))]
        if demands.tools and demands.calls == "auto":
            answers.append(_calls(demands, tokenizer))
        return _compiled(plan(lambda start: g.one_of(*(answer(start) for answer in answers))))

    model_format = format_of(tokenizer)
    opener, layout = next(iter(model_format.call_starts), None), model_format.layout
    if demands.calls == "none" and opener:
        return plan(lambda _: g.any_text(opener), opener)
    if demands.calls == "none":  # This format says in a header whether a text or a call follows.
        header = "".join(model_format.answer_frame[0].partition(">")[:2])
        return plan(_content(tokenizer, g.any_text(header))) if header else None
    if not (layout and layout.parallel):
        return None
    # The one call that is allowed is sampled freely if a tag closes it, and else under a grammar.
    if found := CLOSING_TAG.search(layout.tail):
        closer, rest = found[1], found[2] + layout.end + habits_of(tokenizer).space_after_calls
        return plan(lambda beginning: markup(tokenizer, beginning(closer + rest)), closer, rest)
    with contextlib.suppress(BadRequest):  # Further calls can still be left unread.
        return _compiled(plan(_calls(demands, tokenizer), opener))
    return None


def _content(tokenizer: Tokenizer, content: g.Grammar) -> Answer:
    opening, closing = format_of(tokenizer).answer_frame
    return lambda beginning: g.sequence(
        markup(tokenizer, beginning(opening)), content, markup(tokenizer, closing)
    )


def _calls(demands: Demands, tokenizer: Tokenizer) -> Answer:
    """Match calls. If none is required, a tool whose schema cannot be enforced takes any object."""
    layout, functions = format_of(tokenizer).layout, _functions(demands.tools)
    if not layout:
        raise BadRequest(
            "This model's format only reads calls, so they cannot be constrained. Leave "
            "tool_choice out, and ask for JSON only without tools.",
            code="unsupported_parameter",
        )
    if not functions:
        raise BadRequest("No tool is a function with a name. Name them, or leave tools out.")
    schemas = {}
    for name, function in functions.items():
        try:
            schemas[name] = _arguments_schema(name, function)
        except BadRequest:
            if demands.calls == "required":
                raise
            schemas[name] = ANY_OBJECT
    return CallGrammar(tokenizer, layout, schemas, parallel=demands.parallel).grammar


def _compiled(plan: ReplyPlan) -> ReplyPlan:
    """Refuse a grammar that does not compile, before anything is sampled."""
    whole = plan.answer(lambda text: text)
    cause: str | None
    if g.size(whole) > MAX_GRAMMAR_BYTES:
        cause = f"its grammar has more than {MAX_GRAMMAR_BYTES} bytes"
    elif (
        sum(int(n) > 128 for n in LENGTH_LIMIT.findall(g.structural_tag(whole))) > MAX_LONG_STRINGS
    ):
        cause = f"its grammar has more than {MAX_LONG_STRINGS} string length limits above 128"
    elif not (cause := compile_error(whole)):
        return plan
    raise BadRequest(
        f"The reply cannot be constrained: {cause}. Simplify the schema or the tools.",
        code="invalid_schema",
    )


def _functions(tools: Tools) -> dict[str, Mapping[str, Any]]:
    """Return the tools' functions by name, leaving out any tool that has none."""
    functions = [tool.get("function", tool) for tool in tools]
    return {
        function["name"]: function
        for function in functions
        if isinstance(function, Mapping) and isinstance(function.get("name"), str)
    }


def _arguments_schema(name: str, function: Mapping[str, Any]) -> Schema:
    what = f"The parameters of {name!r:.100}"
    schema = function.get("parameters") or {"properties": {}}
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise BadRequest(f"{what} must be a schema of the type object.", code="invalid_schema")
    if schema.get("properties") == {}:  # This is how clients describe a tool with no arguments.
        schema = {"additionalProperties": False} | schema
    return enforceable(schema | {"type": "object"}, what)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
