"""The init of a closed container serves the next one, which must find no trace of the first."""

import psutil
import pytest
from tests.containers import said, small_image
from tests.sample_envs.bash_session import SERVE
from tests.support import eventually

from forkgym import Container

# An init's start time tells it from every other.
INIT = "cut -d ' ' -f 22 /proc/1/stat"
STATE = """
echo $$; echo /proc/[0-9]* /left* /dev/shm/*; cat /proc/self/{oom_score_adj,coredump_filter}
cat /proc/sysvipc/shm /proc/net/{tcp,unix} /proc/net/dev; ulimit -a; ls /proc/self/fd
cat /proc/1/autogroup /proc/sys/kernel/hostname
"""
LEAVE_TRACES = f"""
touch /left /dev/shm/left; echo 999 > /proc/1/oom_score_adj; echo 0 > /proc/1/coredump_filter
echo 19 > /proc/1/autogroup
python3 -c "
import ctypes, socket
assert ctypes.CDLL(None).shmget(1, 4096, 0o1600) >= 0
socket.create_server(('127.0.0.1', 80))"
(setsid sleep 700 &); {SERVE}
"""
CALL_PORT = """python3 -c "
import socket
server = socket.create_server(('127.0.0.1', 80))
socket.create_connection(('127.0.0.1', 80)).close()
server.accept()[0].close()"
"""


def spares():
    found = psutil.Process().children(recursive=True)
    return list(filter(is_spare, found))


def is_spare(process):
    try:
        return process.name() == "forkgym-spare"
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("port_is_called", [True, False])
async def test_a_container_finds_no_trace_of_the_one_before_it(start, port_is_called):
    first = await start(small_image(python=True))
    state, init = await said(first, STATE), await said(first, INIT)
    await said(first, LEAVE_TRACES + CALL_PORT * port_is_called)
    await first.close()
    second = await start(small_image(python=True))
    assert await said(second, STATE) == state
    assert await said(second, INIT) == init
    await said(second, CALL_PORT)


async def test_a_network_whose_tables_were_made_unreadable_is_not_passed_on(start):
    first = await start()
    await said(first, "chmod 0 /proc/net/tcp")
    await first.close()
    assert await said(await start(), "stat -c %a /proc/net/tcp") == "444"


async def test_a_container_is_not_charged_for_the_one_before_it(start):
    first = await start()
    assert (await first.run("while :; do :; done", seconds=0.5)).limit == "time"
    await first.close()
    assert (await (await start()).run("sleep 0.1", seconds=0.45)).limit is None


@pytest.mark.parametrize("network", [True, False])
async def test_the_hosts_network_is_neither_passed_on_nor_lost(closing, network):
    own = "readlink /proc/self/ns/net"
    async with await Container.start(small_image(), network=True) as on_host:
        hosts = await said(on_host, own)
    await (await Container.start(small_image(), network=not network)).close()
    box = await closing(await Container.start(small_image(), network=network))
    assert (await said(box, own) == hosts) == network


async def test_a_killed_spare_fails_no_container(start):
    await (await start()).close()
    doomed = spares()
    assert doomed
    for each in doomed:
        each.kill()
    eventually(lambda: not any(each.is_running() for each in doomed))
    assert await said(await start(), "echo up") == "up"
