"""An update waits for an evaluation whose rollouts run on a cluster's worker."""

import asyncio
import contextlib

from tests.runs.evaluating import EVALUATED, HELD_OUT, StallingVllm, trainer_at
from tests.servers.cluster.local import local_cluster
from tests.servers.model.fake_vllm import save_model
from tests.support import served, until


async def test_each_evaluation_has_one_version_on_a_cluster(tmp_path):
    engine = await StallingVllm(save_model(tmp_path / "model")).start()
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(local_cluster())
        cluster.add()
        flags = ("--model-url", engine.url, "--ray", cluster.address)
        starting = served(HELD_OUT, *flags, env=cluster.variables)
        service = await asyncio.to_thread(stack.enter_context, starting)
        async with trainer_at(service.url, [engine], tmp_path) as trainer:
            run = await trainer.start_stalled(**EVALUATED | {"eval_every": 1})
            update = asyncio.create_task(trainer.from_disk(1))
            await until(lambda: "A change of the weights waits" in service.output())
            trainer.let_go()
            await update
            await trainer.by_push(2)
            await trainer.in_sleep(3)
            evaluations = await run.evaluations(wait=True)
            assert [each["status"] for each in evaluations.values()] == ["done"] * 4
            for version, evaluation in evaluations.items():
                assert await trainer.versions_in(evaluation["run_id"]) == {(version, version)}
        await asyncio.to_thread(stack.close)
    await engine.stop()
