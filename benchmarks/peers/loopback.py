"""A network namespace with nothing but loopback, for peers that would call home."""

import os
import socket
from collections.abc import Sequence


def is_isolated() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def isolated(command: Sequence[object]) -> list[str]:
    """`command`, in a namespace of its own. Download all that it needs first."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    script = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"'
    return ["unshare", "--net", *as_root, "sh", "-c", script, "sh", *map(str, command)]
