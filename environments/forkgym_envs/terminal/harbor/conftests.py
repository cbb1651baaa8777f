"""Adds our pytest plugin to the conftest.py files of a Harbor task's tests."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from forkgym_envs.terminal.grading.guard_loading import GUARD_SOURCE
from forkgym_envs.terminal.grading.script_analysis import RUNS_PYTEST

COPIES_TESTS = re.compile(r"\b(?:cp|mv|rsync)\b.*(?:/tests|TEST_DIR\}?)\"?(?:/\.?|/\*\S*)?\"?\s")
TESTS_FOLDER = r"(?<![\w./}])/tests\b|\bTEST_DIR\b"
INSTALLS = re.compile(r"\b(?:install|add)\b[^\n;&|]*|(?:-w|--with) +\S+")
# After these, pytest would still be told to load the plugin, and would fail to import it.
IGNORES_IMPORT_PATH = re.compile(r"\btox\b|(?:unset|-u) .*PYTHONPATH|python[\d.]* +-\w*[IE]")
TEST = re.compile(rb"\bdef test")
FUTURE_IMPORT = re.compile(rb"^from __future__ import (?:\([^)]*\))?.*", re.M)
# These two go around the task's own conftest.py, whose hook of the same name must still be called.
LOAD_GUARD = f"""
_forkgym_guard = vars(__import__("sys")).setdefault("forkgym_guard", {{}})
if not _forkgym_guard and __import__("sys").version_info >= (3, 5):
    _forkgym_guard["__name__"] = "forkgym_guard"
    exec({GUARD_SOURCE!r}, _forkgym_guard)
"""
START_GUARD = """

def pytest_configure(config, _tasks_own_hook=globals().get("pytest_configure")):
    if "guard_session" in _forkgym_guard:
        _forkgym_guard["guard_session"](config, tests_write_reward={tests_write_reward})
    if _tasks_own_hook:
        _tasks_own_hook(*[config][: _tasks_own_hook.__code__.co_argcount])
"""


def guarded_conftests(tests: Path | None, script: str, test_source: str) -> dict[str, bytes]:
    """Return the files to write. No new one is made where it could take the place of another.

    From version 8 on, pytest reads no conftest.py above the folder of the tests that it is given.
    So each subfolder that the script names gets one too, unless it holds only data.
    """
    if not tests or "pytest" not in script + test_source:
        return {}
    start = START_GUARD.format(tests_write_reward=writes_reward(test_source))
    words = re.findall(r"[\w.+-]+", script)
    with_tests = (f for f in tests.rglob("*.py") if f.is_file() and TEST.search(f.read_bytes()))
    folders = {each for file in with_tests for each in file.relative_to(tests).parents}
    named = {tests / each for each in folders if set(each.parts) <= set(words)}
    imports_conftest = re.search(r"\b(?:import|from) +conftest\b", test_source)
    files = {}
    for folder in sorted({tests, *named}):
        if (file := folder / "conftest.py").exists():
            own = file.read_bytes().removeprefix(codecs.BOM_UTF8)
        elif _is_used_whole(folder.relative_to(tests), script) or (
            imports_conftest and folder != tests
        ):
            continue
        else:
            own = b""
        top = max((found.end() for found in FUTURE_IMPORT.finditer(own)), default=0)
        guarded = own[:top] + LOAD_GUARD.encode() + own[top:] + start.encode()
        files[f"/tests/{file.relative_to(tests)}"] = guarded
    return files


def writes_reward(test_source: str) -> bool:
    return bool(re.search(r"reward\.(txt|json)", test_source))


def runs_copied_tests(script: str) -> bool:
    """Return whether pytest may run tests away from our conftest.py, but with our variables."""
    text = re.sub(r"(?m)^\s*#.*$", "", script.replace("\\\n", " "))
    calls = RUNS_PYTEST.findall(INSTALLS.sub("", text))
    runs_elsewhere = any(not re.search(TESTS_FOLDER, arguments) for arguments in calls)
    copies = re.search(TESTS_FOLDER, text) and re.search(r"\b(?:cp|mv|rsync|tar|cat)\b", text)
    return bool(runs_elsewhere and copies) and not IGNORES_IMPORT_PATH.search(text)


def _is_used_whole(folder: Path, script: str) -> bool:
    """Return whether the script copies or compares the folder, so that a new file would show."""
    copies = " ".join(re.findall(r"\b(?:cp|mv|rsync|diff +-\w*r\w*)\b.*", script))
    return bool(COPIES_TESTS.search(script)) or any(f"/{name}" in copies for name in folder.parts)
