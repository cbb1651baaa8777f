import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tests.model.conftest import vllm_venv  # noqa: F401
from tests.support import ROOT, clean_environment

REQUIREMENTS = Path(__file__).with_name("requirements.txt")
VENV = ROOT / ".venv-clients"
OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_PROXY": "127.0.0.1",
}


def build() -> None:
    """Build the clients' environment, unless the one that is there has the same pins."""
    digest = hashlib.sha256(REQUIREMENTS.read_bytes() + bytes(VENV)).hexdigest()
    stamp = VENV / "stamp"
    if stamp.exists() and stamp.read_text() == digest:
        return
    shutil.rmtree(VENV, ignore_errors=True)
    uv = [Path(sys.executable).with_name("uv"), "--quiet"]
    index = os.environ.get("PIP_INDEX_URL")  # uv does not read pip's settings.
    sources = [f"--default-index={index}"] if index else []
    subprocess.run([*uv, "venv", "--python", sys.executable, VENV], check=True)
    pins = ["--no-deps", "--requirement", REQUIREMENTS]
    subprocess.run([*uv, "pip", "install", "--python", VENV, *sources, *pins], check=True)
    stamp.write_text(digest)


@pytest.fixture(scope="session")
def side_python(tmp_path_factory):
    """Runs Python beside LiteLLM and lm_eval, with their downloads off. Gives its output."""
    build()
    home = tmp_path_factory.mktemp("clients")

    def run(*arguments):
        done = subprocess.run(
            [VENV / "bin/python", *map(str, arguments)],
            env=clean_environment(OFFLINE | {"HF_HOME": home}),
            cwd=home,
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    return run
