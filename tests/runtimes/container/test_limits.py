import asyncio
import os
import signal

import psutil
import pytest
from tests.containers import said
from tests.sample_envs.bash_session import SERVE


@pytest.mark.parametrize(
    "command",
    [
        "sleep 600",
        "while :; do :; done",
        "yes",
        "kill -STOP $$",
        "trap '' INT TERM; setsid sleep 600",
    ],
)
async def test_a_timeout_ends_the_command_and_spares_earlier_jobs(box, command):
    await said(box, f"x=1; {SERVE}")
    result = await box.run(f"(sleep 700 &); {command}", seconds=0.1)
    assert result.limit == "time"
    assert await box.processes() == ["sleep 600"]
    assert await said(box, "echo $x") == "1"


async def test_time_in_which_the_machine_runs_nothing_of_a_container_is_free(box):
    inits = (each for each in psutil.Process().children(recursive=True) if each.name() == "init")
    init = max(inits, key=lambda each: (each.create_time(), each.pid))
    os.kill(init.pid, signal.SIGSTOP)
    try:
        command = asyncio.create_task(box.run("echo done", seconds=0.2))
        await asyncio.sleep(0.5)
    finally:
        os.kill(init.pid, signal.SIGCONT)
    assert ((await command).output, (await command).limit) == ("done\n", None)


async def test_a_cancelled_command_is_killed_and_the_next_gets_its_own_result(box):
    command = asyncio.create_task(box.run("echo old; sleep 600"))
    await asyncio.sleep(0)
    command.cancel()
    await asyncio.wait([command])
    assert await said(box, "echo new") == "new"
    assert await box.processes() == []


async def test_long_output_keeps_its_start_and_end(start):
    result = await (await start(output_bytes=12)).run("echo start; yes | head -c 1M; echo final")
    assert (result.output, result.omitted) == ("start\n\n[1048576 bytes omitted]\nfinal\n", 1 << 20)


async def test_memory_is_limited_over_all_processes(start):
    box = await start(memory_mb=30)
    hold = "{ head -c 20M /dev/zero; sleep 600; } > >(tail; touch /killed) &"
    result = await box.run(f"{hold} {hold} until [ -e /killed ]; do sleep .05; done")
    assert result.limit == "memory"
    assert (await box.processes()).count("tail") == 1


async def test_the_disk_is_limited_and_can_be_freed(start):
    box = await start(disk_mb=2)
    assert (await box.run("head -c 3M /dev/zero > /one")).status != 0
    result = await box.run("rm /one; while :; do ((++n)); head -c 1M /dev/zero > /f$n; done")
    assert result.limit == "disk"
    await said(box, "rm /f*; head -c 1M /dev/zero > /fits")
    result = await box.run(
        "exec 3>/a 4>/b; rm /a /b; head -c 1900K /dev/zero | tee /dev/fd/3 >&4; sleep 600"
    )
    assert result.limit == "disk"


async def test_a_container_that_has_all_its_processes_starves_no_other(start):
    full, other = await start(processes=8), await start(processes=8)
    result = await full.execute(["sh", "-c", "while :; do sleep 600 & done"], seconds=60)
    assert "fork" in result.output
    assert len(await full.processes()) == 7
    assert await said(other, "echo a | cat | cat | cat") == "a"
    assert (await other.run("ulimit -u 9")).status == 1
