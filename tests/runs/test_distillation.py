"""A run's teacher gives each sampled token its logprob, or the run says why it did not."""

import asyncio
import json
import math

import httpx
import numpy as np
import pyarrow.parquet
import pytest
from tests.agents.teams import ask, following
from tests.analysis.conftest import gym  # noqa: F401
from tests.runs.curriculum.cracking import SAFE, coin
from tests.sampling.conftest import searching  # noqa: F401
from tests.sampling.credit import NIM, env
from tests.sampling.searching import choosing, decode
from tests.second_models.teacher_server import (
    TeacherServer,
    check_taught,
    expected_logprobs,
    save_teacher,
)
from tests.support import ENVS, listed, paused, read_groups, run_gym, status_when, until

from forkgym import GymError
from forkgym.analysis.diagnosis.run_time import run_time
from forkgym.runs import distillation, run_clock

WALK = ENVS / "walk.py"
DIGITS = choosing(["1", "so 2", "9"])


@pytest.fixture
async def teacher(tmp_path, monkeypatch):
    monkeypatch.setattr(distillation, "LONGEST_DELAY", 0.01)
    monkeypatch.setattr(distillation, "FIRST_DELAY", 0.001)
    server = await TeacherServer(save_teacher(tmp_path / "teacher")).start()
    yield server
    await server.stop()


@pytest.fixture
def taught(searching, teacher):  # noqa: F811
    def start(replies=DIGITS, name=WALK, own=None, **settings):
        models = {"big": {"url": teacher.url, **(own or {})}}
        return searching(replies, name, second_models=models, teacher="big", **settings)

    return start


async def test_logprobs_arrive_in_every_encoding_batch_and_export(taught, teacher, gym):  # noqa: F811
    async with taught() as run:
        started = await run.start("tree", limit=2, temperature=0.5)
        groups = await listed(started)
        (batch,) = [each async for each in started.batches(2)]
        async with httpx.AsyncClient(trust_env=False) as http:
            text = (await http.get(f"{run.url}/v1/runs/{started.id}/stream")).text
        assert "teacher" not in await run.group("linear", teacher=None)
    assert [line for line in map(json.loads, text.splitlines()) if "rollouts" in line] == groups
    for group in groups:
        check_taught(group)
        assert group["teacher"] == {"name": "big", "model": teacher.root, "temperature": 1}
    sequences = [s for group in groups for r in group["rollouts"] for s in r["sequences"]]
    assert batch.teacher_logprobs.dtype == np.float32
    for row, sequence in zip(batch.teacher_logprobs.tolist(), sequences, strict=True):
        assert row == expected_logprobs(sequence) + [0] * (len(row) - len(sequence["token_ids"]))
    assert not teacher.controls

    def export(kind):
        gym("export", started.id, "--state-dir", "state", "--format", kind, "--out", kind)
        return kind

    assert read_groups(export("groups")) == groups
    rows = pyarrow.parquet.read_table(export("parquet")).to_pylist()
    check_taught({"rollouts": rows})


@pytest.mark.parametrize(
    ("name", "replies", "settings"),
    [
        (NIM, choosing("12"), {"group_size": 2}),
        (env("Contest"), DIGITS, {"group_size": 2, "concurrency": 1, "max_groups": 1, "epochs": 2}),
        (f"{ENVS}/credited_team.py:Judged", following(main=[ask("a"), "Bye."], a=["1"]), {}),
        (WALK, ["<think>Hm.</think>1"], {"history": "template"}),
        (
            WALK,
            choosing(["1", "cut off"]),
            {"group_size": 16, "max_tokens": 3, "mask_truncated": True},
        ),
        (WALK, choosing(["1", "bug"]), {"group_size": 16, "max_failure_rate": 1}),
    ],
)
async def test_each_sequence_is_scored_in_its_own_context(taught, name, replies, settings):
    async with taught(replies, name) as run:
        check_taught(await run.group("linear", **settings))


async def test_a_given_prefix_is_context_that_is_neither_scored_nor_charged(taught):
    async with taught(coin, SAFE) as run:
        settings = {"start_from": "reference", "length_penalty": 0.125, "mask_truncated": True}
        check_taught(group := await run.group("linear", group_size=8, max_tokens=2, **settings))
    assert group["prefix_turns"] and {"masked" in r for r in group["rollouts"]} == {True, False}
    for rollout in group["rollouts"]:  # Each reply has two tokens.
        assert rollout["reward"] == rollout["env_reward"] - len(rollout["turns"]) / 4


async def test_sglang_can_teach_and_a_dropped_group_is_not_scored(taught, teacher):
    async with taught(own={"engine": "sglang"}) as run:
        check_taught(await run.group("linear"))
    async with taught(["1"]) as run:
        with pytest.raises(GymError, match="Every group was dropped"):
            await run.group("linear", group_size=2, drop_zero_variance=True)
    assert not any("Walk" in decode(prompt) for prompt in teacher.prompts)


async def test_rescoring_keeps_the_logprobs_of_what_is_still_trained(taught, tmp_path):
    async with taught(choosing(["1", "1", "cut off"])) as run:
        group = await run.group("linear", group_size=8, max_tokens=3)
    flags = ("--state-dir", "state", "--mask-truncated", "--out", "new")
    done = await asyncio.to_thread(run_gym, "rescore", WALK, group["run_id"], *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (new,) = read_groups(tmp_path / "new")
    check_taught(new)
    assert any("masked" in rollout for rollout in new["rollouts"])


async def test_a_teacher_that_does_not_fit_is_refused(searching, teacher, tmp_path, monkeypatch):  # noqa: F811
    swapped = await TeacherServer(save_teacher(tmp_path / "swapped", "ab")).start()
    short = await TeacherServer(teacher.root, context=200).start()
    teacher.key = "sesame"
    monkeypatch.setenv("GYM_KEYED_API_KEY", "sesame")
    models = {
        "swapped": {"url": swapped.url},
        "disguised": {"url": swapped.url, "tokenizer": teacher.root},
        "embedded": {"model": swapped.root},
        "short": {"url": short.url},
        "misnamed": {"url": short.url, "model": "larg"},
        "locked": {"url": teacher.url},
        "keyed": {"url": teacher.url},
    }
    refusals = {
        "swapped": "token 64 is 'b' for the teacher, and 'a' for the policy",
        "disguised": "another vocabulary than the tokenizer",
        "embedded": "another vocabulary than the policy",
        "short": "context of 200 tokens.*Set max_context_tokens to 200",
        "misnamed": "does not serve larg. Did you mean 'large'",
        "locked": "Check GYM_LOCKED_API_KEY",
        short.url: "can only choose among",
        swapped.root: "can only choose among",
    }
    async with searching(DIGITS, second_models=models) as run:
        for name, message in refusals.items():
            with pytest.raises(GymError, match=message) as caught:
                await run.start("linear", teacher=name)
            assert caught.value.status == 400
        with pytest.raises(GymError, match="reference policy gives no tokens"):
            await run.start("linear", teacher="keyed", policy="reference")
        check_taught(await run.group("linear", teacher="keyed"))
        check_taught(await run.group("linear", teacher="short", max_context_tokens=200))
        await asyncio.gather(short.stop(), swapped.stop())
        with pytest.raises(GymError, match=r"needs its teacher.*did not answer"):
            await run.start("linear", teacher="short", max_context_tokens=200)


async def test_a_default_teacher_that_is_a_url_or_an_unknown_name_stops_the_start(
    searching,  # noqa: F811
    teacher,
):
    for name, fix in ((teacher.url, "Give the server a name"), ("bog", "Did you mean 'big'")):
        with pytest.raises(GymError, match=fix):
            async with searching(DIGITS, second_models={"big": {"url": teacher.url}}, teacher=name):
                pass


@pytest.mark.parametrize(
    "settings",
    [{}, pytest.param({"agent": f"{NIM.with_name('nim_agent.py')}:play"}, marks=pytest.mark.slow)],
)
async def test_a_sequence_that_fills_the_context_is_scored_to_its_end(taught, teacher, settings):
    teacher.context = 64
    async with taught(["1" * 99], max_model_len=64, **settings) as run:
        check_taught(group := await run.group("linear"))
    (rollout,) = group["rollouts"]
    assert len(rollout["sequences"][0]["token_ids"]) == 63
    assert rollout["stop_reason"] == "context_length"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda rows: rows[:-1],
        lambda rows: [*rows[:-1], {0: {"logprob": -1.0}}],
        *(
            lambda rows, bad=bad: [*rows[:-1], {token: {"logprob": bad} for token in rows[-1]}]
            for bad in (math.nan, -9999.0, 0.5, None)
        ),
        lambda rows: None,
    ],
)
async def test_a_bad_reply_is_asked_for_again_and_then_drops_its_group(taught, teacher, spoil):
    async def alter(prompt, rows):
        is_first = teacher.prompts.count(prompt) == 1
        text = decode(prompt)
        return spoil(rows) if "Walk a" in text or ("Walk b" in text and is_first) else rows

    teacher.alter = alter
    async with taught(own={"retries": 1}) as run:
        (group,) = await listed(started := await run.start("linear", limit=2))
        assert (await started.status())["dropped"] == {"teacher_error": 1}
        with pytest.raises(GymError, match="could not score 1 of 2 groups"):
            await listed(await run.start("linear", limit=2, max_failure_rate=0.4))
    check_taught(group)
    assert group["task_id"] == "b"


async def test_a_run_waits_for_a_slow_or_absent_teacher_and_loses_nothing(taught, teacher):
    async def alter(prompt, rows):
        if "Walk" in decode(prompt):
            await awake.wait()
        return rows

    teacher.alter, awake = alter, asyncio.Event()
    async with taught(own={"timeout": 1, "retries": 0}) as run:
        started = await run.start("linear", limit=4, epochs=5, concurrency=2)
        status = await paused(started)
        assert "did not answer within 1 s" in status["pause_reason"]
        assert status["groups_done"] == 0 and status["groups_running"] <= 5
        await teacher.stop()
        await status_when(started, lambda now: "Check that it is running" in now["pause_reason"])
        awake.set()
        await teacher.start()
        groups = await listed(started)
        assert len(groups) == 20 and len(run.engine.said) == 20 * 3
    for group in groups:
        check_taught(group)


@pytest.mark.parametrize("groups", [1, 8])
async def test_a_report_names_the_teacher_only_when_the_run_waits_for_it(
    taught,
    teacher,
    gym,  # noqa: F811
    monkeypatch,
    groups,
):
    """One group leaves nothing else to sample. Of eight, one is still sampled while others wait."""
    sampled, scored, first_calls = asyncio.Event(), asyncio.Event(), iter([True])

    async def reply(prompt, _):
        await sampled.wait()
        if groups > 1 and next(first_calls, False):
            await scored.wait()
        return "1"

    async def alter(prompt, rows):
        if "Walk" in decode(prompt):
            await scored.wait()
        return rows

    def is_mostly_teacher(status):
        return status["seconds"].get("teacher", 0) > 2 * status["seconds"]["sampling"]

    monkeypatch.setattr(run_clock, "SAVE_SECONDS", 0.05)
    teacher.alter = alter
    async with taught(reply) as run:
        started = await run.start("linear", epochs=groups, concurrency=2)
        status = await status_when(started, lambda s: s["seconds"] and s["seconds"]["sampling"])
        assert "teacher" not in status["seconds"]
        sampled.set()
        found = run_time(await status_when(started, is_mostly_teacher, seconds=100))
        scored.set()
        assert len(await listed(started)) == groups
    assert found["slowest"] == "teacher" and "waited for its teacher" in found["findings"][0]
    assert "waiting for the teacher" in gym("report", started.id, "--state-dir", "state").stdout


async def test_a_teacher_that_is_swapped_fails_the_run_until_it_is_back(taught, teacher, tmp_path):
    async def swap(prompt, rows):
        teacher.root = other if "Walk" in decode(prompt) else teacher.root
        return rows

    first, other, teacher.alter = teacher.root, str(save_teacher(tmp_path / "other")), swap
    async with taught() as run:
        started = await run.start("linear")
        with pytest.raises(GymError, match=r"its teacher was .*teacher, and is .*other"):
            await listed(started)
        assert (await started.status())["groups_done"] == 0
        teacher.root = first
        del teacher.alter
        await started.resume()
        check_taught(*await listed(started))


async def test_a_restarted_run_needs_its_own_teacher(taught, searching, teacher, tmp_path):  # noqa: F811
    async def hang(prompt, rows):
        if "Walk b" in decode(prompt):
            await asyncio.Future()
        return rows

    teacher.alter = hang
    async with taught(drain_timeout=0) as run:
        started = await run.start("linear", limit=2)
        await status_when(started, lambda status: status["groups_done"] == 1)
        await until(lambda: any("Walk b" in decode(prompt) for prompt in teacher.prompts))
    del teacher.alter
    async with searching(DIGITS) as run:
        await status_when(
            run.client.run(started.id), lambda s: "teacher big" in str(s["pause_reason"])
        )
    first, teacher.root = teacher.root, str(save_teacher(tmp_path / "other"))
    async with taught() as run:
        with pytest.raises(GymError, match="its teacher was"):
            await listed(resumed := run.client.run(started.id))
        await teacher.stop()
        await resumed.resume()
        await status_when(resumed, lambda status: "its teacher" in str(status["pause_reason"]))
        teacher.root = first
        await teacher.start()
        groups = await listed(resumed)
    assert [group["task_id"] for group in groups] == ["a", "b"]
    for group in groups:
        check_taught(group)
