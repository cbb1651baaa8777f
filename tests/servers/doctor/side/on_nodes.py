"""`gym doctor` on a real Ray cluster, whose GPUs are only claimed."""

import contextlib
import json
import os
import shutil
import signal
import subprocess

import psutil
import pytest
from tests.servers.cluster.local import local_cluster
from tests.support import COUNTER, GYM, clean_environment, eventually, run_gym, running

pytestmark = pytest.mark.timeout(1100)

MODEL = ["--engine", "transformers", "--model", os.environ["TINY_MODEL"], "--max-model-len", "256"]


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
    lines, nodes = doctor(cluster, tmp_path, COUNTER, *MODEL, "--max-episodes", 2)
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


def test_nodes_that_do_not_share_the_temporary_folder(cluster, tmp_path):
    prefix = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs own "$TMPDIR" && exec "$@"', "sh")
    skipped = [f"--skip={name}" for name in ("node", "transformers", "service", "load")]
    lines, _ = doctor(cluster, tmp_path, COUNTER, *MODEL, *skipped, prefix=prefix)
    assert lines["weights"]["verdict"] == "skipped" and "--shared-dir" in lines["weights"]["detail"]


def test_ctrl_c_stops_the_engine_on_its_node(cluster, tmp_path):
    def engines():
        with contextlib.suppress(psutil.Error):  # One of Ray's processes may end meanwhile.
            return [p for p in cluster.processes() if "transformers_engine" in str(p.cmdline())]

    with subprocess.Popen(
        [GYM, "doctor", COUNTER, *MODEL, "--ray", cluster.address, "--port", "0"],
        env=clean_environment(cluster.variables | {"TMPDIR": tmp_path}),
        cwd=tmp_path,
    ) as process:
        try:
            started = eventually(engines, seconds=600)
        finally:
            process.send_signal(signal.SIGINT)
    assert (process.returncode, [*tmp_path.iterdir()]) == (130, [])
    eventually(lambda: not running(started))
