"""Calls NeMo Gym's model server as the hosted model of one episode."""

from __future__ import annotations

import json
import re
from typing import Any

from forkgym.engines.hosted_api import HostedModel, HostedOverflow
from forkgym.engines.http_connection import KEEPALIVE, Connection, HttpReply
from forkgym.engines.protocol import EngineError
from forkgym.errors import GymError
from forkgym.formats.thoughts_as_text import split_thought
from forkgym_servers.compat.nemo import token_fields
from forkgym_servers.compat.nemo.response_items import Item
from forkgym_servers.model.settings import ModelSettings

# NeMo RL's engine reports a full context with this text, in a 500 response.
NO_ROOM = re.compile(r"fills or exceeds max_model_len")


class _StickyConnection(Connection):
    """This connection keeps cookies, so an episode stays on the replica that cached its prefix."""

    def __init__(self, url: str, api_key: str | None) -> None:
        import aiohttp

        super().__init__(url, api_key=api_key)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(keepalive_timeout=KEEPALIVE),
            # Without `unsafe`, aiohttp drops cookies that come from an IP address.
            cookie_jar=aiohttp.CookieJar(unsafe=True, quote_cookie=False),
        )


class ModelServer(HostedModel):
    """This client records the token fields of each reply in `turns`.

    A turn's fields are empty if the server returns none.
    """

    def __init__(self, settings: ModelSettings, extra_body: dict[str, Any]) -> None:
        url, secret = settings.model_urls()[0], settings.model_api_key
        super().__init__(url, str(settings.model))
        self._server = _StickyConnection(url, secret.get_secret_value() if secret else None)
        self._extra_body, self._format = extra_body, settings.model_format
        self._texts: list[str] = []
        self.turns: list[Item] = []

    async def chat(self, body: dict[str, Any]) -> dict[str, Any]:
        reply = await super().chat(self._request(body))
        choice = reply["choices"][0]
        message = choice.get("message")
        if not isinstance(message, dict) or not isinstance(
            text := message.get("content") or "", str
        ):
            raise EngineError(f"{token_fields.SOURCE} gave no message, but {choice!r:.200}.")
        sampled = text or message.get("tool_calls") or message.get(token_fields.SAMPLED)
        if choice.get("finish_reason") == "length" and not (sampled or reply.get("usage")):
            raise HostedOverflow(f"{token_fields.SOURCE} found no room for a reply.")
        self.turns.append(
            token_fields.extract_and_check(message, self.turns[-1] if self.turns else None)
        )
        self._texts.append(text)
        # The environment is not shown the model's thinking.
        message |= split_thought(text, self._format) or {}
        return reply

    def _request(self, body: dict[str, Any]) -> dict[str, Any]:
        """Convert a chat request to the model server's form.

        Only the last turn's tokens are sent, because the engine splices in only those.
        """
        messages = [dict(message) for message in body["messages"]]
        replies = [message for message in messages if message["role"] == "assistant"]
        for message, text in zip(reversed(replies), reversed(self._texts), strict=False):
            for name in token_fields.FIELDS:
                message.pop(name, None)
            if (message["content"] or "") != text:  # The text holds the thinking itself.
                message.pop("reasoning_content", None)
            message["content"] = text
        if self.turns:
            replies[-1] |= {k: v for k, v in self.turns[-1].items() if k != token_fields.EXPERTS}
        request = body | {"messages": messages}
        top_k = {"top_k": request.pop("top_k")} if "top_k" in request else {}
        extras = {
            "extra_body": top_k | self._extra_body,
            "chat_template_kwargs": request.pop("chat_template_kwargs", None),
        }
        metadata = {name: json.dumps(value) for name, value in extras.items() if value}
        return request | {"metadata": metadata} if metadata else request

    def _error(self, reply: HttpReply) -> GymError:
        if NO_ROOM.search(str(reply.body)):
            return HostedOverflow(f"{token_fields.SOURCE} found no room for a reply.")
        return super()._error(reply)
