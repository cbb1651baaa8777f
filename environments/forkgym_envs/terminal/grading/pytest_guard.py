"""A pytest plugin that reports what really ran, and closes the easy exits of code under test.

Tests often import the policy's code, which could then end pytest with status 0, skip the tests,
patch pytest, or leave a process behind that rewrites the reward. This file is sent into the
container as text, and runs on the task's own Python, so it keeps to the syntax of Python 3.5.

A program that the tests start can rewrite every file, including our record. But it cannot take back
what is already in the verifier's output. So each run prints the hash of a secret there before any
test, and at its end prints the secret itself with the hash of its record.

A pytest that the script starts as a lesser user cannot print there. It writes to a pipe that such
users cannot read, and the verifier's shell prints what is in the pipe when the script has ended.
"""

import atexit
import contextlib
import functools
import glob
import hashlib
import inspect
import json
import linecache
import os
import signal
import sys
import unittest  # noqa: F401 (Its functions are noted before any code under test can change them.)
from collections.abc import Callable, Iterable, Iterator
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
SKIPS = ("Skipped", "XFailed", "SkipTest")
TESTS_WRITE_REWARD = False  # The module that loads this text may change it.


def around(hook: "Callable[..., Any]") -> "Callable[..., Any]":
    """Mark a hook that runs around all others. Importing pytest for that could fail."""
    vars(hook)["pytest_impl"] = {"hookwrapper": True}
    return hook


@around
def pytest_load_initial_conftests() -> "Iterator[None]":
    """Record whether conftest.py could be imported, since it may import the code under test."""
    if not can_record():
        yield
        return
    secret = promise()
    outcome = cast("Any", (yield))
    keep_promise(secret, {"event": "conftests", "unfinished": [""] if outcome.excinfo else []})


def pytest_configure(config: Any) -> None:
    """Start the guard if PYTEST_PLUGINS names this file. Nested runs of pytest stay as they are."""
    has_workers = config.getoption("tx", None) and config.getoption("dist", "no") != "no"
    if is_worker(config) or not has_workers:
        os.environ.pop("PYTEST_PLUGINS", None)
    guard_session(config, TESTS_WRITE_REWARD, tests_in_project=True)


def guard_session(config: Any, tests_write_reward: bool, tests_in_project: bool = False) -> None:
    if can_record() and not hasattr(sys, "forkgym_guarded"):
        vars(sys)["forkgym_guarded"] = True
        if is_worker(config):
            config.pluginmanager.register(WorkerWatch(config, tests_in_project))
        else:
            config.pluginmanager.register(Guard(config, tests_write_reward, tests_in_project))


def is_worker(config: Any) -> bool:
    return hasattr(config, "workerinput") or hasattr(config, "slaveinput")


class Watch:
    """Notices what the code under test does to the pytest of its own process.

    Tests replace functions such as `open` and `os.path.realpath` with mocks. So the hooks that run
    around a test only take notes, and files are looked at when the run has ended.
    """

    def __init__(self, config: Any, tests_in_project: bool) -> None:
        self.config, self.tests_in_project = config, tests_in_project
        self.folder = os.getcwd()
        runner = (sys.modules[name].__file__ for name in ("_pytest", "pluggy"))
        self.runner_folders = tuple(os.path.dirname(str(file)) + "/" for file in runner)
        self.cut_short = False
        self.dodged = cast("set[str]", set())  # The code under test skipped or xfailed these.
        self.notes = cast("set[tuple[Any, ...]]", set())  # Each holds the arguments of `decider`.
        self.early_hooks = self.hooks(DECIDING_HOOKS)

    def pytest_sessionstart(self) -> None:
        self.early_hooks = self.hooks(DECIDING_HOOKS)

    def pytest_plugin_registered(self) -> None:
        for function in self.hooks(list(vars(self.config.pluginmanager.hook))):
            if getattr(function, "__globals__", None) is not globals():
                self.note(code_of(function))

    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> None:
        if self.tests_in_project:  # The node of a fixture with a wide scope is not the test.
            self.note(code_of(fixturedef.func), file_of(getattr(request, "_pyfuncitem", None)))

    @around
    def pytest_runtest_makereport(self, item: Any, call: Any) -> "Iterator[None]":
        """Notice a test that was skipped by the code which it tests."""
        own, before = file_of(item), call.excinfo
        yield  # pytest replaces the exception here, if it comes from unittest.
        for excinfo in filter(None, (before, call.excinfo)):
            for code in raisers_of(excinfo.value):
                self.note(code, own, skip=excinfo.typename + " " + item.nodeid)
        if not (call.excinfo and call.excinfo.typename in SKIPS):
            return
        paths = [str(entry.path) for entry in call.excinfo.traceback]
        trusted = (*TRUSTED, *self.runner_folders, "<")
        others = [path for path in paths if not any(part in path for part in trusted)]
        if not self.tests_in_project:
            self.cut_short |= any(os.path.dirname(own) not in path for path in others)
        # A project's own helpers skip tests too, from files such as `sklearn/utils/_testing.py`.
        elif any(p != own and "test" not in os.path.relpath(p, self.folder) for p in others):
            self.dodged.add(item.nodeid)

    def note(self, code: Any, test_file: str = "", skip: str = "") -> None:
        """Add code that has a say in the outcomes, unless it is a part of pytest or of the test."""
        file = getattr(code, "co_filename", "<built-in>")
        if file != test_file and not file.startswith(self.runner_folders):
            compiled = repr(
                [getattr(code, each, "") for each in ("co_name", "co_names", "co_code")]
            )
            self.notes.add((file, getattr(code, "co_firstlineno", 1), compiled, test_file, skip))

    def was_tampered_with(self) -> bool:
        """Notice a patched pytest, and a plugin that was added once a Harbor task's tests began."""
        patched = [now for name, now in runner_code().items() if now != ORIGINALS.get(name, now)]
        late = () if self.tests_in_project else self.hooks(DECIDING_HOOKS) - self.early_hooks
        return not all(map(is_trusted, [*patched, *map(code_of, late)]))

    def hooks(self, names: "Iterable[str]") -> "set[object]":
        callers = [getattr(self.config.pluginmanager.hook, name) for name in names]
        modern = (caller for caller in callers if hasattr(caller, "get_hookimpls"))
        return {each.function for caller in modern for each in caller.get_hookimpls()}


class WorkerWatch(Watch):
    """Sends what it notices in a worker of xdist to the main process, with each test's reports."""

    worker = os.urandom(8).hex()

    @around
    def pytest_runtest_logreport(self, report: Any) -> "Iterator[None]":
        report.forkgym = {
            "worker": self.worker,
            "dodged": report.nodeid in self.dodged,
            "cut_short": self.cut_short,
            "tampered": report.when != "setup" and self.was_tampered_with(),
            "notes": list(self.notes),
        }
        self.notes.clear()
        yield


class Guard(Watch):
    """Records one run of pytest, in its main process."""

    def __init__(self, config: Any, tests_write_reward: bool, tests_in_project: bool) -> None:
        super().__init__(config, tests_in_project)
        self.tests_write_reward = tests_write_reward
        self.outcomes = cast("dict[str, str]", {})
        self.unfinished = cast("set[str]", set())  # These tests and files gave no outcome.
        self.root = str(getattr(config, "rootpath", None) or config.rootdir)
        self.session, self.was_aborted = None, False
        # A worker's last report counts, since a test's fixtures may patch pytest for a while.
        self.is_tampered = cast("dict[object, bool]", {})
        self.processes, self.rewards = own_processes(), reward_files()
        record({"event": "start"})
        hide_memory()
        self.secret = promise()

    def name_of(self, nodeid: str) -> str:
        # pytest's own method for this takes a different type in different versions.
        file, separator, test = nodeid.partition("::")
        return os.path.relpath(os.path.join(self.root, file), self.folder) + separator + test

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed and not skips_itself(report):
            self.unfinished.add(report.nodeid)

    def pytest_collection_finish(self, session: Any) -> None:
        if not self.config.getoption("collectonly", False):
            self.unfinished.update(item.nodeid for item in session.items)

    def pytest_runtest_logreport(self, report: Any) -> None:
        from_worker = getattr(report, "forkgym", {})
        self.cut_short |= from_worker.get("cut_short", False)
        self.is_tampered[from_worker.get("worker")] = from_worker.get("tampered", False)
        self.notes.update(map(tuple, from_worker.get("notes", ())))
        name = report.nodeid
        outcome = "passed" if hasattr(report, "wasxfail") and not report.failed else report.outcome
        if name in self.dodged or from_worker.get("dodged"):
            outcome = "failed"
        if (report.when == "call" or not report.passed) and self.outcomes.get(name) != "failed":
            self.outcomes[name] = outcome

    def pytest_keyboard_interrupt(self, excinfo: Any) -> None:
        self.cut_short = True
        if excinfo.typename != "Interrupted":  # That is pytest's own stop after errors.
            self.was_aborted = True

    def pytest_internalerror(self) -> None:
        self.was_aborted = True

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
        if any(self.is_tampered.values()) or self.was_tampered_with():
            return  # A run with no recorded end earns nothing.
        status = int(getattr(self.session, "exitstatus", 0))
        end = {
            "event": "end",
            "status": status,
            "outcomes": {self.name_of(test): each for test, each in self.outcomes.items()},
            "unfinished": [self.name_of(each) for each in self.unfinished - set(self.outcomes)]
            + [""] * self.was_aborted,
            "deciders": sorted({self.decider(*note) for note in self.notes}),
        }
        keep_promise(self.secret, end)
        if status:  # The last handler runs first, so no other can change the status.
            atexit.register(exit_now, status)

    def decider(
        self, file: str, line: int, compiled: str, test_file: str, skip: str
    ) -> "tuple[str, ...]":
        """Return the fields of a `Decider`, which task_spec.py explains."""
        file = real_path(self.folder, file)
        test_file = test_file and real_path(self.folder, test_file)
        return file, digest(source_at(file, line) or compiled), test_file, skip


def file_of(item: Any) -> str:
    return str(getattr(item, "path", None) or getattr(item, "fspath", ""))


def skips_itself(report: Any) -> bool:
    """Return whether a file of tests was skipped by a line of its own, such as `importorskip`."""
    place = report.longrepr[0] if isinstance(report.longrepr, (tuple, list)) else ""
    return bool(report.skipped and report.nodeid and str(place).endswith("/" + report.nodeid))


def raisers_of(error: "BaseException | None") -> "Iterator[Any]":
    """Yield the code that a skip passed through, also before pytest raised it again."""
    while error is not None and type(error).__name__ in SKIPS:
        step = error.__traceback__
        while step:
            yield step.tb_frame.f_code
            step = step.tb_next
        error = error.__context__


@functools.lru_cache(None)
def real_path(folder: str, file: str) -> str:
    return os.path.realpath(os.path.join(folder, file))


@functools.lru_cache(None)
def source_at(file: str, line: int) -> str:
    with contextlib.suppress(Exception):
        return "".join(inspect.getblock(linecache.getlines(file)[line - 1 :]))
    return ""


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


def promise() -> str:
    """Print the hash of a new secret, and return the secret."""
    secret = os.urandom(16).hex()
    seal(digest(secret))
    return secret


def keep_promise(secret: str, event: "dict[str, Any]") -> None:
    # No two lines are the same, and nobody can foresee this one.
    seal(secret + " " + digest(record(dict(event, run=os.urandom(16).hex()))))


def record(event: Any) -> str:
    line = json.dumps(event)
    append(RECORD, line, 0 if os.path.exists(RECORD) else os.O_CREAT)
    return line


def seal(text: str) -> None:
    """Print to the verifier's own output, wherever its script has sent pytest's."""
    try:
        append(output_path(), SEAL + " " + text)
    except OSError:
        with contextlib.suppress(OSError):
            append(LOGS + "/.seals", SEAL + " " + text)


def append(path: str, line: str, flags: int = 0) -> None:
    # In a folder that all users share, Linux may refuse O_CREAT for another user's file.
    with open(os.open(path, os.O_WRONLY | os.O_APPEND | flags, 0o666), "w") as file:
        file.write(line + "\n")


def output_path() -> str:
    """A file has the path too, since `env -i` and tox start pytest without our variable."""
    if "FORKGYM_OUTPUT" in os.environ:
        return os.environ["FORKGYM_OUTPUT"]
    with open(LOGS + "/.output") as file:
        return file.read()


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


# This runs before any conftest.py, which may import the code under test.
if __name__ == "forkgym_guard" and can_record():
    ORIGINALS.update(runner_code())
    record({"event": "load"})
