"""Turns the kernel's refusal of a container into the setting that an administrator must change."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path

from forkgym.errors import GymError

OLDEST_KERNEL = (5, 12)
SYSCTLS = {
    "user.max_user_namespaces": ("0", "15000"),
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),
}
SECCOMP = (
    "A seccomp profile forbids it. In Docker, pass --security-opt seccomp=unconfined. In "
    "Kubernetes, set securityContext.seccompProfile.type to Unconfined."
)
APPARMOR = (
    "An AppArmor profile forbids it. In Docker, pass --security-opt apparmor=unconfined. In "
    "Kubernetes, set securityContext.appArmorProfile.type to Unconfined."
)
ADVICE_BY_STEP = {
    "map ids with newuidmap": "newuidmap must be able to gain privileges. Allow that "
    "(allowPrivilegeEscalation in Kubernetes), or remove this user from /etc/subuid to run with "
    "one id.",
    "map ids": "As root, the service needs the capabilities SETUID, SETGID and SETFCAP. Grant "
    "them, or run it as another user.",
    "mount /proc": "Parts of /proc are masked. In Docker, pass --security-opt "
    "systempaths=unconfined. In Kubernetes, set securityContext.procMount to Unmasked, and "
    "hostUsers to false.",
    "mount the overlay": "Set --container-dir to a folder on ext4, XFS, Btrfs or, from Linux 6.6, "
    "tmpfs. NFS, Lustre and a container's own root cannot hold it, so in a container use a volume.",
}


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def unsupported_host(refusal: str, read: Callable[[str], str] = _read) -> GymError:
    """Return the error for `refusal`, in which the launcher says "cannot STEP: REASON"."""
    refusal = refusal.strip().rpartition("\n")[2] or "the launcher ended without a reason"
    advice = _advice(refusal, read) or "See the page on containers in the reference."
    return GymError(
        f"This machine cannot run containers: {refusal}. {advice}", code="containers_unavailable"
    )


def _advice(refusal: str, read: Callable[[str], str]) -> str:
    release = read("/proc/sys/kernel/osrelease")
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < OLDEST_KERNEL:
        return f"They need Linux {'.'.join(map(str, OLDEST_KERNEL))}, and this is {release}."
    if "namespace" in refusal and "No space left" in refusal:
        limits = (f"user.max_{kind}_namespaces" for kind in ("user", "mnt", "pid", "net", "ipc"))
        lowest = min(limits, key=lambda name: int(read(_sysctl_path(name)) or 1 << 31))
        return f"Raise the sysctl {lowest}, as in `sysctl -w {lowest}=15000`."
    if os.geteuid() != 0 and ("not permitted" in refusal or "denied" in refusal):
        for name, (forbidding, allowing) in SYSCTLS.items():
            if read(_sysctl_path(name)) == forbidding:
                return f"Have an administrator run `sysctl -w {name}={allowing}`."
    if "user namespace" in refusal and re.search(r"Seccomp:\s+2", read("/proc/self/status")):
        return SECCOMP
    if "mount" in refusal and "denied" in refusal and "enforce" in read("/proc/self/attr/current"):
        return APPARMOR
    return next((text for step, text in ADVICE_BY_STEP.items() if step in refusal), "")


def _sysctl_path(name: str) -> str:
    return f"/proc/sys/{name.replace('.', '/')}"
