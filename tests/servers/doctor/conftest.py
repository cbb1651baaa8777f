import asyncio
import contextlib
import tempfile

import pytest
from tests.servers.doctor.stand_ins import Engine, NvidiaSmi, save_sharded_model
from tests.support import CACHE, COUNTER

from forkgym.engines.http_connection import Connection
from forkgym_servers.doctor import gpus, load
from forkgym_servers.doctor.runner import NAMES, examine
from forkgym_servers.doctor.setup_under_test import Options
from forkgym_servers.model import engine_process, hardware
from forkgym_servers.settings import Settings


class Report(dict):
    """The lines by their labels."""

    concurrency = None

    def assert_says(self, label, verdict, detail="", fix=""):
        line = self[label]
        assert line.verdict == verdict and detail in line.detail and fix in line.fix, line


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    """Runs the named checks, and asserts that they leave no file and make no state folder."""
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.setattr(load, "STEP_SECONDS", 0)

    async def run(names, envs=(COUNTER,), options=None, **settings):
        state, report = tmp_path / "state", Report()
        skip = [name for name in NAMES if name not in names.split()]
        given = Settings(**{"port": 0, "state_dir": state, "cache_dir": CACHE} | settings)
        try:
            report.concurrency = await examine(
                [*map(str, envs)],
                given,
                Options(skip=skip, **options or {}),
                lambda line: report.update({line.label: line}),
            )
        finally:
            assert not state.exists() and not [*temporary.iterdir()]
        return report

    return run


@pytest.fixture
def smi(tmp_path, monkeypatch):
    """A GPU, and a torch that was built for CUDA 13.0."""
    monkeypatch.setattr(gpus, "torch_cuda", lambda: "13.0")
    return NvidiaSmi(tmp_path / "bin", monkeypatch)


@pytest.fixture
def model(tmp_path):
    return save_sharded_model(tmp_path / "model")


@pytest.fixture
async def engines(model):
    pair = [await Engine(model).start() for _ in range(2)]
    yield pair
    for engine in pair:
        await engine.stop()


@pytest.fixture
def engine(engines):
    return engines[0]


@pytest.fixture
def embedded(engine, model, smi, monkeypatch):
    """The settings with which the command launches `engine` itself, on the GPU of `smi`."""

    @contextlib.asynccontextmanager
    async def launched(self):
        engine.gpu = smi
        smi.set(used=100_000)
        server = Connection(engine.url)
        try:
            yield engine_process.Launched(server, asyncio.Event().wait)
        finally:
            await server.close()

    monkeypatch.setattr(hardware, "choose_engine", lambda wanted: "vllm")
    monkeypatch.setattr(hardware, "runs_on_gpu", lambda kind: True)
    monkeypatch.setattr(engine_process.LocalEngine, "launched", launched)
    monkeypatch.chdir(model.parent)
    (model.parent / "policy").symlink_to(model)  # The stand-in serves its model under this name.
    return {"model": "policy"}
