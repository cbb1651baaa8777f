"""Joins the Ray cluster, and runs the checks of a machine on each of its nodes."""

from __future__ import annotations

import asyncio
import contextlib
import importlib.util
import os
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from forkgym.checking.environment_under_test import Broken, NotApplicable
from forkgym.errors import GymError
from forkgym_servers.doctor import environments, gpus
from forkgym_servers.doctor.protocol import Check, Line, warning
from forkgym_servers.doctor.setup_under_test import SetupUnderTest

if TYPE_CHECKING:
    from forkgym_servers.doctor.node_actor import RemoteNode

NAMES = ("ray", "ray-gpus", "node")

SAME_INSTALL = (
    "Give the node the same forkgym, Python and Ray as this machine, and let the two reach each "
    "other's ports."
)


def checks(setup: SetupUnderTest) -> Iterator[Check]:
    nodes: list[RemoteNode] = []
    yield Check("ray", partial(_join, nodes), "Check --ray with `ray status`.")
    if setup.cluster:
        yield Check("ray-gpus", _free_gpus, "Check the cluster with `ray status`.")
    # The nodes work at the same time, and are reported in order.
    for node in () if "node" in setup.options.skip else nodes:
        node.begin_checks(setup)
    for node in nodes:
        seconds = 2 * environments.INSTALL_SECONDS
        yield Check("node", partial(_node, node), SAME_INSTALL, seconds, node.label)


async def _join(nodes: list[RemoteNode], setup: SetupUnderTest) -> str:
    if not setup.settings.cluster.ray:
        raise NotApplicable("The service has no --ray.")
    if not importlib.util.find_spec("ray"):
        raise Broken("Ray is not installed.", "In forkgym's folder, run: pip install '.[ray]'")
    import ray

    from forkgym_servers.cluster.cluster import Cluster
    from forkgym_servers.doctor.node_actor import RemoteNode

    joined = Cluster.joined([*setup.started], setup.private)
    setup.cluster = await setup.cleanup.enter_async_context(joined)
    alive = [node for node in await asyncio.to_thread(ray.nodes) if node["Alive"]]
    nodes += sorted((RemoteNode(node, setup) for node in alive), key=lambda node: node.label)

    async def leave() -> None:
        await asyncio.gather(*(node.leave() for node in nodes))

    async def gpu_memory() -> dict[str, int]:
        used: dict[str, int] = {}
        for node in nodes:
            with contextlib.suppress(GymError):
                used |= await node.gpu_memory()
        return used

    setup.cleanup.push_async_callback(leave)
    setup.gpu_memory = gpu_memory
    cpus, count = (sum(node["Resources"].get(kind, 0) for node in alive) for kind in ("CPU", "GPU"))
    if not cpus:
        raise Broken(
            "No node has CPUs, so none would run episodes.",
            "Add a node with `ray start --address`, without --num-cpus 0.",
        )
    return f"The cluster has {len(nodes)} nodes, {cpus:g} CPUs and {count:g} GPUs."


async def _free_gpus(setup: SetupUnderTest) -> str:
    import ray

    if not (setup.starts_engines and setup.cluster and setup.cluster.has_gpu):
        raise NotApplicable("The service starts no engine on a GPU.")
    free = (await asyncio.to_thread(ray.available_resources)).get("GPU", 0)
    if free < (needed := gpus.gpus_needed(setup.settings.inference)):
        raise Broken(
            f"The engines need {needed} GPUs, and Ray has {free:g} free.",
            "Lower --replicas or the parallel sizes in vllm_args, add nodes, or end the jobs that "
            "`ray status` shows on the GPUs.",
        )
    return f"The engines need {needed} of Ray's {free:g} free GPUs."


async def _node(node: RemoteNode, setup: SetupUnderTest) -> str:
    lines: list[Line] = await node.lines()
    if faults := [line for line in lines if line.verdict in ("FAIL", "warn")]:
        raise (Broken if any(line.verdict == "FAIL" for line in faults) else warning)(
            "\n".join(f"{line.label}: {line.detail}" for line in faults),
            " ".join(dict.fromkeys(line.fix for line in faults)),
        )
    return f"It passed {', '.join(line.label for line in lines if line.verdict == 'ok')}."


def keep_finding_ray() -> None:
    """Call this before changing TMPDIR, in which Ray looks for the cluster that is `auto`."""
    os.environ.setdefault("RAY_TMPDIR", os.environ.get("TMPDIR", "/tmp"))
