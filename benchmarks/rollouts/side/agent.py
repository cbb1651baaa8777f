"""An agent that keeps its own history and calls the chat route, as OpenAI's client would.

As a program it plays episodes that it resets and records itself, one line of input at a time.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx

from forkgym.client import Client

HTTP = httpx.Client(timeout=None, trust_env=False, limits=httpx.Limits(max_connections=None))


def play(episode, model):
    url, key = f"{model['base_url']}/chat/completions", f"Bearer {model['api_key']}"
    messages = [*episode.state.observation]
    while not episode.state.done:
        asked = {"model": "any", "messages": messages}
        reply = HTTP.post(url, json=asked, headers={"Authorization": key}).raise_for_status()
        message = reply.json()["choices"][0]["message"]
        messages += [message, *episode.step(message["content"]).observation]


def record(client, length, number):
    episode = client.reset("passages", str(number), split=str(length))
    play(episode, episode.record())
    return episode.rollout()


if __name__ == "__main__":
    with Client(sys.argv[1]) as client:
        for asked in map(json.loads, sys.stdin):
            count = asked["rollouts"]
            with ThreadPoolExecutor(asked["concurrency"]) as pool:
                done = [*pool.map(record, [client] * count, [asked["length"]] * count, range(count))]
            reward = sum(rollout["reward"] for rollout in done)
            turns = sum(len(rollout["turns"]) for rollout in done)
            sampled = sum(sum(s["loss_mask"]) for rollout in done for s in rollout["sequences"])
            print(f"got reward {reward:.0f}, {turns} turns, {sampled} sampled tokens", flush=True)
