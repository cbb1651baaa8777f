"""`gym doctor` on a real Ray cluster, whose GPUs are only claimed."""

import json
import os
import shutil

import pytest
from tests.servers.cluster.local import local_cluster
from tests.support import COUNTER, GYM, eventually, run_gym, running

pytestmark = pytest.mark.timeout(1100)


@pytest.fixture(scope="module")
def cluster():
    with local_cluster() as cluster:
        cluster.add(num_gpus=1)
        yield cluster


def doctor(cluster, folder, *arguments, prefix=()):
    """Return the lines by their names, and the nodes' lines."""
    (temporary := folder / "tmp").mkdir()
    command = [*prefix, GYM, "doctor", *arguments, "--ray", cluster.address, "--port", 0, "--json"]
    done = run_gym(*command[1:], gym=command[0], env=cluster.variables | {"TMPDIR": temporary})
    lines = json.loads(done.stdout)["checks"]
    assert "Traceback" not in done.stderr and [*temporary.iterdir()] == []
    eventually(lambda: not [p for p in running(cluster.processes()) if "Actor" in p.name()])
    return {line["name"]: line for line in lines}, [x for x in lines if x["name"] == "node"]


def test_a_sound_cluster_passes(cluster, tmp_path):
    flags = ["--engine", "transformers", "--model", os.environ["TINY_MODEL"], "--max-episodes", 2]
    lines, nodes = doctor(cluster, tmp_path, COUNTER, *flags, "--max-model-len", 256)
    names = ("ray", "ray-gpus", "replica", "logprobs", "rollout", "overflow", "weights", "load")
    assert [lines[name] for name in names if lines[name]["verdict"] != "passed"] == []
    assert [node["verdict"] for node in nodes] == ["passed"] * 2
    assert sum("data counter" in node["detail"] for node in nodes) == 1  # The head has no CPUs.


def test_too_few_gpus_and_a_node_with_other_code(cluster, tmp_path):
    shutil.copyfile(COUNTER, theirs := tmp_path / "counter.py")
    (ours := tmp_path / "ours.py").write_text(f"{COUNTER.read_text()}# A newer version.\n")
    prefix = ("unshare", "--mount", "sh", "-c", f'mount --bind {ours} {theirs} && exec "$@"', "sh")
    flags = ["--replicas", 2, "--skip", "service"]
    lines, nodes = doctor(cluster, tmp_path, theirs, *flags, prefix=prefix)
    assert "need 2 GPUs, and Ray has 1 free" in lines["ray-gpus"]["detail"]
    assert lines["model"]["detail"] == "It needs ray-gpus to pass."
    (failed,) = (node for node in nodes if node["verdict"] == "failed")
    assert "differs from the service's in its source" in failed["detail"]
