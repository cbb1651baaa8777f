"""A trainer on a host of its own, which updates the weights and checks all that it is sent."""

import concurrent.futures
import contextlib
import itertools
import time

import httpx
from tests.runs.tagging_engine import DIGITS, version_folder
from tests.servers.cluster.network.revealing_engine import versions_in
from tests.support import TALLY, eventually, served

from forkgym.client import Client
from forkgym.engines.scripted import byte_tokenizer

KEY = "the-trainers-key"
BATCH, GROUP_SIZE, TOKENS, STALENESS = 6, 2, 12, 2
PATIENCE = 400


def until(condition):
    """Poll seldom, since many processes share the cores."""
    eventually(lambda: condition() or time.sleep(0.2), PATIENCE)


class Trainer:
    """Reads a run in the background, and takes a step when the test says so."""

    def __init__(self, service, client, http, folder, threads):
        self.service, self.client, self._http = service, client, http
        self._folder, self._threads = folder, threads
        self.version, self.groups = 0, []

    def start(self, steps):
        """Start a run that has a batch for each of `steps` steps."""
        self._planned = steps * BATCH
        bound = {"groups_per_version": BATCH, "max_staleness": STALENESS}
        sizes = {"group_size": GROUP_SIZE, "max_tokens": TOKENS, "concurrency": 8}
        self.run = self.client.start_run("tally", limit=BATCH, epochs=steps, **sizes, **bound)
        self._first = self.version
        self._reading = self._threads.submit(self._read)

    def _read(self):
        for group in self.run.groups(consumer="trainer"):
            self.groups.append(group)

    def step(self):
        """Wait for the next batch, and update the weights."""
        wanted = (self.version - self._first + 1) * BATCH
        until(lambda: len(self.groups) >= wanted or self._reading.done())
        self.client.update_weights(self.version + 1, version_folder(self._folder, self.version + 1))
        self.version += 1

    def step_into(self, partition):
        """Begin a step whose update sets off `partition`, and return the step's future."""
        step = self._threads.submit(self.step)
        assert partition.began.wait(PATIENCE)
        return step

    def serving(self):
        return sum(replica["serving"] for replica in self._get("/v1/weights").json()["replicas"])

    def wait_for(self, *, workers, replicas):
        """Wait until the service has this many workers, and this many replicas that serve."""
        line = f"\nforkgym_workers {workers}.0\n"
        until(lambda: line in self._get("/metrics").text)
        until(lambda: self.serving() == replicas)

    def wait_for_log(self, text):
        until(lambda: text in self.service.output())

    def finish(self):
        """Train to the end. No group may be lost, doubled or mislabelled."""
        while (self.version - self._first + 1) * BATCH < self._planned:
            self.step()
        self._reading.result(PATIENCE)
        numbers = [int(group["group_id"].split("-")[1]) for group in self.groups]
        assert sorted(numbers) == list(range(self._planned))
        assert [group["seq"] for group in self.groups] == list(range(1, self._planned + 1))
        seen = set()
        for group in self.groups:
            assert [rollout["failure"] for rollout in group["rollouts"]] == [None] * GROUP_SIZE
            mean = sum(rollout["reward"] for rollout in group["rollouts"]) / GROUP_SIZE
            for rollout in group["rollouts"]:
                versions = versions_in(rollout)
                assert len(versions) == 2 * TOKENS
                seen.update(versions)
                (sequence,) = rollout["sequences"]
                said = list(itertools.compress(sequence["token_ids"], sequence["loss_mask"]))
                assert rollout["reward"] == sum(map(DIGITS.index, said[::TOKENS])) / 18
                assert abs(rollout["advantage"] - (rollout["reward"] - mean)) < 1e-12
                text = byte_tokenizer().decode(list(map(int, sequence["token_ids"])))
                assert f"{group['task_id']} {group['seed']}<" in text
        assert len(seen) > 1
        status = self.run.status()
        assert (status["status"], status["rollouts_failed"]) == ("done", 0)

    def _get(self, path):
        return self._http.get(path).raise_for_status()


@contextlib.contextmanager
def training(cluster, folder, *flags):
    """Serve Tally on the head of the cluster."""
    cluster.start_missing()
    head, threads = cluster.network.hosts["head"], concurrent.futures.ThreadPoolExecutor()
    flags = [*flags, "--ray", cluster.address, "--host", head.address]
    variables = cluster.variables | {"GYM_API_KEY": KEY}
    key = {"Authorization": f"Bearer {KEY}"}
    with (
        served(TALLY, *flags, env=variables, prefix=head.prefix) as service,
        Client(service.url, api_key=KEY, restart_timeout=60) as client,
        httpx.Client(base_url=service.url, headers=key, timeout=PATIENCE, trust_env=False) as http,
    ):
        try:
            yield Trainer(service, client, http, folder, threads)
        finally:
            print(service.output())
            for partition in cluster.network.partitions:
                partition.heal()
            threads.shutdown(wait=False)
