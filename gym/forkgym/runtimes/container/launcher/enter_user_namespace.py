"""Runs a command as root of a new user namespace. `id_mapping.as_container_root` calls this."""

import contextlib
import ctypes
import os
import sys

CLONE_NEWUSER = 0x10000000


def write_maps(kind: str, pid: int, users: str, groups: str) -> None:
    """Write the maps of `pid`. Only a process outside the namespace may map several ids."""
    if kind == "range":
        for program, extents in (("newuidmap", users), ("newgidmap", groups)):
            arguments = [program, str(pid), *extents.replace(",", " ").split()]
            if os.waitpid(os.posix_spawnp(program, arguments, {}), 0)[1]:
                sys.exit(f"cannot map ids with newuidmap: {program} failed")
        return
    files = {"setgroups": "deny"} if kind == "single" else {}
    try:
        for name, text in (files | {"uid_map": users, "gid_map": groups}).items():
            with open(f"/proc/{pid}/{name}", "w") as file:
                file.write(text.replace(",", "\n"))
    except OSError as error:
        sys.exit(f"cannot map ids: {error.strerror}")


def main(kind: str, users: str, groups: str, *command: str) -> None:
    pid, (wait, go) = os.getpid(), os.pipe()
    if not (helper := os.fork()):
        os.close(go)
        if os.read(wait, 1):
            write_maps(kind, pid, users, groups)
        return
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWUSER):
        sys.exit(f"cannot create a user namespace: {os.strerror(ctypes.get_errno())}")
    os.write(go, b"1")
    if os.waitpid(helper, 0)[1]:
        sys.exit(1)
    with contextlib.suppress(PermissionError):  # With one id, the kernel forbids this.
        os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
