"""Plays scripted conversations in tau2-bench's own orchestrator, and prints its evaluator's reward.

Run by the clone's Python as `package_results.py DOMAIN SPLIT EVERY`, with LiteLLM set to be
offline. Only the model calls are replaced, so each line also holds what the package showed its
agent, its user and its judge.
"""

import json
import random
import sys

from loguru import logger
from tau2.agent import llm_agent
from tau2.data_model.message import AssistantMessage, ToolCall
from tau2.evaluator import evaluator_nl_assertions
from tau2.evaluator.evaluator import EvaluationType, evaluate_simulation
from tau2.orchestrator.orchestrator import Orchestrator
from tau2.registry import registry
from tau2.runner.build import build_user
from tau2.user import user_simulator

CHANGES = ("dropped", "altered", "extra", "shuffled", "silent", "judged no", "at once")
"""Telecom grades no words, so only the first four are tried there."""
RARE_CHANGES = ("nine errors", "ten errors", "stops at step 199", "stops at step 201")


def actions_of(task):
    actions = task.evaluation_criteria.actions or ()
    return [[action.requestor, action.name, dict(action.arguments)] for action in actions]


def script_for(task, change, others, rng):
    """Return the agent's replies and the user's. A reply is a text or a list of calls."""
    actions, said = actions_of(task), task.evaluation_criteria.communicate_info or []
    if change == "empty":
        actions, said = [], []
    elif change == "dropped" and actions:
        del actions[rng.choice([-1, rng.randrange(len(actions))])]
    elif change == "altered" and (with_arguments := [a for _, _, a in actions if a]):
        arguments = with_arguments[-1]
        arguments[rng.choice(sorted(arguments))] = rng.choice(["other", 3, 2.5, None, ["x"]])
    elif change == "extra":
        actions.insert(rng.randint(0, len(actions)), rng.choice(others))
    elif change == "shuffled":
        rng.shuffle(actions)
    elif change == "silent":
        said = said[1:]
    elif change.endswith("errors"):
        actions += [["assistant", "no_such_tool", {}]] * (9 if change == "nine errors" else 10)
    agent, user = [], ["I need help."]
    for role, name, arguments in actions:
        if role == "user":
            agent.append("Please do it.")
            user += [[[name, arguments]], "I did."]
        elif change == "at once" and agent and isinstance(agent[-1], list):
            agent[-1].append([name, arguments])
        else:
            agent.append([[name, arguments]])
    if change.startswith("stops at"):
        steps = sum(2 if isinstance(reply, list) else 1 for reply in agent + user) + 2
        idle = (int(change[-3:]) - steps) // 2
        agent, user = agent + ["Well?"] * idle, user + ["Well."] * idle
    return [*agent, f"That is all: {'; '.join(said).upper()}"], [*user, "Thanks. ###STOP###"]


def scripted(replies, requests):
    replies = iter(replies)

    def generate(*, messages, tools=None, **_):
        seen = [[message.role, message.content or ""] for message in messages]
        requests.append((seen, tools or ()))
        if isinstance(reply := next(replies), str):
            return AssistantMessage(role="assistant", content=reply)
        calls = [ToolCall(id=str(n), name=c[0], arguments=c[1]) for n, c in enumerate(reply)]
        return AssistantMessage(role="assistant", tool_calls=calls)

    return generate


def as_shown(messages, tools):
    return {"messages": messages, "tools": [tool.openai_schema for tool in tools]}


def result_of(domain, task, change, agent, user):
    results = [
        {"expectedOutcome": text, "reasoning": "", "metExpectation": n > 0 or change != "judged no"}
        for n, text in enumerate(task.evaluation_criteria.nl_assertions or ())
    ]
    verdict, shown = json.dumps({"results": results}), {"agent": [], "user": [], "judge": []}
    llm_agent.generate = scripted(agent, shown["agent"])
    user_simulator.generate = scripted(user, shown["user"])
    evaluator_nl_assertions.generate = scripted([verdict], shown["judge"])
    world = registry.get_env_constructor(domain)()
    policy = llm_agent.LLMAgent(world.get_tools(), world.get_policy(), "scripted")
    customer = build_user("user_simulator", world, task, llm="scripted")
    run = Orchestrator(domain, policy, customer, world, task, max_steps=200, max_errors=10).run()
    return {
        "task": f"{domain}-{task.id}",
        "change": change,
        "agent": agent[: len(shown["agent"])],
        "user": user,
        "verdict": verdict,
        "reward": evaluate_simulation(run, task, EvaluationType.ALL, False, domain).reward,
        "ending": run.termination_reason.value,
        "shown": {name: as_shown(*requests[-1]) for name, requests in shown.items() if requests},
    }


def main(domain, split, every):
    logger.remove()
    tasks = registry.get_tasks_loader(domain)(split)
    others = [action for task in tasks for action in actions_of(task)[-1:]]
    for number, task in enumerate(tasks[:: int(every)]):
        rng = random.Random(task.id)
        changes = rng.sample(CHANGES[:4], 1) if domain == "telecom" else rng.sample(CHANGES, 2)
        for change in ("gold", "empty", *changes, *RARE_CHANGES[number : number + 1]):
            script = script_for(task, change, others, rng)
            print(json.dumps(result_of(domain, task, change, *script)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
