import asyncio

import pytest
from tests.containers import small_image

from forkgym.container_images import ImageStore
from forkgym.runtimes.oci.scratch_folders import remove_folder


@pytest.fixture(scope="session")
def aliases():
    return {"small": str(small_image().layers[0])}


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    yield (folder := tmp_path_factory.mktemp("cache"))
    asyncio.run(remove_folder(folder))


@pytest.fixture
async def empty_cache(tmp_path):
    yield (folder := tmp_path / "cache")
    await remove_folder(folder)


@pytest.fixture
def store(cache, aliases):
    """A store in which `FROM small` gives bash and the usual small tools."""
    return ImageStore(cache, aliases)
