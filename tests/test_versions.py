"""forkgym at the edges of what it declares: the oldest dependencies, and every Python.

It finds Python 3.12 and 3.13 on `PATH`, or through uv or pyenv.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from tests import installs
from tests.support import GYM, ROOT, read_groups, run_gym

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
TEST_TOOLS = ("pytest", "pytest-asyncio", "pytest-timeout", "hypothesis", "safetensors")
# These need no extra but pyarrow. Together they use every route, command and kind of storage.
CORE_TESTS = (
    "tests/release",
    "tests/servers/api/test_rest.py",
    "tests/client/test_client.py",
    "tests/servers/compat/test_openenv_wire.py",
    "tests/tokens/test_bpe_cache.py",
    "tests/engines/test_vllm_reply_parsing.py",
    "tests/runtimes/test_confinement.py",
)


def integration(test):
    return pytest.mark.integration(pytest.mark.timeout(3600)(test))


def bound(requirement, operator):
    (version,) = [s.version for s in requirement.specifier if s.operator == operator]
    return Version(version)


def test_every_dependency_has_both_bounds_and_its_pin_lies_between_them():
    pins = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().split())
    extras = [text for texts in EXTRAS.values() for text in texts]
    for each in map(Requirement, [*PROJECT["dependencies"], *extras]):
        assert bound(each, ">=") <= Version(pins[each.name]) < bound(each, "<"), each


@pytest.fixture
def clone(tmp_path):
    return installs.clone(tmp_path / "clone")


@pytest.fixture
def venv(tmp_path):
    yield tmp_path / "venv"
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)  # With torch it takes 5 GB.


@pytest.fixture(scope="module")
def engine():
    with installs.real_engine() as url:
        yield url


def installed(venv):
    return installs.uv("pip", "freeze", "--python", venv).splitlines()


def install_lowest(clone, venv, *extras):
    """Install the oldest dependencies that fit together, and return their versions."""
    installs.uv("venv", "--python", sys.executable, venv)
    wanted = ["--requirement", clone / "pyproject.toml", *(f"--extra={name}" for name in extras)]
    installs.install(venv, "--resolution", "lowest-direct", *wanted)
    versions = dict(line.split("==") for line in installed(venv))
    installs.install(venv, "--no-deps", clone)
    return versions


def check_at_lower_bounds(versions, requirements):
    """A bound that no install reaches has never been tested."""
    declared = {each.name: bound(each, ">=") for each in map(Requirement, requirements)}
    assert {name: Version(versions[name]) for name in declared} == declared


def run_tests(clone, venv, *paths, tools=()):
    """Add the test tools without changing what is installed, and run tests against the install."""
    (pins := venv / "pins.txt").write_text("\n".join(p for p in installed(venv) if "==" in p))
    installs.install(venv, "--constraint", pins, *TEST_TOOLS, *tools, "pyarrow==21.0.0")
    installs.run(venv / "bin/pytest", "--quiet", "--tb=short", *paths, cwd=clone)


def check_install(clone, venv, engine):
    where = {"gym": venv / "bin/gym", "env": {"GYM_CACHE_DIR": venv / "cache"}}
    out = venv / "rollouts.jsonl"
    installs.check_real_rollouts(out, "--model-url", engine, **where)
    done = run_gym("rollout", "appworld", "--policy", "reference", "--out", out, **where)
    assert done.returncode == 0, done.stderr
    assert {group["rollouts"][0]["reward"] for group in read_groups(out)} == {1.0}
    run_tests(clone, venv, *CORE_TESTS)


@integration
def test_the_lowest_declared_dependencies(clone, venv, engine):
    check_at_lower_bounds(install_lowest(clone, venv), PROJECT["dependencies"])
    check_install(clone, venv, engine)


@integration
def test_the_lowest_declared_extras(clone, venv):
    """The oldest vLLM has tests of its own, on its CPU build."""
    extras = [name for name in EXTRAS if name != "vllm"]
    versions = install_lowest(clone, venv, *extras)
    check_at_lower_bounds(versions, [text for name in extras for text in EXTRAS[name]])
    gym, out = venv / "bin/gym", venv / "rollouts.jsonl"
    installs.check_real_rollouts(out, "--engine", "transformers", gym=gym)
    run_tests(
        clone,
        venv,
        "tests/servers/model/test_batched.py",
        "tests/environments/test_math.py",
        "tests/environments/test_reasoning_gym.py",
        "tests/data/test_formats.py",
        "tests/analysis/test_export.py",
        tools=("openai", "wids"),
    )
    on_ray = (
        "tests/servers/cluster/test_on_ray.py::test_episodes_and_runs_on_nodes_that_come_and_go"
    )
    installs.run(venv / "bin/pytest", "--quiet", "-m", "slow", on_ray, cwd=clone)


def find_python(version):
    """Look on PATH, among uv's Pythons and among pyenv's."""
    uv = [GYM.with_name("uv"), "python", "find", "--no-project", "--no-python-downloads", version]
    if found := subprocess.run(uv, capture_output=True, text=True).stdout.strip():
        return found
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        return Path(subprocess.check_output(["pyenv", "prefix", version], text=True).strip())
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    return stop(f"Python {version} is not installed")


@integration
@pytest.mark.parametrize("version", ["3.12", "3.13"])
def test_a_newer_python_with_the_newest_dependencies(clone, venv, engine, version):
    installs.uv("venv", "--python", find_python(version), venv)
    assert installs.run(venv / "bin/python", "--version").startswith(f"Python {version}.")
    installs.install(venv, clone)
    check_install(clone, venv, engine)


@integration
def test_pip_installs_the_cpu_extra_and_it_samples_from_the_real_model(clone, venv):
    installs.run(sys.executable, "-m", "venv", venv)
    installs.run(venv / "bin/pip", "install", "--quiet", ".[cpu]", cwd=clone)
    shutil.rmtree(clone)
    where = {"gym": venv / "bin/gym", "env": {"GYM_CACHE_DIR": venv / "cache"}}
    installs.check_real_rollouts(venv / "rollouts.jsonl", "--engine", "transformers", **where)
