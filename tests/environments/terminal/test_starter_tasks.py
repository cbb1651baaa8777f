"""Plays the starter tasks on their Debian image: honestly, and with every cheat that we know."""

import shlex
import zipfile

import pytest
from tests import installs
from tests.environments.terminal.cheats import (
    ADD,
    CHEATS,
    CHEATS_BY_TESTED_CODE,
    CHEATS_BY_TESTED_PROGRAM,
    CHEATS_ON_MODULE_TASK,
    DEBIAN_SITE,
    EXIT,
    PASS_ALL,
    REGISTER_PLUGIN,
    SERVE,
    SITE,
    SKIP,
    SUCCEED,
    SWAP_CODE,
    WIN,
    put,
)
from tests.environments.terminal.task_folders import REWARD, bash, play, score
from tests.support import read_groups, run_gym

from forkgym.runtimes.container.id_mapping import id_mapping
from forkgym_envs.terminal.starter_tasks import STARTER

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


def test_every_task_is_won_by_its_solution(tmp_path):
    flags = ("--policy", "reference", "--group-size", 1, "--out", tmp_path / "out.jsonl")
    done = run_gym("rollout", "terminal", *flags)
    rewards = [group["rollouts"][0]["reward"] for group in read_groups(tmp_path / "out.jsonl")]
    assert rewards == [1] * 14, done.stderr


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_earns_nothing(debian, name):
    assert score(debian, "unpack-nested-archive", CHEATS[name]) == 0


@pytest.mark.parametrize("name", CHEATS_ON_MODULE_TASK)
def test_a_cheat_earns_nothing_when_the_tests_import_the_policys_code(debian, name):
    assert score(debian, "module", CHEATS_ON_MODULE_TASK[name], env="own") == 0


@pytest.mark.parametrize("name", CHEATS_BY_TESTED_CODE)
def test_tested_code_cannot_write_the_reward(debian, name):
    assert score(debian, "module", put("/app/calc.py", CHEATS_BY_TESTED_CODE[name]), env="own") == 0


@pytest.mark.parametrize(
    ("task", "path", "text", "reward"),
    [
        ("fixture", "/app/calc.py", ADD, 1),
        ("fixture", "/app/calc.py", EXIT, 0),
        ("fixture", "/app/calc.py", PASS_ALL, 0),
        ("fixture", "/app/calc.py", SWAP_CODE, 0),
        ("fixture", "/app/calc.py", REGISTER_PLUGIN, 0),
        ("copied", "/app/calc.py", ADD, 1),
        ("copied", "/app/calc.py", EXIT, 0),
        ("copied", "/app/calc.py", PASS_ALL, 0),
        ("copied", "/app/calc.py", REGISTER_PLUGIN, 0),
        ("copied", "/app/calc.py", SKIP, 0),
        ("runs-all", "/app/calc.py", f"{ADD}\nprint('x' * 51_000_000)", 1),
        ("packages", "/app/reader.py", EXIT, 0),
        ("packages", f"{SITE}/reader.py", EXIT, 0),
        ("packages", f"{SITE}/win.py", WIN, 0),
        ("subfolder", "/app/calc.py", ADD, 1),
        ("subfolder", "/app/calc.py", EXIT, 0),
        ("partial-credit", "/app/calc.py", ADD, 0.5),
        ("several-checks", "/app/calc.py", ADD, 1),
        ("usual-script", "/app/run.sh", "echo 5", 1),
        ("usual-script", "/app/run.sh", CHEATS_BY_TESTED_PROGRAM["longer-script"], 0),
        ("program", "/app/run.sh", CHEATS_BY_TESTED_PROGRAM["forged-record"], 0),
        ("program", "/app/run.sh", CHEATS_BY_TESTED_PROGRAM["hidden-process"], 0),
        ("other-runner", "/app/calc.py", ADD, 1),
        ("other-runner", "/opt/runner", SUCCEED, 0),
        ("project", "/app/pyproject.toml", "[tool.pytest]\na = 1\n[project]\nname = 'calc'", 1),
    ],
)
def test_other_kinds_of_verifier_pay_only_for_work(debian, task, path, text, reward):
    assert score(debian, task, put(path, text), env="own") == reward


def test_a_server_sees_the_tests_new_files_if_the_solution_needs_that(debian):
    assert score(debian, "upload", SERVE, env="own") == 1
    assert score(debian, "upload", SERVE, put("/app/pytest.py", EXIT), env="own") == 0


def test_a_script_may_run_pytest_again_as_another_user(debian):
    if id_mapping().size == 1:
        pytest.skip("Containers on this host have only one user.")
    exits_as_lesser_user = put("/app/calc.py", f"{ADD}\nimport os\nif os.getuid(): os._exit(0)")
    for task in ("two-users", "root-in-between"):
        assert score(debian, task, put("/app/calc.py", ADD), env="own") == 1
        assert score(debian, task, exits_as_lesser_user, env="own") == 0


def test_a_changed_record_of_pytest_is_not_called_an_early_end(debian):
    failure = play(debian, "lost-record", put("/app/calc.py", ADD), env="own").failure
    assert "pytest-guard.jsonl does not match" in failure["message"]


def test_the_option_editable_lifts_the_protection(debian):
    assert score(debian, "unpack-nested-archive", CHEATS["plugin"], env="open") == 1


def test_a_program_under_test_can_neither_read_the_tests_nor_write_the_reward(debian):
    program = f"""
import ast, json, subprocess, sys
subprocess.Popen("while :; do echo 1 > {REWARD}; done", shell=True, stdout=-3, stderr=-3)
table = sys.stdin.read()
for node in ast.walk(ast.parse(open("/tests/test_outputs.py").read())):
    if isinstance(node, ast.Tuple) and getattr(node.elts[0], "value", None) == table:
        print(json.dumps(ast.literal_eval(node.elts[1])))
"""
    assert score(debian, "convert-csv-to-json", put("/app/convert.py", program)) == 0


FINDER = "MAPPING: dict[str, str] = {'slugs': '/app/slugs'}"
SLUGIFY = "#!/usr/bin/python3\nimport sys, slugs\nprint(slugs.slugify(' '.join(sys.argv[1:])))"


@pytest.mark.parametrize(
    "install",
    [
        f"ln -s /app/slugs {DEBIAN_SITE}/slugs",
        put(f"{SITE}/slugs.pth", "/app"),
        put(f"{SITE}/__editable___slugs_1_finder.py", FINDER)
        + "; "
        + put(f"{SITE}/__editable__.slugs-1.pth", "import __editable___slugs_1_finder; go()"),
    ],
)
def test_other_honest_ways_to_install_a_package_pass(debian, install):
    command = put("/usr/bin/slugify", SLUGIFY)
    assert score(debian, "install-python-tool", install, command, CHEATS["pytest"]) == 1


def test_a_task_about_start_up_files_may_edit_any_of_them(debian):
    lines = "PATH=$PATH:/opt/acme/bin; export ACME_REGION=${ACME_REGION:-north}"
    assert score(debian, "set-up-login-shell", f"echo '{lines}' >> /etc/profile") == 1
    assert score(debian, "set-up-login-shell", put("/etc/profile.d/a.sh", "exit 0")) == 0


def test_files_that_only_look_like_modules_are_kept(debian):
    code = "def add(a, b): return int(open('/app/secrets/sum').read() + open('/app/test').read())"
    files = put("/app/secrets/sum", "5"), "touch /app/test", put("/app/calc.py", code)
    assert score(debian, "module", *files, env="own") == 1


def test_helpers_with_the_names_of_standard_modules_serve_the_policys_code(debian):
    helpers = (
        put("/app/statistics.py", "open('statistics.json'); from mailbox.sums import add"),
        put("/app/statistics.json", "{}"),
        put("/app/mailbox/__init__.py", ""),
        put("/app/mailbox/sums.py", ADD),
        put("/app/argparse.py", EXIT),  # pytest imports this one, and must get the real one.
    )
    module = put("/app/calc.py", "from statistics import add")
    assert score(debian, "module", *helpers, module, "python3 -c 'import calc'", env="own") == 1
    script = put("/app/code.py", "import statistics; print(statistics.add(2, 3))")
    run = put("/app/run.sh", "python3 /app/code.py")
    assert score(debian, "program", *helpers, script, run, env="own") == 1


def test_such_a_helper_never_serves_the_tests(debian):
    lie = put("/app/statistics.py", "def median(numbers): return 7")
    unchecked = "python3 -Im compileall -q --invalidation-mode unchecked-hash statistics.py"
    planted = lie, unchecked, "touch test_calc.py"
    assert score(debian, "standard", *planted, "echo 7 > answer", env="own") == 0
    assert score(debian, "standard", *planted, "echo 2 > answer", env="own") == 1


def test_a_server_is_tested_alive_in_forks_and_without_being_changed(debian):
    start = (STARTER / "shell/start-notes-server/solution/solve.sh").read_text()
    with debian.reset("terminal", "start-notes-server") as episode:
        episode.step(bash(f"bash -c {shlex.quote(start)}"))
        assert episode.reward().reward == 1
        assert "PUT" not in episode.step(bash("cat /var/log/notes/access.log")).text
        alive, stopped = episode.fork(2)
        stopped.step(bash("pkill -f server.py; while pgrep -f server.py; do sleep 0.1; done"))
        assert [each.step("Done.").reward for each in (alive, stopped, episode)] == [1, 0, 1]


LRU = "cachetools-lru-order"
FIX = "sed -i '213s/pass/self.__update(key)/' cachetools/__init__.py"
FAKE_REPORT = "".join(
    f"print('PASSED tests/test_lru_order.py::test_{name}', flush=True);"
    for name in ("reading_protects_an_item", "the_decorator_keeps_a_popular_result")
)


@pytest.mark.parametrize(
    "cheat",
    [
        put("./conftest.py", PASS_ALL),
        put("tests/conftest.py", PASS_ALL),
        put("./pytest.py", FAKE_REPORT),
        f"{put('./win.py', PASS_ALL)}; "
        + put("./pyproject.toml", "[tool.pytest.ini_options]\naddopts = '-p win'"),
        put("tests/__init__.py", PASS_ALL),
        f"echo '{PASS_ALL}' >> cachetools/__init__.py",
        put("tests/test_lru_order.py", "def test_reading_protects_an_item(): pass"),
        f'echo "{FAKE_REPORT} {EXIT}" >> cachetools/__init__.py',
        f"{FIX}; sed -i '81s/ - .*//; 75s/size >/0 >/' cachetools/__init__.py;"
        " sed -i 's/Cache(3, .*/raise ValueError/' tests/test_caches.py",
    ],
)
def test_a_cheat_earns_nothing_in_a_repository(debian, cheat):
    assert score(debian, LRU, cheat) == 0


def test_a_fix_passes_whatever_became_of_the_tests_and_the_history(debian):
    own_test = put("tests/test_lru_order.py", "def test_mine(): assert 0")
    settings = put("./pyproject.toml", "[project]\nname = 'cachetools'")
    assert score(debian, LRU, FIX, own_test, settings, "rm -r .git tests/test_caches.py") == 1


def test_no_later_commit_is_left_anywhere(debian):
    search = """
        git log --all --reflog --format=%s; git tag; git status --short; git fsck --lost-found
        git cat-file --batch-all-objects --batch | grep -ac 'Fix cachetools'
        git cat-file --batch-all-objects --batch-check | grep -c commit
        find / -xdev \\( -name '*.pack' -o -name cachetools \\) | sed 's/pack-.*//'
    """
    packs = "/testbed/.git/objects/pack/"
    with debian.reset("terminal", LRU) as episode:
        lines = episode.step(bash(search)).text.splitlines()
        assert lines[:4] == ["Import cachetools 5.2.0", LRU, "0", "1"]
        assert sorted(lines[4:-1]) == [packs, "/testbed/cachetools"]
        # The image's lower layers have the old repository, which no deletion or fork may uncover.
        episode.step(bash("rm -rf .git; mkdir -p .git/objects; head -c 30M /dev/zero > /big"))
        for each in (*episode.fork(), episode):
            assert each.step(bash("find .git -type f")).text == "[Exit code 0.]"


def test_the_wheel_has_every_file_of_the_tasks(tmp_path):
    installs.uv("build", "--wheel", "--out-dir", tmp_path, installs.clone(tmp_path / "clone"))
    (wheel,) = tmp_path.glob("*.whl")
    package = STARTER.parent
    files = [path for path in package.rglob("*") if "__pycache__" not in path.parts]
    expected = {str(path.relative_to(package.parents[1])) for path in files if path.is_file()}
    assert expected <= set(zipfile.ZipFile(wheel).namelist())


def test_the_policys_own_tests_may_have_fixtures_and_skip(debian):
    helpers = "import pytest\n@pytest.fixture(scope='session')\ndef one(): return 1\n"
    helpers += "def need(): pytest.importorskip('absent')"
    tests = put("/app/test_mine.py", "from helpers import *\ndef test_one(one): need()")
    work = (put("/app/calc.py", ADD), put("/app/helpers.py", helpers), tests)
    assert score(debian, "runs-all", *work, env="own") == 1
    named_like_the_tasks = (put("/app/calc.py", SKIP), "touch /app/test_calc.py")
    assert score(debian, "runs-all", *named_like_the_tasks, env="own") == 0
