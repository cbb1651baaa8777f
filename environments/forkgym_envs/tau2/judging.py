"""Asks the judge about a conversation, and decides who is at fault if no verdict comes."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Sequence

from forkgym import Environment, GymError, Message, ModelError, Ungradable
from forkgym_envs.tau2.conversation import HARMLESS, Turn

ATTEMPTS = 3


def judge_agrees(
    environment: Environment,
    request_for: Callable[[Sequence[Turn]], list[Message]],
    turns: Sequence[Turn],
    statements: int,
) -> bool:
    """Return whether the judge finds all of the task's statements true.

    A failure would let the policy avoid a zero by confusing the judge. So if it never gives a
    verdict, but does whenever the policy's words are replaced, the conversation is ungradable.
    """
    request = request_for(turns)
    # A fork's control must differ from this one, or it would get the recorded reply.
    harmless = f"{HARMLESS} ({zlib.crc32(ascii(turns).encode())})"
    control: list[Turn] = [
        turn | {"text": harmless} if turn["role"] == "assistant" and turn["text"] else turn
        for turn in turns
    ]
    for _ in range(ATTEMPTS):
        try:
            reply = environment.ask_model("judge", request, may_fail=True).text
        except ModelError as error:
            if error.fault != "rejected":
                raise
            reply = str(error)
        if (verdict := read_verdict(reply, statements)) is not None:
            return verdict
        on_control = environment.ask_model("judge", request_for(control)).text
        if read_verdict(on_control, statements) is None:
            raise GymError(f"The judge gave no verdict ({reply[-200:]!r}). Use a stronger model.")
    raise Ungradable(f"The policy's words kept the judge from a verdict ({reply[-200:]!r}).")


def read_verdict(reply: str, statements: int) -> bool | None:
    """Return None unless the reply's JSON has a result for every statement.

    The package would count a reply with no results as a pass.
    """
    try:
        results = json.loads(reply[reply.find("{") : reply.rfind("}") + 1])["results"]
        met = [result["metExpectation"] for result in results]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    is_whole = len(met) >= statements and all(isinstance(each, bool) for each in met)
    return all(met) if is_whole else None
