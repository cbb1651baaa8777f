"""Training on three hosts of Ray, with delay, and a partition that begins during an update."""

import time

from tests.servers.cluster.network.ray_on_hosts import ours_on, ray_on_hosts
from tests.servers.cluster.network.training import PATIENCE, training, until
from tests.servers.model.fake_vllm import save_model
from tests.support import running

NODE = {"num_cpus": 1, "num_gpus": 1}


def test_a_node_with_a_worker_and_a_replica_is_cut_off_while_weights_load(tmp_path):
    flags = ["--engine", "vllm", "--model", save_model(tmp_path / "base"), "--replicas", 2]
    with (
        ray_on_hosts({"one": NODE, "two": NODE}) as cluster,
        training(cluster, tmp_path, *flags) as trainer,
    ):
        trainer.wait_for(workers=2, replicas=2)
        trainer.start(steps=5)
        trainer.step()
        partition = cluster.network.cut(["two"], at=b"/collective_rpc")
        update = trainer.step_into(partition)
        time.sleep(3)
        partition.heal()
        update.result(PATIENCE)
        trainer.wait_for(workers=2, replicas=2)
        trainer.finish()

        left_behind = ours_on(cluster.network.hosts["two"])
        trainer.service.process.kill()
        until(lambda: not running(left_behind))
