"""The service on a head and two nodes, with an engine whose tokens prove themselves."""

import asyncio
import contextlib
import json
import signal
import time

import httpx
import psutil
import pytest
from benchmarks.appworld_trajectory import STEPS, TASK
from tests.runs.tagging_engine import TaggingEngine, check, oldest, version_folder
from tests.runtimes.test_closing import JOURNALED, CallLog
from tests.servers.agents.conftest import CASES
from tests.servers.cluster.local import local_cluster
from tests.servers.model.fake_vllm import FakeVllm, save_model
from tests.support import (
    COUNTER,
    ENVS,
    PROBES,
    TALLY,
    eventually,
    listed,
    metric,
    refusal,
    running,
    served,
    status_when,
)

import forkgym
from forkgym import GymError
from forkgym.client import AsyncClient, Client, routed_experts
from forkgym.engines.scripted import ScriptedEngine
from forkgym_envs.prompts_and_replies import fenced

NODE = "__import__('ray').get_runtime_context().get_node_id()"


@pytest.fixture(scope="module")
def head():
    with local_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(head):
    while len(head.nodes) < 2:
        head.add()
    return head


@contextlib.contextmanager
def on(cluster, *arguments):
    with served(*arguments, "--ray", cluster.address, env=cluster.variables) as service:
        eventually(lambda: metric(service, "workers") == len(cluster.nodes), seconds=120)
        yield service


@contextlib.asynccontextmanager
async def beside(cluster, *arguments):
    """For tests whose own event loop has an engine to run meanwhile."""
    with contextlib.ExitStack() as stack:
        service = await asyncio.to_thread(stack.enter_context, on(cluster, *arguments))
        async with AsyncClient(service.url) as client:
            yield service, client


def until(event):
    async def delay(prompt):
        if "assistant" in prompt:  # Not the probe that follows an update.
            await event.wait()

    return delay


def node_of(episode):
    """Asked of a fork, so that the episode's own actions can be replayed anywhere."""
    (twin,) = episode.fork()
    node = twin.step(NODE).text
    twin.close()
    return node


def test_episodes_on_workers_are_closed_and_replayed_despite_volatile_text(cluster, tmp_path):
    call_log, timed = CallLog(tmp_path), f"{ENVS / 'stores.py'}:MarkedSandbox"
    envs = (f"{JOURNALED}:Blocking", timed, f"{ENVS / 'ledger.py'}:Ledger")
    flags = ("--no-model", "--env-timeout", 20)
    for env in ("blocking", "markedsandbox"):
        flags += ("--option", f"{env}.{call_log.option}")
    with on(cluster, *envs, *flags) as service, Client(service.url) as gym:
        with_backend = gym.reset("ledger", "a")
        with_backend.step("call('note', 'gold-a-91b7'), call('grade')")
        episode = gym.reset("markedsandbox", "rows")
        episode.step("delete")
        for node in list(cluster.nodes):
            cluster.add()
            cluster.kill(node)
        eventually(lambda: metric(service, "workers") == len(cluster.nodes), seconds=120)
        assert episode.step("done").reward == 1
        final = with_backend.step("call('finish')")
        assert (final.reward, final.incidents) == (1, {"refused": 1})

        assert gym.reset("blocking", "raises").state.failure
        with call_log.gate("hang"):
            assert (
                "did not return" in gym.reset("blocking", "sound").step("hang").failure["message"]
            )
        gym.reset("blocking", "sound")  # It is still open when the service stops.
        eventually(lambda: sum("close" in events for events in call_log.events()) == 2)
    asyncio.run(call_log.all_closed(3))


def test_containers_are_forked_on_workers_and_leave_nothing(cluster, tmp_path):
    flags = ("--no-model", "--container-dir", tmp_path)
    with (
        on(cluster, f"{ENVS / 'bash_session.py'}:Bash", *flags) as service,
        Client(service.url) as gym,
    ):
        parent = gym.reset("bash", "only")
        parent.step("x=1; touch /done")
        (fork,) = parent.fork()
        secret = fork.step("x=$(date +%N); rm /done; echo $x").text
        assert fork.fork()[0].step("echo $x").text == secret
        assert parent.step("echo $x; ls /done").text == "1\n/done\n"
    eventually(lambda: not list(tmp_path.glob("*/*")))


def test_episodes_go_by_task_and_are_restored_or_fail_by_name(cluster):
    with (
        on(cluster, PROBES["plain"], PROBES["graded"], "appworld", "--no-model") as service,
        Client(service.url) as gym,
    ):
        first, second = gym.reset("plain", "a"), gym.reset("plain", "b")
        more = [gym.reset("plain", "a") for _ in range(3)]
        assert {node_of(first), node_of(second)} == set(cluster.nodes)
        doomed = node_of(first)
        assert {node_of(episode) for episode in more} == {doomed}
        assert gym.reset("plain", "broken").state.failure["kind"] == "environment_error"
        assert more[0].step(NODE).text == doomed

        # One of each pair is on the node that goes, since a new task goes to the least busy.
        for episode in more[1:]:
            episode.close()
        hidden = [gym.reset("graded", task) for task in "ab"]
        instances = [gym.reset("appworld", task) for task in (TASK, "setlist_2")]
        for episode in (first, second):
            episode.step("self.x = 41")
        for episode in hidden:
            episode.step("self.x = int.from_bytes(os.urandom(6))")
        for episode in instances:
            for code in STEPS[:10]:
                episode.step(fenced(code))
        expected = [[twin.step(fenced(STEPS[10])).text for twin in e.fork()] for e in instances]

        cluster.kill(doomed)
        assert [episode.step("self.x + 1").text for episode in (first, second)] == ["42", "42"]
        assert [episode.state.info for episode in (first, second)] == [{"restored": True}, {}]
        assert node_of(first) == cluster.nodes[0]
        assert [[episode.step(fenced(STEPS[10])).text] for episode in instances] == expected
        assert instances[0].step(fenced(STEPS[11])).reward == 1.0
        failure = more[0].step("1").failure
        assert failure["kind"] == "node_lost" and "turn 1: the step is now" in failure["message"]
        kinds = [(episode.step("1").failure or {}).get("kind") for episode in hidden]
        assert sorted(kinds, key=str) == [None, "node_lost"]
        assert "An episode of appworld was restored by replay" in service.output()

        joined = cluster.add()
        eventually(lambda: service.output().count(" is ready.") == 3, seconds=120)
        assert node_of(gym.reset("plain", "held-out")) == joined
        eventually(lambda: joined[:8] in httpx.get(f"{service.url}/metrics", trust_env=False).text)
        workers = [p for p in running(cluster.processes()) if p.name().startswith("ray::Worker")]
        ours = [*workers, *(child for p in workers for child in p.children(recursive=True))]
        assert len(ours) >= 4
    eventually(lambda: not running(ours))


async def test_no_group_is_lost_or_mislabelled_while_nodes_die_and_weights_change(
    cluster, tmp_path
):
    engine = await TaggingEngine(save_model(tmp_path / "base")).start()
    flags, stalled = ["--model-url", engine.url, "--log-format", "json"], asyncio.Event()
    async with beside(cluster, TALLY, *flags) as (service, gym):
        rate_limiter = {"groups_per_version": 12, "max_staleness": 2}
        run = await gym.start_run("tally", epochs=20, group_size=4, **rate_limiter)
        groups = []
        async for group in run.groups(consumer="trainer"):
            groups.append(group)
            if len(groups) == 72:
                engine.delay = until(stalled)
                await gym.update_weights(6, version_folder(tmp_path, 6))
                await status_when(run, lambda status: status["groups_running"] >= 12)
                await asyncio.sleep(1)
                await asyncio.to_thread(cluster.kill, cluster.nodes[0])
                del engine.delay
                stalled.set()
            elif not len(groups) % 12:
                version = len(groups) // 12
                await gym.update_weights(version, version_folder(tmp_path, version))
        status = await run.status()
        searched = await listed(await gym.start_run("tally", limit=2, sampler="mcts"))
        await asyncio.to_thread(eventually, lambda: metric(service, "tokens_total", kind="sampled"))
        log = service.output().splitlines()
    await engine.stop()
    assert sorted(int(g["group_id"].split("-")[1]) for g in groups) == list(range(240))
    assert (status["status"], status["rollouts_failed"]) == ("done", 0) and status["retries"]
    assert {attempt["failure"]["kind"] for attempt in status["failures"]} == {"node_lost"}
    assert len({oldest(group) for group in groups}) > 10
    for group in groups + searched:
        check(group)
    assert [line for line in log if not line.startswith("{")] == []
    assert sum(json.loads(line)["message"] == "rollout ended" for line in log) > 960


async def test_the_calls_of_workers_count_as_the_engines_use(cluster, tmp_path):
    engine, answer = await TaggingEngine(save_model(tmp_path / "base")).start(), asyncio.Event()
    calls = []

    async def delay(_):
        calls.append(time.monotonic())
        await answer.wait()

    async with beside(cluster, TALLY, "--model-url", engine.url) as (_, gym):
        await listed(await gym.start_run("tally", limit=1))  # The engine has been probed by now.
        engine.delay = delay
        run = await gym.start_run("tally", limit=4, group_size=2)
        await asyncio.to_thread(eventually, lambda: len(calls) == 8)
        await asyncio.sleep(0.5)
        held = time.monotonic() - calls[0]
        answer.set()
        groups = await listed(run)
        seconds = (await run.status())["seconds"]
    await engine.stop()
    assert held - 0.01 <= seconds["sampling"] + seconds["other"] - seconds["engines_idle"]
    assert seconds["engines_idle"] > 0  # Overlapping calls, counted twice, would leave none.
    assert all("reset" in r["timings"] for group in groups for r in group["rollouts"])


async def test_an_outside_agent_plays_on_the_workers_and_dies_with_a_node(cluster, tmp_path):
    engine, gate = await TaggingEngine(save_model(tmp_path / "base")).start(), asyncio.Event()
    engine.delay = until(gate)
    flags = ("--model-url", engine.url, "--agent", f"{CASES}:converse")
    async with beside(cluster, TALLY, *flags) as (service, gym):
        run = await gym.start_run("tally", limit=4, group_size=2)
        await status_when(run, lambda _: metric(service, "live_episodes") == 8)
        agents = [p for p in running(cluster.processes()) if f"{CASES}:converse" in p.cmdline()]
        assert agents and not set(agents) & set(service.descendants())
        await gym.update_weights(1, version_folder(tmp_path, 1))
        await asyncio.to_thread(cluster.kill, cluster.nodes[0])
        gate.set()
        groups = await listed(run)
    await engine.stop()
    assert [oldest(group) for group in groups] == [1] * 4
    for group in groups:
        check(group)
        assert all("agent" in rollout["timings"] for rollout in group["rollouts"])
    eventually(lambda: not running(agents))


async def test_a_worker_that_stands_still_cannot_mislabel_tokens(cluster, tmp_path):
    """Its calls wait at the paused engine, and would be answered by the new weights."""
    engine, gate = await TaggingEngine(save_model(tmp_path / "base")).start(), asyncio.Event()
    engine.delay = until(gate)
    async with beside(cluster, TALLY, "--model-url", engine.url) as (service, gym):
        run = await gym.start_run("tally", group_size=2)
        await status_when(run, lambda _: metric(service, "live_episodes") == 24)
        frozen = next(p for p in running(cluster.processes()) if p.name().startswith("ray::Worker"))
        frozen.suspend()
        await gym.update_weights(1, version_folder(tmp_path, 1))
        gate.set()
        with contextlib.suppress(psutil.NoSuchProcess):
            frozen.resume()
        groups = await listed(run)
        assert "was silent for" in service.output()
    await engine.stop()
    assert [oldest(group) for group in groups] == [1] * 12
    for group in groups:
        check(group)


@pytest.mark.parametrize("labels", [True, False])
async def test_workers_mislabel_nothing_when_the_engine_restarts_unseen(cluster, tmp_path, labels):
    """They go on calling the engine while the service is stopped."""
    engine = await TaggingEngine(save_model(tmp_path / "base"), labels).start()
    async with beside(cluster, TALLY, "--model-url", engine.url) as (service, gym):
        await gym.update_weights(7, version_folder(tmp_path, 7))
        engine.delay = until(gate := asyncio.Event())
        run = await gym.start_run("tally", group_size=2)
        await status_when(run, lambda _: metric(service, "live_episodes") == 24)
        service.process.send_signal(signal.SIGSTOP)
        try:
            await engine.restart()
            gate.set()
            await asyncio.sleep(2)
        finally:
            service.process.send_signal(signal.SIGCONT)
        groups = await listed(run)
    await engine.stop()
    assert [oldest(group) for group in groups] == [7] * 12
    for group in groups:
        check(group)


async def test_routes_wait_in_the_object_store_until_their_ack(cluster, tmp_path, monkeypatch):
    engine = await FakeVllm(save_model(tmp_path / "base")).start()
    flags = [COUNTER, "--model-url", engine.url, "--state-dir", tmp_path / "state"]
    settings = {"limit": 2, "epochs": 2, "max_tokens": 1, "max_turns": 1, "routed_experts": True}

    def sequences(groups):
        return [group["rollouts"][0]["sequences"][0] for group in groups]

    async with beside(cluster, *flags) as (service, gym):
        run = await gym.start_run("counter", **settings)
        groups = await listed(run, consumer="trainer")
        inline = await listed(await gym.start_run("counter", routes_by_ref=False, **settings))
        assert "data" not in sequences(groups)[0]["routed_experts"]
        with pytest.raises(GymError, match=r"Call ray\.init"):
            routed_experts(sequences(groups)[0])
        for name, value in cluster.variables.items():
            monkeypatch.setenv(name, value)
        import ray  # Only now, since it reads some of those variables as it loads.

        await asyncio.to_thread(ray.init, cluster.address, log_to_driver=False)
        await asyncio.to_thread(cluster.kill, cluster.nodes[0])
        for sequence in sequences(groups + inline):
            rows = len(sequence["token_ids"]) - 1
            assert routed_experts(sequence).tolist() == [[[at, 100]] for at in range(rows)]
        (batch,) = [batch async for batch in run.batches(4, after=0)]
        assert batch.routed_experts.shape == (4, batch.token_ids.shape[1] - 1, 1, 2)
        await run.ack("trainer", 1)
        await status_when(run, lambda _: metric(service, "route_objects") == 3)
        with pytest.raises(GymError, match="acknowledged"):
            routed_experts(sequences(groups)[0])
        going = await gym.start_run("counter", max_unacked=2, **settings)
        await going.ack("logger", 0)
        await status_when(going, lambda status: status["groups_done"] == 2)
        await going.ack("trainer", 1)
        service.process.send_signal(signal.SIGTERM)
        assert await asyncio.to_thread(service.process.wait, 60) == 0
        assert "SIGTERM" not in service.output()
    async with beside(cluster, *flags) as (service, gym):
        assert await listed(gym.run(run.id), after=0) == groups  # It was over, and is left so.
        with pytest.raises(GymError, match="resume the run"):
            routed_experts(sequences(groups)[1])
        await gym.run(run.id).resume()
        again = await listed(gym.run(run.id), consumer="trainer")
        assert [group["seq"] for group in again] == [5, 6, 7]
        assert {g["group_id"] for g in again} == {g["group_id"] for g in groups[1:]}
        assert all(routed_experts(sequence).any() for sequence in sequences(again))
        status = await gym.run(run.id).status()
        assert (status["status"], status["dropped"]) == ("done", {"routes_lost": 3})
        await gym.run(going.id).delete_consumer("logger")
        rest = []
        async for group in gym.run(going.id).groups(consumer="trainer"):
            assert routed_experts(sequences([group])[0]).any()
            await gym.run(going.id).ack("trainer", group["seq"])
            rest.append(group["seq"])
        assert rest == [3, 4, 5]
    ray.shutdown()
    await engine.stop()


async def test_a_sick_node_costs_retries_and_no_rollout(cluster, tmp_path):
    (file := tmp_path / "sick.py").write_text(
        "from forkgym import Environment, Step, Task\nclass Sick(Environment):\n"
        "    def tasks(self, split): return [Task(str(n)) for n in range(8)]\n"
        f"    def reset(self, task, seed): assert {NODE} != {cluster.nodes[0]!r}; return 'Go.'\n"
        "    def step(self, action): return Step('', done=True)\n"
        "    def reward(self): return {'reward/success': 1.0}\n"
        "    def solution(self, task): return ['']\n"
    )
    async with beside(cluster, file, "--no-model") as (_, gym):
        groups = await listed(run := await gym.start_run("sick", policy="reference"))
        assert [group["rollouts"][0]["reward"] for group in groups] == [1.0] * 8
        assert (await run.status())["retries"]


async def test_a_workers_time_limits_show_in_incidents(cluster):
    async def played(env, action, **limits):
        episode = await gym.reset(env, "a")
        await episode.step("self.x = 7; self.rewards = {'reward/success': 1}")
        rollout = await forkgym.rollout(episode, ScriptedEngine([action]), **limits)
        return rollout["stop_reason"], rollout["reward"], rollout["incidents"]

    envs = PROBES["plain"], PROBES["forked"], PROBES["graded"], "code"
    flags = "--no-model", "--grade-timeout", 1, "--option", "code.test_seconds=0.5"
    async with beside(cluster, *envs, *flags) as (_, gym):
        sleep = "import time; time.sleep({})".format
        for env in ("plain", "forked", "graded"):
            ending = await played(env, sleep(9), step_timeout=0.5)
            assert ending == ("timeout", 1, {"step_timeout": 1})
            ending = await played(env, sleep(0.3), rollout_timeout=1)
            assert ending == ("timeout", 1, {"rollout_timeout": 1})
        ending = await played("graded", "self.x = 'sum(range(10**15))'", max_turns=1)
        assert ending == ("max_turns", 0, {"grade_timeout": 1, "ungraded": 1})
        episode = await gym.reset("code", (await gym.tasks("code"))[0])
        assert (await episode.step(fenced(sleep(9)))).incidents == {"run_apart_timeout": 1}


def test_a_node_with_another_environment_is_refused(head, tmp_path):
    head.nodes or head.add()
    (file := tmp_path / "counter.py").write_text(
        "import sys\nfrom forkgym import Environment, Task\nclass Counter(Environment):\n"
        "    reward_defaults = {'reward/success': float('default_worker' in sys.argv[0])}\n"
        "    def tasks(self, split): return [Task('a')]\n"
    )
    said = refusal(
        "serve", file, "--no-model", "--port", 0, "--ray", head.address, env=head.variables
    )
    assert "Its counter differs in its reward keys" in said
