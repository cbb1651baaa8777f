"""The shipped script, with a python3 that only prints its variables and arguments."""

import itertools
import os
import pkgutil
import subprocess
from pathlib import Path

import pytest
from tests.support import ROOT

from forkgym.trainers.slime import generate, post_process_rewards

SCRIPT = ROOT / "configs/slime/grpo.sh"
PYTHON = 'printf "%s\\n" "$PYTHONPATH" "$CUDA_DEVICE_MAX_CONNECTIONS" "$RAY_ADDRESS" "$@"'


@pytest.fixture
def image(tmp_path):
    """What the script needs of slime's image, in a folder with a space in its name."""
    files = {
        "python3": f"#!/bin/sh\n{PYTHON}\n",
        "slime/scripts/models/qwen3-4B.sh": "MODEL_ARGS=(--num-layers 36 $UNSET)",
        **dict.fromkeys(["slime/train.py", "megatron/megatron/training", "game.parquet"], ""),
        **dict.fromkeys(["model/config.json", "model_torch_dist"], ""),
    }
    for name, text in files.items():
        (file := tmp_path / "an image" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o755)
    return tmp_path / "an image"


def run(image, *arguments, **variables):
    env = {"PATH": f"{image}:{os.environ['PATH']}", "PYTHONPATH": "/own", "MODEL": "model/"}
    env |= {"SLIME": str(image / "slime"), "MEGATRON": str(image / "megatron")} | variables
    return subprocess.run([SCRIPT, *arguments], env=env, cwd=image, capture_output=True, text=True)


def test_it_trains_without_dropout_or_decay_and_saves_where_it_resumes(image):
    done = run(image, "--lr", "2e-6", GPUS="4")
    path, connections, ray, program, *arguments = done.stdout.splitlines()
    assert (path, connections, ray) == (f"{image}/megatron:/own", "1", "local")
    assert program == f"{image}/slime/train.py"
    value = dict(itertools.pairwise(arguments))  # As in argparse, the last one wins.
    expected = {
        "--num-layers": "36",
        "--attention-dropout": "0",
        "--hidden-dropout": "0",
        "--lr": "2e-6",
        "--lr-decay-style": "constant",
        "--sglang-mem-fraction-static": "0.7",
        "--save": f"{image}/model_slime",
        "--load": f"{image}/model_slime",
        "--save-interval": "10",
        "--ref-load": f"{image}/model_torch_dist",
        "--prompt-data": f"{image}/game.parquet",
        "--actor-num-gpus-per-node": "4",
        "--num-gpus-per-node": "4",
    }
    assert {flag: value.get(flag) for flag in expected} == expected
    assert pkgutil.resolve_name(value["--custom-generate-function-path"]) is generate
    assert pkgutil.resolve_name(value["--custom-reward-post-process-path"]) is post_process_rewards
    assert Path(value["--custom-config-path"]).is_file()


@pytest.mark.parametrize(
    "variable", ["SLIME", "ARCHITECTURE", "MEGATRON", "MODEL", "CONVERTED", "DATA"]
)
def test_a_missing_file_is_named_with_the_variable_that_finds_it(image, variable):
    done = run(image, **{variable: "nowhere"})
    assert (done.returncode, done.stdout) == (1, "")
    assert "nowhere" in done.stderr and f"et {variable}" in done.stderr
