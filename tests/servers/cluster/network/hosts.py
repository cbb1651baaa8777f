"""Hosts in network namespaces of their own, joined by a switch that delays and drops packets.

Each host's only link is a TUN device, whose IP packets the switch in this process carries. That
needs no netem, which some kernels lack, and lets a partition begin at a chosen packet. A partition
drops packets silently, so the kernel's TCP retransmits and backs off as it does on a real network.
"""

import contextlib
import fcntl
import heapq
import itertools
import os
import random
import select
import socket
import struct
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from benchmarks.peers.loopback import is_isolated

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
MTU, TIME_WAIT = 9000, "06"
PATH = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
# A host has no route beyond the subnet, and looks names up only in its /etc/hosts.
SET_UP = """
hostname {name}
mount --bind {folder}/hosts /etc/hosts
mount --bind /dev/null /etc/resolv.conf
ip link set lo up
echo ready
exec cat
"""


@dataclass
class Host:
    name: str
    address: str
    pid: int
    """A process that holds the host's namespaces."""

    @property
    def prefix(self):
        """The words that run a command on this host."""
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", "--wd=."]

    def processes(self):
        ours, found = os.readlink(f"/proc/{self.pid}/ns/net"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if process.pid != self.pid and os.readlink(f"/proc/{process.pid}/ns/net") == ours:
                    found.append(process)
        return found

    def power_off(self):
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def connections_to(self, other):
        """The local ports of the TCP connections to a host, even those that no process holds."""
        remote = f"{int.from_bytes(socket.inet_aton(other.address), sys.byteorder):08X}:"
        rows = self._tcp_sockets()
        return {row[1] for row in rows if row[2].startswith(remote) and row[3] != TIME_WAIT}

    def listens_on(self, port):
        return any(row[1].endswith(f":{port:04X}") for row in self._tcp_sockets())

    def _tcp_sockets(self):
        return map(str.split, Path(f"/proc/{self.pid}/net/tcp").read_text().splitlines())

    def unroutable(self):
        """How often a program here has tried an address beyond the subnet, as the kernel counts."""
        names, values = Path(f"/proc/{self.pid}/net/snmp").read_text().splitlines()[:2]
        count = int(dict(zip(names.split(), values.split(), strict=True))["OutNoRoutes"])
        if (file := Path(f"/proc/{self.pid}/net/snmp6")).exists():
            count += int(dict(map(str.split, file.read_text().splitlines()))["Ip6OutNoRoutes"])
        return count


@dataclass
class Partition:
    """Drops the packets between two sets of addresses, once any packet has held `trigger`."""

    inside: set[str]
    outside: set[str]
    trigger: bytes
    began: threading.Event = field(default_factory=threading.Event)
    """This is set once a packet has been dropped, so it proves that the partition had an effect."""
    triggered: bool = False
    healed: bool = False

    def drops(self, source, destination, packet):
        self.triggered = self.triggered or self.trigger in packet
        ends = {source, destination}
        if self.triggered and not self.healed and ends & self.inside and ends & self.outside:
            self.began.set()
            return True
        return False

    def heal(self):
        self.healed = True


class Network:
    """The first host is this process. A packet takes `delay` seconds, and up to `jitter` more."""

    def __init__(self, names, folder, delay, jitter):
        assert is_isolated(), "Run this through loopback.isolated()."
        self._addresses = {name: f"10.77.0.{n}" for n, name in enumerate(names, 1)}
        self._folder, self._delay, self._jitter = folder, delay, jitter
        self.hosts, self.partitions, self._devices = {}, [], {}
        self.strays = set()
        """The addresses that packets were sent to, and that no host has."""

    def cut(self, inside, outside=None, *, at=b""):
        """Cut hosts off from others, or from all, starting with the first packet that has `at`."""
        inside = {self._addresses[name] for name in inside}
        outside = {self._addresses[name] for name in outside or self.hosts} - inside
        self.partitions.append(partition := Partition(inside, outside, at))
        return partition

    @contextlib.contextmanager
    def running(self):
        lines = [f"{address} {name}\n" for name, address in self._addresses.items()]
        (self._folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        with contextlib.ExitStack() as stack:
            for name, address in self._addresses.items():
                pid = stack.enter_context(self._namespaces(name)) if self.hosts else os.getpid()
                host = self.hosts[name] = Host(name, address, pid)
                if pid != os.getpid():
                    stack.callback(host.power_off)
                self._devices[address] = _plug_in(host)
                stack.callback(os.close, self._devices[address])
            switch = threading.Thread(target=self._switch, args=[stopped := threading.Event()])
            switch.start()
            stack.callback(switch.join)
            stack.callback(stopped.set)
            yield self

    @contextlib.contextmanager
    def _namespaces(self, name):
        script = SET_UP.format(name=name, folder=self._folder)
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-ec", script]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=PATH, **pipes) as holder:
            assert holder.stdout.readline() == b"ready\n"
            yield holder.pid

    def _switch(self, stopped):
        in_flight, order, last_due, chance = [], itertools.count(), {}, random.Random(0)
        while not stopped.is_set():
            wait = max(in_flight[0][0] - time.monotonic(), 0) if in_flight else 0.1
            for device in select.select(self._devices.values(), [], [], wait)[0]:
                if (packet := os.read(device, MTU))[0] >> 4 != 4:
                    continue  # The kernel announces itself over IPv6.
                link = socket.inet_ntoa(packet[12:16]), socket.inet_ntoa(packet[16:20])
                if link[1] not in self._devices:
                    self.strays.add(link[1])
                elif not any(partition.drops(*link, packet) for partition in self.partitions):
                    due = time.monotonic() + self._delay + chance.uniform(0, self._jitter)
                    due = last_due[link] = max(due, last_due.get(link, 0))  # A link keeps order.
                    heapq.heappush(in_flight, (due, next(order), link[1], packet))
            while in_flight and in_flight[0][0] <= time.monotonic():
                *_, destination, packet = heapq.heappop(in_flight)
                os.write(self._devices[destination], packet)


def _plug_in(host):
    """Give a host its link, and return the switch's end of it."""
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", host.name.encode(), IFF_TUN | IFF_NO_PI))
    subprocess.run(["ip", "link", "set", host.name, "netns", str(host.pid)], env=PATH, check=True)
    for command in (
        f"ip address add {host.address}/24 dev {host.name}",
        f"ip link set {host.name} mtu {MTU} txqueuelen 10000 up",
    ):
        subprocess.run([*host.prefix, *command.split()], env=PATH, check=True)
    return device
