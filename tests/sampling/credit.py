"""Scripts and readings that the tests of credit share."""

import itertools
import json

from tests.support import ENVS, ROOT

NIM = ROOT / "examples" / "nim.py"


def env(name):
    return f"{ENVS / 'credit.py'}:{name}"


def plays(*scripts):
    """Give each episode the next script, whose replies it then gets in order."""
    waiting, by_episode = itertools.cycle(scripts), {}

    async def reply(prompt_ids, sampling, session):
        if session not in by_episode:
            by_episode[session] = iter(next(waiting))
        return next(by_episode[session])

    return reply


def say(amount):
    return f"<tool_call>{json.dumps({'name': 'say', 'arguments': {'amount': amount}})}</tool_call>"


def said(messages):
    return [message["content"] for message in messages if message["role"] == "assistant"]


def by_turn(rollout, name="advantages"):
    """Return the one value that each turn's tokens have. No other token may have any."""
    values, left = [], [list(sequence[name]) for sequence in rollout["sequences"]]
    for turn in rollout["turns"]:
        found = set()
        for span in turn["spans"]:
            start, end, sequence = span["start"], span["end"], left[span["sequence"]]
            assert all(rollout["sequences"][span["sequence"]]["loss_mask"][start:end])
            found |= set(sequence[start:end])
            sequence[start:end] = [0] * (end - start)
        (value,) = found
        values.append(value)
    assert not any(map(any, left))
    return values
