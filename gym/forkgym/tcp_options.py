"""Chooses the options that keep a TCP connection safe when the network is partitioned."""

import socket
import struct
from collections.abc import Iterable
from typing import Any

SocketOption = tuple[int, int, int] | tuple[int, int, bytes]

DISCARD_ON_CLOSE: SocketOption = (socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
"""Without this, the kernel goes on sending a request after its connection has been closed.

Once a partition heals, the server may then act on the abandoned request after later ones.
"""


def fail_when_silent(seconds: float) -> list[SocketOption]:
    """Return options that end a connection once the other machine has been silent for so long.

    A server that is only slow to reply is not affected, because its kernel answers the probes.
    """
    between_probes = max(int(seconds / 6), 1)
    timers = {
        "TCP_KEEPIDLE": between_probes,
        "TCP_KEEPINTVL": between_probes,
        "TCP_USER_TIMEOUT": int(seconds * 1000),
    }
    options: list[SocketOption] = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]
    for name, value in timers.items():
        if hasattr(socket, name):  # Only Linux has all three.
            options.append((socket.IPPROTO_TCP, getattr(socket, name), value))
    return options


def socket_for(address: tuple[Any, ...], options: Iterable[SocketOption]) -> socket.socket:
    """Return a socket with these options, for one of the results of `getaddrinfo`."""
    new = socket.socket(*address[:3])
    for option in options:
        new.setsockopt(*option)
    return new
