"""Containers under other users, and on hosts that forbid them.

Each host is imitated in private namespaces, so the machine's own users and settings never change.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from tests.support import ROOT

from forkgym.runtimes.container.host_requirements import unsupported_host
from forkgym.runtimes.container.id_mapping import ENTER_SCRIPT

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can imitate another host")

UID = 54321
SESSION = """
import asyncio, pathlib, sys
from forkgym import Container, ContainerImage, ContainerLimits, GymError
from forkgym.runtimes.container.launcher_process import keep_containers_in

async def main(folder):
    keep_containers_in(folder)
    programs = "cat chmod chown head id mkdir mv rm sleep stat".split()
    image = ContainerImage.from_host(programs, folder)
    async with await Container.start(image, limits=ContainerLimits(processes=8)) as box:
        await box.run("rm -r /var; mkdir -p /var/a; echo 1 > /var/a/f")
        await box.run("chown 33 /var/a/f; chmod 0 /var/a /var/a/f")
        for bulk in ":", "head -c 9M /dev/zero > /large":
            await box.run(bulk)
            async with await box.fork() as fork:
                show = "mv /var/a /var/b; echo /var/* $(cat /var/b/f) $(stat -c %u /var/b/f)"
                print((await fork.run(show)).output, end="")
        result = await box.execute(["id", "-u"], user="nobody", collect=["/out"])
        print(result.output[:25].strip())
        await box.execute(["sh", "-c", "while :; do sleep 600 & done"])
        print(len(await box.processes()))
try:
    asyncio.run(main(pathlib.Path(sys.argv[1])))
except GymError as error:
    print(error)
"""


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        yield Path(name)


def session(folder, setup="", prefix=""):
    """What SESSION prints in a private mount namespace, after the shell commands `setup`."""
    python = shlex.join([sys.executable, "-B", "-c", SESSION, str(folder)])
    command = ["unshare", "--mount", "sh", "-ec", f"{setup}\nexec {prefix} {python}"]
    done = subprocess.run(command, cwd="/", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not list(folder.glob("forkgym-containers-*/*"))
    return done.stdout


def readable_code(folder):
    """Commands that let any user reach Python and the checkout, even if they are in /root."""
    needed = {Path(each).resolve() for each in (sys.base_prefix, sys.prefix, ROOT)}
    closed = {up for path in needed for up in path.parents if not up.stat().st_mode & 0o001}
    lines = []
    for number, path in enumerate(needed := sorted(needed)):
        lines.append(f"mkdir {folder}/{number}; mount --bind '{path}' {folder}/{number}")
    lines += [f"mkdir -p '{up}'; mount -t tmpfs -o mode=755 none '{up}'" for up in sorted(closed)]
    for number, path in enumerate(needed):
        lines.append(f"mkdir -p '{path}'; mount --move {folder}/{number} '{path}'")
    return "\n".join(lines)


@as_root
@pytest.mark.slow
@pytest.mark.parametrize(
    ("ids", "owner", "nobody"),
    [
        *((ids, 33, "65534") for ids in ("root", "root in a pod", "range")),
        ("one", 0, "The user 'nobody' needs t"),
    ],
)
def test_containers_work_for_each_kind_of_user(folder, ids, owner, nobody):
    setup, prefix = "", ""
    if ids == "root in a pod":  # It has 65,536 ids, as with `hostUsers: false`.
        os.chown(folder, 2000000, 2000000)
        maps = ["root", "0 2000000 65536", "0 2000000 65536"]
        setup, prefix = (
            readable_code(folder),
            shlex.join([sys.executable, str(ENTER_SCRIPT), *maps]),
        )
    elif ids != "root":
        os.chown(folder, UID, UID)
        setup, prefix = readable_code(folder), f"setpriv --reuid {UID} --regid {UID} --clear-groups"
    if ids == "range":
        files = dict.fromkeys(("subuid", "subgid"), "tester:2000000:65536\n")
        for name, text in (files | {"passwd": f"tester:x:{UID}:{UID}::/:/bin/sh\n"}).items():
            (folder / name).write_text(text)
            setup += f"\nmount --bind {folder}/{name} /etc/{name}"
    assert session(folder, setup, prefix).splitlines() == [*[f"/var/b 1 {owner}"] * 2, nobody, "7"]


@as_root
@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "prefix", "advice"),
    [
        ("mount --bind /dev/null /proc/uptime", "", "systempaths=unconfined"),
        ("mount -t ramfs none {folder}", "", "Set --container-dir"),
        (
            "mkdir {folder}/u {folder}/w {folder}/l; cd {folder}; "
            "mount -t overlay -o lowerdir=l,upperdir=u,workdir=w none {folder}; cd /",
            "",
            "Set --container-dir",
        ),
        ("", "setpriv --bounding-set=-setuid,-setgid", "SETUID"),
        (
            "",
            "unshare -Ur sh -ec 'echo 0 > /proc/sys/user/max_user_namespaces; exec \"$@\"' sh",
            "sysctl -w user.max_user_namespaces=",
        ),
    ],
)
def test_a_host_that_forbids_containers_is_told_what_to_change(folder, setup, prefix, advice):
    assert advice in session(folder, setup.format(folder=folder), prefix)


@pytest.mark.parametrize(
    ("refusal", "files", "advice"),
    [
        ("mount the overlay: Invalid argument", {"osrelease": "4.18.0-553"}, "need Linux 5.12"),
        ("create a user namespace: Operation not permitted", {"status": "Seccomp:\t2"}, "seccomp="),
        ("create a mount namespace: Permission denied", {"current": "a (enforce)"}, "apparmor="),
        ("map ids: Operation not permitted", {"unprivileged_userns_clone": "0"}, "clone=1"),
        ("map ids: Permission denied", {"apparmor_restrict_unprivileged_userns": "1"}, "userns=0"),
    ],
)
def test_the_advice_for_hosts_that_cannot_be_imitated(monkeypatch, refusal, files, advice):
    monkeypatch.setattr(os, "geteuid", lambda: UID)
    files = {"osrelease": "6.8.0"} | files
    error = unsupported_host(f"cannot {refusal}", lambda path: files.get(Path(path).name, ""))
    assert advice in str(error)
