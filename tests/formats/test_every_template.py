"""Tests exact tokens, and the round trip of thoughts and calls, on each family's templates."""

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tests.formats import published
from tests.formats.families import CALLS, FAMILIES, SHARED, TOOLS, Family
from tests.formats.models import MARKER, calls_of, read, write_model
from tests.support import shared
from tests.tokens.chat_templates import sampled, user
from tests.tokens.test_history import assert_trained_once_in_context
from tests.tokens.test_tokenizer import ORDINARY

from forkgym import Tokenizer
from forkgym.tokens.tokenizer import format_of, require_readable
from forkgym.tokens.transcript import Transcript
from forkgym_servers.api.openai.chat_request import TranslatedChat
from forkgym_servers.api.openai.fit_messages_to_template import Hints

PUBLISHED = {
    "qwen3_coder": "qwen_xml",
    "qwen3_8": "qwen_xml",
    "nemotron_3_super": "qwen_xml",
    "nemotron_3_5_lightning": "qwen_xml",
    "glm4_7": "glm",
    "glm5_3": "glm",
    "deepseekv3_v2": "deepseek_v3",
    "deepseekv3_v5": "deepseek_v3",
    "deepseek_r1_distill": "deepseek_v3",
    "deepseekv4_1_flash": "deepseek_v4_1",
    "gemma": "hermes",
    "gemma4": "gemma4",
    "gemma4_v10": "gemma4",
    "mistral_nemo": "mistral_nemo",
    "mistral_medium_3_5": "mistral",
    "mistral_large_4": "mistral",
}
NOT_QWEN_OR_LLAMA = [name for name in SHARED if not name.startswith(("qwen", "llama"))]


def marks(name):
    return () if name in ("qwen_xml", "gpt_oss", "gemma4", "mistral_nemo") else pytest.mark.slow


CASES = [
    *(
        pytest.param(("shared", name, "bytes"), marks=pytest.mark.slow)
        for name in NOT_QWEN_OR_LLAMA
    ),
    *(pytest.param(("own", name, "bytes"), marks=marks(name)) for name in FAMILIES),
    *(
        pytest.param(case, marks=pytest.mark.integration)
        for case in [
            *(("shared", name, "bytes") for name in SHARED if name not in NOT_QWEN_OR_LLAMA),
            *(("shared", name, "qwen") for name in SHARED if name.startswith("qwen")),
            *(("shared", name, "llama") for name in SHARED if name.startswith("llama")),
            *(("trl", name, "mistral" if "mistral" in name else "bytes") for name in PUBLISHED),
        ]
    ),
]
OPENING = [{"role": "system", "content": "Be brief."}, user("Go.")]

quickly = settings(max_examples=5, deadline=None, derandomize=True)


@dataclass(repr=False)
class Model:
    folder: Path
    ours: Tokenizer
    family: Family
    markers: list[str]

    def says(self, markup: str, *, thinking: bool = False) -> list[int]:
        """Encode a reply, up to the end of turn that the template writes after such a reply."""
        reader = format_of(self.ours)
        if thinking:
            opening, closing = reader.thought
            markup = markup.removeprefix(opening) if closing in markup else closing + markup
        token_ids = self.ours.encode(markup, control_tokens=True)
        if token_ids and token_ids[-1] in self.ours.end_of_turn_ids:
            return token_ids
        calling = any(start in markup for start in reader.call_starts)
        shown = calling_turn(CALLS[:1]) if calling else [assistant("x"), user("y")]
        closing = self.ours.prompt([user("Zebra"), *shown], tools=TOOLS).token_ids
        ends = [token for token in closing if token in self.ours.end_of_turn_ids]
        last = (calling and reader.call_end_id) or (ends or sorted(self.ours.end_of_turn_ids))[-1]
        return [*token_ids, last]

    def controls(self, token_ids):
        known = set(self.ours.encode("".join(self.markers), control_tokens=True))
        return [token for token in token_ids if token in known]


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def calling_turn(calls, content="", result="Done.", **fields):
    made = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": name, "arguments": values}}
        for n, (name, values) in enumerate(calls)
    ]
    results = [{"role": "tool", "content": result, "tool_call_id": call["id"]} for call in made]
    return [assistant(content, tool_calls=made, **fields), *results]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def model(request, tmp_path_factory) -> Model:
    source, name, vocabulary = request.param
    if source == "own":
        family, template = FAMILIES[name], FAMILIES[name].template
    elif source == "shared":
        family = FAMILIES[SHARED[name]]
        template = shared(f"data/chat_templates/{name}.jinja").read_text()
    else:
        family, template = FAMILIES[PUBLISHED[name]], published.chat_template(name)
    markers = sorted({*MARKER.findall(template + family.reply)})
    backend = None if vocabulary == "bytes" else published.backend(vocabulary)
    folder = write_model(tmp_path_factory.mktemp(name), template, backend, markers)
    return Model(folder, Tokenizer.load(folder), family, markers)


def test_the_format_is_found_and_passes_the_check(model):
    assert format_of(model.ours).name == model.family.format
    require_readable(model.ours, tools=True)
    prompt = model.ours.decode(model.ours.prompt(OPENING, tools=TOOLS).token_ids)
    assert all(word in prompt for word in ("Be brief.", "Go.", "wait", "tags"))


def test_the_roles_that_harnesses_send_are_all_shown_in_order(model):
    """Codex opens with two system and two user messages, and Claude Code sends later ones."""
    roles = ["system", "system", "user", "user", "system", "assistant", "user", "system"]
    messages = [{"role": role, "content": f"Word{n}"} for n, role in enumerate(roles)]
    request = TranslatedChat(messages=messages, tools=TOOLS, hints=Hints(True, "high", 2048))
    fitted, tools, variables = request.for_template(model.ours)
    options = {"tools": tools, "chat_template_kwargs": variables}
    whole = model.ours.prompt(fitted, **options).token_ids
    assert re.findall(r"Word(\d)", model.ours.decode(whole)) == list("01234567")
    new = fitted[[message["role"] for message in fitted].index("assistant") + 1 :]
    appended = model.ours.prompt(new, after=model.says("Hi")[-1], **options).token_ids
    assert re.findall(r"Word(\d)", model.ours.decode(appended)) == list("67")


@pytest.mark.parametrize("size", [None, 1, 7], ids=["whole", "by token", "in pieces"])
def test_a_thought_and_parallel_calls_are_read(model, size):
    thinking = model.ours.prompt(OPENING, tools=TOOLS).thinking
    token_ids = model.says(model.family.reply, thinking=thinking)
    message, deltas, unreadable = read(
        model.ours, token_ids, size=size, thinking=thinking, call_prefix="c", tools=TOOLS
    )
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "On it.")
    assert (calls_of(message), unreadable) == (CALLS, 0)
    for key in ("reasoning_content", "content"):
        assert "".join(delta.get(key, "") for delta in deltas) == message[key]
    assert deltas[-1]["tool_calls"] == message["tool_calls"]


@quickly
@given(data=st.data())
def test_what_the_template_writes_is_read_back_whatever_markers_it_spells(model, data):
    pieces = st.sampled_from([*model.markers, "12", "null", " ", "\n", '"', "\\", "é🦊", "{", ","])
    thought, text = (f"a{''.join(data.draw(st.lists(pieces, max_size=6)))}z" for _ in range(2))
    calls = [("say", {"text": data.draw(st.sampled_from([text, f" {text}\n", "1"])), "count": 3})]
    calls += [("say", {"tags": [text, "2"]})] * format_of(model.ours).layout.parallel
    turn = calling_turn(calls, reasoning_content=thought)
    prompt = model.ours.prompt([user("Go.")], tools=TOOLS).token_ids
    whole = model.ours.prompt([user("Go."), *turn], tools=TOOLS).token_ids
    start = next((n for n, token in enumerate(prompt) if token != whole[n]), len(prompt))
    end = next(n for n in range(start, len(whole)) if whole[n] in model.ours.end_of_turn_ids)
    thinking = format_of(model.ours).opens_thought(model.ours.decode(whole[:start]))

    options = {"thinking": thinking, "call_prefix": "c", "tools": TOOLS}
    message, _, _ = read(model.ours, whole[start : end + 1], **options)
    assert (calls_of(message), message["content"]) == (calls, "")
    assert message.get("reasoning_content", thought) == thought
    assert read(model.ours, whole[start : end + 1], size=1, **options)[0] == message


def test_a_reply_cut_anywhere_gives_no_thought_as_content_and_no_partial_call(model):
    token_ids = model.says(model.family.reply)
    for end in range(1, len(token_ids)):
        message, _, _ = read(model.ours, token_ids[:end], call_prefix="c", tools=TOOLS)
        assert "Hm" not in message["content"]
        assert calls_of(message) == CALLS[: len(calls_of(message))]


@quickly
@given(text=ORDINARY.map("a{}z".format), thinking=st.booleans())
def test_what_the_template_can_show_is_tokenized_as_in_transformers(model, text, thinking):
    assume(not any(marker in text for marker in model.markers))
    traits = model.ours._adapter.traits
    messages, tools = [user(text)], TOOLS if traits.shows_tools and traits.shows_calls else None
    if tools:
        messages += calling_turn([("say", {"text": text})], result=text)
    messages += [assistant(text), user(text)]
    variables = {"enable_thinking": thinking}
    ours = model.ours.prompt(messages, tools=tools or (), chat_template_kwargs=variables).token_ids

    theirs = json.loads(json.dumps(messages))
    if tools and model.family.format == "kimi_k2":
        theirs[1]["tool_calls"][0]["id"] = theirs[2]["tool_call_id"] = "functions.say:0"
    if tools and traits.wants_text_arguments:
        function = theirs[1]["tool_calls"][0]["function"]
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    for message in theirs if traits.wants_parts else ():
        message["content"] = [{"type": "text", "text": message["content"]}]
    assert ours == stock_tokenizer(model.folder).apply_chat_template(
        theirs, tools=tools, add_generation_prompt=True, return_dict=False, **variables
    )


@functools.lru_cache(1)
def stock_tokenizer(folder):
    from transformers import PreTrainedTokenizerFast

    config = json.loads((folder / "tokenizer_config.json").read_text())
    template = (folder / "chat_template.jinja").read_text()
    file = str(folder / "tokenizer.json")
    return PreTrainedTokenizerFast(tokenizer_file=file, chat_template=template, **config)


@quickly
@given(data=st.data())
def test_no_field_can_forge_a_control_token(model, data):
    def controls(text):
        tools = [{"type": "function", "function": TOOLS[0]["function"] | {"description": text}}]
        turn = calling_turn([("say", {"text": text})] * 2, text, text, reasoning_content=text)
        messages = [{"role": "system", "content": text}, user(text), *turn]
        first = model.ours.prompt(messages, tools=tools).token_ids
        later = model.ours.prompt(turn[1:], tools=tools, after=-1).token_ids
        return model.controls(first + later)

    halves = [half for marker in model.markers for half in (marker[:3], marker[3:])]
    hostile = data.draw(st.lists(st.sampled_from(model.markers + halves), min_size=1))
    assert controls("x" + "".join(hostile)) == controls("x")


def test_every_call_result_and_text_of_a_history_is_shown(model):
    turn = calling_turn([("say", {"text": "Aardvark"}), ("say", {"text": "Badger"})], "Cheetah")
    turn[1]["content"], turn[2]["content"] = "Dingo", "Emu"
    messages = [user("Go.") | {"name": "Ferret"}, *turn]
    prompt = model.ours.decode(model.ours.prompt(messages, tools=TOOLS).token_ids)
    for word in ("Aardvark", "Badger", "Cheetah", "Dingo", "Emu", "Ferret"):
        assert prompt.count(word) == 1
    assert prompt.index("Cheetah") < prompt.index("Dingo")


@pytest.mark.parametrize("calls", [False, True], ids=["user", "result"])
def test_an_observation_follows_a_reply_as_in_the_whole_rendering(model, calls):
    family = format_of(model.ours)
    transcript = Transcript(model.ours, tools=TOOLS)
    transcript.observe([user("Go.")])
    markup = family.write_calls(CALLS[:1]) if calls else "Zebra".join(family.answer_frame)
    markup += "<|close|>message<|sep|>" * (family.name == "kimi_k3" and not calls)
    reply = model.says(markup, thinking=transcript.context.thinking)
    before = len(transcript.token_ids) + len(reply)
    message = transcript.record(sampled(reply))
    observation = user("Next.")
    if calls:
        assert calls_of(message) == CALLS[:1]
        call = message["tool_calls"][0]
        message = message | {"tool_calls": [call | {"function": {"name": "say", "arguments": {}}}]}
        observation = {"role": "tool", "content": "Next.", "tool_call_id": call["id"]}
    transcript.observe([observation])

    added = transcript.token_ids[before:]
    whole = model.ours.prompt([user("Go."), message, observation], tools=TOOLS).token_ids
    assert "Next." in model.ours.decode(added)
    assert whole[-len(added) :] == added
    closers = {reply[-1], *family.codec.ids_of(family.closers)}
    assert whole[-len(added) - 1] in closers


@pytest.mark.parametrize("history", ["append", "template"])
@quickly
@given(data=st.data())
def test_any_sampled_ids_are_trained_once_in_their_context(model, history, data):
    transcript, calls = Transcript(model.ours, tools=TOOLS, history=history), []
    transcript.observe(OPENING)
    reply, size = model.says(model.family.reply), model.ours.vocabulary_size
    ids = st.lists(st.sampled_from(reply) | st.integers(0, size - 1), min_size=1, max_size=6)
    for number, token_ids in enumerate(data.draw(st.lists(st.just(reply) | ids, max_size=3))):
        calls.append((transcript.token_ids, sampled(token_ids, version=number)))
        made = transcript.record(calls[-1][1]).get("tool_calls", ())
        results = [{"role": "tool", "content": f"R{number}", "tool_call_id": c["id"]} for c in made]
        transcript.observe(results or [user(f"R{number}")])
        assert model.ours.decode(transcript.token_ids).count(f"R{number}") >= max(len(made), 1)
    assert_trained_once_in_context(transcript.sequences(), calls)
    assert history == "template" or len(transcript.sequences()) == bool(calls)
