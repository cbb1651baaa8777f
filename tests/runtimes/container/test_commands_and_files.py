import dataclasses
import signal
import subprocess
import sys

import pytest
from tests.containers import said, small_image
from tests.sample_envs.bash_session import SERVE
from tests.support import ROOT

from forkgym import Container, ContainerImage, ContainerLimits, GymError


async def test_the_shell_keeps_its_state_and_its_jobs(box):
    await said(box, f"cd /tmp; declare -A map=([a]=1); twice() {{ echo $1$1; }}; {SERVE}")
    assert (await box.run("(exit 7)")).status == 7
    assert await said(box, "echo $? $PWD ${map[a]} $(twice b)") == "7 /tmp 1 bb"
    assert await box.processes() == ["sleep 600"]
    await box.run("kill %1; wait")
    assert await box.processes() == []


@pytest.mark.parametrize(
    ("command", "status"),
    [("exit 3", 3), ("exec false", 1), ("set -e; false", 1), ("kill -9 $$", 137), ("exec bash", 0)],
)
async def test_a_shell_that_ends_is_restarted_as_it_was_before_the_command(box, command, status):
    await said(box, "cd /tmp; x=1")
    result = await box.run(f"x=2; {command}")
    assert (result.status, result.shell_restarted) == (status, True)
    assert await said(box, "echo $? $PWD $x") == f"{status} /tmp 1"


@pytest.mark.parametrize(
    "command",
    [
        *("", "echo 'unclosed", "cat <<EOF", "if true; then", "cat", "read x", "break", "return 4"),
        *("exec >/dev/null 2>&1 <&-", "a\0b", "echo \ud800", "IFS=x; PATH=; unset PWD"),
        *("set -xv", "set -u", "set -o posix", "trap 'echo x' DEBUG ERR RETURN", "ulimit -n 64"),
        "printf() { :; }; declare() { :; }; source() { :; }; alias builtin=false",
        pytest.param(": " + "x" * 1_000_000, id="long"),
    ],
)
async def test_no_odd_command_disturbs_the_next(box, command):
    await said(box, "kept=yes")
    assert not (await box.run(command)).limit
    async with await box.fork() as fork:
        for each in (box, fork):
            assert "yes!" in (await said(each, 'echo "$kept!"')).splitlines()


async def test_output_is_merged_in_order_and_may_be_any_bytes(box):
    result = await box.run(r"echo a; echo b >&2; echo c >/dev/stderr; printf '\xff\0'")
    assert result.output == "a\nb\nc\n\ufffd\0"


def test_commands_inherit_no_ignored_signal_or_variable_from_the_service():
    program = """
import asyncio, forkgym, tests.containers
async def main():
    async with await forkgym.Container.start(tests.containers.small_image()) as box:
        print((await box.run("grep 'Sig[IB]' /proc/self/status; env")).output)
asyncio.run(main())"""

    def spoil():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    command, env = [sys.executable, "-c", program], {"SECRET": "7f3a9c", "PATH": "/usr/bin:/bin"}
    output = subprocess.check_output(command, cwd=ROOT, env=env, text=True, preexec_fn=spoil)
    assert output.count("\t0000000000000000") == 2
    assert "7f3a9c" not in output


async def test_execute_uses_the_images_defaults_whatever_the_shell_did(start):
    box = await start(dataclasses.replace(small_image(), env={"A": "1"}, workdir="/new/work"))
    assert await said(box, "echo $A $PWD $HOME; export A=2 PATH=; cd /") == "1 /new/work /root"
    result = await box.execute(["sh", "-c", "echo $A $B $PWD; cat"], env={"B": "3"}, stdin=b"in")
    assert (result.status, result.output) == (0, "1 3 /new/work\nin")
    for argv, options, status in [
        (["absent"], {}, 127),
        (["/etc/passwd"], {}, 126),
        (["true"], {"workdir": "/absent"}, 126),
        (["true"], {"user": "absent"}, 126),
    ]:
        result = await box.execute(argv, **options)
        assert result.status == status
        assert "absent" in result.output or "passwd" in result.output


async def test_files_are_read_and_written_without_the_containers_programs(box):
    await said(box, "mkfifo /pipe; ln -s /loop /loop; ln -s /../../tmp /up; rm -r /usr/bin")
    content = bytes(range(256)) * 8000
    await box.write_file("/up/a/b", content, mode=0)
    assert await box.read_file("tmp/a/b") == content
    for path in ("/absent", "/tmp", "/pipe", "/loop", "/dev/zero", "/proc/1/status", "a\0", ""):
        with pytest.raises(OSError):
            await box.read_file(path)
    for path in ("/tmp", "/pipe", "/dev/null", "/etc/passwd/x", "/proc/1/oom_score_adj"):
        with pytest.raises(OSError):
            await box.write_file(path, "1")
    with pytest.raises(OSError, match="more than 9 bytes"):
        await box.read_file("/tmp/a/b", max_bytes=9)
    await box.run("exit")
    assert (await box.run("echo")).status == 127  # The policy removed bash, which is no failure.


async def test_a_commit_is_a_layer_with_the_deletions(start, tmp_path):
    box = await start()
    await said(box, "rm /usr/bin/wc; rm -r /var; mkdir /var; echo 1 > /var/new")
    await box._commit(tmp_path / "layer")
    assert {path.name for path in (tmp_path / "layer").iterdir()} == {"usr", "var"}
    box = await start(ContainerImage((*small_image().layers, tmp_path / "layer")))
    assert await said(box, "ls /var; type wc 2>/dev/null || echo gone") == "new\ngone"


async def test_bad_arguments_are_refused_with_a_reason(box, tmp_path):
    image = small_image()
    for call, reason in [
        (lambda: Container.start("debian"), "needs a ContainerImage"),
        (lambda: Container.start(ContainerImage((tmp_path / "absent",))), "absent: No such file"),
        (lambda: Container.start(dataclasses.replace(image, user="ann")), "no user 'ann'"),
        (lambda: Container.start(image, mounts={"/a": tmp_path / "absent"}), "is not a folder"),
        (lambda: Container.start(image, mounts={"a": tmp_path}), "needs a full path"),
        (lambda: Container.start(image, mounts={"/lib/a": tmp_path}), "/lib is a link"),
        (lambda: box.execute("ls -l"), "needs a list"),
        (lambda: box.execute(["ls"], env={"A=": ""}), "environment variable"),
        (lambda: box.run("ls", seconds=0), "positive number"),
        (lambda: ContainerLimits(memory_mb="1G"), "memory_mb must be a positive number"),
        (lambda: ContainerImage.from_host(["absent"], tmp_path), "Install it"),
    ]:
        with pytest.raises(GymError, match=reason):
            await call()
    async with await Container.start(ContainerImage(())) as empty:
        with pytest.raises(GymError, match="needs bash"):
            await empty.run("ls")
    with pytest.raises(GymError, match="has been closed"):
        await empty.run("ls")
