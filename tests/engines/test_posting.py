"""How a turn's request travels, against servers that frame their replies in every legal way."""

import asyncio
import contextlib
import gzip
import re
from types import SimpleNamespace

import pytest
from tests.support import until

from forkgym.engines.http_connection import Connection, TransientError
from forkgym.engines.replica import Replica

OK = b"HTTP/1.1 200 OK\r\n"
BODY = b'{"n": 1}'
WHOLE = OK + b"Content-Length: 8\r\n\r\n" + BODY
CLOSE, HANG = object(), object()


class Server:
    """Answers each request with the next script, which lists the writes of one reply."""

    def __init__(self, scripts):
        self.scripts, self.requests, self.ended = list(scripts), [], 0

    async def serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while not writer.is_closing():
                head = await reader.readuntil(b"\r\n\r\n")
                length = int(re.search(rb"Content-Length: (\d+)", head)[1])
                self.requests.append(head + await reader.readexactly(length))
                for part in self.scripts.pop(0):
                    if part is CLOSE:
                        writer.close()
                    elif part is not HANG:
                        writer.write(part)
                        await asyncio.sleep(0)
        self.ended += 1


async def post(connection, body=None):
    (reply,) = [reply async for reply in connection.events("/generate", body or {}, early=False)]
    return reply


@contextlib.asynccontextmanager
async def connected(*scripts, url="http://{}", keepalive=600, **options):
    server = Server(scripts)
    async with await asyncio.start_server(server.serve, "127.0.0.1") as listener:
        host = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        connection = Connection(url.format(host), keepalive=keepalive, **options)
        try:
            yield connection, server
        finally:
            await connection.close()


@pytest.mark.parametrize(
    ("script", "connections"),
    [
        ([WHOLE], 1),
        ([bytes([byte]) for byte in WHOLE], 1),
        ([OK + b'transfer-encoding: chunked\r\n\r\n3\r\n{"n\r\n', b'5\r\n": 1}\r\n0\r\n\r\n'], 1),
        ([b"HTTP/1.1 103 Early Hints\r\n\r\n", WHOLE], 1),
        ([OK + b"Connection: close\r\nContent-Length: 8\r\n\r\n" + BODY], 2),
        ([b"HTTP/1.0 200 OK\r\n\r\n", BODY, CLOSE], 2),
        ([WHOLE + WHOLE.replace(BODY, b'{"n": 2}')], 2),
    ],
    ids=["whole", "bytes", "chunked", "hints", "close", "no length", "one too many"],
)
async def test_each_call_gets_its_own_whole_reply(script, connections):
    async with connected(script, script) as (connection, _):
        for _ in range(2):
            assert (await post(connection))[:2] == (200, {"n": 1})
        assert connection.opened == connections


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ([CLOSE], "was cut"),
        ([WHOLE[:-1], CLOSE], "was cut"),
        ([OK + b"Transfer-Encoding: chunked\r\n\r\n8\r\n" + BODY + b"\r\n", CLOSE], "was cut"),
        ([b"SSH-2.0-OpenSSH\r\n"], "not HTTP"),
    ],
)
async def test_half_a_reply_is_an_error_that_may_be_retried(script, cause):
    async with connected(script, [WHOLE]) as (connection, _):
        with pytest.raises(TransientError, match=cause):
            await post(connection)
        assert (await post(connection)).body == {"n": 1}


async def test_a_cancelled_call_closes_its_connection():
    async with connected([HANG], [WHOLE]) as (connection, server):
        call = asyncio.create_task(post(connection))
        await until(lambda: server.requests)
        call.cancel()
        await until(lambda: server.ended)
        assert (await post(connection)).body == {"n": 1}


async def test_an_old_connection_is_used_and_replaced_at_once_if_the_server_drops_it():
    async with connected([WHOLE], [WHOLE], [CLOSE], [WHOLE], keepalive=0) as (connection, _):
        for opened in (1, 1, 2):
            assert (await post(connection)).body == {"n": 1}
            assert connection.opened == opened


@pytest.mark.parametrize(("script", "keepalive"), [([CLOSE], 600), ([WHOLE[:-1], CLOSE], 0)])
async def test_any_other_cut_of_a_used_connection_is_an_error(script, keepalive):
    async with connected([WHOLE], script, [WHOLE], keepalive=keepalive) as (connection, server):
        await post(connection)
        with pytest.raises(TransientError, match="was cut"):
            await post(connection)
        assert len(server.requests) == 2


async def test_a_request_that_the_server_has_worked_on_is_not_sent_again(monkeypatch):
    monkeypatch.setattr("forkgym.engines.lightweight_http_client.LONGEST_RACE", 0)
    async with connected([WHOLE], [CLOSE], [WHOLE], keepalive=0) as (connection, server):
        await post(connection)
        with pytest.raises(TransientError, match="was cut"):
            await post(connection)
        assert len(server.requests) == 2


@pytest.mark.parametrize("event", ["pause", "restart"])
@pytest.mark.parametrize("is_busy", [False, True])
async def test_no_connection_outlasts_a_change_of_weights(event, is_busy):
    """An old connection can lead to a process that the server's address no longer leads to."""
    async with connected(*[[WHOLE]] * 4) as (connection, _):
        replica = Replica(lambda: None)
        replica.mark_up(SimpleNamespace(server=connection))
        await post(connection)
        call = asyncio.create_task(post(connection))
        await (asyncio.sleep(0) if is_busy else call)
        if event == "pause":
            await replica.drain()
        else:
            replica.mark_down("It has restarted.")
        assert (await call).body == {"n": 1} and connection.opened == 1
        for _ in range(2):
            await post(connection)
        assert connection.opened == 2


async def test_closing_the_client_does_not_send_a_request_again():
    async with connected([WHOLE], [HANG], [WHOLE], keepalive=0) as (connection, server):
        await post(connection)
        call = asyncio.create_task(post(connection))
        await until(lambda: len(server.requests) == 2)
        await connection.close()
        with pytest.raises(TransientError, match="was cut"):
            await call


async def test_a_connection_that_has_idled_too_long_is_not_used_again(monkeypatch):
    monkeypatch.setattr("forkgym.engines.lightweight_http_client.LONGEST_IDLE", 0)
    async with connected([WHOLE], [WHOLE]) as (connection, server):
        for _ in range(2):
            await post(connection)
        assert connection.opened == 2
        await until(lambda: server.ended == 1)


async def test_the_path_and_key_are_sent_and_the_wait_is_read():
    busy = b"HTTP/1.1 429 Busy\r\nretry-after: 3\r\nContent-Length: 6\r\n\r\nsesame"
    options = {"url": "http://{}/my model/v1", "api_key": "sesame"}
    async with connected([busy], **options) as (connection, server):
        assert await post(connection, {"é": 1}) == (429, "***", 3.0)
    (request,) = server.requests
    assert request.startswith(b"POST /my%20model/generate HTTP/1.1\r\nHost: 127.0.0.1:")
    assert b"\r\nAuthorization: Bearer sesame\r\n" in request
    assert request.endswith('\r\n\r\n{"é":1}'.encode())


async def test_a_redirect_is_followed():
    moved = [b"HTTP/1.1 307 Moved\r\nLocation: /new\r\nContent-Length: 0\r\n\r\n"]
    async with connected(moved, moved, [WHOLE]) as (connection, server):
        assert (await post(connection)).body == {"n": 1}
    assert server.requests[-1].startswith(b"POST /new ")


async def test_a_proxy_may_compress_although_it_was_asked_not_to():
    packed = gzip.compress(BODY)
    script = [OK + b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n" % len(packed) + packed]
    async with connected(script, script, script) as (connection, _):
        assert [(await post(connection)).body for _ in range(2)] == [{"n": 1}] * 2


async def test_a_password_in_the_url_is_sent():
    async with connected([WHOLE], url="http://ann:pw@{}") as (connection, server):
        await post(connection)
    assert b"Authorization: Basic YW5uOnB3\r\n" in server.requests[0]
