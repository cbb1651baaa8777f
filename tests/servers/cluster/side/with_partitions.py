"""Training on five hosts of Ray, with delay, and partitions that begin during a weight update."""

import contextlib
import subprocess
import sys
import time

import pytest
from tests.servers.cluster.network import revealing_engine
from tests.servers.cluster.network.ray_on_hosts import ours_on, ray_on_hosts
from tests.servers.cluster.network.training import PATIENCE, training, until
from tests.servers.model.fake_vllm import save_model
from tests.support import clean_environment, running

pytestmark = pytest.mark.timeout(1200)

GPU, CPU = {"num_gpus": 1}, {"num_cpus": 1}
NODES = {"gpu1": GPU, "gpu2": GPU, "cpu1": CPU, "cpu2": CPU}
SERVERS = ("server1", "server2")
# The partition begins with the first packet that holds these bytes.
PAUSE, LOAD = b"POST /pause", b"POST /collective_rpc"


@contextlib.contextmanager
def under_way(cluster, folder, *flags):
    """A run that has had one update, and has two workers and two replicas again at its end."""
    embedded = ["--engine", "vllm", "--replicas", 2]
    model = ["--model", save_model(folder / "base")]
    with training(cluster, folder, *model, *(flags or embedded)) as trainer:
        trainer.wait_for(workers=2, replicas=2)
        trainer.start(steps=8)
        trainer.step()
        yield trainer
        trainer.wait_for(workers=2, replicas=2)
        trainer.finish()


class TestWithRaysOwnPatience:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls):
        with ray_on_hosts(NODES, SERVERS) as cluster:
            yield cluster

    def test_brief_partitions_only_delay_an_update(self, cluster, tmp_path):
        with under_way(cluster, tmp_path) as trainer:
            for host, at in ("gpu2", LOAD), ("cpu2", PAUSE), ("head", PAUSE), ("trainer", LOAD):
                update = trainer.step_into(partition := cluster.network.cut([host], at=at))
                time.sleep(4)
                assert not update.done()
                partition.heal()
                update.result(PATIENCE)
            assert (trainer.run.status()["retries"], trainer.serving()) == (0, 2)
            assert "again" not in trainer.service.output()

    @pytest.mark.parametrize(
        ("host", "outside", "at"),
        [
            pytest.param("gpu2", None, LOAD, id="a replica"),
            pytest.param("gpu1", ["head"], PAUSE, id="a replica that workers still reach"),
            pytest.param("cpu2", None, PAUSE, id="a worker"),
            pytest.param("cpu1", ["head"], PAUSE, id="a worker that still reaches the replicas"),
        ],
    )
    def test_training_goes_on_without_a_node_that_ray_declares_dead(
        self, cluster, tmp_path, host, outside, at
    ):
        with under_way(cluster, tmp_path) as trainer:
            left_behind = ours_on(cluster.network.hosts[host])
            partition = cluster.network.cut([host], outside, at=at)
            trainer.step_into(partition).result(PATIENCE)
            until(lambda: host not in cluster.alive())
            trainer.wait_for_log("Ray says: The node with node id")
            trainer.step()
            trainer.step()
            partition.heal()
            trainer.step()
            until(lambda: not running(left_behind))
            cluster.start_missing()

    def test_a_worker_that_cannot_reach_one_replica_uses_the_other(self, cluster, tmp_path):
        with under_way(cluster, tmp_path) as trainer:
            partition = cluster.network.cut(["gpu2"], ["cpu1", "cpu2"], at=b'"finish_reason"')
            trainer.finish()
            assert partition.began.is_set()

    def test_an_update_that_a_server_missed_does_not_arrive_after_a_later_one(
        self, cluster, tmp_path
    ):
        head, cut_off = cluster.network.hosts["head"], cluster.network.hosts["server2"]
        with (
            external_servers(cluster, save_model(tmp_path / "base")) as urls,
            under_way(cluster, tmp_path, "--model-url", urls) as trainer,
        ):
            update = trainer.step_into(partition := cluster.network.cut(["server2"], at=LOAD))
            from_before = head.connections_to(cut_off)
            update.result(PATIENCE)
            trainer.step()
            partition.heal()
            trainer.wait_for(workers=2, replicas=2)
            until(lambda: not from_before & head.connections_to(cut_off))
            # These rollouts are sampled before another update can repair the server.
            run = trainer.client.start_run("tally", group_size=2, max_tokens=4)
            for group in run.groups():
                for rollout in group["rollouts"]:
                    assert set(revealing_engine.versions_in(rollout)) == {trainer.version}


class TestWhenRayWaitsForEver:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls):
        patience = {"RAY_health_check_failure_threshold": 10**6}
        with ray_on_hosts(
            NODES, **patience, RAY_gcs_rpc_server_reconnect_timeout_s=3600
        ) as cluster:
            yield cluster

    def test_a_worker_and_a_replica_that_were_given_up_are_replaced(self, cluster, tmp_path):
        with under_way(cluster, tmp_path) as trainer:
            hosts = ["gpu2", "cpu2"]
            left_behind = [p for name in hosts for p in ours_on(cluster.network.hosts[name])]
            partition = cluster.network.cut(hosts, at=PAUSE)
            trainer.step_into(partition).result(PATIENCE)
            trainer.wait_for_log("Starting it again")
            trainer.step()
            partition.heal()
            until(lambda: not running(left_behind))
            assert len(cluster.alive()) == 5

    def test_a_service_that_lost_every_node_gets_them_back(self, cluster, tmp_path):
        with under_way(cluster, tmp_path) as trainer:
            partition = cluster.network.cut(["head"], NODES, at=LOAD)
            update = trainer.step_into(partition)
            trainer.wait_for(workers=0, replicas=0)
            trainer.wait_for_log("Starting it again")
            partition.heal()
            update.result(PATIENCE)


@contextlib.contextmanager
def external_servers(cluster, model):
    """Engines that the service does not own. Yields the value for --model-url."""
    hosts = [cluster.network.hosts[name] for name in SERVERS]
    program = [sys.executable, revealing_engine.__file__, "--model", model]
    environment = clean_environment(cluster.variables)
    servers = [
        subprocess.Popen([*host.prefix, *program, "--host", host.address], env=environment)
        for host in hosts
    ]
    try:
        until(lambda: all(host.listens_on(8080) for host in hosts))
        yield ",".join(f"http://{host.address}:8080" for host in hosts)
    finally:
        for server in servers:
            server.kill()
            server.wait()
