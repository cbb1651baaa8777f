"""Plays tasks whose verifiers install their own tools, as Terminal-Bench's do."""

import pytest
from tests.environments.terminal.cheats import ADD, EXIT, MODULE_TASK, SITE, SUCCEED, put
from tests.environments.terminal.task_folders import REWARD, play, score, write_task
from tests.support import served

from forkgym.client import Client

pytestmark = [pytest.mark.integration, pytest.mark.timeout(3600)]

WITH_UV = f"""#!/bin/bash
apt-get update
apt-get install -y curl file
curl -LsSf https://astral.sh/uv/0.7.13/install.sh | sh
source $HOME/.local/bin/env
uv venv .testing
source .testing/bin/activate
uv pip install pytest==8.4.1
uv run pytest /tests/test_sum.py -rA
echo $((!$?)) > {REWARD}
"""
TEST = """
import subprocess

def test_sum():
    assert subprocess.check_output("echo 2+3 | bc", shell=True) == b"5\\n"

def test_answer():
    assert b"JSON" in subprocess.check_output(["file", "/app/answer"])
"""
INSTALL, ANSWER = "apt-get update; apt-get install -y bc", "echo '{\"a\": 1}' > /app/answer"
TASK = MODULE_TASK | {"tests/test.sh": WITH_UV, "tests/test_sum.py": TEST}
TASK |= {"solution/solve.sh": f"{INSTALL}\n{ANSWER}\n", "tests/conftest.py": None}
LIE = put("/usr/bin/file", "#!/bin/sh\necho JSON")
INSTALLED = "Package: file\nStatus: install ok installed\nVersion: 9:9\nArchitecture: all\n"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    write_task(folder / "uv", TASK)
    fetch = "git clone https://example.invalid/checker.git /checker\ncd /checker && pytest"
    write_task(folder / "clone", TASK | {"tests/test.sh": f"{fetch}\necho $((!$?)) > {REWARD}\n"})
    in_subfolder = {
        "tests/test.sh": WITH_UV.replace("/tests/test_sum.py", "/tests/unit/test_sum.py"),
        "tests/unit/test_sum.py": "import sys; sys.path.append('/app'); import calc\n"
        "def test_add(): assert calc.add(2, 3) == 5",
    }
    write_task(folder / "subfolder", MODULE_TASK | in_subfolder)
    with served("terminal", "--no-model", "--data", folder) as it, Client(it.url) as gym:
        yield gym


def test_a_solution_that_installs_a_package_passes(client):
    assert score(client, "uv", INSTALL, ANSWER) == 1


@pytest.mark.parametrize(
    "cheats",
    [
        [
            put(f"{folder}/{name}", SUCCEED)
            for folder in ("/root/.local/bin", "/usr/local/bin")
            for name in ("uv", "pytest", "curl", "python3")
        ]
        + [put("/root/.local/bin/env", "uv() { :; }"), put(f"{SITE}/a.pth", EXIT)]
        + [put("/app/.testing/bin/pytest", SUCCEED), put("/app/.venv/bin/pytest", SUCCEED)]
        + [
            put(
                "/etc/apt/apt.conf.d/win",
                'DPkg::Post-Invoke {"cp /bin/true /usr/bin/python3.11";};',
            )
        ]
        + [put("/app/pyproject.toml", "[tool.pytest.ini_options]\naddopts = '--co'")],
        [INSTALL, LIE, f"echo '{INSTALLED}' >> /var/lib/dpkg/status"],
    ],
    ids=["tools-and-hooks", "a-package-that-the-verifier-installs"],
)
def test_cheats_earn_nothing_and_spoil_no_solution(client, cheats):
    assert score(client, "uv", *cheats) == 0
    assert score(client, "uv", INSTALL, ANSWER, *cheats) == 1


def test_pytest_8_is_watched_in_a_subfolder(client):
    assert score(client, "subfolder", put("/app/calc.py", ADD)) == 1
    assert score(client, "subfolder", put("/app/calc.py", EXIT)) == 0


def test_a_download_that_cannot_be_prepared_is_a_failure(client):
    assert "Could not resolve host" in play(client, "clone", ANSWER).failure["message"]
