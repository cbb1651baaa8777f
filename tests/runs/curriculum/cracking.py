"""Policies for the environment Safe, and runs of it that play one group at a time."""

import asyncio
import re

from aiohttp import web
from tests.runs.tagging_engine import END
from tests.servers.model.fake_vllm import FakeVllm
from tests.support import ENVS, listed

from forkgym.engines.scripted import byte_tokenizer

SAFE = f"{ENVS}/safe.py:Safe"


def options(**values):
    return {"env": SAFE, "envs": {"safe": {"options": values}}}


def position(prompt):
    """The task's id and length, and how many digits have been dialed."""
    task = re.search(r"Safe (\S+)", prompt)[1]
    return task, int(task[0]), int(re.findall(r"At (\d)\.", prompt)[-1])


def knows_last(count):
    """A policy that knows only the last `count()` digits of any safe."""

    def reply(prompt, _):
        _, length, dialed = position(prompt)
        return str(dialed + 1) if length - dialed <= count() else "no"

    return reply


expert = knows_last(lambda: 9)


def coin(prompt, sampling):
    return expert(prompt, sampling) if sampling.seed % 2 else "no"


async def one_by_one(client, env="safe", **settings):
    """With one place in the stream, each group starts after the one before it has been read."""
    run = await client.start_run(env, **{"group_size": 2, "max_unacked": 1} | settings)
    groups = []
    async for group in run.groups(consumer="test"):
        groups.append(group)
        await run.ack("test", group["seq"])
    return groups


async def first_group(client, env="safe", **settings):
    settings = {"start_from": "reference", "group_size": 2, "limit": 1} | settings
    (group,) = await listed(await client.start_run(env, **settings))
    return group


def given(groups):
    return [group.get("prefix_turns", 0) for group in groups]


class CoinEngine(FakeVllm):
    """Serves `coin` over HTTP, except that it always dials the safes with `easy` in their name."""

    async def _complete(self, request, body):
        prompt = byte_tokenizer().decode(body["prompt"])
        if "Safe" not in prompt:
            return await super()._complete(request, body)
        await asyncio.sleep(0.01)
        is_right = "easy" in prompt or (body["seed"] or 0) % 2
        said = [*byte_tokenizer().encode(expert(prompt, None) if is_right else "no"), END]
        said = said[: body["max_tokens"]]
        choice = {"token_ids": said, "logprobs": {"token_logprobs": [-1.0] * len(said)}}
        return web.json_response({"choices": [choice | {"finish_reason": "stop"}]})
