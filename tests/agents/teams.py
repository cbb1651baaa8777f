"""Scripts for the agents of `Team`, and the check of a rollout against the engine's own log."""

import json
import re
from collections import Counter

from tests.support import ENVS

TEAM = ENVS / "team.py"


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def ask(*goals, world="shared", **more):
    return call("ask", goals=goals, worlds=[world] * len(goals), **more)


def goal_and_turn(prompt):
    goal = re.search(r"user\nGoal (\w+)", prompt)[1]
    return goal, prompt.count("<|im_start|>assistant") - 1


def following(**scripts):
    """Give each agent the replies that are listed for its goal. The last one repeats."""

    def reply(prompt, sampling):
        goal, turn = goal_and_turn(prompt)
        return scripts[goal][min(turn, len(scripts[goal]) - 1)]

    return reply


def seen(agent):
    """Return the texts of the tool results in a rollout's or an agent's conversation."""
    return [message["content"] for message in agent["messages"] if message["role"] == "tool"]


def trained_calls(rollout):
    """Yield the context and the tokens of each run of trained tokens."""
    for sequence in rollout["sequences"]:
        tokens, mask = sequence["token_ids"], "".join(map(str, sequence["loss_mask"]))
        for run in re.finditer("1+", mask):
            yield tuple(tokens[: run.start()]), tuple(tokens[run.start() : run.end()])


def check_each_call_is_trained_once(rollouts, engine):
    said = Counter((tuple(prompt), tuple(tokens)) for prompt, tokens in engine.said)
    assert Counter(call for rollout in rollouts for call in trained_calls(rollout)) == said
