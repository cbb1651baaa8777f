"""How engines are started on a machine with GPUs, shown by a stand-in for vLLM's process."""

import asyncio
import contextlib
import json
import os
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest
from tests.servers.model.fake_vllm import save_model, save_weights

from forkgym.errors import GymError, Unavailable
from forkgym_servers.model import engine_commands, hardware, parallelism, supervisor
from forkgym_servers.model.engine_process import LocalEngine, private_folder
from forkgym_servers.model.served_model import Model
from forkgym_servers.model.settings import ModelSettings

pytestmark = pytest.mark.timeout(120)

# It notes how it was started, and loads for as long as a file named after its GPUs exists.
VLLM = """
import http.server, json, os, pathlib, socketserver, sys, time

def flag(name):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else None

home, gpus = pathlib.Path(flag("--model")).parent, os.environ["CUDA_VISIBLE_DEVICES"]
with (home / "starts").open("a") as starts:
    print(json.dumps({"gpus": gpus, "pid": os.getpid(), "argv": sys.argv}), file=starts)
while (home / gpus).exists():
    time.sleep(0.01)
if (home / "quantized").exists() and flag("--tensor-parallel-size"):
    sys.exit("ValueError: 192 is not divisible by weight quantization block_n = 128.")

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response_only(200)
        self.end_headers()
        models = [{"id": flag("--model"), "max_model_len": 9}]
        size = int(flag("--tensor-parallel-size") or 1)
        self.wfile.write(json.dumps({"data": models, "world_size": size}).encode())

    do_POST = do_GET

socketserver.UnixStreamServer(flag("--uds"), Handler).serve_forever()
"""


@pytest.fixture
def started(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    monkeypatch.setattr(hardware, "installed", lambda module: True)
    monkeypatch.setattr(hardware, "has_gpu", lambda: True)
    monkeypatch.setattr(hardware, "_version", lambda name: "")
    monkeypatch.setattr(engine_commands, "PYTHON", (sys.executable, "-S", "-c", VLLM))
    monkeypatch.setattr(supervisor, "CHECK_SECONDS", 0.05)

    @contextlib.asynccontextmanager
    async def start(cluster=None, **settings):
        folder = save_model(tmp_path / "model")
        settings = ModelSettings(model=str(folder), **settings)
        model = Model(settings, tmp_path / "logs", cluster=cluster)

        async def call(route, method="POST", body=b""):
            return await (await model.passthrough()).forward(method, route, [], body, None)

        model.call = call
        model.starts = lambda: [*map(json.loads, (tmp_path / "starts").read_text().splitlines())]
        await model.start()
        try:
            yield model
        finally:
            await model.stop()

    return start


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def test_replicas_use_every_gpu_and_a_trainer_counts_them_all(started, tmp_path, caplog):
    (slow := tmp_path / "2,3").touch()
    async with started(replicas=2) as model:
        await model.engine()
        asking = asyncio.create_task(model.call("get_world_size", "GET"))
        await until(lambda: len(model.starts()) == 2)
        slow.unlink()
        assert (await asking).body == {"world_size": 4}
        assert {start["gpus"] for start in model.starts()} == {"0,1", "2,3"}
        assert all("--enable-sleep-mode" in start["argv"] for start in model.starts())
    assert "of the 4 GPUs" not in caplog.text


async def test_a_replica_that_cannot_be_split_starts_whole(started, tmp_path, caplog):
    (tmp_path / "quantized").touch()
    async with started(replicas=2) as model:
        await until(lambda: all(replica.serving for replica in model.replica_pool.replicas))
        assert (await model.call("get_world_size", "GET")).body == {"world_size": 2}
    assert "not divisible" in caplog.text
    assert "leaves GPUs idle" in caplog.text


async def test_the_users_own_split_is_not_given_up(started, tmp_path):
    (tmp_path / "quantized").touch()
    async with started(replicas=2, vllm_args={"tensor_parallel_size": 2}) as model:
        with pytest.raises(Unavailable, match="not divisible"):
            await model.engine()
        assert len(model.starts()) == 2


async def test_an_engine_may_take_gpus_of_other_machines(started):
    vllm_args = {"tensor_parallel_size": 8, "distributed_executor_backend": "ray"}
    async with started(replicas=2, vllm_args=vllm_args) as model:
        await until(lambda: all(replica.serving for replica in model.replica_pool.replicas))
        assert (await model.call("get_world_size", "GET")).body == {"world_size": 16}


async def test_a_clusters_idle_gpus_are_reported_and_left_to_its_trainer(started, tmp_path, caplog):
    def engine(spec, index):
        return LocalEngine(spec, Path(sockets, str(index)), tmp_path / f"{index}.log")

    with private_folder() as sockets:
        async with started(
            SimpleNamespace(has_gpu=True, gpus=8, engine=engine), replicas=2
        ) as model:
            await model.engine()
            assert "--tensor-parallel-size" not in model.starts()[0]["argv"]
    assert "uses 2 of the 8 GPUs" in caplog.text


async def test_an_engine_that_dies_asleep_leaves_the_gpus_to_the_trainer(started, caplog):
    async with started(replicas=2, vllm_args={"tensor_parallel_size": 1}) as model:
        await model.call("init_weight_transfer_engine", body=b'{"init_info": {"rank_offset": 1}}')
        await model.call("sleep")
        assert "uses 2 of the 4 GPUs" in caplog.text
        os.kill(model.starts()[0]["pid"], 9)
        await until(lambda: "Starting it again" in caplog.text)
        await asyncio.sleep(0.3)
        assert len(model.starts()) == 2
        await model.call("wake_up")
        await until(lambda: all(replica.serving for replica in model.replica_pool.replicas))
        with pytest.raises(GymError, match="since the NCCL group was formed"):
            await model.call("start_weight_update")


async def test_the_only_engine_comes_back_when_the_trainer_wakes_it(started, caplog):
    async with started() as model:
        await model.call("sleep")
        os.kill(model.starts()[0]["pid"], 9)
        await until(lambda: "Starting it again" in caplog.text)
        await model.call("wake_up")
        assert not model.paused


async def test_the_start_timeout_is_a_setting(started, tmp_path):
    (tmp_path / "0,1,2,3").touch()
    async with started(engine_start_timeout=0.1) as model:
        with pytest.raises(Unavailable, match=r"0\.1 s, which is --engine-start-timeout"):
            await model.engine()


@pytest.mark.parametrize(
    ("size", "fix"), [(4, "Lower --replicas"), (0, "above 0"), ("two", "whole number")]
)
async def test_parallelism_that_cannot_work_is_refused_at_once(started, size, fix):
    with pytest.raises(GymError, match=fix):
        async with started(replicas=2, vllm_args={"tensor_parallel_size": size}):
            pass


@pytest.mark.parametrize(
    ("gpus", "config", "given", "used"),
    [
        (4, {"num_attention_heads": 32, "num_key_value_heads": 2}, {}, 4),
        (4, {"text_config": {"num_attention_heads": 14, "num_key_value_heads": 2}}, {}, 2),
        (3, {"num_attention_heads": 12, "num_key_value_heads": 4}, {}, 2),
        (2, {"num_attention_heads": 9, "num_key_value_heads": 3}, {}, 1),
        (4, {"num_attention_heads": 32}, {"data_parallel_size": 2}, 4),
        (4, {"num_attention_heads": 32}, {"tensor_parallel_size": None}, 1),
    ],
)
def test_a_model_is_split_as_far_as_its_heads_allow(tmp_path, gpus, config, given, used):
    save_weights(tmp_path, **config)
    assert parallelism.gpus_used(parallelism.spread_over(gpus, given, tmp_path)) == used


@pytest.mark.parametrize("given", [{"tensor_parallel": 2}, {"config": "vllm.yaml"}])
def test_a_size_that_only_vllm_reads_is_not_overridden(tmp_path, given):
    assert parallelism.spread_over(4, given, tmp_path) == given


@pytest.mark.parametrize(
    ("vllm_args", "unpickles"),
    [
        ({}, False),
        ({"weight_transfer_config": {"backend": "nccl"}}, False),
        ({"weight_transfer_config": {"backend": "ipc"}}, True),
        ({"weight-transfer-config": '{"backend":"ipc"}'}, True),
        ({"weight_transfer_config.backend": "ipc"}, True),
    ],
)
def test_an_engine_finds_ninja_and_unpickles_only_for_ipc(monkeypatch, vllm_args, unpickles):
    monkeypatch.setenv("PATH", "/usr/bin")
    monkeypatch.delenv("VLLM_ALLOW_INSECURE_SERIALIZATION", raising=False)
    place = {"folder": Path("m"), "name": "ipc", "socket": Path("s"), "max_model_len": None}
    command = engine_commands.engine_command("vllm", gpu=True, vllm_args=vllm_args, **place)
    environment = engine_commands.engine_environment("vllm", command, gpu=True)
    assert ("VLLM_ALLOW_INSECURE_SERIALIZATION" in environment) == unpickles
    assert environment["PATH"] == f"{sysconfig.get_path('scripts')}:/usr/bin"


@pytest.mark.parametrize(
    ("home", "passed"), [("launchers", True), ("common", True), ("x/y", False)]
)
def test_a_vision_model_gets_the_flag_for_images_if_vllm_has_it(
    tmp_path, monkeypatch, home, passed
):
    for folder in ("launchers", home):
        (tmp_path / "vllm/entrypoints" / folder).mkdir(parents=True, exist_ok=True)
    (tmp_path / "vllm/entrypoints" / home / "cli_args.py").write_text("enable_scale_out: bool")
    for name in ("vllm/__init__.py", "preprocessor_config.json"):
        (tmp_path / name).touch()
    monkeypatch.syspath_prepend(tmp_path)
    place = {"folder": tmp_path, "name": "m", "socket": Path("s"), "max_model_len": None}
    command = engine_commands.engine_command("vllm", gpu=True, vllm_args={}, **place)
    assert ("--enable-scale-out" in command) == passed
