"""For each line of its input, reads a run from forkgym and acknowledges it, as a trainer would."""

import json
import sys

from forkgym.client import Client

BATCH = 32

with Client(sys.argv[1]) as client:
    env = client.envs()[0]["name"]
    for number, asked in enumerate(map(json.loads, sys.stdin)):
        group_size = asked.get("group_size", 1)
        groups = asked["rollouts"] // group_size
        run = client.start_run(
            env,
            split=str(asked["length"]),
            limit=groups,
            group_size=group_size,
            concurrency=asked["concurrency"],
            max_turns=asked["length"],
            agent=asked.get("agent"),
            seed=number << 20,  # Its groups' seeds count up from here.
        )
        reward = turns = sampled = 0
        for count, group in enumerate(run.groups(consumer="trainer"), 1):
            for rollout in group["rollouts"]:
                reward += rollout["reward"]
                turns += sum(message["role"] == "assistant" for message in rollout["messages"])
                sampled += sum(sum(sequence["loss_mask"]) for sequence in rollout["sequences"])
            if count % BATCH == 0 or count == groups:
                run.ack("trainer", group["seq"])
        print(f"got reward {reward:.0f}, {turns} turns, {sampled} sampled tokens", flush=True)
