"""Forced calls and JSON in every model family's syntax."""

import functools
import json

import jsonschema
import pytest
from tests.constrained.stand_in_model import SCHEMAS, TOOLS, TRIP, Willful
from tests.formats.models import MARKER, load
from tests.support import shared

from forkgym.constrained.free_then_constrained_sampling import StagedEngine
from forkgym.constrained.reply_plan import Demands, plan_reply
from forkgym.engines.protocol import Sampling
from forkgym.engines.scripted import CHATML
from forkgym.formats.protocol import ReplyOptions
from forkgym.formats.registry import FORMATS
from forkgym.tokens.tokenizer import format_of

ASK = [{"role": "user", "content": "Book it."}]
# Some families have two layouts, and choose by these words in the template.
VARIANTS = [(each.name, "") for each in FORMATS]
VARIANTS += [
    ("deepseek_v3", "```json"),
    ("mistral", "[ARGS]"),
    ("mistral", "[ARGS][CALL_ID][THINK]"),
]
TEMPLATES = ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_6", "nemotron_3_nano", "llama3_1"]
TEMPLATES += ["glm4moe", "diffusion_gemma", "gemma3", "gptoss"]
BOOKING = {"to": "São <b>\nPaulo", "days": 3, "paid": True, "mode": "number"}
BOOKING |= {"stops": [{"zip": 1, "area": "x"}, {"zip": 2}], "tags": ["a", "b"]}


@functools.cache
def family(name, words):
    """A tokenizer in which the format's markers are control tokens."""
    template = f"{{# {words} #}}{CHATML}"
    found = format_of(load(template, model_format=name))
    written = found.write_thought("a", found.write_calls([("f", {"a": "b", "c": 1})]))
    markers = [*MARKER.findall(template + written + "".join(found.turn_ends)), '<|"|>']
    return load(template, markers=markers, model_format=name)


@functools.cache
def templated(name):
    return load(shared(f"data/chat_templates/{name}.jinja").read_text())


async def sample(engine, *, tools=TOOLS, variables=None, **demands):
    tokenizer = engine.tokenizer
    prompt = tokenizer.prompt(ASK, tools=tools, chat_template_kwargs=variables)
    plan = plan_reply(Demands(tools=tools, **demands), tokenizer, prompt)
    sampler = StagedEngine(engine, plan) if plan else engine
    turn = await sampler.generate(prompt.token_ids, Sampling(max_tokens=20_000), session="")
    assert turn.finish_reason == "stop"
    reader = format_of(tokenizer).reader(ReplyOptions(prompt.thinking, "call", tools))
    reader.read(turn.token_ids, last=True)
    return turn, reader.message()


def calls_of(message):
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


async def check_family(tokenizer, seeds, **engine_options):
    found = format_of(tokenizer)

    def model(reply, seed=0):
        return Willful(reply, tokenizer=tokenizer, seed=seed, **engine_options)

    for seed in seeds:
        reply = found.write_thought("Hmm.", "I refuse.") if seed % 2 else "I refuse."
        _, message = await sample(model(reply, seed), calls="required", parallel=seed % 3 > 0)
        assert message.get("reasoning_content") == ("Hmm." if seed % 2 else None)
        assert calls_of(message) and not message["content"]
        assert seed % 3 or len(calls_of(message)) == 1
        for name, arguments in calls_of(message):
            jsonschema.validate(arguments, SCHEMAS[name])

        _, message = await sample(model(reply, seed), tools=[], schema=TRIP)
        jsonschema.validate(json.loads(message["content"]), TRIP)

    # A model that makes a valid call by itself is left to write it in its own syntax.
    booking = BOOKING | ({"stops": [], "tags": []} if found.layout.values == "python" else {})
    both = [("book", booking), ("wait", {})][: 1 + found.layout.parallel]
    turn, message = await sample(model(found.write_calls(both)), calls="required")
    assert calls_of(message) == both
    assert tokenizer.decode(turn.token_ids[:-1]) == found.write_calls(both)

    turn, message = await sample(model(found.write_calls(both)), parallel=False)
    assert calls_of(message) == both[:1]
    assert tokenizer.decode(turn.token_ids[:-1]) == found.write_calls(both[:1])
    if found.name != "llama3":  # Its calls have no marker that could be banned.
        _, message = await sample(model(found.write_calls(both)), calls="none")
        assert not calls_of(message)


@pytest.mark.parametrize(("name", "words"), VARIANTS)
async def test_every_family_is_held_to_its_own_syntax(name, words):
    await check_family(family(name, words), range(2))


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("thinks", [True, False])
async def test_a_forced_call_has_the_tokens_that_the_template_would_write(name, thinks):
    tokenizer, variables = templated(name), {"enable_thinking": thinks}
    render = functools.partial(tokenizer.prompt, tools=TOOLS, chat_template_kwargs=variables)
    call = {"id": "c", "type": "function", "function": {"name": "book", "arguments": BOOKING}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    reply |= {"reasoning_content": "Hmm."} if thinks else {}
    prompt = render(ASK).token_ids
    whole = render([*ASK, reply], generation_prompt=False).token_ids
    assert whole[: len(prompt)] == prompt
    rest = whole[len(prompt) :]
    rest = rest[: next((n for n, t in enumerate(rest) if t in tokenizer.end_of_turn_ids), None)]

    engine = Willful(tokenizer.decode(rest), tokenizer=tokenizer)
    turn, message = await sample(engine, variables=variables, calls="required")
    assert tokenizer.decode(turn.token_ids[:-1]) == tokenizer.decode(rest)
    assert calls_of(message) == [("book", BOOKING)]
