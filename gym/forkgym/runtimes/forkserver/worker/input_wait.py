"""Lets a worker sleep until the service has written to it, and no shorter.

Linux also wakes a process that is blocked in `recv` when its peer reads what it sent. That costs
two needless context switches for every message, and `poll` sleeps through it.
"""

import select
import socket
from collections.abc import Callable


def input_wait(channel: socket.socket) -> Callable[[], object]:
    """Return a function that blocks until `channel` has input, or its peer has closed it."""
    events = select.poll()
    events.register(channel, select.POLLIN)
    return events.poll
