"""Tests both ways to keep history, for a run and a recorded agent, on every chat template."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.formats.models import assistant_message
from tests.tokens.chat_templates import TOOLS, sampled, user

from forkgym.agents.outside_agent_recording import AgentRequest, RecordedCall, Recording
from forkgym.agents.rollout_settings import RecordingSettings
from forkgym.engines.protocol import Sampling
from forkgym.engines.scripted import byte_tokenizer
from forkgym.episode import State
from forkgym.errors import BadRequest
from forkgym.formats.incremental_detokenizer import TextReader
from forkgym.tokens.transcript import Transcript

OPENING = [{"role": "system", "content": "Be brief."}, user("Weather?")]
RESULT = {"role": "tool", "content": "Rain.", "tool_call_id": "1"}
STATE = State(episode_id="e", turn=0, observation=[], reward=0.0, rewards={})
CALL = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'
WELL_FORMED = ["Yes.", " padded \n", "<think>\nHm.\n</think>\n\nNo.", CALL % ("weather", '{"a":1}')]
MALFORMED = [
    CALL % ("weather", '{"a": '),
    CALL % ("weather", "[]"),
    CALL % ("unknown", "{}"),
    CALL % ("weather", "{}") * 2,
    "<think>x</think>",
    "<think>cut off",
    "",
]

quickly = settings(max_examples=15, deadline=None, derandomize=True)
histories = pytest.mark.parametrize("history", ["append", "template"])
replies = st.sampled_from(WELL_FORMED + MALFORMED) | st.lists(
    st.integers(0, 49151), min_size=1, max_size=4
)
observations = st.sampled_from([[user("Next.")], [RESULT], [RESULT, RESULT, user("And?")]])


def generation_of(chat, reply, number):
    """Its version names the call, so that a sequence's spans say which calls it trains."""
    ids = chat.says(reply).token_ids if isinstance(reply, str) else reply
    return sampled(ids, version=number)


def assert_trained_once_in_context(sequences, calls):
    trained = []
    for sequence in sequences:
        ids = sequence["token_ids"]
        mask, logprobs = [0] * len(ids), [0.0] * len(ids)
        for span in sequence["policy_versions"]:
            prompt, generation = calls[span["version"]]
            assert (span["start"], ids[: span["end"]]) == (
                len(prompt),
                prompt + generation.token_ids,
            )
            mask[span["start"] : span["end"]] = [1] * len(generation.token_ids)
            logprobs[span["start"] : span["end"]] = generation.logprobs
            trained.append(span["version"])
        assert (sequence["loss_mask"], sequence["logprobs"], mask[-1]) == (mask, logprobs, 1)
    assert sorted(trained) == list(range(len(calls)))


@histories
@quickly
@given(turns=st.lists(st.tuples(replies, observations), min_size=1, max_size=5))
def test_a_sequence_starts_exactly_where_the_prefix_breaks(chat, history, turns):
    transcript = Transcript(chat.ours, tools=TOOLS, history=history)
    transcript.observe(OPENING)
    calls, breaks = [], 0
    for number, (reply, observation) in enumerate(turns):
        prompt = transcript.token_ids
        if calls:
            before = calls[-1][0] + calls[-1][1].token_ids
            breaks += prompt[: len(before)] != before
        calls.append((prompt, generation_of(chat, reply, number)))
        transcript.record(calls[-1][1])
        transcript.observe(observation)
    assert_trained_once_in_context(transcript.sequences(), calls)
    assert len(transcript.sequences()) == 1 + breaks
    assert history == "template" or breaks == 0


@quickly
@given(turns=st.lists(st.tuples(st.sampled_from(WELL_FORMED), observations), max_size=4))
def test_template_history_is_what_transformers_renders(chat, turns):
    transcript, messages = Transcript(chat.ours, tools=chat.tools, history="template"), [*OPENING]
    transcript.observe(OPENING)
    for reply, observation in turns:
        if not chat.tools and "<tool_call>" in reply:
            continue  # It would stay in the content, where transformers lets it forge tokens.
        opened = chat.ours.prompt(OPENING).thinking
        said = "</think>" + reply if opened and "<think>" not in reply else reply
        said = said.removeprefix("<think>") if opened else said
        message = json.loads(json.dumps(transcript.record(chat.says(said))))
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        messages += [message, *observation]
        transcript.observe(observation)
        assert transcript.token_ids == chat.render(messages, tools=chat.tools or None)


@histories
@quickly
@given(data=st.data())
def test_any_agent_is_trained_once_on_each_call_in_its_context(chat, history, data):
    recording = Recording(STATE, RecordingSettings(history=history))
    calls, conversations = [], []
    for number in range(data.draw(st.integers(1, 6))):
        move = data.draw(st.sampled_from(["extend", "extend", "retry", "rewrite", "new"]))
        if move == "new" or not calls:
            messages = [OPENING[0], user(f"Job {number}.")]
        else:
            earlier = data.draw(st.integers(0, number - 1))
            messages = conversations[earlier]
            if move == "retry":
                messages = messages[:-1]
            elif move == "rewrite":
                messages = [OPENING[0], user(f"Summary {number}."), *messages[2:], RESULT]
            else:
                messages = messages + data.draw(observations)
        call = RecordedCall(recording, chat.ours, AgentRequest(number, number))
        prompt = asyncio.run(call.prompt(messages, TOOLS, None))
        generation = generation_of(chat, data.draw(replies), number)
        text = TextReader(chat.ours).read(generation.token_ids, last=True)
        reply = assistant_message(text, thinking=prompt.thinking, call_prefix=f"c{number}")
        call.record(prompt, Sampling(max_tokens=9), generation, reply)
        if calls and move == "extend" and history == "append":
            known = [asked + answer.token_ids for asked, answer in calls]
            assert any(prompt.token_ids[: len(ids)] == ids for ids in known)
        calls.append((prompt.token_ids, generation))
        conversations.append([*messages, reply])
    assert_trained_once_in_context(recording.finish(STATE)["sequences"], calls)


@histories
def test_the_turn_after_a_malformed_call_shows_the_error(chat, history):
    for reply in MALFORMED:
        transcript = Transcript(chat.ours, tools=TOOLS, history=history)
        transcript.observe(OPENING)
        transcript.record(chat.says(reply))
        transcript.observe([RESULT | {"content": "Bad call"}])
        assert "Bad call" in chat.ours.decode(transcript.token_ids)


@pytest.mark.parametrize("arguments", ['{"a": ', "[]"])
def test_an_agent_may_send_arguments_that_are_no_object(chat, arguments):
    function = {"name": "weather", "arguments": arguments}
    reply = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
    call = RecordedCall(Recording(STATE, RecordingSettings()), chat.ours, AgentRequest(0, 0))
    prompt = asyncio.run(call.prompt([*OPENING, reply, RESULT], TOOLS, {}))
    assert "Rain." in chat.ours.decode(prompt.token_ids)


@pytest.mark.parametrize(("after", "count", "kept"), [(RESULT, 1, True), (user("No."), 2, False)])
def test_qwen3_keeps_thinking_over_a_tool_result_and_drops_it_for_a_user(
    formats, after, count, kept
):
    chat = formats("qwen3")
    transcript = Transcript(chat.ours, history="template")
    for observation in (OPENING, [after]):
        transcript.observe(observation)
        prompt = chat.ours.decode(transcript.token_ids)
        transcript.record(chat.says("<think>\nZebra\n</think>\n\nYes."))
    assert (len(transcript.sequences()), "Zebra" in prompt) == (count, kept)


def test_template_history_refuses_feedback_that_would_vanish(formats):
    chat = formats("qwen3")
    transcript = Transcript(chat.ours, history="template")
    transcript.observe(OPENING)
    transcript.record(chat.says("Hi"))
    with pytest.raises(BadRequest, match="cannot show a 'critic'"):
        transcript.observe([{"role": "critic", "content": "Wrong."}])


def test_an_update_inside_a_turn_splits_its_version_span():
    transcript = Transcript(byte_tokenizer())
    transcript.observe(OPENING)
    start = len(transcript.token_ids)
    transcript.record(sampled([70] * 6, version=1, version_changes=((2, 2), (2, 3), (5, 7))))
    spans = transcript.sequences()[0]["policy_versions"]
    spans = [(span["version"], span["start"] - start, span["end"] - start) for span in spans]
    assert spans == [(1, 0, 2), (3, 2, 5), (7, 5, 6)]
