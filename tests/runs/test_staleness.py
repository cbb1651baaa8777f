"""Policy versions: what starts when, and what a trainer is given."""

import asyncio
import random
import shutil

import pytest
from tests.runs.tagging_engine import check, oldest, version_folder
from tests.support import listed, paused, status_when

from forkgym import GymError
from forkgym.engines.scripted import CHATML
from forkgym_servers.model import served_model as model

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def update(tmp_path):
    return lambda client, v: client.update_weights(v, version_folder(tmp_path, v))


async def test_staleness_0_gives_synchronous_batches_beside_an_evaluation_run(tagged, update):
    async with tagged(max_episodes=48) as client:
        settings = {"epochs": 0, "max_staleness": 0, "groups_per_version": 128, "group_size": 2}
        run = await client.start_run("tally", **settings)
        evaluation = await client.start_run("tally", epochs=30)
        batches = run.batches(consumer="trainer")
        for version in range(3):
            batch = await anext(batches)
            assert len(batch.groups) == 128
            assert set(batch.policy_versions[batch.loss_mask]) == {version}
            [check(group) for group in batch.groups]
            await update(client, version + 1)
            await run.ack("trainer", batch.seq)
        assert len(await listed(evaluation)) == 360
        status = await status_when(
            run, lambda s: (s["status"], s["groups_done"]) == ("paused", 512)
        )
    assert status["dropped"] == {}
    assert "POST /v1/weights with version 4" in status["pause_reason"]


@pytest.mark.parametrize("bound", [1, 3])
async def test_long_episodes_are_waited_for_and_none_is_dropped(tagged, engine, update, bound):
    chance = random.Random(bound)
    engine.delay = lambda _: asyncio.sleep(0.4 if chance.random() < 0.06 else 0.002)
    async with tagged() as client:
        run = await client.start_run("tally", epochs=5, max_staleness=bound, groups_per_version=4)
        seeds, lags, version = [], set(), 0
        async for batch in run.batches():
            [check(group) for group in batch.groups]
            seeds += [group["seed"] for group in batch.groups]
            lags |= {version - oldest(group) for group in batch.groups}
            await update(client, version := version + 1)
        status = await run.status()
    assert (sorted(seeds), status["dropped"], status["status"]) == (list(range(60)), {}, "done")
    assert max(lags) == bound
    assert seeds != sorted(seeds)


async def test_the_oldest_token_decides_at_delivery(tagged, engine, update):
    second_turn, go = asyncio.Event(), asyncio.Event()

    async def delay(prompt):
        if "t0 " in prompt and "sum" in prompt:
            second_turn.set()
            await go.wait()

    engine.delay = delay
    async with tagged() as client:
        run = await client.start_run("tally", limit=2, concurrency=1, max_staleness=1)
        await second_turn.wait()
        await update(client, 1)
        go.set()
        await status_when(run, lambda status: status["status"] == "done")
        spanning, fresh = await listed(run)
        spans = spanning["rollouts"][0]["sequences"][0]["policy_versions"]
        assert [span["version"] for span in spans] == [0, 1]
        await update(client, 2)
        assert await listed(run, consumer="a") == await listed(run, consumer="b") == [fresh]
        assert await listed(run, include_stale=True) == [spanning, fresh]
        assert (await run.status())["dropped"] == {"stale": 1}
    async with tagged() as client:  # The reader is there before the model has loaded.
        run = client.run(run.id)
        assert await listed(run) == [fresh]
        assert (await run.status())["dropped"] == {"stale": 1}


@pytest.mark.parametrize("gate", [{"groups_per_version": 4}, {}])
async def test_stale_groups_that_nobody_will_acknowledge_block_nothing(tagged, update, gate):
    async with tagged() as client:
        run = await client.start_run("tally", epochs=0, max_staleness=0, max_unacked=4, **gate)
        await paused(run)
        await update(client, 7)
        batch = await anext(run.batches(4, consumer="trainer"))
        assert ({oldest(group) for group in batch.groups}, batch.seq) == ({7}, 8)
        assert (await run.status())["dropped"] == {"stale": 4}


async def test_dropped_groups_leave_no_hole_in_a_batch(tagged, update, tasks):
    tasks("t0", "x" * 99, "t2")
    async with tagged() as client:
        settings = {"max_staleness": 0, "groups_per_version": 6, "max_prompt_tokens": 60}
        run = await client.start_run(
            "tally", epochs=0, max_groups=18, group_size=2, drop_zero_variance=True, **settings
        )
        version = 0
        async for batch in run.batches():
            assert [oldest(group) for group in batch.groups] == [version] * 6
            assert batch.advantages[batch.loss_mask].all()
            await update(client, version := version + 1)
        assert (version, (await run.status())["dropped"].keys() - {"zero_variance"}) == (
            3,
            {"prompt_too_long"},
        )


async def test_a_restart_keeps_held_groups_and_the_count_of_the_version(tagged, update):
    async with tagged() as client:
        run = await client.start_run("tally", max_staleness=1, groups_per_version=4)
        before = await status_when(run, lambda s: (s["status"], s["groups_held"]) == ("paused", 4))
    async with tagged() as client:
        after = await status_when(run := client.run(run.id), lambda s: "Version" in str(s))
        assert after | {"seconds": None} == before | {"seconds": None}
        batches = run.batches()
        for version, expected in enumerate([0, 0, 1]):
            assert {oldest(group) for group in (await anext(batches)).groups} == {expected}
            if version == 1:  # Or the last four might be sampled after the next update.
                await status_when(run, lambda status: status["groups_held"] == 4)
            await update(client, version + 1)


async def test_a_run_does_not_go_on_under_weights_that_started_over(tagged, update, tmp_path):
    async with tagged() as client:
        await update(client, 3)
        await paused(run := await client.start_run("tally", max_unacked=2))
    (tmp_path / "state/weights.json").unlink()
    async with tagged() as client:
        with pytest.raises(GymError, match=r"was at version 3 of policy.*has version 0"):
            await listed(client.run(run.id))


@pytest.mark.parametrize("size", [3, 8, 0])
async def test_a_batch_that_could_never_fill_is_refused(tagged, size):
    async with tagged() as client:
        run = await client.start_run("tally", max_staleness=0, groups_per_version=4)
        with pytest.raises(GymError, match=r"never be complete|how many groups"):
            await anext(run.batches(size))


async def test_a_run_whose_engine_has_stopped_fails_by_its_url_and_can_resume(tagged, engine):
    async with tagged(engine_timeout=0.1) as client:
        await listed(await client.start_run("tally", limit=1))
        await engine.stop()
        run = await client.start_run("tally", epochs=10, max_failure_rate=0.1, concurrency=8)
        with pytest.raises(GymError, match=f"keep failing.*{engine.url}"):
            await listed(run)
        await engine.start()
        await status_when(await client.start_run("tally", limit=1), lambda s: s["status"] == "done")
        await run.resume()
        assert sorted(group["seed"] for group in await listed(run)) == list(range(120))


async def test_an_onlooker_changes_neither_the_counts_nor_the_length_of_a_run(tagged, update):
    async with tagged() as client:
        settings = {"epochs": 0, "max_groups": 8, "max_staleness": 0, "groups_per_version": 2}
        run, version = await client.start_run("tally", **settings), 0
        async for batch in run.batches(consumer="trainer"):
            await update(client, version := version + 1)
            await run.ack("trainer", batch.seq)
            if version == 2:
                assert (await anext(run.groups()))["seq"] == 5
        assert await listed(run) == await listed(run, consumer="late") == []
        assert (version, (await run.status())["dropped"]) == (4, {})


async def test_a_restored_checkpoint_is_given_nothing_from_the_weights_it_left(tagged, update):
    async with tagged() as client:
        settings = {"epochs": 0, "max_staleness": 1, "groups_per_version": 2, "max_unacked": 4}
        run = await client.start_run("tally", **settings)
        batches = run.batches(consumer="trainer")
        for version in (1, 2, 3):
            seq = (await anext(batches)).seq
            await update(client, version)
            await run.ack("trainer", seq)
        await run.rewind("trainer", 2)
        await update(client, await client.policy_version() + 2)
        batch = await anext(run.batches(consumer="trainer"))
    assert [oldest(group) for group in batch.groups] == [5, 5]


@pytest.mark.parametrize("said", ["other", "chat template"])
async def test_a_run_does_not_go_on_with_another_model_of_its_name(tagged, engine, tmp_path, said):
    async with tagged() as client:
        await paused(run := await client.start_run("tally", max_unacked=2))
    if said == "other":
        engine.root = str(shutil.copytree(engine.root, tmp_path / "other"))
    else:
        (tmp_path / "base/chat_template.jinja").write_text(f"!{CHATML}")
    async with tagged() as client:
        with pytest.raises(GymError, match=f"cannot go on.*{said}"):
            await listed(client.run(run.id))


async def test_a_restart_without_its_engine_only_pauses_a_run(tagged, engine, monkeypatch):
    monkeypatch.setattr(model, "REMOTE_TIMEOUT", 0.1)
    async with tagged() as client:
        await paused(run := await client.start_run("tally", max_unacked=2))
    await engine.stop()
    async with tagged() as client:
        assert "needs its model" in (await paused(client.run(run.id)))["pause_reason"]
    monkeypatch.undo()
    await engine.start()
    async with tagged() as client:
        await (run := client.run(run.id)).ack("trainer", 2)
        await status_when(run, lambda status: status["groups_done"] == 4)
