"""A fork must behave as its parent would have, whether the changes were copied or frozen."""

import asyncio
import dataclasses
import random

import pytest
from tests.containers import said, small_image
from tests.sample_envs.bash_session import SERVE

from forkgym import GymError

# More than this is frozen into a shared layer, and less is copied.
MANY = "((++n)); head -c 9M /dev/zero > /many-$n"
BOTH_WAYS = pytest.mark.parametrize("bulk", [":", MANY], ids=["copied", "frozen"])
LISTING = (
    r"find /w /var /dev/shm -type d -printf '%p %m %U\n' -o -printf '%p %y %m %U %n %s %l\n' "
    "| sort; "
    "grep -rs '' /w /dev/shm -D skip | sort"
)
SHELL_STATE = r"""
mkdir -p "/w/it's"; cd /var; pushd "/w/it's" >/dev/null; set -- one "t w o" ""
export A=$'x\ny'; list=(1 "2 3"); declare -A empty; declare -ri fixed=3; unset HOME
shopt -s extglob nullglob; shopt -u sourcepath; set -o pipefail -f +B; umask 027; ulimit -Sn 200
match() { case $1 in +(a)) echo yes;; esac; }; export -f match; alias ll='ls -l'; trap 'echo !' USR1
"""
SHOW_STATE = """
dirs; printf '<%s>' "$@"; declare -p A list empty fixed OLDPWD; env | sort; shopt; set -o; umask
ulimit -a; match aa; alias; trap
"""


@BOTH_WAYS
async def test_a_fork_has_the_shells_state(box, closing, bulk):
    await said(box, f"{bulk}; {SHELL_STATE}")
    before = await said(box, SHOW_STATE)
    fork = await closing(await box.fork())
    grandchild = await closing(await fork.fork())
    assert fork.lost_processes == []
    for each in (box, fork, grandchild):
        assert await said(each, SHOW_STATE) == before


@BOTH_WAYS
async def test_a_fork_is_in_the_shells_real_folder(box, closing, bulk):
    await said(box, f"{bulk}; mkdir /old; cd /old; mv /old /new; mkdir /old")
    fork = await closing(await box.fork())
    for each in (box, fork):
        assert await said(each, "touch made; echo $PWD /*/made") == "/old /new/made"


async def test_a_shell_in_a_deleted_folder_is_reported_and_not_moved(box, closing):
    await said(box, f"{MANY}; mkdir /gone; cd /gone; rmdir /gone")
    fork = await closing(await box.fork())
    assert fork.lost_processes == ["the shell's folder, which has been deleted"]
    assert await said(box, "ls") == ""


@BOTH_WAYS
async def test_pids_and_odd_variables_are_as_if_there_had_been_no_fork(start, closing, bulk):
    image = dataclasses.replace(small_image(), env={"app.mode": "test"})
    plain, forked = await start(image), await closing(await (await start(image)).fork())
    show = "echo $$ $(echo $BASHPID); env | grep app.mode"
    for each in (plain, forked):
        await each.execute(["true"])
        await said(each, f"{bulk}; ls | cat")
    fork = await closing(await (await closing(await forked.fork())).fork())
    expected = await said(plain, show)
    assert [await said(each, show) for each in (forked, fork)] == [expected] * 2


@BOTH_WAYS
async def test_a_fork_shows_what_a_finished_job_has_printed(box, closing, bulk):
    await said(box, f"{bulk}; (until [ -e /go ]; do sleep 0.01; done; echo built) &")
    await box.write_file("/go", "")
    while await box.processes():
        await asyncio.sleep(0.01)
    fork = await closing(await box.fork())
    assert [await said(each, ":") for each in (box, fork)] == ["built"] * 2


async def test_a_link_to_a_git_object_has_its_inode_as_git_clone_demands(box, closing):
    await said(box, "mkdir -p /r/.git/objects/ab; cd /r/.git; touch index objects/ab/c")
    fork = await closing(await box.fork())
    for each in (box, fork):
        shown = await said(each, "stat -c %i objects/ab/c; ln objects/ab/c /c; stat -c %i /c")
        assert len(set(shown.split())) == 1


@BOTH_WAYS
async def test_a_fork_has_every_kind_of_file_and_branches_stay_apart(box, closing, bulk):
    await said(
        box,
        f"""{bulk}; rm /usr/bin/wc; rm -r /var; mkdir -p /var /w/closed; cd /w
        echo a > closed/a; ln closed/a hard; ln -s nowhere link; mkfifo pipe; echo b > $'\\xff\\n'
        echo c > tool; chmod 4711 tool; chmod 0 closed; touch -d @1000 tool
        truncate -s 5G /sparse; echo s > /dev/shm/s; ln /dev/shm/s /dev/shm/t""",
    )
    show = f"{LISTING}; stat -c %Y tool; stat -c '%s %b' /sparse; type wc 2>&1 || :"
    before = await said(box, show)
    first, second = [await closing(await box.fork()) for _ in range(2)]
    assert await said(first, "echo 1 >> hard; cat closed/a; rm -r tool /dev/shm/s") == "a\n1"
    assert await said(box, show) == before
    assert await said(box, "echo 2 >> hard; cat closed/a; rm link") == "a\n2"
    await box.close()
    await first.close()
    assert await said(second, show) == before


async def test_large_changes_are_shared_and_not_copied(box, closing):
    inode = await said(box, f"{MANY}; stat -c %i /many-1")
    assert await said(await closing(await box.fork()), "stat -c %i /many-1") == inode


async def test_git_finds_the_inodes_that_its_index_recorded(box, closing):
    show = "stat -c '%i %z' /r/file"
    before = await said(box, f"mkdir -p /r/.git; touch /r/file /r/.git/index; {show}")
    assert await said(await closing(await box.fork()), show) == before


async def test_frozen_folders_are_renamed_as_if_there_had_been_no_fork(start, closing):
    rename = """python3 -ISc 'import os
for old in "/w/a/sub", "/w/a", "/var/tmp":
    try: os.rename(old, old + "2")
    except OSError as error: print(old, error.strerror)'
    """
    plain, forked = [await start(small_image(python=True)) for _ in range(2)]
    for each in (plain, forked):
        await said(each, f"mkdir -p /w/a/sub/deep; echo 1 > /w/a/sub/f; touch /var/tmp/f; {MANY}")
    fork = await closing(await forked.fork())
    expected = await said(plain, rename + LISTING)
    assert expected.startswith("/var/tmp Invalid cross-device link\n")  # It is the image's.
    for each in (forked, fork):
        assert await said(each, rename + LISTING) == expected


async def test_a_rename_that_a_fork_cannot_imitate_is_a_failure(box, closing):
    await said(box, f"mkdir /a; cd /a; {MANY}")
    fork = await closing(await box.fork())
    with pytest.raises(GymError, match="renamed /a while a process was in it"):
        await fork.run("mv /a /b")


@pytest.mark.parametrize("seed", range(3))
async def test_random_commands_give_the_same_with_and_without_forks(start, closing, seed):
    choose = random.Random(seed).choice
    paths = ["a", "b", "a/a", "a/b", "b/a", "a/a/b"]
    verbs = ["mkdir -p {0}", "echo {2} >> {0}", "mv -T {0} {1}", "ln {0} {1}", "rm -r {0}"]
    verbs += ["mkdir -p {0}; echo {2} > {0}/f", "chmod 7{3}0 {0}", "ln -s /tmp {0}/link"]
    plain, forked = await start(), await start()
    for turn in range(8):
        commands = [
            choose(verbs).format(choose(paths), choose(paths), turn, turn % 8) for _ in range(6)
        ]
        script = f"mkdir -p /w; cd /w; {'; '.join(commands)}; {LISTING}"
        assert (await forked.run(script)).output == (await plain.run(script)).output, commands
        await said(forked, choose([":", "mkdir -p /.git; touch /.git/index"]))
        forked = choose([forked, await closing(await forked.fork())])


@pytest.mark.slow
async def test_forks_go_on_beyond_the_most_frozen_layers(box):
    for turn in range(55):
        await said(box, f"mkdir -p /.git; echo {turn} >> /.git/index")
        async with await box.fork() as fork:
            assert await said(fork, "wc -l < /.git/index") == str(turn + 1)


async def test_no_tree_is_too_deep_to_fork(box, closing):
    name = "d" * 60
    await said(box, f"mkdir -p /w/{'/'.join([name] * 150)}; {SERVE}")
    fork = await closing(await box.fork())
    assert await said(fork, "find /w | wc -l") == "151"
    assert (await fork.changes())[f"/w/{name}"] == "added"


async def test_a_fork_names_what_it_lost_and_the_parent_keeps_it(box, closing):
    await said(box, f"{MANY}; exec 3>/log; {SERVE}")
    fork = await closing(await box.fork())
    assert fork.lost_processes == ["sleep 600", "the shell's descriptor 3"]
    assert await fork.processes() == []
    assert "Running" in await said(box, "echo kept >&3; jobs")
    assert [await each.read_file("/log") for each in (box, fork)] == [b"kept\n", b""]


async def test_a_fork_sees_the_files_of_a_running_job_at_one_instant(box):
    await said(box, "touch /a /b; while :; do echo >> /a; echo >> /b; done &")
    for _ in range(3):
        async with await box.fork() as fork:
            assert len(await fork.read_file("/a")) - len(await fork.read_file("/b")) in (0, 1)


async def test_a_cancelled_fork_leaves_its_parent_working(box):
    for turns in (0, 1, 3, 10, 30):
        await said(box, MANY)
        forking = asyncio.create_task(box.fork())
        for _ in range(turns):
            await asyncio.sleep(0.0005)
        if not forking.cancel():
            await forking.result().close()
        await asyncio.wait([forking])
    assert await said(box, "echo $n /many-*") == "5 /many-1 /many-2 /many-3 /many-4 /many-5"


@BOTH_WAYS
async def test_changes_are_listed_and_a_copy_reverts_some(box, closing, bulk):
    await said(box, f"{bulk}; echo >> /usr/bin/ls; rm /usr/bin/wc; mkdir /usr/new; x=1")
    await (await box.fork()).close()
    await said(box, "rm -r /var /many-* -f; mkdir /var; touch /usr/new/a /kept; chmod 777 /run")
    assert await box.changes() == {
        **dict.fromkeys(["/kept", "/usr/new", "/usr/new/a"], "added"),
        **dict.fromkeys(["/run", "/usr/bin/ls"], "modified"),
        **dict.fromkeys(["/usr/bin/wc", "/var/tmp"], "deleted"),
    }
    copy = await closing(await box.copy(revert=["/usr", "/var/tmp"]))
    assert await copy.read_file("/usr/bin/ls") + b"\n" == await box.read_file("/usr/bin/ls")
    shown = await said(copy, "echo $x /kept* /usr/new*; stat -c %a /var/tmp; wc -c < /kept")
    assert shown == "/kept /usr/new*\n1777\n0"


async def test_background_differences_ignore_volatile_text_and_commands(start):
    pair = await start(), await start()
    for number, each in enumerate(pair):
        job = f"until [ -e /go ]; do sleep 0.01; done; sleep 0.02; echo took {number}s > /tmp/log"
        await said(each, f"echo {number} > /tmp/by-command-{number}; ({job}) &")
        await each.write_file("/go", "")
        while await each.processes():
            await asyncio.sleep(0.01)
    assert await pair[0].background_differences(pair[1], []) == ["/tmp/log"]
    assert await pair[0].background_differences(pair[1], [r"\ds"]) == []


async def test_copy_to_keeps_modes_and_links_and_follows_only_the_top_one(start):
    source, target = await start(), await start()
    await said(source, "mkdir -p /a/b; cd /a; touch b/f skip; chmod 4750 b/f; ln -s /etc l")
    await said(source, "ln -s a /top; ln -s /proc /kernel")
    await said(target, "mkdir /top; touch /top/b /top/own")
    await source.copy_to(target, "/top", skip=lambda path: path == "/top/skip")
    await source.copy_to(target, "/kernel")
    listing = "cd /top; ls; stat -c '%a %u' b/f; echo /kernel*"
    assert (await said(target, listing)).split() == ["b", "l", "own", "4750", "0", "/kernel*"]
    assert await target.links() == {"/top/l": "/etc"}
    with pytest.raises(FileNotFoundError):
        await source.copy_to(target, "/missing")
    with pytest.raises(GymError, match="another Container"):
        await source.copy_to(source, "/a")
