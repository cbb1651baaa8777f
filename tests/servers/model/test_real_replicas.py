"""Two real vLLM replicas, which must sample differently and take weights as one engine."""

import json
import subprocess
from pathlib import Path

import pytest
from tests.servers.model.test_real_updates import LIMIT, Trainer, root  # noqa: F401
from tests.support import COUNTER, clean_environment, served

pytestmark = [pytest.mark.integration, pytest.mark.timeout(1200)]

SIDE = Path(__file__).with_name("side")


@pytest.fixture(scope="module")
def trainer(root, vllm_venv):  # noqa: F811
    flags = ["--engine", "vllm", "--model", root / "base", "--max-model-len", LIMIT]
    vllm_args = {"kv_cache_memory_bytes": 1 << 26, "worker_extension_cls": "cpu_nccl.Extension"}
    vllm_args["weight_transfer_config"] = {"backend": "nccl"}
    env = {"GYM_VLLM_ARGS": json.dumps(vllm_args), "PYTHONPATH": SIDE}
    with served(COUNTER, *flags, "--replicas", 2, gym=vllm_venv / "bin/gym", env=env) as service:
        trainer = Trainer("vllm", service, root, lora=False)
        with trainer.http, trainer.client:
            assert trainer.http.get("/get_world_size").json() == {"world_size": 2}
            yield trainer


def test_calls_without_a_seed_differ_and_calls_with_one_do_not(trainer):
    def replies(**seed):
        body = {"model": "m", "prompt": [5, 6, 7], "max_tokens": 8, **seed}
        found = [trainer.http.post("/v1/completions", json=body).json() for _ in range(4)]
        return {reply["choices"][0]["text"] for reply in found}

    assert (len(replies()), len(replies(seed=-1)), len(replies(seed=3))) == (4, 4, 1)


def test_vllms_own_client_updates_both_replicas_after_a_deep_sleep(trainer, vllm_venv):
    run = trainer.start(max_tokens=200, group_size=4)
    for path in ("/sleep?level=2", "/wake_up?tags=weights"):
        trainer.http.post(path).raise_for_status()
    folder = trainer.root / "a"
    command = [vllm_venv / "bin/python", SIDE / "vllm_trainer.py", trainer.service.url, folder]
    env = clean_environment({"HF_HUB_OFFLINE": 1, "VLLM_NO_USAGE_STATS": 1})
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    trainer.client.update_weights(1)
    trainer.folders.append(folder)
    assert trainer.http.get("/is_sleeping").json() == {"is_sleeping": True}
    trainer.http.post("/wake_up").raise_for_status()

    assert trainer.http.get("/is_sleeping").json() == {"is_sleeping": False}
    assert all(replica["serving"] for replica in trainer.http.get("/v1/weights").json()["replicas"])
    assert 1 in {span["version"] for span in trainer.checked(run)}
    assert trainer.serves_the_last_version(trainer.start(group_size=4))
