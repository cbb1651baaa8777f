"""Builds the grammar of tool calls, in the syntax that a family's `CallLayout` describes.

Nested values are always JSON for LFM2, whose own syntax is Python's. Gemma 4 and MiniMax M3 keep
their own syntax, except for an object with no `properties`, a list with no schema for its `items`,
a very deep or large value, and most limits on the number of items or properties.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from forkgym.constrained import grammar as g
from forkgym.constrained.enforceable_schema import (
    DEFS,
    REGEX_PIECE,
    TYPE_NAMES,
    Schema,
    alternatives,
)
from forkgym.constrained.llguidance_matcher import escape
from forkgym.constrained.template_variant_detection import habits_of
from forkgym.errors import BadRequest
from forkgym.formats.call_layout import CallLayout
from forkgym.tokens.tokenizer import Tokenizer, control_ids_of, format_of

ANY_OBJECT: Schema = {"type": "object", "properties": {}, "additionalProperties": {}}
ANY_VALUE: list[Schema] = [
    *({"type": name} for name in ("string", "number", "boolean", "null")),
    {"type": "array", "items": {}},
    ANY_OBJECT,
]
WORDS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
# The model fills in these parts of a layout. The first is the whole id of a Mistral call.
BLANKS = {
    "call0000{index}": "[A-Za-z0-9]{9}",
    "{index}": "[0-9]{1,4}",
    "{number}": "[0-9]{1,4}",
    "{key}": "[A-Za-z_][A-Za-z0-9_]*",
}
WRITABLE_NAME = re.compile(r'(?! )[^\0-\x1f"\\<>{}\[\]\ud800-\udfff]+(?<! )')
# A deeper or larger value is written as JSON, which every format also reads.
MAX_NATIVE_DEPTH = 4
MAX_NATIVE_BYTES = 1 << 16


def markup(tokenizer: Tokenizer, text: str) -> g.Grammar:
    """Match a format's markup. A control token matches only by its id, never by its spelling."""
    fixed = {blank: g.regex(pattern) for blank, pattern in BLANKS.items()}
    for token in control_ids_of(tokenizer).intersection(
        tokenizer.encode(text, control_tokens=True)
    ):
        fixed[tokenizer.decode([token])] = g.token(token)
    pattern = "|".join(map(re.escape, sorted(fixed, key=len, reverse=True)))
    pieces = re.split(f"({pattern})", text)
    return g.sequence(*(fixed.get(piece) or g.literal(piece) for piece in pieces))


class CallGrammar:
    """Matches calls of the tools in `schemas`, which maps each name to an enforceable schema."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        layout: CallLayout,
        schemas: Mapping[str, Schema],
        *,
        parallel: bool,
    ) -> None:
        self._tokenizer, self._layout = tokenizer, layout
        self._parallel = parallel and layout.parallel
        self._calls: list[tuple[str, g.Grammar]] = []
        heads = dict.fromkeys([layout.head, habits_of(tokenizer).head or layout.head])
        for name, schema in schemas.items():
            arguments = g.json_value(schema)
            if layout.text_argument:
                arguments = _FramedArguments(tokenizer, layout, schema).grammar()
            self._calls += [(head.replace("{name}", _writable(name)), arguments) for head in heads]

    def grammar(self, beginning: Callable[[str], str]) -> g.Grammar:
        """Return the grammar. `beginning` rewrites the markup before the first arguments."""
        tokenizer, layout = self._tokenizer, self._layout
        tail = markup(tokenizer, layout.tail)

        def call(lead: Callable[[str], str]) -> g.Grammar:
            choices = (g.sequence(markup(tokenizer, lead(h)), rest) for h, rest in self._calls)
            return g.sequence(g.one_of(*choices), tail)

        parts = [call(lambda head: beginning(layout.start + head))]
        if self._parallel:
            parts.append(g.repeated(call(lambda head: layout.between + head)))
        ending = layout.end + habits_of(tokenizer).space_after_calls
        return g.sequence(*parts, markup(tokenizer, ending))


class _FramedArguments:
    """Matches the arguments of one tool, for a family that puts each in a frame of its own."""

    def __init__(self, tokenizer: Tokenizer, layout: CallLayout, schema: Schema) -> None:
        self._tokenizer, self._layout, self._schema = tokenizer, layout, schema
        self._format, self._habits = format_of(tokenizer), habits_of(tokenizer)
        self._defs: dict[str, Schema] = schema.get("$defs", {})
        self._containers: dict[tuple[int, int], g.Grammar] = {}

    def grammar(self) -> g.Grammar:
        choices = [*self._choices(self._schema)]
        if not all(map(_has_plain_members, choices)):
            raise BadRequest(
                "This model writes a call's arguments one by one, so a tool's parameters cannot "
                "be limited by enum, const, minProperties or maxProperties. Remove that.",
                code="invalid_schema",
            )
        return g.one_of(*(self._members(choice, 0) for choice in choices))

    def _members(self, schema: Schema, depth: int) -> g.Grammar:
        """Match the listed properties in order, or any properties if the schema lists none."""
        separator, properties = g.literal(self._layout.argument_separator), schema["properties"]
        if not properties and (others := schema["additionalProperties"]) is not False:
            member = self._framed("{key}", others, depth)
            return g.optional(g.sequence(member, g.repeated(g.sequence(separator, member))))
        names = sorted(properties, key=str.lower) if self._habits.sorts_keys else [*properties]
        members = [self._framed(_writable(name), properties[name], depth) for name in names]
        return _in_order(members, [name in schema.get("required", ()) for name in names], separator)

    def _framed(self, key: str, schema: Schema, depth: int) -> g.Grammar:
        return self._value(schema, depth, lambda kind: self._layout.argument_frame(key, kind))

    def _value(
        self, schema: Schema, depth: int, frame: Callable[[str], tuple[str, str]]
    ) -> g.Grammar:
        """Match a value in the frame for its type."""
        framed = []
        for choice in self._choices(schema):
            kind = TYPE_NAMES[type(choice["const"])] if "const" in choice else choice["type"]
            before, after = frame(kind)
            if "const" in choice:
                value = self._constant(choice["const"])
            elif kind == "string" and self._layout.values != "python":
                value = self._text(choice, after)
            elif kind in ("array", "object") and self._layout.values in ("gemma", "xml"):
                value = self._container(choice, depth + 1)
            else:
                value = self._json(choice)
            framed.append(g.sequence(self._markup(before), value, self._markup(after)))
        return g.one_of(*framed)

    def _choices(self, schema: Schema) -> Iterator[Schema]:
        """Yield the alternatives of a schema. Each has one type or is one constant."""
        for alternative in alternatives(schema, self._defs):
            for choice in [alternative] if alternative else ANY_VALUE:
                if values := choice.get("enum") or WORDS.get(choice["type"]):
                    yield from ({"const": value} for value in values)
                else:
                    yield choice

    def _constant(self, value: Any) -> g.Grammar:
        if isinstance(value, list | dict):
            return g.literal(json.dumps(value, ensure_ascii=False))
        if self._habits.python_words and not isinstance(value, str):
            return g.literal(repr(value))
        return g.literal(self._format.write_value(value))

    def _text(self, schema: Schema, after: str) -> g.Grammar:
        """Match a string that stands unquoted before the markup `after`."""
        if "pattern" in schema:
            pieces = REGEX_PIECE.findall(schema["pattern"])
            return g.regex("".join(piece for piece in pieces if piece not in "^$"))
        token_ids = self._tokenizer.encode(after, control_tokens=True)
        controls = [token for token in token_ids if token in control_ids_of(self._tokenizer)]
        closing = self._tokenizer.decode(controls[:1]) or after.strip().partition("{key}")[0]
        if "minLength" in schema or "maxLength" in schema:
            count = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
            return g.regex(f"[^{escape(closing[0])}]{{{count}}}")
        return g.any_text(closing)

    def _container(self, schema: Schema, depth: int) -> g.Grammar:
        """Match a nested list or object in the family's own syntax, if that can express it."""
        if (key := (id(schema), depth)) not in self._containers:
            native = None
            if depth <= MAX_NATIVE_DEPTH:
                native = (self._list if schema["type"] == "array" else self._object)(schema, depth)
            is_usable = native and g.size(native) <= MAX_NATIVE_BYTES
            self._containers[key] = native if native and is_usable else self._json(schema)
        return self._containers[key]

    def _object(self, schema: Schema, depth: int) -> g.Grammar | None:
        names = schema["properties"]
        if not (names and _has_plain_members(schema) and all(map(WRITABLE_NAME.fullmatch, names))):
            return None
        members = self._members(schema, depth)
        if self._layout.values == "xml":
            return members
        return g.sequence(g.literal("{"), members, g.literal("}"))

    def _list(self, schema: Schema, depth: int) -> g.Grammar | None:
        least = schema.get("minItems", 0)
        if least > 1 or not schema["items"] or schema.keys() & {"maxItems", "prefixItems"}:
            return None
        is_xml = self._layout.values == "xml"

        def frame(kind: str) -> tuple[str, str]:
            before, after = self._layout.argument_frame("item", kind)
            return before if is_xml else before.removeprefix("item:"), after

        item = self._value(schema["items"], depth, frame)
        separator = g.literal(self._layout.argument_separator)
        items = g.sequence(item, g.repeated(g.sequence(separator, item)))
        items = items if least else g.optional(items)
        return items if is_xml else g.sequence(g.literal("["), items, g.literal("]"))

    def _json(self, schema: Schema) -> g.Grammar:
        has_refs = self._defs and DEFS in json.dumps(schema)
        return g.json_value(schema | {"$defs": self._defs} if has_refs else schema)

    def _markup(self, text: str) -> g.Grammar:
        return markup(self._tokenizer, text)


def _in_order(
    members: Sequence[g.Grammar], required: Sequence[bool], separator: g.Grammar
) -> g.Grammar:
    """Match the members that are present, in order, with `separator` between them."""

    def joined(before: bool, at: int) -> g.Grammar:
        parts = (separator, members[at]) if before else (members[at], separator)
        return g.sequence(*parts) if required[at] else g.optional(g.sequence(*parts))

    def from_on(first: int) -> g.Grammar:
        return g.sequence(members[first], *later[first + 1 :])

    later = [joined(True, at) for at in range(len(members))]
    if not (members and separator["value"]):
        return g.sequence(*later)
    if True in required:
        first = required.index(True)
        return g.sequence(*(joined(False, at) for at in range(first)), from_on(first))
    return g.optional(g.one_of(*map(from_on, range(len(members)))))


def _has_plain_members(schema: Schema) -> bool:
    return "properties" in schema and schema.keys().isdisjoint({"minProperties", "maxProperties"})


def _writable(name: str) -> str:
    """Return a tool's or an argument's name, unless it could be taken for the markup around it."""
    if not WRITABLE_NAME.fullmatch(name):
        raise BadRequest(
            f"The name {name!r:.100} cannot be written in a constrained call. Use one without "
            "quotes, brackets, backslashes or line breaks.",
            code="invalid_schema",
        )
    return name
