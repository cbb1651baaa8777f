"""Which JSON schemas are enforced, and how the others are refused."""

import json

import jsonschema
import pytest
from tests.constrained.stand_in_model import TRIP, Willful

from forkgym.constrained.free_then_constrained_sampling import StagedEngine
from forkgym.constrained.reply_plan import Demands, plan_reply
from forkgym.engines.protocol import Sampling
from forkgym.engines.scripted import byte_tokenizer
from forkgym.errors import BadRequest

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
PAIR = {"type": "object", "properties": {"a": TEXT, "b": WHOLE}}
ENFORCED = [
    TRIP,
    {"type": "object", "required": ["a"]},
    PAIR | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
    {"allOf": [PAIR, {"properties": {"b": {"minimum": 5}}, "required": ["b"]}]},
    {"$ref": "#/definitions/a~1b", "maxLength": 1, "definitions": {"a/b": TEXT}},
    {"type": "string", "enum": ["a", 1]},
    {"maxLength": 2},
    {"type": ["integer", "null"], "minimum": 0.5, "exclusiveMaximum": 2.5},
    {"type": "integer", "multipleOf": 5},
    {"type": "string", "format": "binary", "maxLength": 2**31 - 1},
    {"type": "array", "prefixItems": [TEXT, WHOLE], "minItems": 2, "items": False},
    {"type": "object", "properties": {"next": {"$ref": "#"}, "never": False}},
    {"type": "object", "propertyNames": TEXT, "additionalProperties": WHOLE},
    {"oneOf": [{"properties": {"k": {"const": n}}} for n in (1, 2)]},
    {"oneOf": [TEXT, WHOLE, {"enum": [None]}]},
]


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else TEXT


def with_properties(schemas):
    return {"type": "object", "properties": {f"k{n}": each for n, each in enumerate(schemas)}}


REFUSED = {
    "at #/properties/k0, 'nonsense' is not a type": with_properties([{"type": "nonsense"}]),
    "uniqueItems is not supported": {"type": "array", "uniqueItems": True},
    "points to nothing": {"$ref": "other.json"},
    "contain itself": {"properties": {"a": {"$ref": "#"}}, "required": ["a"]},
    "no value is allowed": {"type": "integer", "enum": ["a"]},
    "greater than maximum": {"type": "integer", "minimum": 5, "maximum": 1},
    "unclosed group": {"type": "string", "pattern": "(a"},
    "pattern cannot hold": {"type": "string", "pattern": "^(?=a)a$"},
    "combined with a length": {"type": "string", "pattern": "a", "maxLength": 2},
    "two choices of oneOf": {"oneOf": [WHOLE, {"type": "number"}]},
    "cannot hold": {"type": "string", "pattern": r"^[\n]$"},
    "oneOf has no type": {"oneOf": [TEXT, {"minimum": 1}]},
    "multipleOf": {"type": "number", "multipleOf": 0.5},
    "different values to type": {"allOf": [TEXT, WHOLE]},
    "properties must have the type object": {"properties": []},
    "minItems must be": {"minItems": 10**7},
    "nested more than": nested(100),
    "more than 200 properties": with_properties([TEXT] * 1000),
    "length limits above 128": with_properties({"maxLength": 200 + n} for n in range(50)),
    "64-bit": {"const": 2**70},
}


def planned(schema, tokenizer):
    prompt = tokenizer.prompt([{"role": "user", "content": "Go."}])
    return prompt, plan_reply(Demands(schema=schema), tokenizer, prompt)


async def check_enforced(schema, seeds, **engine_options):
    prompt, plan = planned(schema, byte_tokenizer())
    for seed in seeds:
        engine = StagedEngine(Willful("No.", seed=seed, **engine_options), plan)
        turn = await engine.generate(prompt.token_ids, Sampling(max_tokens=20_000), session="")
        jsonschema.validate(json.loads(engine.tokenizer.decode(turn.token_ids[:-1])), schema)


@pytest.mark.parametrize("schema", ENFORCED)
async def test_whatever_the_model_says_satisfies_the_schema(schema):
    await check_enforced(schema, range(5))


@pytest.mark.parametrize("cause", REFUSED)
def test_a_schema_that_cannot_be_enforced_is_refused_with_its_cause(cause):
    with pytest.raises(BadRequest, match=cause):
        planned(REFUSED[cause], byte_tokenizer())
