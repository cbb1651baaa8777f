"""Real Ray on several hosts, kept from calling any address that is not one of theirs."""

import contextlib
import json
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.peers.loopback import quiet_ray
from tests.servers.cluster.network import revealing_engine
from tests.servers.cluster.network.hosts import Network
from tests.support import clean_environment

DELAY, JITTER = 0.010, 0.005


class RayOnHosts:
    def __init__(self, network, resources, variables):
        self.network, self._resources, self.variables = network, resources, variables
        self.address = f"{network.hosts['head'].address}:6379"
        self._nodes = {}

    def alive(self):
        """The names of the hosts that Ray takes to be alive."""
        addresses = json.loads(self._ask("head"))
        return {name for name, host in self.network.hosts.items() if host.address in addresses}

    def start_missing(self):
        """Start Ray afresh on each host that is not in the cluster, as its operator would."""
        for name in self._resources:
            if not self._nodes or name not in self.alive():
                # On a busy machine a node can miss one of the fixed deadlines of Ray's start.
                assert any(self._start(name) for _ in range(5)), f"Ray does not start on {name}."

    def _ask(self, name):
        print(file=self._nodes[name].stdin, flush=True)
        return self._nodes[name].stdout.readline()

    def _start(self, name):
        host = self.network.hosts[name]
        host.power_off()
        arguments = {"gcs_server_port": 6379} if name == "head" else {"gcs_address": self.address}
        arguments |= {"num_cpus": 0, "num_gpus": 0, "node_ip_address": host.address}
        for socket in ("raylet_socket_name", "plasma_store_socket_name"):  # The disk is shared.
            arguments[socket] = f"{self.variables['RAY_TMPDIR']}/{secrets.token_hex(4)}"
        script = Path(__file__).parents[1] / "side" / "node_on_host.py"
        self._nodes[name] = subprocess.Popen(
            [*host.prefix, sys.executable, script, json.dumps(arguments | self._resources[name])],
            env=clean_environment(self.variables),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        return bool(self._ask(name))


def ours_on(host):
    """The actors on a host, and all that they have started."""
    actors = [p for p in host.processes() if p.name().startswith(("ray::Worker", "ray::Engine"))]
    assert actors
    return [*actors, *(child for actor in actors for child in actor.children(recursive=True))]


@contextlib.contextmanager
def ray_on_hosts(resources, outsiders=(), **ray_variables):
    """`resources` are those of each node but the head. `outsiders` are hosts without Ray.

    This process is the host `trainer`. On exit, no host may have tried an address of no host.
    """
    resources = {"head": {}} | resources
    # Ray's sockets go in here, and their paths must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, quiet_ray(Path(folder)) as variables:
        variables |= {"RAY_enable_worker_prestart": 0, "RAY_prestart_worker_first_driver": 0}
        variables |= {"RAY_worker_register_timeout_seconds": 600, "RAY_worker_niceness": 0}
        variables |= {"RAY_agent_register_timeout_ms": 600_000}
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        variables |= revealing_engine.install_as_vllm(Path(folder, "packages")) | ray_variables
        names = ["trainer", *resources, *outsiders]
        with Network(names, Path(folder), DELAY, JITTER).running() as network:
            yield RayOnHosts(network, resources, variables)
            tried = {name: host.unroutable() for name, host in network.hosts.items()}
            assert (tried, network.strays) == (dict.fromkeys(names, 0), set())
