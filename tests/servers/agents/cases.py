"""An environment whose task says how the agent behaves, and the agent that behaves so.

One service can then run every case. The model of these tests repeats the last message.
"""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from forkgym import Environment, Step, Task

HTTP = httpx.Client(timeout=None, trust_env=False)
CASES = {}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
DAEMON = "setsid sh -c 'sleep 600 & echo $! > {0}.tmp; mv {0}.tmp {0}' &"


class Cases(Environment):
    """Add numbers up to 10."""

    reward_defaults = {"reward/success": 0.0, "reward/total": -1.0}

    def tasks(self, split):
        return [Task(name) for name in CASES]

    def reset(self, task, seed):
        if task.id == "is_never_started":
            raise ValueError("the reset broke")
        self.total = 0
        return task.id

    def step(self, action):
        if action.text == "break":
            raise ValueError("the world broke")
        if action.text == "long":
            return Step("x" * 1000)
        self.total += int(action.text) if action.text.isdecimal() else 0
        return Step(str(self.total), done=self.total >= 10)

    def reward(self):
        return {"reward/success": float(self.total == 10), "reward/total": self.total}


def play(episode, model):
    return CASES[episode.state.text](episode, model)


async def play_async(episode, model):
    await asyncio.gather(episode.step("3"), episode.step("3"))
    (twin,) = await episode.fork()
    assert (await twin.step("1")).text == "7"
    return await asyncio.to_thread(say, model, "4")


def converse(episode, model):
    """Plays any environment as the built-in loop does, and leaves a daemon behind."""
    if "NOTES" in os.environ:
        subprocess.run(DAEMON.format(note(episode, "pid")), shell=True)
    plain(episode, model)


def case(function):
    CASES[function.__name__] = function
    return function


def user(text):
    return {"role": "user", "content": text}


def post(model, path, body, **headers):
    key = {"Authorization": f"Bearer {model['api_key']}"}
    return HTTP.post(model["base_url"] + path, json=body, headers=key | headers)


def chat(model, messages, **options):
    reply = post(model, "/chat/completions", {"messages": messages, **options})
    return reply.raise_for_status().json()["choices"][0]["message"]


def say(model, text, **options):
    return chat(model, [user(text)], **options)["content"]


def note(episode, suffix):
    return Path(os.environ["NOTES"], f"{episode.state.episode_id}.{suffix}")


@case
def plain(episode, model):
    messages = [*episode.state.observation]
    while not episode.state.done:
        messages.append(chat(model, messages))
        messages += episode.step(messages[-1]).observation


@case
def seeded(episode, model):
    return say(model, "seed", seed=7, temperature=0)[0]


@case
def answers(episode, model):
    return say(model, "10")


@case
def forgets_to_answer(episode, model):
    say(model, "10")


@case
def returns_a_number(episode, model):
    return len(say(model, "10"))


@case
def does_nothing(episode, model):
    pass


@case
def is_never_started(episode, model):
    pass


@case
def raises(episode, model):
    episode.step(say(model, "4"))
    raise KeyError("my bug")


@case
def raises_after_the_end(episode, model):
    episode.step(say(model, "10"))
    raise KeyError("my bug")


@case
def dies(episode, model):
    say(model, "4")
    os.kill(os.getpid(), signal.SIGKILL)


@case
def exits_silently(episode, model):
    say(model, "4")
    os._exit(0)


@case
def breaks_the_world(episode, model):
    episode.step(say(model, "break"))
    say(model, "4")


def swallowing(name, call):
    def agent(episode, model):
        with contextlib.suppress(Exception):
            call(episode, model)
        episode.step("4")

    CASES[f"swallows_{name}"] = agent


ASK = {"messages": [user("4")]}
swallowing("an_option", lambda _, model: say(model, "4", logit_bias={"1": 1}))
swallowing("a_bad_body", lambda _, model: chat(model, "no list"))
swallowing("a_route", lambda _, model: post(model, "/moderations", {}))
swallowing("embeddings", lambda _, model: post(model, "/embeddings", {}))
swallowing("a_key", lambda _, model: say(model | {"api_key": "wrong"}, "4"))
swallowing("a_large_body", lambda _, model: say(model, "x" * 2**21))
swallowing("an_outage", lambda _, model: say(model, "outage"))
swallowing("a_first_overflow", lambda _, model: say(model, "x" * 5000))
swallowing("a_fork", lambda episode, _: episode.fork(1000))
swallowing("other_settings", lambda episode, _: episode.record(temperature=0.3))


@case
def looks_around(episode, model):
    key = {"x-api-key": model["api_key"]}
    assert HTTP.get(model["base_url"] + "/models", headers=key).json()["data"]
    assert HTTP.get(model["base_url"] + "/files", headers=key).status_code == 404
    assert HTTP.get(httpx.URL(model["base_url"]).join("/v1/runs"), headers=key).status_code == 404
    assert not [name for name in os.environ if name.startswith("GYM_")]
    return say(model, "10")


@case
def talks_for_ever(episode, model):
    messages = [user("1")]
    while True:
        messages += [chat(model, messages), user("1")]


@case
def steps_for_ever(episode, model):
    while True:
        with contextlib.suppress(Exception):
            episode.step("1")


@case
def retries_for_ever(episode, model):
    while True:
        with contextlib.suppress(httpx.HTTPError):
            episode.step(say(model, "1"))


@case
def answers_when_refused(episode, model):
    with contextlib.suppress(httpx.HTTPStatusError):
        talks_for_ever(episode, model)
    return "10"


@case
def calls_tools_at_once(episode, model):
    call = '<tool_call>{"name": "add", "arguments": {}}</tool_call>'
    for _ in chat(model, [user(call * 2)], tools=TOOLS)["tool_calls"]:
        episode.step("5")


@case
def talks_after_the_end(episode, model):
    episode.step(say(model, "10"))
    say(model, "Goodbye.")


@case
def overflows(episode, model):
    episode.step(say(model, "4"))
    say(model, "x" * 5000)


@case
def compacts_and_crashes(episode, model):
    with contextlib.suppress(httpx.HTTPStatusError):
        overflows(episode, model)
    raises(episode, model)


@case
def fans_out(episode, model):
    def worker(number):
        messages = [user(f"task {number}")]
        for turn in range(2):
            messages += [chat(model, messages), user(f"part {number}.{turn}")]

    with ThreadPoolExecutor(8) as pool:
        for future in [pool.submit(worker, number) for number in range(8)]:
            future.exception()
    return "10"


@case
def streams(episode, model):
    for _ in range(3):
        post(model, "/chat/completions", {"messages": [user("abcdefgh")], "stream": True})


@case
def names_a_subagent(episode, model):
    post(model, "/chat/completions", ASK, **{"Forkgym-Agent": "critic", "Forkgym-Role": "judge"})
    return say(model, "10")


def as_agent(model, text, **names):
    headers = {f"Forkgym-{header}": name for header, name in names.items()}
    post(model, "/chat/completions", {"messages": [user(text)]}, **headers)


@case
def asks_a_critic_last(episode, model):
    say(model, "10")
    as_agent(model, "3", Agent="critic")


@case
def names_every_agent(episode, model):
    as_agent(model, "2", Agent="planner")
    as_agent(model, "10", Agent="solver")
    as_agent(model, "3", Agent="critic", Parent="solver")


@case
def reads_a_long_observation(episode, model):
    (before,) = episode.fork()
    say(model, seen := episode.step("long").text)
    (after,) = episode.fork()
    assert before.step("long").text == after.state.text == episode.reward().text == seen


@case
def uses_the_whole_episode(episode, model):
    assert (episode.record(), episode.tools) == (model, [])
    episode.step(say(model, "4"))
    worse, better = episode.fork(2)
    assert (worse.step("9").reward, better.step("6").reward) == (0, 1)
    assert episode.reward().rewards["reward/total"] == 4
    episode.fork()  # The service closes what the agent leaves open.
    with episode:
        episode.step("6")
        assert episode.rollout()["reward"] == 1


@case
def meets_the_others(episode, model):
    note(episode, "here").touch()
    while len(list(Path(os.environ["NOTES"]).glob("*.here"))) < 8:
        time.sleep(0.01)
    return say(model, "10")


@case
def waits_for_the_model(episode, model):
    say(model, "stall")


@case
def stops_waiting(episode, model):
    is_refused_while_it_waits(episode, model, calls=1)
    return "4"


@case
def is_refused_while_it_waits(episode, model, calls=2):
    threading.Thread(target=say, args=(model, f"stall {note(episode, 'seen')}")).start()
    while not note(episode, "seen").exists():
        time.sleep(0.01)
    for _ in range(calls):
        say(model, "4")


@case
def leaves_a_daemon(episode, model):
    subprocess.run(DAEMON.format(note(episode, "pid")), shell=True)
    while not note(episode, "pid").exists():
        time.sleep(0.01)
    return say(model, "10")


@case
def hangs(episode, model):
    leaves_a_daemon(episode, model)
    time.sleep(600)


@case
def spins(episode, model):
    note(episode, "tmp").write_text(str(os.getpid()))
    note(episode, "tmp").rename(note(episode, "pid"))
    sum(itertools.count())  # This never lets go of the interpreter's lock.


@case
def kills_its_keeper(episode, model):
    leaves_a_daemon(episode, model)
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600)


if __name__ == "__main__":  # As a command, it plays through MCP.
    task = json.loads(Path(os.environ["FORKGYM_TASK_FILE"]).read_text())
    model = {"base_url": os.environ["OPENAI_BASE_URL"], "api_key": os.environ["OPENAI_API_KEY"]}
    assert task["messages"] == [user(sys.argv[1])] == [user(sys.stdin.read())]
    assert Path("in/config").read_text() == f"{{kept}} {model['base_url']} {Path.cwd()}"
    assert os.listdir() == ["in"]
    if sys.argv[1] in ("asks_a_critic_last", "names_every_agent"):
        sys.exit(CASES[sys.argv[1]](None, model))
    tools = {"base_url": os.environ["FORKGYM_MCP_URL"], "api_key": os.environ["FORKGYM_API_KEY"]}
    call = {"name": "reply", "arguments": {"text": say(model, "4")}}
    reply = post(tools, "", {"id": 1, "method": "tools/call", "params": call}).json()
    assert reply["result"]["content"] == [{"type": "text", "text": "4"}]
    if sys.argv[1] == "answers":
        say(model, "6")
