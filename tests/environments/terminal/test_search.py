"""Searches a task in which some branches have started a server."""

import pytest
from tests.containers import small_image
from tests.environments.terminal import searched_task
from tests.sampling.conftest import searching  # noqa: F401
from tests.support import CACHE


@pytest.mark.slow
@pytest.mark.parametrize("sampler", searched_task.SEARCHES)
async def test_each_leaf_earns_what_its_own_commands_do(searching, sampler, tmp_path):  # noqa: F811
    folder = searched_task.write_searched_task(tmp_path / "tasks/serve")
    options = {"image_aliases": {"small": str(small_image().layers[0])}}
    envs = {"terminal": {"data": str(folder.parent), "options": options}}
    async with searching(
        lambda prompt, sampling: searched_task.reply(sampling.seed),
        "terminal",
        cache_dir=CACHE,
        envs=envs,
    ) as gym:
        group = await gym.group(sampler, seed=1, **searched_task.SEARCHES[sampler])
    searched_task.check_rewards(group)
