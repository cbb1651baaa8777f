"""Each check of the machine and the environments, on a set-up that is broken in just that way."""

import json
import os
import resource
import shutil
import socket
import subprocess
import sys
from collections import namedtuple
from types import SimpleNamespace

import psutil
import pytest
from tests.servers.doctor.stand_ins import LIBRARIES
from tests.support import COUNTER, ENVS, GYM, ROOT, clean_environment, free_port, running

from forkgym_servers.doctor import gpus, host, kernels_program
from forkgym_servers.model import hardware

ECHO = """
from forkgym import Environment, Step, Task
class Echo(Environment):
    isolation = {isolation!r}
    def tasks(self, split): return [Task(str(n), {{"n": n}}) for n in range({tasks})]
    def reset(self, task, seed): self.n, self.said = task.data["n"], None; return "Say it."
    def step(self, action): self.said = action.text; return Step("", done=True)
    def reward(self): return {{"reward/success": float({wins})}}
    def solution(self, task): return {solution}
"""


def echo(folder, **values):
    usual = {"isolation": "none", "tasks": 5, "wins": "self.said == 'it'", "solution": ["it"]}
    (file := folder / "echo.py").write_text(ECHO.format(**usual | values))
    return file


async def test_a_sound_driver_and_free_gpus_pass(doctor, smi):
    smi.set(count=8, errors="[N/A]")
    report = await doctor("driver gpus", replicas=4, vllm_args={"tensor-parallel-size": 2})
    report.assert_says("driver", "ok", "580.65.06 runs CUDA 13.0")
    report.assert_says("gpus", "ok", "8 x NVIDIA B200 (179 GiB)")


@pytest.mark.parametrize(
    ("values", "detail", "fix"),
    [
        ({"cuda": "12.8"}, "torch was built for 13.0", "R580"),
        ({"first": "echo Driver/library version mismatch; exit 18"}, "mismatch", "reboot"),
    ],
)
async def test_a_bad_driver_hides_only_the_checks_that_need_it(
    doctor, smi, model, values, detail, fix
):
    smi.set(**values)
    report = await doctor("driver gpus kernels model format data", model=str(model))
    report.assert_says("format", "ok")
    report.assert_says("driver", "FAIL", detail, fix)
    for label in ("gpus", "kernels", "model"):
        report.assert_says(label, "skip", "It needs")
    report.assert_says("data counter", "ok")


async def test_a_hung_driver_meets_the_deadline_and_its_process_is_ended(doctor, smi):
    smi.set(first="sleep 600")
    before = psutil.Process().children(recursive=True)
    report = await doctor("driver", options={"check_timeout": 0.2})
    report.assert_says("driver", "FAIL", "did not finish in 0.2 s", "--check-timeout")
    assert running({*psutil.Process().children(recursive=True)} - {*before}) == []


async def test_a_torch_without_cuda_beside_a_gpu_is_reported(doctor, smi, monkeypatch):
    monkeypatch.setattr(gpus, "torch_cuda", lambda: None)
    (await doctor("driver")).assert_says("driver", "warn", "no torch with CUDA", ".[vllm]")


@pytest.mark.parametrize(("text", "cuda"), [("'13.0'", "13.0"), ("None", None)])
def test_the_cuda_of_torch_is_read_without_importing_it(tmp_path, monkeypatch, text, cuda):
    (torch := tmp_path / "torch").mkdir()
    (torch / "__init__.py").write_text("raise SystemExit")
    (torch / "version.py").write_text(f"debug = False\ncuda: Optional[str] = {text}\nhip = '6.1'")
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert gpus.torch_cuda() == cuda


@pytest.mark.parametrize(
    ("values", "visible", "replicas", "verdict", "detail", "fix"),
    [
        ({"count": 2}, None, 4, "FAIL", "need 4 GPUs, and 2 are visible", "--replicas"),
        ({"count": 4}, "1,GPU-3", 4, "FAIL", "2 are visible", "CUDA_VISIBLE_DEVICES"),
        ({"used": 100_000}, None, 1, "FAIL", "81.4 GiB free", "to 0.44 or less"),
        ({"used": 183_000}, None, 1, "FAIL", "0.4 GiB free", "lists on it."),
        ({"errors": 2}, None, 1, "FAIL", "memory errors", "replace"),
        ({"count": 8}, None, 4, "ok", "8 x", ""),
        ({"count": 8}, None, 3, "warn", "use 6 of 8", "--replicas"),
        ({"count": 8}, None, 1, "warn", "use 1 of 8", "--replicas"),
    ],
)
async def test_gpus(doctor, smi, monkeypatch, values, visible, replicas, verdict, detail, fix):
    smi.set(**values)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    (await doctor("gpus", replicas=replicas)).assert_says("gpus", verdict, detail, fix)


async def test_an_engine_over_two_machines_does_not_need_all_its_gpus_here(doctor, smi):
    smi.set(count=8)
    report = await doctor("gpus", vllm_args={"nnodes": 2, "tensor_parallel_size": 16})
    report.assert_says("gpus", "skip", "leaves their choice to vLLM")


@pytest.mark.parametrize(("engine", "verdict"), [("auto", "warn"), ("transformers", "skip")])
async def test_a_vllm_for_gpus_that_sees_none(doctor, smi, monkeypatch, engine, verdict):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(hardware, "installed", lambda module: True)
    monkeypatch.setattr(hardware, "vllm_is_cpu_build", lambda: False)
    (await doctor("driver", engine=engine)).assert_says("driver", verdict, "hides every GPU")


async def test_the_advised_share_of_memory_passes(doctor, smi):
    smi.set(used=100_000)
    (await doctor("gpus", vllm_args={"gpu_memory_utilization": 0.44})).assert_says("gpus", "ok")


@pytest.mark.parametrize(
    ("fault", "backend", "verdict", "detail", "fix"),
    [
        ("", None, "ok", "torch, vllm, triton, flashinfer", ""),
        ("half: fail('no kernel image')", None, "FAIL", "no kernel image", "built for this GPU"),
        ("item: 3.0", None, "FAIL", "wrong by 3", "built for this GPU"),
        ("rms_norm: os._exit(139)", None, "FAIL", "vllm: ", "vLLM's kernels"),
        ("compile: fail('no C compiler')", None, "FAIL", "triton: RuntimeError", "gcc"),
        ("has_flashinfer: False", "FLASHINFER", "FAIL", "turned it off", "FlashInfer needs"),
        ("sampling_from_probs: fail('no ninja')", None, "warn", "no ninja", "FlashInfer needs"),
        ("device_memory_used: 79 << 30", None, "skip", "Another program", ""),
    ],
)
async def test_kernels(doctor, smi, tmp_path, monkeypatch, fault, backend, verdict, detail, fix):
    (tmp_path / "sitecustomize.py").write_text(LIBRARIES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("FAULT", fault)
    monkeypatch.setattr(hardware, "installed", lambda module: True)
    report = await doctor("kernels", vllm_args={"attention_backend": backend})
    report.assert_says("kernels", verdict, detail, fix)


@pytest.mark.slow
def test_the_matrix_product_is_within_its_tolerance_in_real_torch():
    import torch

    kernels_program.torch_kernels(torch, ["cpu"])
    with pytest.raises(ValueError, match="wrong by 1"):
        kernels_program.assert_close(torch.ones(2), torch.zeros(2))


@pytest.mark.parametrize(
    ("small", "free", "verdict", "detail", "fix"),
    [
        ("", 0, "ok", "100.0 GB for --state-dir", ""),
        ("runs", 10**8, "FAIL", "nearly full", "--state-dir"),
        ("runs", 10**9, "warn", "1.0 GB for --state-dir", "move --state-dir."),
        ("shm", 64 << 20, "FAIL", "/dev/shm has 67 MB", "--shm-size"),
    ],
)
async def test_disks(doctor, tmp_path, monkeypatch, small, free, verdict, detail, fix):
    (runs := tmp_path / "runs").mkdir()
    usage = namedtuple("Usage", "total free")
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: usage(10**12, free if path.name == small else 10**11)
    )
    report = await doctor("disk", state_dir=runs / "a/b", vllm_args={"tensor_parallel_size": 2})
    report.assert_says("disk", verdict, detail, fix)
    assert [*runs.iterdir()] == []


async def test_a_state_folder_that_cannot_be_made(doctor, tmp_path, monkeypatch):
    (file := tmp_path / "file").touch()
    report = await doctor("disk", state_dir=file / "state")
    report.assert_says("disk", "FAIL", "is not a folder", "--state-dir")
    monkeypatch.setattr(
        os, "access", lambda path, mode: path != tmp_path
    )  # Root may write anywhere.
    (await doctor("disk")).assert_says("disk", "FAIL", "cannot write", "--state-dir")


async def test_limits_that_are_too_low_for_the_concurrency(doctor, tmp_path, monkeypatch):
    limits = SimpleNamespace(**vars(resource) | {"getrlimit": lambda kind: (-1, 1024)})
    monkeypatch.setattr(host, "resource", limits)
    report = await doctor("limits", concurrency=256)
    report.assert_says("limits", "FAIL", "may open 1024 files", "LimitNOFILE")
    report = await doctor("limits", concurrency=1, min_free_memory=10**9)
    report.assert_says("limits", "FAIL", "no episode's process", "--min-free-memory")
    for folder in (tmp_path, tmp_path / "pids"):
        folder.mkdir(exist_ok=True)
        (folder / "pids.max").write_text("300")
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    (await doctor("limits")).assert_says("limits", "FAIL", "300 processes", "--pids-limit")
    (await doctor("limits", concurrency=8, min_free_memory=0)).assert_says("limits", "ok")


async def test_a_port_that_is_taken(doctor):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        (await doctor("port", port=port)).assert_says("port", "FAIL", "is in use")


@pytest.mark.parametrize(
    ("values", "verdict", "detail"),
    [
        ({}, "ok", "for 3 of 5 tasks"),
        ({"wins": "self.said == 'it' and self.n < 4"}, "FAIL", "Task '4': The solution scores 0"),
        ({"wins": "True"}, "FAIL", "empty reply"),
        ({"tasks": 0}, "FAIL", "has no tasks"),
        ({"solution": []}, "skip", "none has a solution"),
        ({"solution": "("}, "FAIL", "SyntaxError"),
    ],
)
async def test_data_of_one_environment_hides_no_other(doctor, tmp_path, values, verdict, detail):
    report = await doctor("data", [echo(tmp_path, **values), COUNTER])
    report.assert_says("data echo", verdict, detail)
    report.assert_says("data counter", "ok")


async def test_an_environment_whose_import_hangs_meets_the_deadline(doctor, tmp_path):
    (env := tmp_path / "stuck.py").write_text("import time\ntime.sleep(600)")
    report = await doctor("data", [env], options={"check_timeout": 0.1})
    report.assert_says("data stuck", "FAIL", "did not finish in 0.1 s")


async def test_containers_that_cannot_start(doctor, tmp_path):
    (file := tmp_path / "file").touch()
    report = await doctor("sandbox data", [ROOT / "examples/shell.py"], container_dir=file)
    report.assert_says("sandbox shell", "FAIL", "Set --container-dir")
    report.assert_says("data shell", "skip", "It needs sandbox")


@pytest.mark.slow
def test_a_kernel_without_landlock_fails_the_sandbox_and_the_command(tmp_path):
    env = echo(tmp_path, isolation="sandbox")
    command = [GYM, "doctor", env, "--no-model", "--port", "0", "--require-sandbox", "--json"]
    done = subprocess.run(
        [sys.executable, ENVS / "without_syscalls.py", "444,445,446", *command],
        env=clean_environment(),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    report = json.loads(done.stdout)
    (failed,) = (line for line in report["checks"] if line["verdict"] == "failed")
    assert (failed["name"], failed["subject"]) == ("sandbox", "echo")
    assert "lacks Landlock" in failed["detail"] and "5.13" in failed["fix"]
    assert (done.returncode, report["passed"], report["concurrency"]) == (1, False, None)
    assert "ok    data echo" in done.stderr


@pytest.mark.slow
async def test_a_cluster_that_does_not_answer_starts_no_engine_here(doctor):
    report = await doctor("ray model service data", ray=f"127.0.0.1:{free_port()}")
    report.assert_says("ray", "FAIL", "Nothing answers at")
    report.assert_says("model", "skip", "It needs ray")
    report.assert_says("data counter", "ok")
