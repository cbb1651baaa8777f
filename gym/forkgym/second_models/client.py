"""Sends requests to one second model, within its limits and with retries."""

from __future__ import annotations

import asyncio
import json
import random
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from forkgym.engines.http_connection import CONNECT_TIMEOUT, KEEPALIVE, retry_after_seconds
from forkgym.engines.provider_fields import provider_fields
from forkgym.engines.rate_limiter import RateLimiter
from forkgym.errors import ModelError, ModelFault
from forkgym.second_models.settings import SecondModelSettings

if TYPE_CHECKING:
    import aiohttp

FIRST_DELAY, LONGEST_DELAY = 0.5, 60.0

Completion = dict[str, Any]
"""Holds the fields of a `ModelReply` as JSON values, and the `tokens` of the prompt and reply."""


class _Problem(Exception):
    """One request went wrong. `wait` is the least delay before a retry, or None if none helps."""

    def __init__(self, fault: ModelFault, text: str, wait: float | None = None) -> None:
        super().__init__(text)
        self.fault, self.wait = fault, wait


class SecondModelClient:
    """Calls OpenAI's chat route. The key is removed from whatever the server sends back."""

    def __init__(self, name: str, settings: SecondModelSettings) -> None:
        self._settings, self._key = settings, settings.key()
        parts = urlsplit(settings.url or "")
        base = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._url = parts._replace(path=f"{base}/chat/completions").geturl()
        self._label = f"The second model {name!r} at {parts.scheme}://{parts.netloc}"
        self._slots = asyncio.Semaphore(settings.concurrency)
        self._rate = RateLimiter(settings.request_rate) if settings.request_rate else None
        self._session: aiohttp.ClientSession | None = None

    async def complete(self, body: dict[str, Any]) -> Completion:
        """Return the reply to `body`, or raise `ModelError`."""
        retries, delay = self._settings.retries, FIRST_DELAY
        async with self._slots:  # A retry keeps its slot, which eases a struggling server's load.
            while True:
                if self._rate:
                    await self._rate.wait()
                try:
                    return await self._send(body)
                except _Problem as problem:
                    if problem.wait is None or not retries:
                        message, timeout = f"{self._label} {problem}.", self._settings.timeout
                        raise ModelError(message, problem.fault, timeout) from None
                    wait = max(delay * random.uniform(1, 1.25), problem.wait)
                await asyncio.sleep(min(wait, LONGEST_DELAY))
                retries, delay = retries - 1, min(2 * delay, LONGEST_DELAY)

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    async def _send(self, body: dict[str, Any]) -> Completion:
        import aiohttp

        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE),
                headers={"Content-Type": "application/json"}
                | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
                timeout=aiohttp.ClientTimeout(self._settings.timeout, connect=CONNECT_TIMEOUT),
            )
        # The policy can write a lone surrogate, which many servers refuse.
        data = json.dumps(body, ensure_ascii=False).encode(errors="replace")
        try:
            async with self._session.post(self._url, data=data, allow_redirects=False) as reply:
                text = (await reply.read()).decode(errors="replace")
        except aiohttp.ConnectionTimeoutError:
            raise _Problem("unreachable", "cannot be reached (timed out)", 0) from None
        except TimeoutError:
            raise _Problem(
                "timeout", f"did not answer within {self._settings.timeout:g} s"
            ) from None
        except aiohttp.ClientConnectorError as error:
            raise _Problem("unreachable", f"cannot be reached ({error.strerror})", 0) from None
        except aiohttp.ClientError as error:  # Its text may hold the request's URL and headers.
            raise _Problem("server_error", f"broke off ({type(error).__name__})", 0) from None
        if reply.status != 200:
            wait = retry_after_seconds(reply.headers.get("Retry-After", "0"))
            raise self._problem_of(reply.status, self._without_key(text), wait)
        return self._completion(text, body["messages"])

    def _without_key(self, text: str) -> str:
        for spelling in filter(None, [self._key, self._key.replace("/", r"\/")]):
            text = text.replace(spelling, "[key]")
        return text.encode(errors="replace").decode()

    def _problem_of(self, status: int, text: str, wait: float) -> _Problem:
        if status == 401:  # Providers quote a part of the key here.
            variable = self._settings.api_key_variable
            return _Problem("unreachable", f"did not accept the key (401); check {variable}")
        answered = f"answered {status} ({' '.join(text.split()):.300})"
        if status in (400, 403, 413, 422):  # The request was too long, or a filter stopped it.
            return _Problem("rejected", answered)
        if status in (408, 429, 502, 503):
            return _Problem("unreachable", answered, wait)
        if status >= 500:
            return _Problem("server_error", answered, wait)
        return _Problem("unreachable", answered)

    def _completion(self, text: str, earlier: list[dict[str, Any]]) -> Completion:
        try:
            reply = json.loads(text)
            choice, usage = reply["choices"][0], reply.get("usage") or {}
            content = _text_of(choice["message"].get("content"))
            calls = [
                [self._without_key(part) for part in _call_parts(call, number)]
                for number, call in enumerate(choice["message"].get("tool_calls") or ())
            ]
            own = json.dumps(provider_fields(choice["message"], earlier), ensure_ascii=False)
            fields = json.loads(self._without_key(own))
            tokens = [max(0, int(usage.get(f"{k}_tokens") or 0)) for k in ("prompt", "completion")]
        except (ValueError, LookupError, TypeError, AttributeError):
            found = f"{self._without_key(text)!r:.200}"
            raise _Problem("unreachable", f"sent no chat completion ({found})", 0) from None
        if content is None and not calls:
            raise _Problem("rejected", "replied with no text")
        return {
            "text": self._without_key(_after_thinking(content or "")),
            "tool_calls": calls,
            "cut_off": choice.get("finish_reason") == "length",
            "provider_fields": fields,
            "tokens": tokens,
        }


def _text_of(content: Any) -> str | None:
    if content is None or isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part["type"] == "text")


def _call_parts(call: dict[str, Any], number: int) -> tuple[str, str, str]:
    arguments = call["function"].get("arguments") or "{}"
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return call["function"]["name"], text, call.get("id") or f"call_{number}"


def _after_thinking(text: str) -> str:
    """Drop a model's thoughts, which would show the policy what only that model may know.

    >>> [_after_thinking(text) for text in ("<think>a</think> b", "<think>a", " b")]
    ['b', '', ' b']
    """
    _, end, rest = text.rpartition("</think>")
    if rest.lstrip().startswith("<think>"):
        return ""
    return rest.lstrip() if end else rest
