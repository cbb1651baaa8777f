import json
import re

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from tests.servers.api.openai.routes import CALL, HELLO, MARKS, TOOLS

pytestmark = MARKS

EVENTS = pydantic.TypeAdapter(list[ResponseStreamEvent])
FLAT_TOOLS = [{"type": "function", **TOOLS[0]["function"], "strict": None}]
NAMESPACE = {"type": "namespace", "name": "maths", "description": "Sums.", "tools": FLAT_TOOLS}
PATCH = {"type": "custom", "name": "patch", "description": "Edit a file."}
CODEX = {
    "tools": [NAMESPACE, PATCH, {"type": "web_search", "external_web_access": False}],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "text": {"verbosity": "low"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "a",
    "extra_body": {"client_metadata": {"turn_id": "b"}},
}


def respond(api, **options):
    return api.client.responses.create(**{"model": "any", "input": "Hello"} | options)


async def test_a_response_is_the_chat_completion_of_the_same_conversation(api):
    api.engine.reply = "<think>Hm.</think>Hi"
    response = await respond(api, instructions="Be brief.", temperature=0.5)
    await api.create(messages=[{"role": "system", "content": "Be brief."}, *HELLO], temperature=0.5)
    assert api.engine.calls[0] == api.engine.calls[1]
    assert (response.status, response.output_text) == ("completed", "Hi")
    assert response.output[0].content[0].text == "Hm."
    usage = response.usage
    assert (usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (8, 5)


async def test_a_cut_response_is_incomplete(api):
    response = await respond(api, max_output_tokens=2)
    assert (response.status, response.output_text) == ("incomplete", "Hi")
    assert response.incomplete_details.reason == "max_output_tokens"


async def test_output_items_go_back_in_as_one_turn(api):
    api.engine.reply = CALL + "Adding."
    first = await respond(api, tools=FLAT_TOOLS)
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    call = first.output[-1]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "1"}
    await respond(api, tools=FLAT_TOOLS, input=[*HELLO, *first.output, result])

    made = {"id": call.call_id, "function": {"name": "add", "arguments": '{"a": 1}'}}
    turn = {"role": "assistant", "content": "Adding.", "tool_calls": [made]}
    await api.create(tools=TOOLS, messages=[*HELLO, turn, {"role": "tool", "content": "1"}])
    assert api.engine.calls[1] == api.engine.calls[2]


@pytest.mark.parametrize(
    ("name", "arguments", "item"),
    [
        ("maths__add", {"a": 1}, {"type": "function_call", "namespace": "maths", "name": "add"}),
        ("patch", {"input": "+é"}, {"type": "custom_tool_call", "name": "patch", "input": "+é"}),
        ("patch", {"diff": "+"}, {"type": "function_call", "arguments": '{"diff": "+"}'}),
    ],
)
async def test_the_tools_of_codex_are_called_as_functions(api, name, arguments, item):
    function = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    api.engine.reply, api.engine.max_model_len = f"<tool_call>{function}</tool_call>", 2000
    events = [event.to_dict() async for event in await respond(api, **CODEX, stream=True)]
    EVENTS.validate_python(events)
    (call,) = events[-1]["response"]["output"]
    assert item.items() <= call.items()

    result = {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "Done."}
    await respond(api, **CODEX, input=[*HELLO, call, result])
    (first, _), (second, _) = api.engine.calls
    assert '{"name": "maths__add", "description": "Sums."' in first
    assert "web_search" not in first
    assert second.startswith(first + api.engine.reply)
    assert "<tool_response>Done." in second


@pytest.mark.parametrize("reply", [CALL + "Done.", CALL, "Hi é", "", "x" * 99])
async def test_a_stream_is_valid_and_adds_up_to_the_same_response(api, reply):
    def essence(response):
        return json.loads(re.sub(r"[0-9a-f]{16,}", "", json.dumps(response | {"created_at": 0})))

    api.engine.reply = reply
    body = {"model": "any", "input": "Hello", "tools": FLAT_TOOLS, "max_output_tokens": 90}
    whole = (await api.http.post("/v1/responses", json=body)).json()
    Response.model_validate(whole)

    lines = (await api.http.post("/v1/responses", json=body | {"stream": True})).text.splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    EVENTS.validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["type"] == f"response.{whole['status']}"
    assert essence(events[-1]["response"]) == essence(whole)
    for index, item in enumerate(whole["output"]):
        text = "".join(e.get("delta", "") for e in events if e.get("output_index") == index)
        assert text == (item.get("arguments") or item["content"][0]["text"])

    async with api.client.responses.stream(**body) as stream:
        assert len([event async for event in stream]) == len(events)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"previous_response_id": "resp_1"}, "not stored"),
        ({"tools": [{"type": "web_search"}]}, "type 'function'"),
        ({"tools": TOOLS}, "no name"),
        ({"tools": [NAMESPACE | {"tools": [5]}]}, "type 'function'"),
        ({"tools": [NAMESPACE, {"type": "function", "name": "maths__add"}]}, "both be called"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"reasoning": {"context": "current_turn"}}, "only effort and summary"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"text": {"format": {"type": "json_object"}}}, "text is not supported"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "Must be a message"),
        ({"input": [{"type": []}, 5]}, "Must be a message"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "text parts"),
        ({"input": []}, "input"),
        ({"tools": [FLAT_TOOLS[0] | {"parameters": {"maximum": 2**70}}]}, "64-bit"),
    ],
)
async def test_what_cannot_be_honoured_is_a_400(api, option, message):
    with pytest.raises(openai.BadRequestError, match=message):
        await respond(api, extra_body=option)
    assert not api.engine.calls
