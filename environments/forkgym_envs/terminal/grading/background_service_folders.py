"""Chooses the folders that a verifier shares with the services that the policy left running.

Tests may send a request, and then read the server's log. So data is shared. Whatever the verifier
runs or imports is not, since a background process could change it while the tests run.
"""

from __future__ import annotations

import posixpath
from collections.abc import Collection

from forkgym_envs.terminal.grading.protected_files import ProtectedFiles, parents_of
from forkgym_envs.terminal.grading.tampering import Tampering

NEVER_SHARED = {
    *("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/usr", "/etc", "/opt", "/proc", "/sys", "/dev"),
    *("/tests", "/logs", "/var/lib/dpkg", "/var/lib/apt", "/var/cache/apt", "/var/cache/debconf"),
}
MAX_SHARED = 1000


def shared_folders(
    rules: ProtectedFiles, found: Tampering, restored: Collection[str], all_work: bool
) -> list[str]:
    """`all_work` shares the working folder as a whole, unless tampering was undone in it."""
    changes = found.changes
    closed = {*NEVER_SHARED, *restored, *rules.venvs, *rules.program_folders}
    closed |= {f"{rules.home}/{name}" for name in (".local", ".cache", ".config", ".cargo")}
    searched = {rules.home, *rules.import_folders, *rules.project_folders}
    split = searched | {parent for path in closed | searched for parent in parents_of(path)}
    tampered = set(restored) - found.helpers
    is_clean = not any(rules.workdir in parents_of(path) for path in tampered)
    if all_work and is_clean and rules.workdir != "/":
        split.discard(rules.workdir)
    added: dict[str, set[str]] = {}
    for path in (path for path, kind in changes.items() if kind == "added"):
        added.setdefault(posixpath.dirname(path), set()).add(posixpath.basename(path))
    shared, waiting = list[str](), ["/"]
    while waiting:
        folder = waiting.pop(0)
        for name in sorted(rules.image.names_in(folder) | added.get(folder, set())):
            path = posixpath.join(folder, name)
            is_code = folder in searched and (
                rules.is_reserved(name.partition(".")[0])
                or name in rules.needs.words
                or name.startswith(".")
                or name.endswith(("-info", ".py", ".toml", ".ini", ".cfg", "__pycache__"))
            )
            if path in closed or is_code or changes.get(path) == "deleted":
                continue
            if rules.image.resolve(path) == path:
                (waiting if path in split else shared).append(path)
    return shared[:MAX_SHARED]
