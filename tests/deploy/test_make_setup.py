"""`make setup` beside a GPU, with stand-ins for the programs that it calls."""

import shutil
import subprocess

import pytest
from tests.support import ROOT


@pytest.mark.parametrize(("extra", "status"), [("vllm", 0), ("vllm", 1), ("cpu", 0)])
def test_vllm_gets_its_kernels_or_a_warning(tmp_path, extra, status):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (commands := tmp_path / ".venv/bin").mkdir(parents=True)
    for name, script in [("uv", "true"), ("vllm", f'echo "vllm ran $*"; exit {status}')]:
        (commands / name).write_text(f"#!/bin/sh\n{script}\n")
        (commands / name).chmod(0o755)
    command = ["make", "--silent", "setup", f"EXTRA={extra}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert ("vllm ran download-kernels" in done.stdout) == (extra == "vllm")
    assert ("FlashInfer has no kernels" in done.stderr) == bool(status)
