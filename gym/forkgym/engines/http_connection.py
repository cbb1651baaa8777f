"""Sends HTTP requests to an engine's server, and translates its errors into ours."""

from __future__ import annotations

import contextlib
import json
import re
import socket as sockets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

from forkgym.engines.protocol import BrokenLogprobs, ContextOverflow, EngineError
from forkgym.errors import BadRequest, GymError
from forkgym.tcp_options import DISCARD_ON_CLOSE, fail_when_silent, socket_for

if TYPE_CHECKING:
    import aiohttp

    from forkgym.engines.lightweight_http_client import DirectPosts

CONNECT_TIMEOUT = 10.0
LISTING_TIMEOUT = 30.0
SILENCE_TIMEOUT = 30.0
# uvicorn drops an idle connection after 5 s, and a request that races it would be lost.
KEEPALIVE = 2.0
EVENT_STREAM = "text/event-stream"

# vLLM and SGLang say in these words that a prompt does not fit. The last pattern is for a prompt
# of exactly the limit.
OVERFLOW = re.compile(
    r"(?:maximum context length|model's context length)(?: is | of | \()(\d+)"
    r"|maximum model length of (\d+)"
    r"|maximum allowed length \((\d+)"
    r"|greater than max_model_len=(?:max_total_tokens=)?(\d+)"
    r"|max_tokens must be at least 1, got (?:0|-\d+)"
)
# vLLM answers 400 for any ValueError, its own bugs included. These mark a VLLMValidationError.
VALIDATION = re.compile(r"VLLMValidationError|\(parameter=\w+|is out of vocabulary")
BAD_GRAMMAR = re.compile(
    r"Invalid (?:grammar|structural tag)|Failed to compile \w+ grammar|--grammar-backend none"
    r"|JSON schema is nested too deeply"
)
NOT_A_NUMBER = re.compile(r"not JSON compliant|probability tensor contains|\bNaN\b")
DEAD = re.compile(r"EngineDeadError|EngineCore encountered an issue")

Parser = Callable[[bytes], Any]


class TransientError(EngineError):
    """The same call may succeed later, or on another replica."""

    def __init__(self, message: str, retry_after: float = 0.0):
        super().__init__(message)
        self.retry_after = retry_after


class Overloaded(TransientError):
    """The server is up, but asks for fewer calls."""


class HttpReply(NamedTuple):
    """A server's reply. `retry_after` is in seconds."""

    status: int
    body: Any
    """The parsed JSON, or the text if it is not JSON."""
    retry_after: float = 0.0

    @property
    def message(self) -> str:
        found = self.body
        for key in ("error", "message"):
            if isinstance(found, dict):
                found = found.get(key, found)
        return str(found)[:500]

    @property
    def is_transient(self) -> bool:
        """Whether the server is overloaded, dead or behind a proxy that cannot reach it."""
        is_dead = self.status != 200 and DEAD.search(self.message)
        return self.status in (429, 502, 503, 504) or bool(is_dead)


class ServedModel(NamedTuple):
    """One entry of a server's `/v1/models`."""

    name: str
    root: str
    """The name or folder that the server loaded it from."""
    max_model_len: int | None


def parse_body(content: bytes) -> Any:
    """Return a reply's JSON, or its text if it is not JSON."""
    with contextlib.suppress(ValueError):
        return orjson.loads(content)
    with contextlib.suppress(ValueError):
        return json.loads(content)  # Unlike orjson, this reads NaN, so an error can name it.
    return content.decode(errors="replace")


class Connection:
    """The HTTP client of one server, at `url` with or without /v1, or over a Unix `socket`.

    Cancelling a call closes its connection, which tells the server to stop generating.
    """

    def __init__(
        self,
        url: str,
        *,
        socket: Path | None = None,
        api_key: str | None = None,
        keepalive: float = KEEPALIVE,
    ) -> None:
        self.opened = 0
        """How many TCP connections have been opened. Only a new one can reach a new process."""
        self._keepalive = keepalive
        self._base = url.rstrip("/").removesuffix("/v1")
        self._socket, self._api_key, self.address = socket, api_key, (url, api_key)
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._session: aiohttp.ClientSession | None = None
        self._direct: DirectPosts | None = None
        self._needs_aiohttp = False
        self.label = f"The engine at {socket or without_password(self._base)}"

    async def models(self) -> list[ServedModel]:
        reply = await self.send("GET", "/v1/models", timeout=LISTING_TIMEOUT)
        if reply.status in (401, 403):
            raise GymError(f"{self.label} answered {reply.status}. Set --model-api-key to its key.")
        try:
            models = [
                ServedModel(
                    entry["id"], entry.get("root") or entry["id"], entry.get("max_model_len")
                )
                for entry in reply.body["data"]
            ]
        except (LookupError, TypeError, AttributeError):
            models = []
        if not models:
            raise EngineError(
                f"{self.label} lists no model at /v1/models (status {reply.status}: "
                f"{reply.message}). Check that the URL is that of a vLLM or SGLang server."
            )
        return models

    async def send(
        self, method: str, path: str, body: object = None, *, timeout: float | None = None
    ) -> HttpReply:
        async with self._open(method, path, body, timeout) as response:
            return self._without_key(await _read_reply(response))

    async def events(
        self,
        path: str,
        body: object,
        *,
        parse: Parser = parse_body,
        early: bool = True,
    ) -> AsyncGenerator[HttpReply, None]:
        """POST `body`, and yield each server-sent event, or the whole reply if it is not a stream.

        `parse` turns the bytes of each into its body. Without `early`, nothing need be yielded
        until the reply has ended, which takes less CPU.
        """
        if not early and (replies := await self._post_directly(path, body, parse)) is not None:
            for reply in replies:
                yield reply
            return
        async with self._open("POST", path, body, None) as response:
            if response.status != 200 or response.content_type != EVENT_STREAM:
                yield self._without_key(await _read_reply(response, parse))
                return
            unfinished = b""
            async for data in response.content.iter_any():  # A line can outgrow aiohttp's limit.
                *lines, unfinished = (unfinished + data).split(b"\n")
                for reply in self._events_in(lines, parse):
                    yield reply

    def error(self, reply: HttpReply, prompt_tokens: int) -> GymError:
        """Translate a failed generation into our error. Only a bad request becomes a 400."""
        message = reply.message
        description = f"{self.label} answered {reply.status}: {message}"
        if BAD_GRAMMAR.search(message):
            return BadRequest(f"The engine refused the reply's grammar: {message}")
        if overflow := OVERFLOW.search(message):
            limit = int(next(filter(None, overflow.groups()), prompt_tokens))
            return ContextOverflow(prompt_tokens, limit)
        detail = reply.body.get("error", reply.body) if isinstance(reply.body, dict) else None
        typed = isinstance(detail, dict) and (
            detail.get("param") or detail.get("type") == "VLLMValidationError"
        )
        if reply.status in (400, 422, 500) and (typed or VALIDATION.search(message)):
            return BadRequest(f"The engine refused the request: {message}")
        if NOT_A_NUMBER.search(message):
            return BrokenLogprobs(self.label, "NaN")
        if reply.is_transient:
            return (Overloaded if reply.status == 429 else TransientError)(
                description, reply.retry_after
            )
        return EngineError(description)

    def retire_connections(self) -> None:
        """Make later turns connect anew, in case the address now leads to another process."""
        if self._direct:
            self._direct.retire()

    async def close(self) -> None:
        if self._direct:
            self._direct.close()
        if self._session is not None:
            await self._session.close()
            self._session = None

    async def _post_directly(
        self, path: str, body: object, parse: Parser
    ) -> list[HttpReply] | None:
        """Return what `events` yields, or None if the server needs aiohttp's features."""
        if not self._direct:
            from forkgym.engines.lightweight_http_client import DirectPosts, Target

            timeouts = CONNECT_TIMEOUT, SILENCE_TIMEOUT, self._keepalive
            target = Target(self._base, self._socket, self._headers, *timeouts)
            if not target.is_plain:
                return None
            self._direct = DirectPosts(target, self._count_connection)
        if self._needs_aiohttp:
            return None
        try:
            status, headers, content = await self._direct.post(path, orjson.dumps(body))
        except OSError as error:
            raise self._no_answer(error) from error
        if 300 <= status < 400 or headers.get("content-encoding", "identity") != "identity":
            self._needs_aiohttp = True
            return None
        if status == 200 and headers.get("content-type", "").startswith(EVENT_STREAM):
            return self._events_in(content.split(b"\n")[:-1], parse)
        wait = retry_after_seconds(headers["retry-after"]) if "retry-after" in headers else 0.0
        return [self._without_key(HttpReply(status, parse(content), wait))]

    def _events_in(self, lines: list[bytes], parse: Parser) -> list[HttpReply]:
        texts = (line[5:].strip() for line in lines if line.startswith(b"data:"))
        events = (_event_reply(parse(text)) for text in texts if text != b"[DONE]")
        return [*map(self._without_key, events)]

    def _count_connection(self) -> None:
        self.opened += 1

    def _no_answer(self, error: Exception, *, was_cut: bool = False) -> TransientError:
        cause = "the connection was cut" if was_cut else str(error) or type(error).__name__
        return TransientError(f"{self.label} did not answer ({cause}). Check that it is running.")

    def _new_socket(self, address: aiohttp.AddrInfoType) -> sockets.socket:
        self._count_connection()
        # A request to load old weights must not arrive after one to load new weights.
        return socket_for(address, [DISCARD_ON_CLOSE, *fail_when_silent(SILENCE_TIMEOUT)])

    def _without_key(self, reply: HttpReply) -> HttpReply:
        """Mask the API key, since some servers quote it in an error that we pass on."""
        failed = reply.status != 200 or (isinstance(reply.body, dict) and reply.body.get("error"))
        if not (self._api_key and failed):
            return reply
        hidden = json.dumps(reply.body).replace(json.dumps(self._api_key)[1:-1], "***")
        return reply._replace(body=parse_body(hidden.encode()))

    @contextlib.asynccontextmanager
    async def _open(
        self, method: str, path: str, body: object, timeout: float | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        import aiohttp

        if self._session is None:
            pool: dict[str, Any] = {"limit": 0, "keepalive_timeout": self._keepalive}
            connector = (
                aiohttp.UnixConnector(str(self._socket), **pool)
                if self._socket
                else aiohttp.TCPConnector(socket_factory=self._new_socket, **pool)
            )
            self._session = aiohttp.ClientSession(connector=connector)
        try:
            async with self._session.request(
                method,
                self._base + path,
                data=body if body is None or isinstance(body, bytes) else orjson.dumps(body),
                headers=self._headers,
                timeout=aiohttp.ClientTimeout(total=timeout, connect=CONNECT_TIMEOUT),
            ) as response:
                yield response
        except (aiohttp.ClientError, OSError) as error:
            was_cut = isinstance(
                error, aiohttp.ServerDisconnectedError | aiohttp.ClientPayloadError
            )
            raise self._no_answer(error, was_cut=was_cut) from error


def without_password(urls: str) -> str:
    return re.sub("//[^/]*@", "//", urls)


async def _read_reply(response: aiohttp.ClientResponse, parse: Parser = parse_body) -> HttpReply:
    wait = retry_after_seconds(response.headers.get("Retry-After", "0"))
    return HttpReply(response.status, parse(await response.read()), wait)


def _event_reply(body: Any) -> HttpReply:
    """Wrap an event. A stream has already sent status 200, so an error's status is in its body."""
    if not (isinstance(body, dict) and (error := body.get("error"))):
        return HttpReply(200, body)
    code = error.get("code") if isinstance(error, dict) else None
    return HttpReply(code if isinstance(code, int) and code >= 400 else 500, body)


def retry_after_seconds(retry_after: str) -> float:
    """Return how many seconds a Retry-After header asks to wait.

    >>> [retry_after_seconds(value) for value in ("2", "Wed, 21 Oct 2015 07:28:00 GMT", "soon")]
    [2.0, 0.0, 0.0]
    """
    with contextlib.suppress(ValueError):
        return max(0.0, float(retry_after))
    with contextlib.suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0.0
