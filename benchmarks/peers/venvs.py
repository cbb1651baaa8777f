"""A pinned Python environment for each peer, built when it is first needed."""

import os
import shutil
import subprocess
from pathlib import Path

from tests.support import GYM, ROOT

HERE = Path(__file__).parent
NEMO_PYTHON = ">=3.13.14,<3.14"


def openenv() -> Path:
    return _built("openenv", str(GYM.with_name("python")))


def nemo_gym(python: str | None = None) -> Path:
    """On `python`, else on NEMO_GYM_PYTHON, else on a suitable one that is installed."""
    return _built("nemo-gym", python or os.environ.get("NEMO_GYM_PYTHON") or NEMO_PYTHON)


def _built(peer: str, python: str) -> Path:
    venv, pins = ROOT / f".venv-{peer}", HERE / f"{peer}.txt"
    stamp = venv / "stamp"
    if (venv / "bin/python").exists() and stamp.exists() and stamp.read_text() == pins.read_text():
        return venv
    shutil.rmtree(venv, ignore_errors=True)
    _uv(
        ["venv", "--no-project", "--no-python-downloads", "--python", python, venv],
        hint=f"NeMo Gym needs Python {NEMO_PYTHON}. Name one with NEMO_GYM_PYTHON, such as "
        "DIR/bin/python after `micromamba create -p DIR -c conda-forge python=3.13`."
        if peer == "nemo-gym"
        else "",
    )
    index = os.environ.get("PIP_INDEX_URL")  # uv does not read pip's settings.
    mirror = [f"--default-index={index}"] if index else []
    _uv(["pip", "install", "--python", venv, *mirror, "--no-deps", "--requirement", pins])
    stamp.write_text(pins.read_text())
    return venv


def _uv(arguments: list[str | Path], hint: str = "") -> None:
    done = subprocess.run([GYM.with_name("uv"), *arguments], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{done.stderr.strip()}\n{hint}".strip())
