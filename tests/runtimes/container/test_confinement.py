"""What a container's commands can reach, tried on files and servers that the tests set up."""

import os
import socket
import sys

import pytest
from tests.containers import said, small_image
from tests.sample_envs.bash_session import SERVE


async def test_the_hosts_files_and_processes_are_out_of_sight(box, start, tmp_path):
    (tmp_path / "answer").write_text("42")
    await said(await start(), f"touch /tmp/other; {SERVE}")
    await said(box, f"ln -s /proc/1/root/{tmp_path}/answer /link; ln -s /proc/1/exe /python")
    for path in (tmp_path / "answer", sys.executable, "/tmp/other", "/link", "/python"):
        assert (await box.run(f"cat {path}")).status == 1
        with pytest.raises(OSError):
            await box.read_file(str(path))
    assert await said(box, "echo /proc/[0-9]*") == await said(box, "echo /proc/1 /proc/$$")
    assert await said(box, "tr -d '\\0' < /proc/1/cmdline") == "init"
    assert await said(box, "ls /proc/self/fd | xargs") == "0 1 2 3 56"
    await box.run("kill -9 1; kill -STOP 1; kill -INT 1")
    assert await said(box, "echo alive") == "alive"


async def test_the_network_is_the_containers_own_loopback(start):
    box = await start(small_image(python=True))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert "refused" in (await box.run(f"echo > /dev/tcp/127.0.0.1/{port}")).output
    program = """import socket
print(socket.if_nameindex())
with socket.create_server(("127.0.0.1", 80)): socket.create_connection(("localhost", 80))"""
    result = await box.execute(["python3", "-ISc", program])
    assert (result.status, result.output) == (0, "[(1, 'lo')]\n")


async def test_root_has_no_power_over_namespaces_or_the_kernel(box):
    assert await said(box, "grep ^Seccomp: /proc/self/status") == "Seccomp:\t2"
    for command in ("unshare -U true", "unshare -m true", "echo x > /proc/sys/kernel/hostname"):
        assert (await box.run(command)).status != 0
    assert (await box.run("touch /dev/new")).status != 0


async def test_mounts_are_read_only_and_forks_keep_them(start, closing, tmp_path):
    (folder := tmp_path / "data").mkdir(0o777)
    (folder / "file").write_text("shared")
    folder.chmod(0o777)
    fork = await closing(await (await start(mounts={"/opt/data": folder})).fork())
    assert await said(fork, "cat /opt/data/file") == "shared"
    assert "Read-only" in (await fork.run("touch /opt/data/new")).output


async def test_only_a_verifier_sees_its_folders(box, closing, tmp_path):
    (tmp_path / "test.sh").write_text(
        "echo $$ > /tmp/pid; until [ -e /tmp/tried ]; do sleep .01; done\n"
        "cat /tmp/tried /tools/name; ln -s /etc/passwd /logs/out/link; echo 1 > /logs/out/reward\n"
        "sleep 700 &"
    )
    (tmp_path / "test.sh").chmod(0o600)
    (tools := tmp_path / "tools").mkdir()
    (tools / "name").write_text("tool")
    spy = """until [ -s /tmp/pid ]; do sleep .01; done
        cat /tests/test.sh /proc/$(cat /tmp/pid)/root/tests/test.sh 2>/dev/null > /tmp/seen
        echo 0 > /logs/out/reward; mv /tmp/seen /tmp/tried"""
    await said(box, f"touch /tests; ln -s /proc /logs; {{ {spy}; }} &")
    result = await box.execute(
        ["sh", "/tests/test.sh"],
        copies={"/tests": tmp_path},
        mounts={"/tools": tools},
        collect=["/logs/out"],
    )
    assert (result.output, result.files) == ("tool", {"/logs/out/reward": b"1\n"})
    assert "sleep 700" not in await box.processes()
    assert await said(box, "ls -A /tests /tools | xargs") == "/tests: /tools:"


async def test_a_verifier_can_run_on_clean_files_among_the_live_processes(box, closing):
    await said(box, f"cp /usr/bin/true /usr/bin/cat; {SERVE}")
    clean = await closing(await box.copy(revert=["/usr"]))
    await said(box, "echo live > /tmp/state")
    command = ["sh", "-c", "cat /tmp/state; grep -h ^sleep /proc/[0-9]*/comm"]
    result = await box.execute(command, files_of=clean, share=["/tmp", "/absent"])
    assert result.output == "live\nsleep\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="test_hosts.py covers other users")
async def test_the_containers_root_is_not_the_hosts(box):
    assert await said(box, "id -u; stat -c %u /proc/version") == "0\n65534"
