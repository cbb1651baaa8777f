"""Tests that each instance is closed once, and that no two of its methods overlap."""

import asyncio
import contextlib
import gc
import os
import signal
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from tests.support import ENVS, eventually, served, until

from forkgym import Action
from forkgym.client import Client
from forkgym.episode import TimeLimits
from forkgym.episodes.registry import EpisodeRegistry
from forkgym_servers.settings import Settings
from forkgym_servers.setup_from_settings import load_environments

JOURNALED = ENVS / "journaled.py"
HANG = {"action": {"role": "assistant", "content": "hang"}}
EVERY_KIND = pytest.mark.parametrize("kind", ["Blocking", "Async", "OnThread", "Forked"])
ON_EACH_RUNTIME = pytest.mark.parametrize("kind", ["Blocking", "Async", "Forked"])


class CallLog:
    def __init__(self, folder):
        self.folder, self.option = folder, f"folder={folder}"
        (folder / "journal").touch()

    def events(self):
        found = defaultdict(list)
        for line in (self.folder / "journal").read_text().splitlines():
            name, event = line.split()
            found[name].append(event)
        return list(found.values())

    def running(self, method):
        return sum(events[-1] == method for events in self.events())

    @contextlib.contextmanager
    def gate(self, name):
        (self.folder / name).touch()
        try:
            yield
        finally:
            (self.folder / name).unlink()

    async def all_closed(self, count):
        await until(lambda: sum(e[-2:] == ["close", "end"] for e in self.events()) == count)
        assert len(self.events()) == count
        for events in self.events():
            assert set(events[1::2]) == {"end"} and events.count("close") == 1, events


async def cancel_when(condition, work):
    task = asyncio.ensure_future(work)
    await until(condition)
    task.cancel()
    assert not (await asyncio.wait([task], timeout=10))[1]


@pytest.fixture
def call_log(tmp_path):
    return CallLog(tmp_path)


@pytest.fixture
async def hosted(call_log, tmp_path):
    async with contextlib.AsyncExitStack() as stack:

        async def start(kind, **given):
            settings = Settings(cache_dir=tmp_path / "cache", option=[call_log.option], **given)
            (env,) = load_environments([f"{JOURNALED}:{kind}"], settings).values()
            stack.push_async_callback(env.stop)
            await env.start()
            pool = EpisodeRegistry(settings.runtime)

            async def reset(task="sound"):
                return pool.get((await pool.reset(env, *await env.task(task, None), 0)).episode_id)

            return pool, reset

        yield start


@pytest.mark.parametrize("kind", ["Blocking", "Async"])
async def test_a_closed_environment_is_freed_without_a_garbage_collection(hosted, kind):
    def instances():
        return sum(type(each).__name__ == kind for each in gc.get_objects())

    _, reset = await hosted(kind)
    gc.disable()
    try:
        before, episode = instances(), await reset()
        await episode.step(Action("a"))
        assert instances() == before + 1
        await episode.close()
        await until(lambda: instances() == before)
    finally:
        gc.enable()


@EVERY_KIND
async def test_a_timed_out_step_earns_nothing_and_takes_nothing_away(scripted, call_log, kind):
    async with scripted(["a", "hang"], env=f"{JOURNALED}:{kind}", option=[call_log.option]) as gym:
        with call_log.gate("hang"):
            run = await gym.start_run(kind.lower(), limit=1, step_timeout=1.5)
            (rollout,) = (await anext(run.groups()))["rollouts"]
        assert (rollout["stop_reason"], rollout["failure"]) == ("timeout", None)
        assert rollout["reward"] == 1
        await call_log.all_closed(2)


@pytest.mark.parametrize("kind", ["Blocking", "Forked"])
async def test_a_hang_that_no_replay_can_undo_is_no_failure(hosted, call_log, kind, caplog):
    _, reset = await hosted(kind)
    episode = await reset("random")
    with call_log.gate("hang"):
        state = await episode.step(Action("hang"), limits=TimeLimits(0.3, 99))
    assert (state.reward, state.failure, state.incidents["ungraded"]) == (0, None, 1)
    assert "the replay diverged at the reset" in caplog.text
    await call_log.all_closed(2)


@ON_EACH_RUNTIME
async def test_a_step_that_its_caller_cancels_is_a_failure(hosted, call_log, kind):
    _, reset = await hosted(kind)
    episode = await reset()
    with call_log.gate("hang"):
        await cancel_when(lambda: call_log.running("step"), episode.step(Action("hang")))
        state = await episode.close()
    assert (state.stop_reason, state.scored) == ("failed", False)
    await call_log.all_closed(1)


@EVERY_KIND
async def test_a_cancelled_run_closes_each_episode_when_its_step_ends(scripted, call_log, kind):
    async with scripted(["hang"], env=f"{JOURNALED}:{kind}", option=[call_log.option]) as gym:
        with call_log.gate("hang"):
            run = await gym.start_run(kind.lower(), limit=1, group_size=3)
            await until(lambda: call_log.running("step") == 3)
            assert (await asyncio.wait_for(run.cancel(), 10))["status"] == "cancelled"
        await call_log.all_closed(3)


async def test_a_cancelled_search_closes_its_forks_and_does_not_wait_for_that(scripted, call_log):
    async with scripted(["hang"], env=f"{JOURNALED}:Replayed", option=[call_log.option]) as gym:
        with call_log.gate("hang"), call_log.gate("close"):
            run = await gym.start_run("replayed", limit=1, sampler="tree", group_size=4, chains=2)
            await until(lambda: call_log.running("step") == 2)
            await asyncio.wait_for(run.cancel(), 10)
        await call_log.all_closed(3)


async def test_the_episode_of_a_client_that_left_mid_step_expires_and_is_closed(scripted, call_log):
    settings = {"option": [call_log.option], "idle_timeout": 1}
    async with scripted(["unused"], env=f"{JOURNALED}:Blocking", **settings) as gym:
        with call_log.gate("hang"):
            episode = await gym.reset("blocking", "sound")
            await cancel_when(lambda: call_log.running("step"), episode.step("hang"))
        await call_log.all_closed(1)


@ON_EACH_RUNTIME
async def test_a_reset_that_fails_or_is_cancelled_is_closed(hosted, call_log, kind):
    pool, reset = await hosted(kind)
    assert "no such world" in (await reset("raises")).state.failure["message"]
    assert "must be text" in (await reset("malformed")).state.failure["message"]
    with call_log.gate("reset"):
        await cancel_when(lambda: call_log.running("reset"), reset())
    await call_log.all_closed(3)
    assert not len(pool)


@pytest.mark.slow
@ON_EACH_RUNTIME
async def test_a_call_that_outlasts_env_timeout_is_closed_when_it_ends(hosted, call_log, kind):
    _, reset = await hosted(kind, env_timeout=3 if kind == "Forked" else 1)
    episode = await reset()
    with call_log.gate("reset"), call_log.gate("hang"):
        late, state = await asyncio.gather(reset(), episode.step(Action("hang")))
    for failure in (late.state.failure, state.failure):
        assert "did not return within" in failure["message"]
    await call_log.all_closed(2)


@pytest.mark.parametrize("kind", ["Blocking", "Forked"])
async def test_an_episode_goes_on_after_a_cancelled_reward(hosted, call_log, kind):
    _, reset = await hosted(kind)
    episode = await reset()
    with call_log.gate("reward"):
        await cancel_when(lambda: call_log.running("reward"), episode.reward())
        step = asyncio.create_task(episode.step(Action("a")))
        await asyncio.sleep(0.1)
    assert (await step).text == "ok"
    assert (await episode.close()).reward == 1
    await call_log.all_closed(1)


@pytest.mark.parametrize(("kind", "method"), [("Copied", "copy"), ("Replayed", "step")])
async def test_a_cancelled_fork_closes_its_half_made_twin(hosted, call_log, kind, method):
    pool, reset = await hosted(kind)
    episode = await reset()
    await episode.step(Action("step"))
    with call_log.gate(method):
        await cancel_when(lambda: call_log.running(method), pool.fork(episode.id, 1))
        await episode.discard()
    await call_log.all_closed(2)


async def test_a_process_that_hangs_is_interrupted_and_closed(hosted, call_log, monkeypatch):
    monkeypatch.setattr("forkgym.runtimes.forkserver.process_instance.GRACE_SECONDS", 0.1)
    _, reset = await hosted("Forked")
    episode = await reset()
    with call_log.gate("hang"):
        await cancel_when(lambda: call_log.running("step"), episode.step(Action("hang")))
        await episode.discard()
        await call_log.all_closed(1)


async def test_the_log_says_why_an_episode_was_not_closed(hosted, call_log, caplog, monkeypatch):
    monkeypatch.setattr("forkgym.runtimes.close_episode_once.MIN_WAITING_LIMIT", 1)
    monkeypatch.setattr("forkgym.runtimes.inprocess.runtime.RESET_GRACE_SECONDS", 0)
    monkeypatch.setattr("forkgym.runtimes.inprocess.runtime.MIN_CLOSE_PATIENCE", 0)
    _, reset = await hosted("Forked")
    await (await reset()).step(Action("exit"))
    assert "did not close: The episode's process is gone" in caplog.text

    _, reset = await hosted("Blocking", max_episodes=1)
    with call_log.gate("hang"):
        for count in (2, 3):
            step = (episode := await reset()).step(Action("hang"))
            await cancel_when(lambda n=count: call_log.running("step") == n, step)
            await episode.discard()
        await until(lambda: "later episodes are waiting to close too" in caplog.text)

        _, reset = await hosted("Blocking", env_timeout=1)
        await (await reset()).step(Action("hang"))
        await until(lambda: "step() was still running 1 s after the episode" in caplog.text)
    await until(lambda: call_log.running("step") == 1)  # Only the process that exited.
    await until(lambda: sum("close" in events for events in call_log.events()) == 1)


async def test_a_sandbox_is_closed_after_a_failed_reset_and_a_cancelled_step(hosted, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDWR | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        _, reset = await hosted("Sandboxed")
        assert (await reset("raises")).state.failure
        assert pipe.read() == b"close "
        episode = await reset()
        await cancel_when(pipe.read, episode.step(Action()))
        await episode.discard()
        assert pipe.read() == b"close "


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_service_that_stops_closes_what_it_can_and_logs_the_rest(call_log, number):
    kinds = ("Blocking", "Async", "Forked")
    flags = ("--no-model", "--option", call_log.option, "--drain-timeout", 1)
    with (
        ThreadPoolExecutor(3) as threads,
        call_log.gate("hang"),
        served(*(f"{JOURNALED}:{kind}" for kind in kinds), *flags) as service,
    ):
        for kind in kinds:
            Client(service.url).reset(kind.lower(), "sound")
            state = Client(service.url).reset(kind.lower(), "sound").state
            path = f"/v1/episodes/{state.episode_id}/step"
            threads.submit(httpx.post, service.url + path, json=HANG, timeout=60, trust_env=False)
        eventually(lambda: call_log.running("step") == 3)
        service.process.send_signal(number)
        service.process.wait(60)
        assert [events[-2] for events in call_log.events()].count("close") == 5
        assert "step() is still running, and forkgym is stopping" in service.output()
