"""Carries the async client's calls and streams over HTTP.

It uses aiohttp, which stays cheap with thousands of calls in flight.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

import orjson

from forkgym.client.rest_calls import CONNECT_TIMEOUT, SILENCE_TIMEOUT, RestCall, credentials
from forkgym.client.retry_policy import RetryPolicy
from forkgym.client.stream_reader import StreamReader
from forkgym.tcp_options import fail_when_silent, socket_for

if TYPE_CHECKING:
    import aiohttp


class AsyncTransport:
    """Holds a client's connections. `timeout` bounds the wait for one reply, in seconds."""

    def __init__(
        self, url: str, api_key: str | None, timeout: float, retry_policy: RetryPolicy
    ) -> None:
        self._url, self._timeout, self._retry_policy = url, timeout, retry_policy
        self._headers = credentials(api_key)
        self._session: aiohttp.ClientSession | None = None

    async def send(self, call: RestCall) -> Any:
        """Make a call, with retries, and return the JSON of its reply."""
        from aiohttp import ClientError

        retries = self._retry_policy.for_call(call)
        while True:
            try:
                async with await self._request(call, self._timeout) as reply:
                    body = await reply.read()
            except (ClientError, TimeoutError) as error:
                await asyncio.sleep(retries.after_no_answer(error))
                continue
            if reply.ok:
                self._retry_policy.has_answered = True
                return orjson.loads(body)
            await asyncio.sleep(retries.after_error(reply.status, reply.headers, body))

    async def follow(self, reader: StreamReader) -> AsyncIterator[Any]:
        """Yield the groups of a run's stream, and reconnect whenever the stream breaks off."""
        from aiohttp import ClientError

        retries = self._retry_policy.for_call(reader.connect())
        while not reader.finished():
            call = reader.connect()
            cause: object = "the stream broke off"
            try:
                async with await self._request(call, SILENCE_TIMEOUT) as reply:
                    if not reply.ok:
                        body = await reply.read()
                        await asyncio.sleep(retries.after_error(reply.status, reply.headers, body))
                        continue
                    async for chunk in reply.content.iter_any():
                        self._retry_policy.has_answered = True
                        retries = self._retry_policy.for_call(call)
                        for group in reader.feed(chunk):
                            yield group
            except (ClientError, TimeoutError) as error:
                cause = error
            if not reader.finished():
                await asyncio.sleep(retries.after_no_answer(cause))

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    async def _request(self, call: RestCall, read_timeout: float) -> aiohttp.ClientResponse:
        import aiohttp
        import yarl

        if self._session is None:
            new_socket = functools.partial(socket_for, options=fail_when_silent(SILENCE_TIMEOUT))
            connector = aiohttp.TCPConnector(limit=0, socket_factory=new_socket)
            self._session = aiohttp.ClientSession(connector=connector, headers=self._headers)
        return await self._session.request(
            call.method,
            yarl.URL(self._url + call.path, encoded=True),
            data=call.body,
            headers=call.headers,
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT, sock_read=read_timeout),
        )
