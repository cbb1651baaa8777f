"""For each line of its input, collects rollouts from NeMo Gym and stores them as it would."""

import asyncio
import sys

import orjson
import uvloop
from nemo_gym.config_types import BaseServerConfig
from nemo_gym.rollout_collection import RolloutCollectionHelper


async def main(port, path):
    head = BaseServerConfig(host="127.0.0.1", port=int(port))
    helper = RolloutCollectionHelper()
    client = helper.setup_server_client(head)
    # It would fetch and parse the whole config again for each batch.
    RolloutCollectionHelper.setup_server_client = lambda *_, **__: client
    while line := await asyncio.to_thread(sys.stdin.readline):
        asked = orjson.loads(line)
        rows = [
            {
                "responses_create_params": {"input": [], "temperature": 1.0, "top_p": 1.0},
                "agent_ref": {"type": "responses_api_agents", "name": asked["agent"]},
                "first": number,
                "length": asked["length"],
            }
            for number in range(asked["rollouts"])
        ]
        reward = turns = sampled = 0
        with open(path, "ab") as file:
            for future in helper.run_examples(rows, head, asyncio.Semaphore(asked["concurrency"])):
                _, result = await future
                file.write(orjson.dumps(result) + b"\n")
                said = [m for m in result["response"]["output"] if m["role"] == "assistant"]
                reward, turns = reward + result["reward"], turns + len(said)
                sampled += sum(len(m.get("generation_token_ids") or ()) for m in said)
        print(f"got reward {reward:.0f}, {turns} turns, {sampled} sampled tokens", flush=True)


uvloop.run(main(*sys.argv[1:]))
