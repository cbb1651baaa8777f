import json

import pytest

from forkgym.policy.replies import assistant_message

CODE = "```python\nx()\n```"


def call(body: str) -> str:
    return f"<tool_call>\n{body}\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "content"),
    [
        (f"<think>\n{CODE}\n</think>\n\nDone.", "Done."),
        (f"<think>{CODE}", ""),
        (f"{CODE}</think>Done.", "Done."),
        (f"Well.<think>{CODE}</think> Done.", "Well. Done."),
        (f"<think></think>Well.<think>{CODE}", "Well."),
    ],
)
def test_code_inside_a_thought_is_never_content(text, content):
    message = assistant_message(text)
    assert (message["content"], message["reasoning_content"]) == (content, CODE)


def test_a_plain_reply_is_left_exactly_as_it_is():
    assert assistant_message("\n a \n", call_prefix="c") == {
        "role": "assistant",
        "content": "\n a \n",
    }


def test_calls_leave_the_content_and_may_mention_their_own_tags():
    arguments = {"code": "print('</tool_call><tool_call>é')"}
    first = call(json.dumps({"name": "run", "arguments": arguments}))
    message = assistant_message(f'Look.\n{first}\n<tool_call>{{"name": "end"}}', call_prefix="c")
    functions = [made["function"] for made in message["tool_calls"]]
    assert message["content"] == "Look."
    assert [(f["name"], json.loads(f["arguments"])) for f in functions] == [
        ("run", arguments),
        ("end", {}),
    ]


def test_a_call_inside_a_thought_is_not_made():
    text = "<think>" + call('{"name": "run", "arguments": {}}') + "</think>No."
    assert "tool_calls" not in assistant_message(text, call_prefix="c")


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "f", "arguments": {"a": ',
        '{"name": "f", "arguments": []}',
        '{"name": "f", "parameters": {"a": 1}}',
        '{"name": "f", "arguments": {"a": NaN}}',
        '{"name": "f", "arguments": {"a": "\\ud800"}}',
        '{"name": "f", "arguments": {}} and more',
        '{"arguments": {}}',
        "[]",
        pytest.param("[" * 100_000, id="deep"),
    ],
)
def test_a_malformed_call_stays_in_the_content_beside_a_good_one(body):
    message = assistant_message(call(body) + call('{"name": "good"}'), call_prefix="c")
    assert message["content"] == call(body)
    assert [made["function"]["name"] for made in message["tool_calls"]] == ["good"]
