"""An agent that keeps its own history, and sends all of it to the chat route in each turn.

As a program it plays episodes that it resets and records itself, one line of input at a time.
"""

import asyncio
import json
import sys

import aiohttp
import orjson
import uvloop

from forkgym.client import AsyncClient


async def play(episode, model):
    async with aiohttp.ClientSession() as http:
        await converse(http, episode, model)


async def converse(http, episode, model):
    url = f"{model['base_url']}/chat/completions"
    headers = {"Authorization": f"Bearer {model['api_key']}", "Content-Type": "application/json"}
    messages = [*episode.state.observation]
    while not episode.state.done:
        body = orjson.dumps({"model": "any", "messages": messages})
        async with http.post(url, data=body, headers=headers, raise_for_status=True) as reply:
            message = orjson.loads(await reply.read())["choices"][0]["message"]
        messages += [message, *(await episode.step(message["content"])).observation]


async def collect(client, http, rollouts, length, concurrency, **_):
    async def record(number):
        async with room:
            episode = await client.reset("passages", str(number), split=str(length))
            await converse(http, episode, await episode.record())
            return await episode.rollout()

    room = asyncio.Semaphore(concurrency)
    done = await asyncio.gather(*map(record, range(rollouts)))
    reward = sum(rollout["reward"] for rollout in done)
    turns = sum(len(rollout["turns"]) for rollout in done)
    sampled = sum(sum(s["loss_mask"]) for rollout in done for s in rollout["sequences"])
    print(f"got reward {reward:.0f}, {turns} turns, {sampled} sampled tokens", flush=True)


async def main():
    async with AsyncClient(sys.argv[1]) as client, aiohttp.ClientSession() as http:
        while line := await asyncio.to_thread(sys.stdin.readline):
            await collect(client, http, **json.loads(line))


if __name__ == "__main__":
    uvloop.run(main())
