"""Runs one node of Ray until its input closes, and answers each line with the live addresses.

`ray start --address` would first look for its own address by way of a public one.
"""

import json
import sys
import threading

from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.core.generated.gcs_pb2 import GcsNodeInfo

given = json.loads(sys.argv[1])
node = Node(
    RayParams(
        object_store_memory=100 * 2**20,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        **given,
    ),
    head="gcs_address" not in given,
)
# Until a raylet that has died is reaped, its actors take it to be alive.
threading.Thread(target=node.all_processes["raylet"][0].process.wait, daemon=True).start()
for _ in sys.stdin:
    nodes = node.get_gcs_client().get_all_node_info().values()
    alive = [node.node_manager_address for node in nodes if node.state == GcsNodeInfo.ALIVE]
    print(json.dumps(alive), flush=True)
