"""Which groups a run samples, how fast, and when it gives up."""

import asyncio
import itertools
import time
from collections import Counter

import httpx
import pytest
from tests.support import COUNTER, ENVS, TALLY, listed, paused, status_when

from forkgym import GymError
from forkgym.engines.protocol import EngineError

pytestmark = pytest.mark.timeout(120)

TWELVE = [f"t{n}" for n in range(12)]


def by_seed(_, sampling):
    return str(sampling.seed % 10)


async def in_order(client, env="tally", **settings):
    return sorted(await listed(await client.start_run(env, **settings)), key=lambda g: g["seed"])


def ids(groups):
    return [group["task_id"] for group in groups]


async def test_each_epoch_has_every_task_once_in_an_order_that_the_seed_decides(scripted):
    async with scripted(["1"], env=TALLY) as client:
        plain = ids(await in_order(client, epochs=2))
        first, again, other = [
            ids(await in_order(client, epochs=2, shuffle=True, seed=seed)) for seed in (5, 5, 6)
        ]
    assert plain == TWELVE * 2
    assert sorted(first[:12]) == sorted(first[12:]) == sorted(TWELVE)
    assert first == again
    assert len({tuple(first[:12]), tuple(first[12:]), tuple(other[:12]), tuple(TWELVE)}) == 4


async def test_shards_together_are_the_whole_run(scripted):
    def said(groups):
        return {(g["task_id"], g["seed"]): g["rollouts"][0]["messages"] for g in groups}

    async with scripted(by_seed, env=TALLY) as client:
        whole = await in_order(client)
        shards = [await in_order(client, shard=f"{n}/5") for n in range(5)]
        shuffled = [await in_order(client, shard=f"{n}/2", shuffle=True, seed=n) for n in (0, 1)]
    assert [len(shard) for shard in shards] == [3, 3, 2, 2, 2]
    assert said(itertools.chain(*shards)) == said(whole)
    assert sorted(ids(itertools.chain(*shuffled))) == sorted(TWELVE)


async def test_a_mix_keeps_its_proportions_throughout(scripted):
    async with scripted(["9"], env=[TALLY, COUNTER]) as client:
        mix = [{"env": "tally", "weight": 1, "limit": 2}, {"env": "counter", "weight": 3}]
        groups = await in_order(client, None, mix=mix, epochs=0, max_groups=40)
        even = await in_order(client, None, mix=[{"env": "tally"}, {"env": "counter"}])
    for start in range(0, 40, 4):
        assert Counter(g["env"] for g in groups[start : start + 4]) == {"counter": 3, "tally": 1}
    assert Counter(ids(groups)) == {"t0": 5, "t1": 5, "ten": 10, "3": 10, "5": 10}
    assert sorted(ids(even)) == sorted([*TWELVE, "ten", "3", "5"])


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"shard": "4/4"}, "i from 0 to n - 1"),
        ({"shard": "12/13"}, "no task left"),
        ({"mix": [{"env": "tally"}]}, "either env, or mix"),
        ({"env": None, "mix": [{"env": "taly"}]}, "Did you mean 'tally'"),
        ({"env": None, "mix": [{"env": "tally", "weight": 2}, {"env": "tally"}]}, "every part"),
        ({"max_groups": 10**18}, "less than or equal"),
        ({"max_groups": 9, "max_staleness": 1}, "Set groups_per_version"),
        ({"drop_zero_variance": True}, "Raise group_size"),
        ({"groups_per_version": 8}, "needs max_staleness"),
        ({"groups_per_version": 8, "max_staleness": 0, "max_unacked": 7}, "never be complete"),
        ({"max_staleness": 1, "policy": "reference"}, "no versions"),
    ],
)
async def test_a_run_that_could_not_work_is_refused(scripted, settings, said):
    async with scripted(["1"], env=TALLY) as client:
        with pytest.raises(GymError, match=said) as refused:
            await client.start_run(**{"env": "tally"} | settings)
        assert refused.value.status in (400, 404)
        assert await client.runs() == []


async def test_a_setting_of_the_service_counts_when_a_run_is_checked(scripted):
    async with scripted(by_seed, env=TALLY, group_size=4) as client:
        assert await in_order(client, drop_zero_variance=True)


async def test_the_request_rate_spaces_calls_and_counts_toward_no_timeout(scripted):
    calls = []
    async with scripted(lambda *_: calls.append(time.monotonic()) or "1", env=TALLY) as client:
        began = time.monotonic()
        groups = await in_order(client, request_rate=12, rollout_timeout=0.9, step_timeout=0.9)
    assert all(at - began >= n / 12 - 0.01 for n, at in enumerate(calls))
    assert [group["rollouts"][0]["stop_reason"] for group in groups] == ["done"] * 12


@pytest.mark.parametrize(
    ("service", "settings"), [({}, {"max_prompt_tokens": 80}), ({"max_model_len": 120}, {})]
)
async def test_over_long_prompts_are_filtered_and_counted(scripted, tasks, service, settings):
    tasks("short", "x" * 200, "short")
    async with scripted(["1"], env=TALLY, **service) as client:
        run = await client.start_run("tally", group_size=2, **settings)
        assert sorted(ids(await listed(run))) == ["t0", "t2"]
        status = await run.status()
    assert status["dropped"] == {"prompt_too_long": 1}
    assert (status["status"], status["rollouts_failed"], status["retries"]) == ("done", 0, 0)


async def test_groups_without_variance_are_dropped_and_more_are_sampled(scripted, tasks):
    tasks("dull", "lively", "dull")
    turns = itertools.count()

    def reply(prompt, sampling):
        return "1" if "dull" in prompt or "sum" in prompt else str(next(turns) % 10)

    async with scripted(reply, env=TALLY) as client:
        settings = {"group_size": 2, "drop_zero_variance": True, "epochs": 0}
        run = await client.start_run("tally", max_groups=5, **settings)
        assert ids(await listed(run)) == ["t1"] * 5
        assert (await run.status())["dropped"] == {"zero_variance": 9}
        with pytest.raises(GymError, match=r"1024 groups in a row were dropped.*equal rewards"):
            await listed(await client.start_run("tally", limit=1, **settings))


async def test_a_search_that_finds_one_rollout_is_dropped_for_having_no_variance(scripted):
    async with scripted(["1"], env=TALLY) as client:
        settings = {"sampler": "mcts", "width": 2, "max_turns": 1, "drop_zero_variance": True}
        run = await client.start_run("tally", limit=2, **settings)
        with pytest.raises(GymError, match=r"Every group was dropped.*equal rewards"):
            await listed(run)
        assert (await run.status())["dropped"] == {"zero_variance": 2}


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("centered", 0.25), ("std", 0.707105), ("leave_one_out", 0.5)],
)
async def test_an_advantage_counts_a_rollout_once_and_leaves_failures_out(scripted, kind, expected):
    """Rendering history anew splits a rollout into sequences, since the template trims replies."""
    members = {}

    def reply(prompt, sampling):
        if "sum" not in prompt:
            return ["<think>x</think>9", "0", "1", "1"][
                members.setdefault(sampling.seed, len(members))
            ]
        if "sum 1" in prompt:
            raise EngineError("The engine is down.")
        return "0"

    async with scripted(reply, env=TALLY) as client:
        settings = {"limit": 1, "group_size": 4, "history": "template", "advantage": kind}
        (group,) = await in_order(client, **settings)
    rollouts = sorted(group["rollouts"], key=lambda r: (bool(r["failure"]), -r["reward"]))
    assert [len(rollout["sequences"]) for rollout in rollouts[:2]] == [2, 1]
    assert [r["advantage"] for r in rollouts] == pytest.approx([expected, -expected, 0, 0], 1e-5)


async def test_one_failure_in_a_hundred_costs_one_rollout_and_the_status_names_it(scripted, tasks):
    tasks(*["fine"] * 50, "broken", *["fine"] * 49)
    async with scripted(["1"], env=TALLY) as client:
        run = await client.start_run("tally")
        groups, status = await listed(run), await run.status()
        attempts = httpx.URL(f"{client._url}/v1/runs/{run.id}/attempts")
        async with httpx.AsyncClient() as http:
            first = (await http.get(attempts, params={"limit": 60})).json()
            rest = (await http.get(attempts, params={"after": first["next"]})).json()
    assert Counter(g["rollouts"][0]["stop_reason"] for g in groups) == {"done": 99, "failed": 1}
    assert status["status"] == "done"
    assert {(a["task_id"], a["failure"]["message"]) for a in status["failures"]} == {
        ("t50", "ValueError: no such world")
    }
    outcomes = Counter(attempt["outcome"] for attempt in first["attempts"] + rest["attempts"])
    assert (outcomes, rest["next"]) == ({"scored": 99, "retried": 2, "failed": 1}, None)


async def test_a_run_in_which_most_rollouts_fail_stops(scripted, tasks):
    tasks(*(["broken"] * 11 + ["fine"]) * 50)
    async with scripted(["1"], env=TALLY) as client:
        with pytest.raises(GymError, match=r"keep failing.*no such world"):
            await listed(await client.start_run("tally"))


async def test_failures_that_only_finish_first_do_not_stop_a_run(scripted, tasks):
    tasks(*["broken", "fine", "fine", "fine"] * 80)
    failures_are_in = asyncio.Event()
    async with scripted(lambda *_: wait_then(failures_are_in, "1"), env=TALLY) as client:
        run = await client.start_run("tally", concurrency=320)
        await status_when(run, lambda status: status["rollouts_failed"] == 80)
        failures_are_in.set()
        assert len(await listed(run)) == 320


async def wait_then(event, reply):
    await event.wait()
    return reply


async def test_one_slow_episode_of_64_comes_last_and_the_status_names_it(scripted, tasks):
    tasks("slow", *["quick"] * 63)
    go = asyncio.Event()
    async with scripted(lambda p, _: wait_then(go, "1") if "slow" in p else "1", env=TALLY) as gym:
        run = await gym.start_run("tally")
        status = await status_when(run, lambda status: status["groups_done"] == 63)
        go.set()
        assert ids(await listed(run))[-1] == "t0"
    assert [attempt["task_id"] for attempt in status["slowest"]] == ["t0"]


@pytest.mark.parametrize("env", ["Tally", "Blocking", "Worker"])
@pytest.mark.parametrize("late", [0, 1])
async def test_a_step_that_times_out_is_scored_with_every_key(scripted, env, late):
    members = {}

    def reply(prompt, sampling):
        if "sum" not in prompt:
            return "9" if members.setdefault(sampling.seed, len(members)) == late else "1"
        return "hang" if "sum 9" in prompt else "1"

    async with scripted(reply, env=f"{ENVS / 'tally.py'}:{env}") as client:
        settings = {"limit": 1, "group_size": 2, "concurrency": 1, "step_timeout": 1}
        (group,) = await in_order(client, env.lower(), **settings)
    timed_out, other = group["rollouts"][late], group["rollouts"][1 - late]
    assert (timed_out["stop_reason"], timed_out["failure"]) == ("timeout", None)
    assert list(timed_out["rewards"]) == list(other["rewards"])
    assert timed_out["rewards"] == {"reward/success": 0.5, "reward/turns": 1}
    assert timed_out["incidents"].get("ungraded") is None
    assert timed_out["timings"]["environment"] > 0.4 > timed_out["timings"]["model"]


async def test_a_run_is_not_called_paused_before_its_first_attempts_begin(scripted):
    async with scripted(["1"], env=TALLY) as client:
        for _ in range(20):
            run = await client.start_run("tally", epochs=0, max_unacked=2)
            while (status := await run.status())["status"] != "paused":
                pass
            assert status["groups_done"] == 2


async def test_the_slowest_consumer_holds_a_run_back_until_it_is_deleted(scripted):
    async with scripted(["1"], env=TALLY) as client:
        run = await client.start_run("tally", epochs=0, max_unacked=5)
        assert (await paused(run))["groups_done"] == 5
        await run.ack("slow", 1)
        await run.ack("quick", 5)
        status = await status_when(run, lambda s: (s["status"], s["groups_done"]) == ("paused", 6))
        assert "'slow' has acknowledged 1 of 6" in status["pause_reason"]
        await run.delete_consumer("slow")
        await status_when(run, lambda s: (s["status"], s["groups_done"]) == ("paused", 10))
        with pytest.raises(GymError, match="no consumer 'slow'"):
            await run.delete_consumer("slow")


async def test_a_short_run_that_mostly_failed_is_not_done(scripted, tasks):
    tasks("broken", "fine", "broken")
    async with scripted(["1"], env=TALLY) as client:
        run = await client.start_run("tally", group_size=3)
        with pytest.raises(GymError, match=r"6 of 9 rollouts failed.*no such world"):
            await listed(run)
        with pytest.raises(GymError, match="Start a new run"):
            await run.resume()


async def test_an_environment_that_raises_a_cancellation_fails_like_any_other(scripted):
    async with scripted(lambda p, _: "cancel" if "t0 " in p else "1", env=TALLY) as client:
        first, second = await in_order(client, limit=2)
    assert "CancelledError" in first["rollouts"][0]["failure"]["message"]
    assert second["rollouts"][0]["failure"] is None
