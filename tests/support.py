"""Running the real `gym` command, as a user would."""

import asyncio
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from forkgym_envs.appworld.installation import starter_version

ROOT = Path(__file__).parents[1]
ENVS = ROOT / "tests" / "sample_envs"
COUNTER = ENVS / "counter.py"
TALLY = f"{ENVS / 'tally.py'}:Tally"
PROBES = {
    name.lower(): f"{ENVS / 'probe.py'}:{name}"
    for name in ("Plain", "Async", "Forked", "Sandboxed", "Graded", "Replayed")
}
GYM = Path(sys.executable).with_name("gym")
# Kept between test runs, because AppWorld's side environment takes a while to build.
CACHE = ROOT / ".test_cache"


def shared(*parts):
    path = ROOT.parent.joinpath("shared", *parts)
    if not path.exists():
        pytest.skip(f"../shared/{'/'.join(parts)} is not here")
    return path


def side_folder():
    """AppWorld's side environment, once a service has built it."""
    return max((CACHE / "side").glob("appworld-*/complete"), key=os.path.getmtime).parent


def starter_folder():
    return CACHE / "appworld" / f"starter-{starter_version()}"


def clean_environment(extra=None):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("GYM_", "APPWORLD_"))}
    kept.pop("PYTHONDONTWRITEBYTECODE", None)
    given = {key: str(value) for key, value in (extra or {}).items()}
    return kept | {"GYM_CACHE_DIR": str(CACHE), "COLUMNS": "200"} | given


def run_gym(*arguments, env=None, gym=GYM, cwd=None):
    """Run a command to its end, in an empty folder unless `cwd` is given."""
    with tempfile.TemporaryDirectory() as empty:
        return subprocess.run(
            [gym, *map(str, arguments)],
            env=clean_environment(env),
            cwd=cwd or empty,
            capture_output=True,
            text=True,
            timeout=900,
        )


def refusal(*arguments, **options):
    """What a command that must fail says: a message, with no traceback."""
    done = run_gym(*arguments, **options)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def read_groups(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.05)
    return result


async def until(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)


async def status_when(run, condition, seconds=30):
    """The status of an async client's run, as soon as `condition` holds of it."""
    deadline = time.monotonic() + seconds
    while not condition(status := await run.status()):
        assert time.monotonic() < deadline, status
        await asyncio.sleep(0.02)
    return status


async def paused(run):
    return await status_when(run, lambda status: status["status"] == "paused")


async def listed(run, **place):
    return [group async for group in run.groups(**place)]


def running(processes):
    def is_running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if is_running(process)]


@dataclass
class Served:
    process: subprocess.Popen
    log: Path
    url: str = ""

    def output(self):
        return self.log.read_text()

    def descendants(self):
        return running(psutil.Process(self.process.pid).children(recursive=True))

    def answers(self, path):
        assert self.process.poll() is None, self.output()
        if found := re.search(r"Listening on (http://\S+)\. ", self.output()):
            self.url = found[1]
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(self.url + path, trust_env=False).status_code == 200
        return False


@contextlib.contextmanager
def served(*arguments, gym=GYM, env=None, wait="/readyz", prefix=(), command="serve"):
    """`gym serve ARGUMENTS` on a free port, in an empty folder."""
    arguments = [str(argument) for argument in arguments]
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        process = subprocess.Popen(
            [*prefix, gym, command, "--port", "0", *arguments],
            env=clean_environment(env),
            cwd=folder,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        service = Served(process, Path(log.name))
        try:
            eventually(lambda: service.answers(wait), seconds=580)
            yield service
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(30)
            finally:
                process.kill()


def metric(service, name, **labels):
    """The sum of the samples of `forkgym_NAME` that have these labels."""
    text = httpx.get(f"{service.url}/metrics", trust_env=False).raise_for_status().text
    return sum(
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"forkgym_{name}" and labels.items() <= sample.labels.items()
    )
