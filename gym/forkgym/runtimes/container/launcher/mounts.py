"""Builds a container's root: the overlay, /proc, /dev, /sys, and folders of the host."""

from __future__ import annotations

import _socket
import contextlib
import errno
import fcntl
import os
import stat
import struct
from collections.abc import Iterable

from . import file_trees, linux
from .layers import Entry, Layers
from .linux import FOLDER, NO_DEVICES, NO_EXEC, NO_SUID, READ_ONLY, closing, step
from .shell import COMMAND_DESCRIPTOR

HOSTNAME = "container"
SHARED_MEMORY = "size=64m,nr_inodes=4096,mode=1777"
DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
    "command": f"/proc/self/fd/{COMMAND_DESCRIPTOR}",
}
# The container's root has no power over its network, so these allow what it expects to do.
NETWORK_SYSCTLS = {"ip_unprivileged_port_start": "0", "ping_group_range": "0 0"}
SET_INTERFACE_FLAGS, UP = 0x8914, 1


def prepare_shared_parts(ids: int) -> None:
    """Make, in the current folder, the /dev and the top image layers that all containers use."""
    os.mkdir("root")
    os.mkdir("dev")
    with step("mount /dev"):
        linux.mount("tmpfs", "dev", NO_SUID | NO_EXEC, "mode=755")
        for name in DEVICES:
            _write(f"dev/{name}", "")
            linux.bind(f"/dev/{name}", f"dev/{name}")
        for name, target in DEVICE_LINKS.items():
            os.symlink(target, f"dev/{name}")
        os.mkdir("dev/pts")
        os.mkdir("dev/shm")
        linux.restrict(linux.CWD, "dev", READ_ONLY)
    own_hosts = f"127.0.0.1\tlocalhost {HOSTNAME}\n::1\tlocalhost ip6-localhost\n"
    for layer, hosts, resolver in (
        ("own-network", own_hosts, ""),
        ("host-network", own_hosts + _read("/etc/hosts"), _read("/etc/resolv.conf")),
    ):
        for name in ("proc", "dev", "sys", "etc"):
            os.makedirs(f"{layer}/{name}", 0o755)
        for name, text in (("hosts", hosts), ("resolv.conf", resolver), ("hostname", HOSTNAME)):
            _write(f"{layer}/etc/{name}", text.rstrip("\n") + "\n")
        if ids == 1:  # apt would otherwise switch to a user of its own.
            os.makedirs(f"{layer}/etc/apt/apt.conf.d", 0o755)
            _write(f"{layer}/etc/apt/apt.conf.d/00one-id", 'APT::Sandbox::User "root";\n')


def mount_root(own: int, image: list[str], frozen: list[str], network: bool) -> Layers:
    """Mount the overlay at "root" in the current folder. The lists have the lowest layer first."""
    paths = ["host-network" if network else "own-network", *reversed(image)]
    layers = Layers(
        file_trees.make_folder(own, "upper"),
        [os.open(f"{name}/upper", FOLDER) for name in reversed(frozen)],
        [os.open(path, FOLDER) for path in dict.fromkeys(paths)],
    )
    with (
        closing(file_trees.make_folder(own, "work")) as work,
        closing(os.open(".", FOLDER)) as state,
        step("mount the overlay"),
    ):
        # Descriptors are short enough for hundreds of layers to fit, and need no quoting.
        os.chdir("/proc/self/fd")
        lower = ":".join(map(str, layers.frozen + layers.image))
        options = f"lowerdir={lower},upperdir={layers.upper},workdir={work},userxattr,volatile"
        linux.mount("overlay", f"{state}/root", NO_DEVICES, f"{options},index=off")
        os.chdir(state)
    return layers


def mount_kernel_folders(network: bool, is_loopback_up: bool, memory: int) -> int | None:
    """Return a descriptor that sets the last pid given out, if the kernel has one."""
    plain = NO_SUID | NO_DEVICES | NO_EXEC
    with step("mount /proc"):
        linux.mount("proc", "root/proc", plain)
    with step("mount /dev"):
        linux.bind("dev", "root/dev")
        linux.mount("devpts", "root/dev/pts", NO_SUID | NO_EXEC, "ptmxmode=666,mode=620,max=64")
        linux.mount("tmpfs", "root/dev/shm", NO_SUID | NO_DEVICES, SHARED_MEMORY)
    _socket.sethostname(HOSTNAME)
    sysctls = {"kernel/shmall": str(memory // 4096)}
    if not network and not is_loopback_up:
        sysctls |= {f"net/ipv4/{name}": value for name, value in NETWORK_SYSCTLS.items()}
        with step("start the loopback"), closing(_socket.socket().detach()) as handle:
            fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    if not network:
        with contextlib.suppress(OSError):  # Few programs need it, and a host may mask it.
            linux.mount("sysfs", "root/sys", plain | READ_ONLY)
    for name, value in sysctls.items():
        with contextlib.suppress(OSError):
            _write(f"root/proc/sys/{name}", value)
    pid_counter = None
    with contextlib.suppress(OSError):
        pid_counter = os.open("root/proc/sys/kernel/ns_last_pid", os.O_WRONLY)
    with step("protect /proc"):
        # The container's root owns the init's settings, and all inits share /proc/1/autogroup.
        for path in ("root/proc/sys", "root/proc/1"):
            linux.bind(path, path)
            linux.restrict(linux.CWD, path, READ_ONLY)
        with contextlib.suppress(FileNotFoundError):  # It would list the keys of the host's user.
            linux.bind("dev/null", "root/proc/keys")
    return pid_counter


def enter_root() -> None:
    with step("change the root mount"):
        os.chdir("root")
        linux.call("syscall", linux.PIVOT_ROOT, ".", ".")
        linux.unmount(".")
        os.chdir("/")


def read_only_bind(host_path: str) -> int:
    with closing(os.open(host_path, FOLDER)) as folder:
        detached = linux.detached_bind(folder)
    linux.restrict(detached, "", READ_ONLY | NO_SUID | NO_DEVICES)
    return detached


def attach_all(root: int, detached: dict[str, int]) -> None:
    """Place each mount at its path. What the policy left in the way is replaced by a folder."""
    for path in sorted(detached):
        folder = os.dup(root)
        for name in path.split("/")[1:]:
            with closing(folder) as parent:
                folder = _force_folder(parent, name)
        with closing(folder):
            linux.attach(detached[path], folder)


def check_mount_points(layers: Layers, paths: Iterable[str]) -> None:
    """Refuse a path through a link of the image, such as /lib, which `attach_all` would replace."""
    for path in paths:
        entry: Entry | None = Entry.root(layers.image)
        for name in path.split("/")[1:]:
            if (entry := entry and entry.child(name)) and not entry.is_folder:
                reason = f"{entry.path} is a link or a file in the image. Mount at a real folder."
                raise NotADirectoryError(errno.ENOTDIR, reason, path)


def _force_folder(parent: int, name: str) -> int:
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
            os.unlink(name, dir_fd=parent)
    return file_trees.make_folder(parent, name)


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.read()
    return ""


def _write(path: str, text: str) -> None:
    with closing(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)) as file:
        os.write(file, text.encode())
