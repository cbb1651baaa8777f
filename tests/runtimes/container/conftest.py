import contextlib

import pytest
from tests.containers import small_image

from forkgym import Container, ContainerLimits


@pytest.fixture
async def closing():
    """Takes a container, and closes it after the test."""
    async with contextlib.AsyncExitStack() as stack:
        yield stack.enter_async_context


@pytest.fixture
def start(closing):
    async def start(image=None, mounts=None, **limits):
        limits = ContainerLimits(**limits)
        return await closing(
            await Container.start(image or small_image(), limits=limits, mounts=mounts)
        )

    return start


@pytest.fixture
async def box(start):
    return await start()
