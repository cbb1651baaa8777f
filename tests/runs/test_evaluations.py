"""A training run is evaluated every few versions, and each evaluation has one version alone."""

import asyncio
import contextlib
import json
import threading

import httpx
import pytest
from tests.runs.evaluating import (
    EVALUATED,
    HELD_OUT,
    TRAINING,
    StallingSglang,
    StallingVllm,
    trainer_at,
)
from tests.runs.tagging_engine import version_folder
from tests.servers.model.fake_vllm import save_model
from tests.support import TALLY, listed, run_gym, served, status_when, until

from forkgym import GymError
from forkgym.analysis.evaluation_figures import evaluation_figures
from forkgym.engines import replica
from forkgym.run_data.evaluation_settings import INHERITED
from forkgym.run_data.settings import RunRequest
from forkgym_servers.http_server import serving
from forkgym_servers.service import Service
from forkgym_servers.settings import Settings

pytestmark = pytest.mark.timeout(180)


@pytest.fixture
async def engines(tmp_path, request):
    kind, base = getattr(request, "param", StallingVllm), save_model(tmp_path / "base")
    engines = [await kind(base).start() for _ in range(2)]
    yield engines
    for engine in engines:
        await engine.stop()
    assert not any(engine.misuse for engine in engines)


@pytest.fixture
def serve(engines, tmp_path, monkeypatch):
    monkeypatch.setattr(replica, "DRAIN_SECONDS", 0.05)  # These engines hold calls through a pause.

    @contextlib.asynccontextmanager
    async def serve(envs=(HELD_OUT,), client=None, **settings):
        settings |= {"state_dir": tmp_path / "state", "cache_dir": tmp_path / "cache", "port": 0}
        if isinstance(engines[0], StallingSglang):
            settings["engine"] = "sglang"
        urls = ",".join(engine.url for engine in engines)
        service = Service(list(map(str, envs)), Settings(model_url=urls, **settings))
        async with (
            serving(service) as url,
            trainer_at(url, engines, tmp_path, **client or {}) as it,
        ):
            it.service = service
            yield it

    return serve


def statuses(evaluations):
    return {version: each["status"] for version, each in evaluations.items()}


async def waiting(trainer, change):
    """Start a change of the weights, and return its task once the service makes it wait."""
    task = asyncio.create_task(change)
    await until(lambda: task.done() or trainer.service.runs.why_weights_wait())
    assert not task.done()
    return task


async def test_the_first_version_every_multiple_and_the_final_one_are_evaluated(serve, tmp_path):
    async with serve() as trainer:
        heard = []
        trainer.service.runs.evaluations.listeners += [lambda _: 1 / 0, heard.append]
        run = await trainer.gym.start_run("held_out", **EVALUATED | {"max_groups": 10}, seed=7)
        trained = []
        async for batch in run.batches(consumer="trainer"):
            trained += [(group["split"], batch.policy_versions.max()) for group in batch.groups]
            await trainer.from_disk(len(trained) // 2)
            await run.ack("trainer", batch.seq)
        await trainer.from_disk(6)  # These weights come from some later training.
        evaluations = await run.evaluations(wait=True)

        assert trained == [("train", version // 2) for version in range(10)]
        assert (await run.status())["dropped"] == {}
        assert statuses(evaluations) == dict.fromkeys((0, 2, 4, 5), "done")
        assert heard == list(evaluations.values())
        draws = set()
        for version, evaluation in evaluations.items():
            assert await trainer.versions_in(evaluation["run_id"]) == {(version, version)}
            assert evaluation["sampled_versions"] == [version]
            groups = await listed(trainer.gym.run(evaluation["run_id"]))
            # This engine's digit comes from the sampling seed.
            draws.add(
                frozenset((g["task_id"], g["seed"], g["rollouts"][0]["reward"]) for g in groups)
            )
            (summary,) = evaluation["summaries"]
            assert (summary["split"], summary["tasks"], summary["rollouts"]) == ("test", 4, 4)
            assert summary["reward"] == pytest.approx(
                sum(g["rollouts"][0]["reward"] for g in groups) / 4
            )
        (draw,) = draws
        assert {row[:2] for row in draw} == {(f"test-{n}", n) for n in range(4)}

        path = f"/v1/runs/{run.id}/evaluations"
        assert (await trainer.http.get(f"{path}/4")).json() == evaluations[4]
        assert "0, 2, 4, 5" in (await trainer.http.get(f"{path}/3")).text
        assert (await trainer.gym.run(evaluations[4]["run_id"]).status())["evaluation_of"] == run.id
        await run.prune()

    def report(*arguments):
        done = run_gym("report", *arguments, "--state-dir", tmp_path / "state")
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert json.loads(report(run.id, "--json"))["evaluations"] == list(evaluations.values())
    (in_full,) = json.loads(report(f"{run.id}@4", "--baseline", f"{run.id}@0", "--json"))[
        "summaries"
    ]
    assert in_full.items() >= evaluations[4]["summaries"][0].items()


async def test_a_version_that_skips_a_multiple_is_evaluated_and_any_other_on_request(serve):
    async with serve() as trainer:
        await trainer.from_disk(1)
        run = await trainer.gym.start_run("held_out", **EVALUATED | {"eval_every": 4})
        for version in (3, 5, 7):
            await trainer.from_disk(version)
        assert (evaluation := await run.evaluate())["sampled_versions"] == [7]
        assert await run.evaluate() == evaluation
        await asyncio.gather(trainer.from_disk(17), trainer.from_disk(17))
        await trainer.post("pause")  # Version 20 never gets to sample.
        for version in (20, 21):
            await trainer.from_disk(version)
        await trainer.post("resume")
        assert statuses(await run.evaluations(wait=True)) == dict.fromkeys(
            (1, 5, 7, 17, 21), "done"
        )


async def test_a_run_that_is_ahead_of_its_trainer_is_evaluated_until_it_is_read(serve):
    async with serve() as trainer:
        run = await trainer.gym.start_run("held_out", eval_every=1, eval_split="test", eval_limit=1)
        await listed(run, consumer="trainer")
        for version in (1, 2, 3):
            await trainer.from_disk(version)
            await run.ack("trainer", min(2 * version, 4))
        assert statuses(await run.evaluations(wait=True)) == dict.fromkeys((0, 1, 2), "done")


@pytest.mark.parametrize(
    ("engines", "routes"),
    [
        (StallingVllm, ("from_disk", "by_transfer", "by_push", "in_sleep")),
        (StallingSglang, ("from_disk", "by_push")),
    ],
    indirect=["engines"],
    ids=["vllm", "sglang"],
)
async def test_every_kind_of_update_waits_for_the_evaluation(serve, routes):
    async with serve() as trainer:
        for old, route in enumerate(routes):
            run = await trainer.start_stalled(**EVALUATED | {"eval_every": 1})
            update = await waiting(trainer, getattr(trainer, route)(old + 1))
            status = await status_when(run, lambda status: status["status"] == "paused")
            assert f"evaluates run {run.id} at version {old}" in status["pause_reason"]
            assert await trainer.gym.policy_version() == old
            (held,) = trainer.service.runs.weight_holders()
            before = held.progress.trainer_waited
            await until(lambda held=held, before=before: held.progress.trainer_waited > before)
            trainer.let_go()
            await update
            evaluations = await run.evaluations(wait=True)
            assert statuses(evaluations) == {old: "done", old + 1: "done"}, route
            assert [bool(each["trainer_waited"]) for each in evaluations.values()] == [True, False]
            for version, evaluation in evaluations.items():
                assert await trainer.versions_in(evaluation["run_id"]) == {(version, version)}
            await run.cancel()
            assert (await run.status())["seconds"]["evaluations"] > 0


async def test_an_evaluation_that_takes_too_long_fails_and_training_goes_on(serve):
    async with serve() as trainer:
        for old, route in enumerate(("from_disk", "by_push")):
            run = await trainer.start_stalled(**EVALUATED | {"eval_every": 1}, hold_timeout=0.05)
            await getattr(trainer, route)(old + 1)
            trainer.let_go()
            evaluations = await run.evaluations(wait=True)
            assert statuses(evaluations) == {old: "failed", old + 1: "done"}
            assert "waited 0.05 s for it. Raise hold_timeout" in evaluations[old]["error"]
            assert evaluations[old]["summaries"] == [] and evaluations[old]["groups_done"] < 4
            with pytest.raises(GymError, match=f"samples only version {old}"):
                await trainer.gym.run(evaluations[old]["run_id"]).resume()
            assert (await run.status())["error"] is None
            await run.cancel()


async def test_weights_that_were_sent_without_a_pause_fail_the_evaluation(serve, engines):
    async with serve() as trainer:
        run = await trainer.start_stalled(**EVALUATED)
        for engine in engines:
            engine.token = 101
        await trainer.gym.update_weights(1)
        assert "Call /pause before" in (await run.evaluations())[0]["error"]


async def test_an_evaluation_that_ended_before_unpaused_weights_were_named_has_a_warning(
    serve, engines, tmp_path
):
    async with serve() as trainer:
        run = await trainer.start_stalled(**EVALUATED | {"eval_every": 1})
        for engine in engines:
            engine.token = 101
        trainer.let_go()
        await run.evaluations(wait=True)
        await trainer.gym.update_weights(1)
        await trainer.by_push(2)
        evaluations = await run.evaluations(wait=True)
        assert (0, 1) in await trainer.versions_in(evaluations[0]["run_id"])
        assert [bool(each["warning"]) for each in evaluations.values()] == [True, False, False]

    for sources in ([run.id], [f"{run.id}@2", "--baseline", f"{run.id}@0"]):
        done = run_gym("report", *sources, "--state-dir", tmp_path / "state")
        assert f"{run.id}@0 may have sampled the next version too" in done.stdout


async def test_an_engine_that_lost_its_weights_does_not_block_the_update_that_repairs_it(
    serve, engines
):
    async with serve() as trainer:
        await trainer.by_push(1)
        run = await trainer.start_stalled(**EVALUATED)
        for engine in engines:
            await engine.restart()
        trainer.let_go()
        with pytest.raises(GymError, match="does not hold version 1"):
            await run.evaluations(wait=True)
        await trainer.from_disk(2)
        assert statuses(await run.evaluations(wait=True)) == {1: "failed", 2: "done"}


async def test_a_waiting_trainer_is_told_why_and_one_that_hangs_up_changes_nothing(
    serve, tmp_path, caplog
):
    async with serve(client={"timeout": 9.9, "retries": 0}) as trainer:
        run = await trainer.start_stalled(**EVALUATED)
        with pytest.raises(GymError, match="nowhere"):
            await trainer.gym.update_weights(1, tmp_path / "nowhere")
        body = {"version": 1, "path": version_folder(tmp_path, 1)}
        reply = await trainer.http.post("/v1/weights", json=body, headers={"Prefer": "wait=0"})
        assert (reply.status_code, reply.json()["error"]["code"]) == (429, "weights_held")

        (await waiting(trainer, trainer.post("pause"))).cancel()
        await until(lambda: "The trainer hung up" in caplog.text)
        update = asyncio.create_task(trainer.from_disk(1))
        await until(lambda: "Repeat the request" in caplog.text)  # The client does, by itself.
        trainer.let_go()
        await update
        assert trainer.service.trainer_wanted() is None
        assert statuses(await run.evaluations()) == {0: "done"}


async def test_a_run_of_its_own_is_held_to_one_version(serve):
    async with serve() as trainer:
        await trainer.from_disk(3)
        run = await trainer.start_stalled(split="test", hold_weights=True)
        update = await waiting(trainer, trainer.from_disk(4))
        later = await trainer.gym.start_run("held_out", hold_weights=True)
        trainer.let_go()
        await update
        assert await trainer.versions_in(run.id) == {(3, 3)}
        assert await trainer.versions_in(later.id) == {(4, 4)}
        assert (await run.status())["policy_version"] == 3


async def test_a_group_of_another_version_is_never_stored_even_if_nothing_waited(
    serve, monkeypatch
):
    async with serve() as trainer:
        holds = trainer.service.weight_holds
        monkeypatch.setattr(trainer.service.runs, "weight_holders", list)
        monkeypatch.setattr(holds, "_fail_overtaken_runs", lambda: asyncio.sleep(0))
        run = await trainer.start_stalled(split="test", task_ids=["test-3"], hold_weights=True)
        await trainer.from_disk(1)
        trainer.let_go()
        status = await status_when(run, lambda status: status["status"] == "failed")
        assert status["groups_done"] == 0 and "version 1 replaced" in status["error"]


async def test_only_listed_settings_are_inherited_and_a_mix_has_a_summary_for_each_part(serve):
    defaults = {"shuffle": True, "advantage": "std", "drop_zero_variance": True, "top_k": 5}
    async with serve((HELD_OUT, TALLY), **defaults) as trainer:
        evaluated = [
            {"env": "held_out", "split": "test"},
            {"env": "tally", "split": "train", "limit": 1},
        ]
        own = {"eval_limit": 3, "eval_group_size": 2, "eval_temperature": 0.5, "eval_seed": 9}
        training = {
            "sampler": "tree",
            "shard": "1/2",
            "seed": 5,
            "temperature": 1.2,
            "max_turns": 7,
        }
        training |= {"length_penalty": 0.1, "mix": [{"env": "held_out", "limit": 2, "weight": 3}]}
        run = await trainer.gym.start_run(eval_every=1, eval_mix=evaluated, **own, **training)
        evaluation = (await run.evaluations(wait=True))[0]
        settings = (await trainer.gym.run(evaluation["run_id"]).status())["settings"]
        plain = RunRequest().flat(mode="json")
        changed = {name: value for name, value in settings.items() if value != plain[name]}
        assert [part["env"] for part in changed.pop("mix")] == ["held_out", "tally"]
        assert changed == {
            "limit": 3,
            "group_size": 2,
            "temperature": 0.5,
            "seed": 9,
            "top_k": 5,
            "max_turns": 7,
            "hold_weights": True,
            "routes_by_ref": False,
        }
        assert set(INHERITED) <= plain.keys()
        sizes = [(each["env"], each["rollouts"]) for each in evaluation["summaries"]]
        assert sizes == [("held_out", 6), ("tally", 2)]


@pytest.mark.slow
async def test_a_runs_outside_agent_plays_its_evaluations(engines, tmp_path):
    (agent := tmp_path / "agent.py").write_text(
        "import httpx\n"
        "def play(episode, model):\n"
        "    key = {'Authorization': 'Bearer ' + model['api_key']}\n"
        "    body = {'messages': [{'role': 'user', 'content': 'my own prompt'}], 'model': 'm'}\n"
        "    url = model['base_url'] + '/chat/completions'\n"
        "    httpx.post(url, json=body, headers=key, timeout=None).raise_for_status()\n"
        "    episode.step('9')\n"
    )
    starting = served(HELD_OUT, "--model-url", engines[0].url, "--agent", f"{agent}:play")
    with contextlib.ExitStack() as stack:
        service = await asyncio.to_thread(stack.enter_context, starting)
        async with trainer_at(service.url, engines[:1], tmp_path) as trainer:
            await trainer.from_disk(1)
            for name, is_agent in ((None, True), ("builtin", False)):
                chosen = {"agent": name} if name else {}
                run = await trainer.gym.start_run(
                    "held_out", limit=1, eval_every=1, eval_split="test", eval_limit=1, **chosen
                )
                evaluation = (await run.evaluations(wait=True))[1]
                assert evaluation["sampled_versions"] == [1]
                (group,) = await listed(trainer.gym.run(evaluation["run_id"]))
                assert ("my own prompt" in str(group["rollouts"][0]["messages"])) == is_agent
        await asyncio.to_thread(stack.close)


async def test_what_cannot_be_evaluated_is_refused_at_the_start(serve):
    async with serve() as trainer:
        for settings, advice in (
            ({"eval_split": "test"}, "does nothing without eval_every"),
            ({"eval_every": 2}, "either eval_split, or eval_mix"),
            ({"eval_every": 2, "eval_split": "dev"}, "Its splits: train, test"),
            ({"eval_every": 2, "eval_mix": [{"env": "other", "split": "test"}]}, "other"),
            ({"eval_every": 2, "eval_split": "test", "policy": "reference"}, "has no weights"),
            (TRAINING | {"hold_weights": True}, "Set hold_weights to false"),
            ({"hold_weights": True, "epochs": 0}, "Set hold_weights to false"),
        ):
            with pytest.raises(GymError, match=advice):
                await trainer.gym.start_run("held_out", **settings)
        assert await trainer.gym.runs() == []
        plain = await trainer.gym.start_run("held_out", limit=1)
        assert await plain.evaluations(wait=True) == {}
        with pytest.raises(GymError, match="without eval_every"):
            await plain.evaluate()


async def test_cancel_resume_and_delete_reach_the_evaluations(serve):
    async with serve() as trainer:
        run = await trainer.start_stalled(**EVALUATED | {"eval_every": 1})
        await run.cancel()
        assert statuses(await run.evaluations()) == {0: "cancelled"}
        await run.resume()
        update = await waiting(trainer, trainer.from_disk(1))
        await trainer.gym.run((await run.evaluations())[0]["run_id"]).cancel()
        await update
        second = trainer.gym.run((await run.evaluations())[1]["run_id"])
        await second.cancel()
        await second.delete()
        assert statuses(await run.evaluations(wait=True)) == {0: "cancelled"}
        trainer.let_go()
        assert (await run.evaluate())["status"] == "done"
        await run.cancel()
        await trainer.from_disk(2)
        assert list(await run.evaluations(wait=True)) == [0, 1]
        await run.delete()
        assert await trainer.gym.runs() == []


async def test_a_run_that_was_cancelled_after_it_was_done_is_evaluated_once_resumed(serve):
    async with serve() as trainer:
        run = await trainer.start_stalled(**EVALUATED | {"max_groups": 2, "eval_every": 9})
        await listed(run)
        await run.cancel()
        await run.resume()
        trainer.let_go()
        await trainer.from_disk(1)
        assert statuses(await run.evaluations(wait=True)) == {0: "done", 1: "done"}


async def test_an_evaluation_that_was_cancelled_after_its_last_group_resumes(serve, monkeypatch):
    has_begun, goes_on = threading.Event(), threading.Event()

    def slow_figures(groups):
        figures = evaluation_figures(groups)
        has_begun.set()
        goes_on.wait(60)
        return figures

    monkeypatch.setattr("forkgym_servers.service.evaluation_figures", slow_figures)
    async with serve() as trainer:
        run = await trainer.gym.start_run("held_out", **EVALUATED)
        await until(has_begun.is_set)
        await run.cancel()
        goes_on.set()
        await run.resume()
        assert statuses(await run.evaluations(wait=True)) == {0: "done"}


@pytest.mark.parametrize("batches", [3, 5])
async def test_the_final_version_is_evaluated_after_a_cancellation_released_batches(serve, batches):
    async with serve() as trainer:
        pacing = {"max_groups": 2 * batches, "max_staleness": 2, "eval_every": 99}
        run = await trainer.gym.start_run("held_out", **EVALUATED | pacing)
        await status_when(run, lambda status: status["rollouts_done"] == 12)
        await run.cancel()
        await run.resume()
        version = 0
        async for batch in run.batches(consumer="trainer"):
            await trainer.from_disk(version := version + 1)
            await run.ack("trainer", batch.seq)
        await trainer.from_disk(version + 1)  # These weights come from some later training.
        assert max(await run.evaluations(wait=True)) == version


async def test_tasks_that_changed_in_a_restart_fail_the_evaluation(serve, tasks):
    tasks("a")
    evaluated = {"eval_every": 1, "eval_mix": [{"env": "tally", "split": "train"}]}
    async with serve((HELD_OUT, TALLY)) as trainer:
        run = await trainer.gym.start_run("held_out", **TRAINING, **evaluated)
        before = await run.evaluations(wait=True)
    tasks("b")
    async with serve((HELD_OUT, TALLY)) as trainer:
        await trainer.from_disk(1)
        after = await trainer.gym.run(run.id).evaluations(wait=True)
        assert after[0] == before[0] and "have changed" in after[1]["error"]


@pytest.mark.slow
async def test_an_evaluation_survives_kill_9_while_an_update_waits(engines, tmp_path):
    flags = [HELD_OUT, "--model-url", ",".join(engine.url for engine in engines)]
    flags += ["--state-dir", tmp_path / "state"]
    with contextlib.ExitStack() as services:
        first = await asyncio.to_thread(services.enter_context, served(*flags))
        async with trainer_at(first.url, engines, tmp_path) as trainer:
            run = await trainer.start_stalled(**EVALUATED | {"eval_every": 1})
            evaluation = trainer.gym.run((await run.evaluations())[0]["run_id"])
            await status_when(evaluation, lambda status: status["groups_done"] == 3)
            update = asyncio.create_task(trainer.from_disk(1))
            await until(lambda: "A change of the weights waits" in first.output())
            first.process.kill()
            first.process.wait()
            again = served(*flags, "--port", httpx.URL(first.url).port)
            second = await asyncio.to_thread(services.enter_context, again)
            await until(lambda: "A change of the weights waits" in second.output())
            trainer.let_go()
            await update
            evaluations = await run.evaluations(wait=True)
            assert statuses(evaluations) == {0: "done", 1: "done"}
            assert evaluations[0]["run_id"] == evaluation.id
            assert sorted(g["task_id"] for g in await listed(evaluation)) == [
                f"test-{n}" for n in range(4)
            ]
            assert await trainer.versions_in(evaluation.id) == {(0, 0)}
        await asyncio.to_thread(services.close)
