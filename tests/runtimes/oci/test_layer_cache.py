"""The cache under concurrent, cancelled and killed builds, and after it was copied."""

import asyncio
import contextlib
import json
import shutil
import socket
import subprocess
import sys

import pytest
from tests.runtimes.oci.image_files import output_of, write_files

from forkgym.container_images import ImageStore
from forkgym.errors import GymError
from forkgym.runtimes.oci.scratch_folders import remove_folder

pytestmark = pytest.mark.slow

BUILD = """
import asyncio, json, sys
from forkgym.container_images import ImageStore
print(asyncio.run(ImageStore(sys.argv[1], json.loads(sys.argv[2])).build(sys.argv[3])).id)
"""


@pytest.fixture
def gate(tmp_path):
    """A server that the Dockerfile's RUN calls halfway through, and whose answer it waits for."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(300)
        wait = f"read word < /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        run = json.dumps(["bash", "-ec", f"echo half >> /log; {wait}; echo $word >> /log"])
        write_files(tmp_path, {"Dockerfile": f"FROM small\nRUN {run}"})
        yield server


@contextlib.contextmanager
def builder(cache, aliases, context):
    command = [sys.executable, "-c", BUILD, cache, json.dumps(aliases), context]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


async def called(gate):
    connection, _ = await asyncio.to_thread(gate.accept)
    connection.settimeout(300)
    return connection


async def finish(gate, build):
    task = asyncio.ensure_future(build)
    with await called(gate) as connection:
        connection.sendall(b"whole\n")
    return await task


async def test_concurrent_builds_run_each_step_once(empty_cache, aliases, gate, tmp_path):
    store = ImageStore(empty_cache, aliases)
    with builder(empty_cache, aliases, tmp_path) as other:
        images = await finish(gate, asyncio.gather(*(store.build(tmp_path) for _ in range(3))))
        assert {image.id for image in images} == {other.communicate(timeout=300)[0].strip()}
    assert await output_of(images[0], "cat /log") == "half\nwhole\n"


async def test_a_killed_or_cancelled_build_leaves_nothing(cache, aliases, store, gate, tmp_path):
    with builder(cache, aliases, tmp_path) as process, await called(gate) as connection:
        process.kill()
        assert await asyncio.to_thread(connection.recv, 1) == b""  # The command has ended too.
    assert list(cache.glob("*/**/scratch/*/"))
    cancelled = asyncio.ensure_future(store.build(tmp_path))
    with await called(gate) as connection:
        cancelled.cancel()
        await asyncio.wait([cancelled])
        assert await asyncio.to_thread(connection.recv, 1) == b""
    assert not [*cache.glob("oci/scratch/*/"), *cache.glob("oci-unpacked/*/scratch/*/")]
    assert await output_of(await finish(gate, store.build(tmp_path)), "cat /log") == "half\nwhole\n"


async def test_a_copied_cache_gives_the_same_files_without_building(empty_cache, aliases, tmp_path):
    dockerfile = """
        FROM small
        RUN mkdir -p /d/replaced && cd /d && touch gone replaced/old && mktemp -u > secret
        RUN cd /d && rm -r gone replaced && mkdir replaced && ln secret hard && chown 7:8 secret \\
            && chmod 2600 secret && mkfifo pipe && ln -s absent "$(printf 'caf\\351')"
    """
    context = write_files(tmp_path / "context", {"Dockerfile": dockerfile})
    show = (
        "cd /d; find . -mindepth 1 -printf '%p %y %U:%G %m %l\\n' | sort; cat hard; stat -c %h hard"
    )
    first, second = empty_cache / "first", empty_cache / "second"
    expected = await output_of(await ImageStore(first, aliases).build(context), show)
    assert "./secret f 7:8 2600" in expected
    assert "gone" not in expected
    # Like most tools, this loses the owners and the marks of deletions in the unpacked layers.
    with contextlib.suppress(shutil.Error):
        shutil.copytree(first, second, symlinks=True, copy_function=shutil.copy)
    await remove_folder(first)
    assert await output_of(await ImageStore(second, aliases).build(context), show) == expected

    await remove_folder(second / "oci-unpacked")
    archive = min((second / "oci/blobs/sha256").iterdir(), key=lambda path: path.stat().st_size)
    archive.write_bytes(archive.read_bytes()[:1024])
    with pytest.raises(GymError, match=f"(?s){archive.name}.*copy it again"):
        await ImageStore(second, aliases).build(context)
