import json
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tests.support import CACHE, served

from forkgym import Action, ToolCall
from forkgym.client import Client

SPLITS = ("base", "miss_func", "miss_param", "long_context")
STOCK = Path(__file__).with_name("side") / "bfcl_stock_checker.py"


@pytest.fixture(scope="module")
def client():
    with served("bfcl", "--no-model", "--code-timeout", 2) as service, Client(service.url) as made:
        yield made


def stock(request):
    python = max((CACHE / "side").glob("bfcl-*/bin/python"), key=lambda p: p.lstat().st_mtime)
    done = subprocess.run([python, STOCK], input=json.dumps(request).encode(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def call(name, /, **arguments):
    return Action(tool_calls=(ToolCall(name, json.dumps(arguments), "c"),))


def play(client, split, task_id, turns, fork=False):
    """Play two calls in each step. With `fork`, each turn goes on in a fork of a spoiled parent."""
    episode = client.reset("bfcl", task_id, split=split)
    for calls in turns:
        if fork:
            with episode as parent:
                (episode,) = parent.fork()
                for name, arguments in calls[:-4:-1]:
                    parent.step(call(name, **arguments))
        made = [ToolCall(name, json.dumps(arguments)) for name, arguments in calls]
        for at in range(0, len(made), 2):
            episode.step(Action(tool_calls=tuple(made[at : at + 2])))
        episode.step("Done.")
    assert (episode.state.failure, episode.state.incidents) == (None, {}), task_id
    assert episode.state.terminated
    return episode.close().rewards


def changed(turns, draw):
    turns = json.loads(json.dumps(turns))
    calls = draw.choice([calls for calls in turns if calls])
    at = draw.randrange(len(calls))
    match draw.randrange(5):
        case 0:
            del calls[at]
        case 1:
            calls.insert(at, calls[at])
        case 2:
            calls.reverse()
        case 3:
            draw.choice(turns).append(calls.pop(at))
        case 4:
            for name, value in list(calls[at][1].items())[:1]:
                calls[at][1][name] = value + 1 if type(value) in (int, float) else "other"
    return turns


@pytest.mark.parametrize(
    "stride",
    [pytest.param(40, marks=pytest.mark.slow), pytest.param(1, marks=pytest.mark.integration)],
)
@pytest.mark.parametrize("split", SPLITS)
def test_gold_empty_and_changed_calls_get_the_verdicts_of_bfcl(client, split, stride):
    gold = stock({"gold": split})
    assert client.tasks("bfcl", split) == list(gold) and len(gold) == 200
    gold, draw = dict(list(gold.items())[::stride]), random.Random(0)
    wrong = {task_id: changed(turns, draw) for task_id, turns in gold.items()}
    verdicts = stock({"check": split, "turns": wrong})

    def outcomes(task_id):
        turns = gold[task_id]
        return (
            play(client, split, task_id, turns, fork=True),
            play(client, split, task_id, [[] for _ in turns]),
            play(client, split, task_id, wrong[task_id])["reward/success"],
        )

    with ThreadPoolExecutor(4) as pool:
        got = dict(zip(gold, pool.map(outcomes, gold), strict=True))
    full, none = (dict.fromkeys(("reward/success", "reward/progress"), n) for n in (1.0, 0.0))
    assert got == {task_id: (full, none, verdicts[task_id]) for task_id in gold}
    assert stride > 1 or 20 < sum(verdicts.values()) < 180


@pytest.mark.slow
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("limit", [3, pytest.param(200, marks=pytest.mark.integration)])
def test_a_run_of_the_reference_solves_every_task(client, split, limit):
    run = client.start_run("bfcl", split=split, policy="reference", limit=limit, group_size=1)
    groups = list(run.groups())
    rollouts = {group["task_id"]: group["rollouts"][0] for group in groups}
    unsolved = {t: (r["failure"], r["incidents"]) for t, r in rollouts.items() if r["reward"] < 1}
    assert (len(rollouts), unsolved) == (limit, {})
    assert all(group["tools"] for group in groups)


@pytest.mark.slow
def test_a_missing_tool_arrives_with_the_turn_that_announces_it(client):
    def names(state):
        return {tool["function"]["name"] for tool in state.tools}

    with client.reset("bfcl", "multi_turn_miss_func_0", split="miss_func") as episode:
        first = names(episode.state)
        assert '"dict"' not in (schemas := json.dumps(episode.state.tools)) and "mv" in first
        assert '"float"' not in schemas
        states = [episode.step("I cannot.") for _ in range(3)]
    assert [names(state) - first for state in states] == [set(), set(), {"sort"}]


@pytest.mark.slow
def test_calls_are_never_evaluated_and_cannot_run_for_ever(client):
    gold = stock({"gold": "base"})
    task_id = next(t for t, turns in gold.items() if any(c[0] == "mean" for x in turns for c in x))
    with client.reset("bfcl", task_id) as episode:
        for name in ("6*7", "print", "_load_scenario", "__class__"):
            assert episode.step(call(name)).text.endswith(f"name {name!r} is not defined")
        assert episode.step(call("power", base=9, exponent=10**10)).info == {"lost": "timeout"}
        assert episode.step(call("add", a=1, b=2)).text == '{"result": 3}'
        broken = episode.step(Action(tool_calls=(ToolCall("add", "[1", "c"),)))
        assert [message["role"] for message in broken.observation] == ["tool", "user"]
        states = [episode.step(call("add", a=1, b=2)) for _ in range(21)]
    assert [state.truncated for state in states] == [False] * 20 + [True]
    assert (states[-1].reward, states[-1].failure) == (0, None)
