"""What engines' and clients' connections do when their packets are dropped without a word."""

import asyncio
import ctypes
import socket
import struct

import pytest

from forkgym import GymError
from forkgym.client import AsyncClient, Client, async_transport, sync_transport
from forkgym.engines import http_connection
from forkgym.engines.http_connection import Connection, TransientError

SO_ATTACH_FILTER, SO_DETACH_FILTER = 26, 27
DROP_ALL = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))  # BPF's "return 0".
REPLY = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.setblocking(False)
        yield listening


def url_of(server):
    return f"http://127.0.0.1:{server.getsockname()[1]}"


async def next_request(server):
    """The server's end of a new connection, once a request has arrived on it."""
    peer, _ = await asyncio.get_running_loop().sock_accept(server)
    await asyncio.get_running_loop().sock_recv(peer, 65536)
    return peer


def cut_off(peer):
    program = struct.pack("HP", 1, ctypes.addressof(DROP_ALL))
    peer.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)


async def test_a_request_that_was_given_up_does_not_reach_the_engine_later(server):
    engine = Connection(url_of(server), keepalive=600)
    first = asyncio.create_task(engine.send("GET", "/health"))
    with await next_request(server) as peer:
        peer.send(REPLY)
        await first
        cut_off(peer)
        with pytest.raises(TransientError):
            await engine.send("POST", "/collective_rpc", {"weights_path": "old"}, timeout=0.1)
        await engine.close()
        peer.setsockopt(socket.SOL_SOCKET, SO_DETACH_FILTER, 0)
        # Its probe tells the server whether the other end is still there.
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        with pytest.raises(ConnectionResetError):
            await asyncio.get_running_loop().sock_recv(peer, 65536)


async def test_calls_fail_when_the_other_machine_is_silent_but_not_when_it_is_slow(
    server, monkeypatch
):
    for module in (http_connection, async_transport, sync_transport):
        monkeypatch.setattr(module, "SILENCE_TIMEOUT", 1)
    engine, peers = Connection(url := url_of(server)), []
    slow = asyncio.create_task(engine.send("GET", "/health"))
    slow_peer = await next_request(server)
    async with AsyncClient(url, retries=0) as client:
        with Client(url, retries=0) as blocking:
            calls = []  # aiohttp would repeat a GET on a new connection.
            for call in (
                engine.send("POST", "/"),
                anext(engine.events("/", {}, early=False)),
                client.update_weights(1),
                asyncio.to_thread(blocking.envs),
            ):
                calls.append(asyncio.ensure_future(call))
                cut_off(peer := await next_request(server))
                peers.append(peer)
            errors = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(error) for error in errors[:2]] == [TransientError] * 2
    assert [isinstance(e, GymError) and e.code for e in errors[2:]] == ["unreachable"] * 2
    slow_peer.send(REPLY)
    assert (await slow).status == 200
    await engine.close()
    for peer in (slow_peer, *peers):
        peer.close()
