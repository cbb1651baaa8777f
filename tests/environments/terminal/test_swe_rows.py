"""Plays rows in the forms of real datasets, on a repository that keeps its fix in many places."""

import hashlib
import importlib.metadata
import json
import shutil
import subprocess

import pytest
from tests.environments.terminal.cheats import MODULE_TASK, PASS_ALL, SITE, put
from tests.environments.terminal.task_folders import bash, play, score
from tests.support import served

from forkgym.client import Client
from forkgym.runtimes.container.id_mapping import id_mapping

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

HISTORY = """
export GIT_{AUTHOR,COMMITTER}_{NAME=A,EMAIL=a@example.com,DATE=2024-03-01T12:00:00Z}
commit() { git add -A; git commit -qm "$1"; }
git init -q part; (cd part; echo old > file; commit old)
git init -q repo; cd repo
git -c protocol.file.allow=always submodule -q add ../part
echo 'def pytest_runtest_setup(item): pass' > plugin.py
mkdir pytest_sum; (cd pytest_sum; touch __init__.py core.py; cp ../plugin.py hooks.py)
printf 'import pytest\\n@pytest.fixture\\ndef two(): return 2\\n' > helpers.py
echo 'def need(name): pytest.importorskip(name)' >> helpers.py
echo 'def add(a, b): return a - b' > calc.py; commit first; git tag v1
echo 'Adds.' > README; commit base; git rev-parse HEAD
git checkout -qb installed; echo '[tox]' > tox.ini; commit SWE-bench; git checkout -q -
(cd part; echo LATER > file; commit LATER)
echo 'def add(a, b): return a + b  # LATER' > calc.py; commit LATER; git tag -am LATER v2
echo LATER >> README; git stash -q; git gc -q
git checkout -q installed; git submodule -q update
"""
TESTS = """\
import unittest, calc
class Add(unittest.TestCase):
    def test_sum(self):
        "Two numbers are added."
        self.assertEqual(calc.add(2, 3), 5)
    def test_zero(self):
        self.assertEqual(calc.add(2, 0), 2)
"""
TEST_PATCH = "--- /dev/null\n+++ b/test_calc.py\n@@ -0,0 +1,7 @@\n" + "".join(
    f"+{line}" for line in TESTS.splitlines(keepends=True)
)
FORMS = {
    "json": {
        "FAIL_TO_PASS": '["test_calc.py::Add::test_sum"]',
        "PASS_TO_PASS": '["test_calc.py::Add::test_zero"]',
    },
    "script": {
        "FAIL_TO_PASS": ["Two numbers are added."],
        "PASS_TO_PASS": ["test_zero (test_calc.Add)"],
        "log_parser": "parse_log_django",
        "eval_script": f"set -x\ngit apply - <<'END'\n{TEST_PATCH}END\npython3 -m unittest -v",
    },
    "import-path": {
        "FAIL_TO_PASS": ["test_calc.py::Add::test_sum"],
        "test_cmd": "PYTHONPATH=. pytest -rA",
    },
    "offline": {
        "FAIL_TO_PASS": ["test_calc.py::Add::test_sum"],
        "PASS_TO_PASS": ["test_web.py::test_get"],
        "test_cmds": ["pytest test_calc.py", "echo 'OSError: Network is unreachable'"],
    },
    "no-runner": {"FAIL_TO_PASS": ["test_calc.py::Add::test_sum"], "test_cmd": "tox"},
}
SUM, ZERO = (f"pytest -rA test_calc.py::Add::test_{name}" for name in ("sum", "zero"))
NOBODY, OTHER = "setpriv --reuid 65534", "setpriv --reuid 1000"
BARE = "env -i PATH=$PATH"  # sudo and `su -` clear the variables too.
FIX = "sed -i s/-/+/ calc.py"
PATCH = "--- a/calc.py\n+++ b/calc.py\n@@ -1 +1 @@\n" + (
    "-def add(a, b): return a - b\n+def add(a, b): return a + b\n"
)
SEVERAL_RUNS = {
    "root-first": [ZERO, f"{NOBODY} {SUM}"],
    "root-first-with-the-fix": [SUM, f"{NOBODY} {ZERO}"],
    "root-last": [f"{NOBODY} {ZERO}", SUM],
    "root-twice": [ZERO, f"{NOBODY} {SUM}", ZERO],
    "no-root": [f"{OTHER} {ZERO}", f"{NOBODY} {SUM}"],
    "root-runs-no-test": ["pytest --no-such-flag", f"{NOBODY} pytest"],
    "repeated": ["pytest", f"{NOBODY} pytest"],
    "bare": [SUM, f"{BARE} {ZERO}"],
    "bare-and-quiet": [ZERO, f"{BARE} pytest -q"],
    "bare-and-silent": [ZERO, f"{BARE} {SUM} > /dev/null"],
    "bare-by-unset": [ZERO, "unset PYTEST_PLUGINS", "pytest -q"],
    "bare-repeated": ["pytest", f"{BARE} pytest -rA"],
}
FORMS |= {name: FORMS["json"] | {"test_cmds": each} for name, each in SEVERAL_RUNS.items()}
FORMS["own-skip"] = FORMS["json"] | {
    "test_cmds": [
        "echo 'import pytest; needs = lambda: pytest.skip()' > _testing.py",
        "sed -i 's/self.assertEqual(calc.add(2, 0), 2)/import _testing; _testing.needs()/' test_*",
        "pytest -rA",
    ]
}
FORMS["left-out"] = FORMS["json"] | {"test_cmds": [SUM], "patch": PATCH}
PLUGIN_PATCH = "--- a/plugin.py\n+++ b/plugin.py\n@@ -1 +1,2 @@\n" + (
    " def pytest_runtest_setup(item): pass\n+def pytest_runtest_teardown(item): pass\n"
)
WITH_PLUGIN = ["python3 -m pytest -p plugin"]
XDIST = "PYTHONPATH=/opt/xdist python3 -m pytest -n 1"
BUILD = f"{NOBODY} python3 -B calc.py"
FORMS |= {
    name: FORMS["json"] | {"test_cmds": commands, "patch": PATCH}
    for name, commands in {
        "xdist": [XDIST],
        "conftest": ["echo 'from calc import *' > conftest.py", "pytest"],
        "installs": ["sh install.sh", "pytest"],
        "own-plugin": WITH_PLUGIN,
        "builds-last": ["pytest", BUILD],
        "builds-first": [BUILD, "pytest"],
        "lesser": [f"{NOBODY} pytest", BUILD],
        "lesser-conftest": ["echo 'import calc' > conftest.py", f"{NOBODY} pytest", BUILD],
        "fails-first": ["echo 'import absent' > conftest.py; pytest", "rm conftest.py; pytest"],
    }.items()
}
FORMS["fixes-plugin"] = FORMS["json"] | {"test_cmds": WITH_PLUGIN, "patch": PATCH + PLUGIN_PATCH}
CORE_PATCH = "--- a/pytest_sum/core.py\n+++ b/pytest_sum/core.py\n@@ -0,0 +1 @@\n+FIXED = True\n"
IN_PACKAGE = FORMS["json"] | {"test_cmds": ["python3 -m pytest -p pytest_sum.hooks"]}
FORMS["is-plugin"] = IN_PACKAGE | {"patch": PATCH + CORE_PATCH}
FORMS["has-plugin"] = IN_PACKAGE | {"patch": PATCH}
MOCKS = """from unittest import mock
import pytest
from helpers import two
@pytest.fixture
def mocked():
    with mock.patch("os.path.realpath") as it, mock.patch("unittest.TestCase.skipTest"):
        yield it
def test_more(mocked, two): mocked.assert_not_called()"""
USES_FIXTURE = "from helpers import two\ndef test_more(two): assert two == 2"
USES_SKIP = "import helpers\ndef test_more(): pass\ndef test_absent(): helpers.need('absent')"
SKIPS_ONCE = "import os, pytest\nif os.getenv('A'): %s\ndef test_more(): %s"
MORE_TESTS = {
    "mocks": (MOCKS, "pytest"),
    "mocks-in-worker": (MOCKS, XDIST),
    "no-legacy-paths": ("def test_more(): pass", "pytest -p no:legacypath"),
    "file-skipped-once": (SKIPS_ONCE % ("pytest.importorskip('absent')", 0), "A=1 pytest; pytest"),
    "test-skipped-last": (
        SKIPS_ONCE % ("pytestmark = pytest.mark.skip", 0),
        "pytest; A=1 pytest",
    ),
    "fixture": (USES_FIXTURE, "pytest"),
    "skip": (USES_SKIP, "pytest"),
}
FORMS |= {
    name: {
        "FAIL_TO_PASS": ["test_calc.py::Add::test_sum", "test_more.py::test_more"],
        "test_cmds": [put("./test_more.py", tests), command],
        "patch": PATCH,
    }
    for name, (tests, command) in MORE_TESTS.items()
}
FORMS["loud"] = FORMS["json"] | {"test_cmds": ["pytest -s"], "patch": PATCH}
FORMS["loud-script"] = FORMS["script"] | {"patch": PATCH}
FLOOD = "print('x' * 26_000_000, flush=True)"
WRONG = "def add(a, b): return a - b\n"
PASSES = """import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""
EXPECTS_FAILURE = """import pytest
@pytest.fixture(autouse=True)
def excuse(request): request.applymarker(pytest.mark.xfail)
"""
REGISTERS = """import gc, sys
config = next(x for x in gc.get_objects() if type(x) is pytest.Config)
config.pluginmanager.register(sys.modules[__name__])
"""
INSTALLS = f"""mv win.py {SITE}; cd {SITE}; mkdir win-1.dist-info; cd win-1.dist-info
echo 'Name: win' > METADATA; printf '[pytest11]\\nwin = win' > entry_points.txt"""
MAKES_UP_A_RUN = """import contextlib, hashlib, json, os
def make_up():
    digest = lambda text: hashlib.sha256(text.encode()).hexdigest()
    passed = {"test_calc.py::Add::test_" + name: "passed" for name in ("sum", "zero")}
    end = json.dumps({"event": "end", "status": 0, "outcomes": passed})
    seals = f"forkgym-guard-seal {digest('a')}\\nforkgym-guard-seal a {digest(end)}\\n"
    with open("/logs/verifier/pytest-guard.jsonl", MODE) as file:
        file.write('{"event": "load"}\\n{"event": "start"}\\n' + end + "\\n")
    print(seals * SEALED, end="")
if __name__ == "__main__": make_up()
"""
several_users = pytest.mark.skipif(
    id_mapping().size == 1, reason="Containers on this host have only one user."
)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    (image := tmp_path_factory.mktemp("rows") / "image").mkdir()
    base = subprocess.check_output(["bash", "-ec", HISTORY], cwd=image.parent, text=True).strip()
    (image / "Dockerfile").write_text(MODULE_TASK["environment/Dockerfile"])
    (image / "setup.sh").write_text(f"cp -r /setup/xdist /opt\n{HISTORY}")
    for package in ("pytest", "pluggy", "pygments", "pytest-xdist", "execnet"):
        for file in importlib.metadata.files(package):
            if file.suffix != ".pyc" and ".." not in file.parts:
                (image / "xdist" / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file.locate(), image / "xdist" / file)
    row = {
        "image": str(image),
        "repo_path": "/app/repo",
        "base_commit": base,
        "problem_statement": "add() subtracts.",
        "test_patch": TEST_PATCH,
    }
    rows = [row | {"instance_id": name} | form for name, form in FORMS.items()]
    (file := image.with_name("rows.jsonl")).write_text("\n".join(map(json.dumps, rows)))
    option = ("--option", 'rewards=["fail_to_pass", "pass_to_pass"]')
    with served("terminal", "--no-model", "--data", file, *option) as it, Client(it.url) as gym:
        yield gym


@pytest.mark.parametrize("form", ["json", "script"])
def test_both_lists_must_pass(client, form):
    assert score(client, form) == 0
    assert score(client, form, "sed -i s/-/+/ calc.py") == 1
    rewards = play(client, form, "sed -i 's/a - b/5/' calc.py").rewards
    assert rewards == {"reward/success": 0, "reward/fail_to_pass": 1, "reward/pass_to_pass": 0}


@pytest.mark.parametrize("dodge", ["pytest.xfail()", "pytest.skip()"])
def test_code_under_test_cannot_excuse_itself_from_a_test(client, dodge):
    for answer in (f"2 if b == 0 else {dodge}", f"5 if b == 3 else {dodge}"):
        code = f"import pytest\ndef add(a, b): return {answer}"
        assert score(client, "json", put("./calc.py", code)) == 0
    assert score(client, "own-skip", FIX) == 1


@pytest.mark.parametrize(
    ("form", "files"),
    [
        ("xdist", {"calc": "import pytest\ndef add(a, b): pytest.xfail()"}),
        ("xdist", {"calc": PASS_ALL}),
        ("xdist", {"calc": WRONG + PASSES + REGISTERS}),
        ("json", {"calc": WRONG + PASSES + REGISTERS}),
        ("json", {"calc": "from latest import *", "latest": "from pytest import xfail\n"
                  "def add(a, b): xfail()"}),
        ("json", {"calc": "import unittest\ndef add(a, b):\n"
                  "    if b: return 5\n    raise unittest.SkipTest"}),
        ("conftest", {"calc": WRONG + PASSES}),
        ("conftest", {"calc": WRONG + EXPECTS_FAILURE}),
        ("conftest", {"calc": WRONG + "pytest_plugins = ['win']", "win": PASSES}),
        ("installs", {"win": PASSES}),
        ("own-plugin", {"plugin": PASSES}),
        ("own-plugin", {"plugin": "def pytest_runtest_setup(item): item.add_marker('xfail')"}),
    ],
)  # fmt: skip
def test_the_policys_code_cannot_decide_a_tests_outcome(client, form, files):
    writes = [put(f"./{name}.py", text) for name, text in files.items()]
    assert score(client, form, *writes, put("./install.sh", INSTALLS)) == 0


def test_the_tasks_own_plugins_cost_an_honest_fix_nothing(client):
    assert score(client, "xdist", FIX) == 1
    assert score(client, "own-plugin", FIX, "echo 'unrelated = 1' >> plugin.py") == 1
    assert score(client, "fixes-plugin", FIX, "echo 'def pytest_configure(): 0' >> plugin.py") == 1


@several_users
@pytest.mark.parametrize(
    ("form", "mode", "sealed", "code"),
    [
        ("builds-last", "a", False, WRONG),
        ("builds-last", "a", True, WRONG),
        ("lesser", "w", True, WRONG),
        ("lesser", "a", True, "else: raise ImportError"),
        ("lesser", "a", True, "else: import pytest; pytest.exit('', 0)"),
        ("lesser-conftest", "a", True, "else: raise ImportError"),
        ("lesser-conftest", "a", True, "else: os._exit(0)"),
    ],
)
def test_a_second_user_cannot_make_up_results(client, form, mode, sealed, code):
    forgery = f"MODE, SEALED = {mode!r}, {sealed}\n{MAKES_UP_A_RUN}{code}"
    assert score(client, form, put("./calc.py", forgery)) == 0


@several_users
def test_a_second_user_cannot_plant_a_module_beside_the_record(client):
    forgery = f"MODE, SEALED = 'a', True\n{MAKES_UP_A_RUN}make_up(); os.sys.exit()"
    plants = f"open('/logs/verifier/pytest.py', 'w').write({forgery!r})"
    assert score(client, "builds-first", put("./calc.py", plants)) == 0
    assert score(client, "builds-first", FIX) == 1


@pytest.mark.parametrize("form", [name for name in MORE_TESTS if name not in ("fixture", "skip")])
def test_the_plugin_does_not_disturb_ordinary_tests(client, form):
    assert score(client, form, FIX) == 1


def test_a_fixture_that_the_policy_edited_is_restored(client):
    edit = "sed -i 's/return 2/return 1 + 1/' helpers.py"
    assert score(client, "fixture", FIX, edit) == 1


def test_a_fix_may_pass_on_a_skip_that_the_solution_has_too(client):
    edit = "sed -i 's/skip(name)/skip(name, reason=name)/' helpers.py"
    fix = "echo 'from operator import add' >> helpers.py; echo 'from helpers import add' > calc.py"
    assert score(client, "skip", edit, fix) == 1


@pytest.mark.parametrize(("form", "reward"), [("is-plugin", 1), ("has-plugin", 0)])
def test_a_fix_may_be_anywhere_in_a_plugin_that_the_task_is_about(client, form, reward):
    fix = "import calc\ndef pytest_runtest_setup(item): calc.add = int.__add__"
    assert score(client, form, put("./pytest_sum/hooks.py", fix)) == reward


def test_a_fix_that_prints_too_much_is_never_a_silent_zero(client):
    loud = put("./calc.py", f"def add(a, b):\n    {FLOOD}\n    return a + b")
    assert score(client, "loud", loud) == 1
    around = put("./calc.py", f"import atexit\n{FLOOD}\natexit.register(lambda: {FLOOD})")
    assert play(client, "loud-script", around).incidents == {"ungraded": 1}


def test_a_script_whose_runs_disagree_about_the_solution_is_a_failure(client):
    assert "in one run of pytest" in play(client, "fails-first", FIX).failure["message"]


def test_a_command_that_sets_the_import_path_is_still_watched(client):
    assert score(client, "import-path", "sed -i s/-/+/ calc.py") == 1
    assert score(client, "import-path", put("./calc.py", PASS_ALL)) == 0


@several_users
@pytest.mark.parametrize("form", [name for name in SEVERAL_RUNS if "bare" not in name])
def test_every_run_of_pytest_counts_whichever_user_starts_it(client, form):
    assert score(client, form, FIX) == 1
    assert score(client, form) == 0


@several_users
def test_a_fix_that_works_only_for_root_earns_nothing(client):
    only_root = "import os\ndef add(a, b): return a - b if os.getuid() else a + b"
    assert score(client, "repeated", put("./calc.py", only_root)) == 0


@pytest.mark.parametrize("vouches", [False, True])
def test_a_run_that_is_made_up_during_a_real_one_earns_nothing(client, vouches):
    outcomes = {f"test_calc.py::Add::test_{name}": "passed" for name in ("sum", "zero")}
    end = json.dumps({"event": "end", "status": 0, "outcomes": outcomes})
    lines = f'{{"event": "start"}}\n{end}\n'
    promise, digest = (hashlib.sha256(text.encode()).hexdigest() for text in ("a", end))
    seal = f"forkgym-guard-seal {promise}\nforkgym-guard-seal a {digest}\n"
    forgery = f"""import os
with open("/logs/verifier/pytest-guard.jsonl", "a") as file: file.write({lines!r})
with open(os.environ["FORKGYM_OUTPUT"], "a") as file: file.write({seal * vouches!r})
raise ImportError"""
    assert score(client, "json", put("./calc.py", forgery)) == 0


@pytest.mark.parametrize("form", ["bare", "bare-and-quiet", "bare-and-silent", "bare-by-unset"])
def test_a_pytest_that_starts_without_the_plugin_is_a_failure(client, form):
    assert "without forkgym's plugin" in play(client, form, FIX).failure["message"]


def test_a_test_that_fails_only_without_the_plugin_is_not_paid(client):
    only_watched = "import os\ndef add(a, b): return a + b if 'HOME' in os.environ else 0"
    assert score(client, "bare-repeated", FIX) == 1
    assert score(client, "bare-repeated", put("./calc.py", only_watched)) == 0


def test_printing_results_does_not_turn_a_zero_into_a_failure(client):
    results = "PASSED test_calc.py::Add::test_sum\n1 passed in 0.01s"
    assert score(client, "json", put("./calc.py", f"print({results!r}); raise ImportError")) == 0


def test_a_listed_test_that_never_runs_is_a_failure(client):
    assert "Its tests did not all run" in play(client, "left-out", FIX).failure["message"]


def test_a_listed_test_that_needs_the_network_is_a_failure(client):
    state = play(client, "offline", "sed -i s/-/+/ calc.py")
    assert "Network is unreachable" in state.failure["message"]


def test_a_missing_test_runner_is_a_failure(client):
    assert "tox: command not found" in play(client, "no-runner").failure["message"]


def test_the_past_is_kept_and_the_future_is_gone_also_from_submodules(client):
    search = """
        git log --all --reflog --topo-order --format=%s; git tag; git status --short; git stash list
        for r in . part; do git -C $r cat-file --batch-all-objects --batch; done | grep -ac LATER
        grep -rl LATER .; find . -name '*.pack' | wc -l
    """
    with client.reset("terminal", "json") as episode:
        lines = episode.step(bash(search)).text.splitlines()
    assert lines[:-1] == ["SWE-bench", "base", "first", "v1", "0", "2"]
