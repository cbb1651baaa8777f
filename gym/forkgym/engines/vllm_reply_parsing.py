"""Parses only those parts of a vLLM completion that are used, which are a small share of it.

vLLM sends every prompt token back, and comparing those bytes with the request is far cheaper than
parsing them. Without that, a turn of a 40-turn rollout takes about 40% more CPU in
`benchmarks.rollouts turns`. vLLM also sends a text, an offset and a dict for each sampled token,
and msgspec skips those without building them.
"""

import contextlib
from typing import Any, NotRequired, TypedDict

import msgspec

from forkgym.engines.http_connection import parse_body

ECHO = b'"prompt_token_ids":'


class _Logprobs(TypedDict):
    token_logprobs: Any


class _Choice(TypedDict):
    token_ids: Any
    logprobs: _Logprobs
    finish_reason: Any
    prompt_token_ids: NotRequired[Any]
    prompt_logprobs: NotRequired[Any]
    routed_experts: NotRequired[Any]


class _Completion(TypedDict):
    choices: list[_Choice]
    error: NotRequired[Any]


_DECODER = msgspec.json.Decoder(_Completion)


def parse(prompt: bytes, needs_top_logprobs: bool, content: bytes) -> Any:
    """Parse the reply to `prompt`, a JSON array. An error or an unusual reply is parsed whole."""
    content = _without_echo(content, prompt)
    if not needs_top_logprobs:
        # In msgspec 0.20, a DecodeError is not a ValueError.
        with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
            return _DECODER.decode(content)
    return parse_body(content)


def _without_echo(content: bytes, prompt: bytes) -> bytes:
    """Replace an exact echo of `prompt` with null, and leave any other reply as it is.

    The key cannot be matched inside a JSON string, because quotes are escaped there.

    >>> _without_echo(b'{"prompt_token_ids":[7,8]}', b"[7,8]")
    b'{"prompt_token_ids":null}'
    >>> _without_echo(b'{"prompt_token_ids":[7,80]}', b"[7,8]")
    b'{"prompt_token_ids":[7,80]}'
    """
    start = content.find(ECHO + b"[") + len(ECHO)
    if not prompt or start < len(ECHO) or not content.startswith(prompt, start):
        return content
    return b"null".join((memoryview(content)[:start], content[start + len(prompt) :]))
