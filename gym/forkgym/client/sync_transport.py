"""Carries the blocking client's calls and streams over HTTP, with httpx."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import httpx
import orjson

from forkgym.client.rest_calls import CONNECT_TIMEOUT, SILENCE_TIMEOUT, RestCall, credentials
from forkgym.client.retry_policy import RetryPolicy
from forkgym.client.stream_reader import StreamReader
from forkgym.tcp_options import fail_when_silent


class SyncTransport:
    """Holds a client's connections. `timeout` bounds the wait for one reply, in seconds."""

    def __init__(
        self, url: str, api_key: str | None, timeout: float, retry_policy: RetryPolicy
    ) -> None:
        self._retry_policy = retry_policy
        self._http = httpx.Client(
            base_url=url,
            headers=credentials(api_key),
            timeout=httpx.Timeout(timeout, connect=CONNECT_TIMEOUT),
            transport=httpx.HTTPTransport(
                limits=httpx.Limits(max_connections=None),
                socket_options=fail_when_silent(SILENCE_TIMEOUT),
                trust_env=False,
            ),
            trust_env=False,  # A cluster's proxy is for the internet, and cuts long steps short.
        )

    def send(self, call: RestCall) -> Any:
        """Make a call, with retries, and return the JSON of its reply."""
        retries = self._retry_policy.for_call(call)
        while True:
            try:
                reply = self._http.request(
                    call.method, call.path, content=call.body, headers=call.headers
                )
            except httpx.TransportError as error:
                time.sleep(retries.after_no_answer(error))
                continue
            if reply.is_success:
                self._retry_policy.has_answered = True
                return orjson.loads(reply.content)
            time.sleep(retries.after_error(reply.status_code, reply.headers, reply.content))

    def follow(self, reader: StreamReader) -> Iterator[Any]:
        """Yield the groups of a run's stream, and reconnect whenever the stream breaks off."""
        retries = self._retry_policy.for_call(reader.connect())
        timeout = httpx.Timeout(SILENCE_TIMEOUT, connect=CONNECT_TIMEOUT)
        while not reader.finished():
            call = reader.connect()
            cause: object = "the stream broke off"
            try:
                with self._http.stream("GET", call.path, timeout=timeout) as reply:
                    if not reply.is_success:
                        body = reply.read()
                        time.sleep(retries.after_error(reply.status_code, reply.headers, body))
                        continue
                    for chunk in reply.iter_bytes():
                        self._retry_policy.has_answered = True
                        retries = self._retry_policy.for_call(call)
                        yield from reader.feed(chunk)
            except httpx.TransportError as error:
                cause = error
            if not reader.finished():
                time.sleep(retries.after_no_answer(cause))

    def close(self) -> None:
        self._http.close()
