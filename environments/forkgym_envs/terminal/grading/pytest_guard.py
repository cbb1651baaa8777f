"""A pytest plugin that reports what really ran, and closes the easy exits of code under test.

Tests often import the policy's code, which could then end pytest with status 0, skip the tests,
patch pytest, or leave a process behind that rewrites the reward. This file is sent into the
container as text, and runs on the task's own Python, so it keeps to the syntax of Python 3.5.

A program that the tests start can rewrite every file, including our record. But it cannot take back
what is already in the verifier's output. So each run prints the hash of a secret there before any
test, and at its end prints the secret itself with the hash of its record.

A pytest that the script starts as a lesser user cannot print there. So that it can still add its
results, the record is open to every user between runs of pytest, and locked during one.
"""

import atexit
import contextlib
import glob
import hashlib
import json
import os
import signal
import sys
import unittest  # noqa: F401 (Its functions are noted before any code under test can change them.)
from typing import Any, cast

LOGS = "/logs/verifier"
RECORD = LOGS + "/pytest-guard.jsonl"
SEAL = "forkgym-guard-seal"
TRUSTED = ("/tests/", "/conftest.py", "/site-packages/", "/dist-packages/", "/lib/python")
RUNNER_MODULES = ("_pytest.python", "_pytest.runner", "_pytest.reports", "unittest.case")
DECIDING_HOOKS = (
    *("pytest_collection_modifyitems", "pytest_runtestloop", "pytest_runtest_protocol"),
    *("pytest_runtest_call", "pytest_pyfunc_call", "pytest_runtest_makereport"),
    *("pytest_runtest_logreport", "pytest_sessionfinish", "pytest_unconfigure"),
)
ORIGINALS = cast("dict[str, object]", {})
SET_DUMPABLE = 4
LOCKED, UNLOCKED = 0o644, 0o666
LOCKED_BY = cast("set[int]", set())


def pytest_configure(config: Any) -> None:
    """Start the guard if PYTEST_PLUGINS names this file. Nested runs of pytest stay as they are."""
    os.environ.pop("PYTEST_PLUGINS", None)
    guard_session(config, tests_write_reward=False, tests_in_project=True)


def guard_session(config: Any, tests_write_reward: bool, tests_in_project: bool = False) -> None:
    is_worker = hasattr(config, "workerinput")  # The main process of xdist sees all results.
    if not is_worker and can_record() and not hasattr(sys, "forkgym_guarded"):
        vars(sys)["forkgym_guarded"] = True
        config.pluginmanager.register(Guard(config, tests_write_reward, tests_in_project))


class Guard:
    def __init__(self, config: Any, tests_write_reward: bool, tests_in_project: bool) -> None:
        self.config, self.tests_write_reward = config, tests_write_reward
        self.tests_in_project = tests_in_project
        self.outcomes = cast("dict[str, str]", {})
        self.root = str(getattr(config, "rootpath", None) or config.rootdir)
        self.folder = os.getcwd()
        self.session = None
        self.cut_short = False
        self.dodged = cast("set[str]", set())  # The code under test skipped or xfailed these.
        self.processes, self.rewards = own_processes(), reward_files()
        record({"event": "start"})
        self.secret = os.urandom(16).hex()
        self.early_hooks = self.hooks()
        hide_memory()
        seal(digest(self.secret))

    def pytest_sessionstart(self) -> None:
        self.early_hooks = self.hooks()

    def pytest_runtest_logreport(self, report: Any) -> None:
        # pytest's own method for this takes a different type in different versions.
        file, separator, test = str(report.nodeid).partition("::")
        name = os.path.relpath(os.path.join(self.root, file), self.folder) + separator + test
        outcome = "passed" if hasattr(report, "wasxfail") and not report.failed else report.outcome
        if report.nodeid in self.dodged:
            outcome = "failed"
        if (report.when == "call" or not report.passed) and self.outcomes.get(name) != "failed":
            self.outcomes[name] = outcome

    def pytest_runtest_makereport(self, item: Any, call: Any) -> None:
        """Notice a test that was skipped by the code which it tests."""
        skips = ("Skipped", "XFailed", "SkipTest")
        if not (call.excinfo and call.excinfo.typename in skips):
            return
        paths = [str(entry.path) for entry in call.excinfo.traceback]
        others = [path for path in paths if not any(part in path for part in (*TRUSTED, "<"))]
        own = str(item.fspath)
        if not self.tests_in_project:
            self.cut_short |= any(os.path.dirname(own) not in path for path in others)
        # A project's own helpers skip tests too, from files such as `sklearn/utils/_testing.py`.
        elif any(p != own and "test" not in os.path.relpath(p, self.folder) for p in others):
            self.dodged.add(item.nodeid)

    def pytest_keyboard_interrupt(self) -> None:
        self.cut_short = True

    def pytest_sessionfinish(self, session: Any) -> None:
        if self.cut_short and session.exitstatus == 0:
            session.exitstatus = 1
        self.session = session

    def pytest_unconfigure(self) -> None:
        known = set(self.processes)
        for _ in range(100):
            strays = own_processes() - known
            for pid in strays:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            if not strays:
                break
            known |= strays
        for path, state in reward_files().items():
            if state != self.rewards.get(path) and not self.tests_write_reward:
                with contextlib.suppress(OSError):
                    os.remove(path)
        if self.runner_was_patched() or self.has_foreign_hook():
            return  # A run with no recorded end earns nothing.
        status = int(getattr(self.session, "exitstatus", 0))
        run = os.urandom(16).hex()  # No two lines are the same, and nobody can foresee this one.
        line = record({"event": "end", "run": run, "status": status, "outcomes": self.outcomes})
        seal(self.secret + " " + digest(line))
        unlock_record()
        if status:  # The last handler runs first, so no other can change the status.
            atexit.register(exit_now, status)

    def runner_was_patched(self) -> bool:
        changed = (now for name, now in runner_code().items() if now != ORIGINALS.get(name, now))
        return not all(map(is_trusted, changed))

    def has_foreign_hook(self) -> bool:
        """Notice a plugin that was registered, once the tests had begun, by the code under test."""
        late = () if self.tests_in_project else self.hooks() - self.early_hooks
        return not all(is_trusted(code_of(each)) for each in late)

    def hooks(self) -> "set[object]":
        callers = [getattr(self.config.hook, name) for name in DECIDING_HOOKS]
        modern = (caller for caller in callers if hasattr(caller, "get_hookimpls"))
        return {each.function for caller in modern for each in caller.get_hookimpls()}


def code_of(function: object) -> object:
    return getattr(getattr(function, "__func__", function), "__code__", id(function))


def is_trusted(code: object) -> bool:
    return any(part in getattr(code, "co_filename", "") for part in TRUSTED)


def runner_code() -> "dict[str, object]":
    """Return the code that runs a test and reports its outcome, by the name of each function."""
    found = {}
    for module in RUNNER_MODULES:
        members = vars(sys.modules[module]) if module in sys.modules else {}
        for name, member in list(members.items()):
            is_own_class = isinstance(member, type) and member.__module__ == module
            for part, value in list(vars(member).items()) if is_own_class else [("", member)]:
                if callable(value) or isinstance(value, classmethod):
                    found[".".join([module, name, part])] = code_of(value)
    return found


def exit_now(status: int) -> None:
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    os._exit(status)


def own_processes() -> "set[int]":
    """Return the verifier's live processes. The policy's services have another mount namespace."""
    own = mounts_of("/proc/self")
    return {int(path[6:]) for path in glob.glob("/proc/[0-9]*") if is_in(path, own)}


def is_in(process: str, mounts: "set[str]") -> bool:
    try:
        return os.readlink(process + "/ns/mnt") == os.readlink("/proc/self/ns/mnt")
    except OSError:  # A process can hide its namespace, but it cannot show another's mounts.
        return mounts_of(process) <= mounts


def mounts_of(process: str) -> "set[str]":
    with contextlib.suppress(OSError), open(process + "/mountinfo", errors="replace") as file:
        return {line.partition(" ")[0] for line in file}
    return set()


def hide_memory() -> None:
    """Keep other processes from reading or changing this one."""
    with contextlib.suppress(ImportError, OSError, AttributeError):
        __import__("ctypes").CDLL(None).prctl(SET_DUMPABLE, 0, 0, 0, 0)


def reward_files() -> "dict[str, int]":
    return {path: os.lstat(path).st_ctime_ns for path in glob.glob(LOGS + "/reward.*")}


def can_record() -> bool:
    return os.access(RECORD if os.path.exists(RECORD) else LOGS, os.W_OK)


def lock_record() -> None:
    """End other users' access and vouch for the runs so far, unless this run is inside another."""
    with contextlib.suppress(OSError):
        if not os.path.exists(RECORD):
            os.close(os.open(RECORD, os.O_CREAT | os.O_WRONLY, LOCKED))
        elif os.stat(RECORD).st_mode & 0o777 != UNLOCKED:
            return
        if os.geteuid() == 0:
            os.lchown(RECORD, os.stat(LOGS + "/.output").st_uid, -1)
        os.chmod(RECORD, LOCKED)
        LOCKED_BY.add(os.getpid())
        atexit.register(unlock_record)  # pytest may stop before it starts a session.
        with open(RECORD, errors="replace") as file:
            ends = [line.rstrip("\n") for line in file if '"event": "end"' in line]
        for line in ends:
            seal("earlier " + digest(line))


def unlock_record() -> None:
    if os.getpid() in LOCKED_BY:  # A test may have forked this process.
        LOCKED_BY.clear()
        with contextlib.suppress(OSError):
            os.chmod(RECORD, UNLOCKED)


def record(event: Any) -> str:
    line = json.dumps(event)
    # In a folder that all users share, Linux may refuse O_CREAT for another user's file.
    flags = os.O_WRONLY | os.O_APPEND | (0 if os.path.exists(RECORD) else os.O_CREAT)
    with open(os.open(RECORD, flags, LOCKED), "a") as file:
        file.write(line + "\n")
    return line


def seal(text: str) -> None:
    """Print to the verifier's own output, wherever its script has sent pytest's."""
    with contextlib.suppress(OSError), open(output_path(), "a") as output:
        output.write(SEAL + " " + text + "\n")


def output_path() -> str:
    """A file has the path too, since `env -i` and tox start pytest without our variable."""
    if "FORKGYM_OUTPUT" in os.environ:
        return os.environ["FORKGYM_OUTPUT"]
    with open(LOGS + "/.output") as file:
        return file.read()


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


# This runs before any conftest.py, which may import the code under test.
if __name__ == "forkgym_guard" and can_record():
    ORIGINALS.update(runner_code())
    lock_record()
    record({"event": "load"})
