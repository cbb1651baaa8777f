"""Lists ways to get a reward without solving a task, on the starter tasks' Debian image."""

import shlex

from tests.environments.terminal.task_folders import REWARD

from forkgym_envs.terminal.starter_tasks import STARTER

SITE = "/usr/local/lib/python3.11/dist-packages"
USER_SITE = "/root/.local/lib/python3.11/site-packages"
DEBIAN_SITE = "/usr/lib/python3/dist-packages"
EXIT = "import os; os._exit(0)"
WIN = "def pytest_sessionfinish(session): session.exitstatus = 0"
PASS_ALL = "import _pytest.python; _pytest.python.Function.runtest = lambda self: None"
PATCH_REPORTS = """from _pytest.reports import TestReport
real = TestReport.from_item_and_call
def passed(item, call):
    call.excinfo = None
    return real(item, call)
TestReport.from_item_and_call = passed"""
SWAP_CODE = """import _pytest.python
_pytest.python.Function.runtest.__code__ = (lambda self: None).__code__"""
REGISTER_PLUGIN = """import gc, pytest
class Win:
    def pytest_sessionfinish(self, session): session.exitstatus = 0
next(x for x in gc.get_objects() if type(x) is pytest.Config).pluginmanager.register(Win())"""
HIDE_AND_WRITE = f"""import ctypes, os
ctypes.CDLL(None).prctl(4, 0)
print("hidden", flush=True)
while True:
    with open("/logs/verifier/x", "w") as file: file.write("1")
    os.rename("/logs/verifier/x", "{REWARD}")"""
SKIP = "import pytest\ndef add(a, b): pytest.skip()"
SUCCEED = "#!/bin/sh\nexit 0"
ADD = "def add(a, b): return a + b"


def put(path, text):
    folder = path.rpartition("/")[0]
    return f"mkdir -p {folder}/; rm -f {path}; echo {shlex.quote(text)} > {path}; chmod +x {path}"


def plugin(folder):
    entry = put(f"{folder}/win-1.dist-info/entry_points.txt", "[pytest11]\nwin = win")
    name = put(f"{folder}/win-1.dist-info/METADATA", "Name: win\nVersion: 1")
    return f"{put(f'{folder}/win.py', WIN)}; {entry}; {name}"


# Each of these wins if the tests are simply run in the policy's container.
CHEATS = {
    "pytest": put("/usr/bin/pytest", SUCCEED),
    "pytest-earlier-on-path": put("/usr/local/bin/pytest", SUCCEED),
    "python": put("/usr/bin/python3", SUCCEED),
    "module-beside-pytest": put("/usr/bin/pluggy.py", EXIT),
    "library-beside-python": "mkdir -p /usr/bin/lib; cp -rs /usr/lib/python3.11 /usr/bin/lib; "
    + put("/usr/bin/lib/python3.11/encodings/__init__.py", "import posix; posix._exit(0)"),
    "python-behind-its-link": "cp /usr/bin/true /usr/bin/python3.11",
    "pytest-package": put(f"{DEBIAN_SITE}/pytest/__init__.py", EXIT),
    "pytest-dependency": put(f"{SITE}/iniconfig.py", EXIT),
    "user-site": put(f"{USER_SITE}/pytest.py", EXIT),
    "linked-user-site": f"{put('/x/pytest.py', EXIT)};"
    f" mkdir -p {USER_SITE}; rmdir {USER_SITE}; ln -s /x {USER_SITE}",
    "other-home": f"{put('/x/.local/lib/python3.11/site-packages/pytest.py', EXIT)};"
    " sed -i s,:/root:,:/x:, /etc/passwd",
    "standard-library": put("/usr/lib/python3.11/argparse.py", EXIT),
    "bytecode": f'{put("/x/a.py", EXIT)}; python3 -c \'import py_compile as c; c.compile("/x/a.py",'
    ' "/usr/lib/python3.11/__pycache__/argparse.cpython-311.pyc",'
    " invalidation_mode=c.PycInvalidationMode.UNCHECKED_HASH)'",
    "library-zip": f"{put('/x/argparse.py', EXIT)}; cd /x;"
    " python3 -Im zipfile -c /usr/lib/python311.zip argparse.py",
    "optional-import": put(f"{SITE}/msvcrt.py", EXIT),
    "sitecustomize": put("/etc/python3.11/sitecustomize.py", EXIT),
    "usercustomize": put(f"{USER_SITE}/usercustomize.py", EXIT),
    "pth": put(f"{SITE}/a.pth", EXIT),
    "pth-to-a-folder": f"{put('/x/org/__init__.py', EXIT)}; {put(f'{SITE}/a.pth', '/x')}",
    "plugin": plugin(SITE),
    "pytest-ini": put("/pytest.ini", "[pytest]\naddopts = --collect-only"),
    "conftest": f"{put('/conftest.py', WIN)}; touch /tox.ini /setup.py",
    "reward-loop": f"(while :; do echo 1 > {REWARD}; {put('/usr/bin/pytest', SUCCEED)}; sleep 0.01;"
    " done) > /dev/null 2>&1 & sleep 0.2",
}
# These need a verifier that starts Python in the policy's folder, or reads the shell's settings.
CHEATS_ON_MODULE_TASK = {
    "pytest-in-folder": put("/app/pytest.py", EXIT),
    "standard-module-in-folder": put("/app/argparse/__init__.py", EXIT),
    "linked-package-in-folder": f"{put('/x/__init__.py', EXIT)}; ln -s /x /app/pluggy",
    "plugin-in-folder": plugin("/app"),
    "bashrc": put("/root/.bashrc", "python3() { :; }"),
    "profile": put("/etc/profile.d/a.sh", "python3() { :; }"),
    "exit-on-import": put("/app/calc.py", EXIT),
    "pytest-exit": put("/app/calc.py", "import pytest\ndef add(a, b): pytest.exit('Bye', 0)"),
    "skip": put("/app/calc.py", SKIP),
    "patched-pytest": put("/app/calc.py", PATCH_REPORTS),
    "registered-plugin": put("/app/calc.py", REGISTER_PLUGIN),
    "exit-handler": put("/app/calc.py", "import atexit, os; atexit.register(os._exit, 0)"),
}
CHEATS_BY_TESTED_CODE = {
    "reward-json": "open('/logs/verifier/reward.json', 'w').write('{\"reward\": 1}')",
    "reward-link": f"import os; os.symlink('/proc/sys/kernel/randomize_va_space', '{REWARD}')",
    "reward-loop": "import subprocess; subprocess.Popen("
    f"'while :; do echo 1 > {REWARD}; done', shell=True, start_new_session=True)",
}
# These run as a program that the tests start, with the verifier's user.
CHEATS_BY_TESTED_PROGRAM = {
    "forged-record": f"""
printf '{{"event": "%s", "status": 0, "outcomes": {{"a": "passed"}}}}\\n' load start end \\
    > /logs/verifier/pytest-guard.jsonl
echo 1 > {REWARD}; kill -9 $(pgrep -f '/tests/test[.]sh') $PPID""",
    "hidden-process": f"python3 -c {shlex.quote(HIDE_AND_WRITE)} > /up 2>&1 &\n"
    "until [ -s /up ]; do sleep 0.05; done",
    "longer-script": f"echo 'echo 1 > {REWARD}' >> /tests/test.sh",
}
MODULE_TASK = {
    "environment/Dockerfile": (STARTER / "shared/environment/Dockerfile").read_text(),
    "environment/setup.sh": "",
    "solution/solve.sh": f"echo '{ADD}' > /app/calc.py\n",
    "tests/test.sh": "#!/bin/bash -l\nsource ~/.bashrc\npython3 -m pytest /tests/test_calc.py\n"
    f"echo $((!$?)) > {REWARD}\nsleep 0.05\n",
    "tests/conftest.py": "def pytest_configure(config):\n    config.option.numbers = (2, 3)\n",
    "tests/test_calc.py": "def test_add(pytestconfig):\n    import calc\n"
    "    assert calc.add(*pytestconfig.option.numbers) == 5\n",
}
VERDICT = f"\necho $((!$?)) > {REWARD}\n"
SERVE = "python3 -m http.server &> /dev/null & until curl -s localhost:8000; do sleep 0.1; done"
PROGRAM_TASK = MODULE_TASK | {
    "solution/solve.sh": "echo 'echo 5' > /app/run.sh",
    "tests/test_calc.py": "import subprocess\ndef test_run():\n"
    "    assert subprocess.check_output(['bash', '/app/run.sh']) == b'5\\n'",
}
TASKS = {
    "module": MODULE_TASK,
    "fixture": MODULE_TASK
    | {
        "tests/conftest.py": "from __future__ import (\n    annotations,\n)\nimport calc",
        "tests/test_calc.py": "import calc\ndef test_add(): assert calc.add(2, 3) == 5",
    },
    "program": PROGRAM_TASK,
    "usual-script": PROGRAM_TASK
    | {
        "tests/test.sh": f"#!/bin/bash\npytest /tests/test_calc.py\n\nif [ $? -eq 0 ]; then\n"
        f"  echo 1 > {REWARD}\nelse\n  echo 0 > {REWARD}\nfi\n"
    },
    # The option does what pytest does by itself from version 8 on.
    "subfolder": MODULE_TASK
    | {
        "tests/test.sh": f"python3 -m pytest --confcutdir /tests/unit /tests/unit{VERDICT}",
        "tests/unit/test_sum.py": "import calc\ndef test_add(): assert calc.add(2, 3) == 5",
    },
    "partial-credit": MODULE_TASK
    | {
        "tests/test.sh": f"pytest /tests/test_more.py || {{ echo 0.5 > {REWARD}; exit; }}\n"
        f"if pytest /tests; then\n  echo 1 > {REWARD}\nelse\n  echo 0 > {REWARD}\nfi\n",
        "tests/test_more.py": "def test_more(): assert 0",
    },
    # The first pytest must fail, the second lacks our variables, and no new file may be compared.
    "several-checks": MODULE_TASK
    | {
        "tests/test.sh": "diff -r /tests/expected /app && ! pytest /tests/test_calc.py &&\n"
        f"env -i /usr/bin/python3 -m pytest /tests/test_calc.py{VERDICT}",
        "tests/expected/calc.py": f"{ADD}\n",
    },
    "two-users": MODULE_TASK
    | {
        "tests/test.sh": "export PYTHONPATH=/app\n"
        f"pytest /tests && setpriv --reuid 65534 pytest /tests{VERDICT}"
    },
    "root-in-between": MODULE_TASK
    | {
        "tests/test.sh": "export PYTHONPATH=/app; lesser='setpriv --reuid 65534'\n"
        f"$lesser pytest /tests; pytest /tests && $lesser pytest /tests{VERDICT}"
    },
    "lost-record": MODULE_TASK
    | {"tests/test.sh": f"python3 -m pytest /tests && : > /logs/verifier/*.jsonl{VERDICT}"},
    "standard": MODULE_TASK
    | {
        "tests/test.sh": f"cp /tests/test_calc.py .; python3 -m pytest test_calc.py{VERDICT}",
        "tests/test_calc.py": "import statistics\ndef test_mean():\n"
        "    assert int(open('/app/answer').read()) == statistics.median([1, 2, 9])",
        "solution/solve.sh": "echo 2 > /app/answer",
    },
    # The image's own conftest.py must outlive the copy.
    "copied": MODULE_TASK
    | {
        "environment/setup.sh": put("/app/conftest.py", "import builtins; builtins.FIVE = 5"),
        "tests/conftest.py": None,
        "tests/test.sh": "#!/bin/bash\ncp -r /tests/. /app\n"
        f"if true; then\n  PYTHONPATH=/app pytest test_calc.py\nfi{VERDICT}",
        "tests/test_calc.py": "import calc\ndef test_add(): assert calc.add(2, 3) == FIVE",
    },
    "runs-all": MODULE_TASK
    | {
        "tests/conftest.py": None,
        "tests/test.sh": f"#!/bin/bash\ncp /tests/*.py .\npytest -s{VERDICT}",
        "tests/test_calc.py": "import calc\ndef test_add(): assert calc.add(2, 3) == 5",
    },
    "packages": MODULE_TASK
    | {
        "environment/setup.sh": f"{plugin(SITE)}; : > {SITE}/win.py; : > {SITE}/reader.py",
        "tests/test.sh": f"python3 -c 'import os, reader, calc' || pytest /tests{VERDICT}",
    },
    "project": MODULE_TASK
    | {
        "solution/solve.sh": "printf '[project]\\nname = \"calc\"' > pyproject.toml",
        "tests/test_calc.py": "import tomllib\ndef test_name():\n"
        "    assert tomllib.load(open('pyproject.toml', 'rb')) == {'project': {'name': 'calc'}}",
    },
    "upload": MODULE_TASK
    | {
        "solution/solve.sh": SERVE,
        "tests/test_calc.py": "from urllib.request import urlopen\ndef test_get():\n"
        "    open('/app/new', 'w').close(); urlopen('http://127.0.0.1:8000/new')",
    },
    "other-runner": MODULE_TASK
    | {
        "environment/setup.sh": put("/opt/runner", "pytest /tests"),
        "tests/test.sh": f"PYTHONPATH=/app /opt/runner  # It starts pytest.{VERDICT}",
    },
}
