"""Answers a recorded chat completion without FastAPI, and checks only the messages that are new.

An agent sends its whole history with each call. Checking all of it again would make a long episode
cost the square of its length.
"""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from pydantic_core import from_json
from starlette.requests import Request
from starlette.responses import Response

from forkgym.agents.outside_agent_recording import Recording
from forkgym.errors import GymError
from forkgym_servers.api import agent_recording
from forkgym_servers.api.body_limit_middleware import BODY
from forkgym_servers.api.openai.chat import complete_chat
from forkgym_servers.api.openai.chat_request import ChatRequest
from forkgym_servers.api.request_limits import MAX_ITEMS, too_deep
from forkgym_servers.api.route_helpers import encoded


class _History(NamedTuple):
    """Holds the messages of a request as they were sent, and as a template gets them."""

    sent: list[Any]
    checked: list[dict[str, Any]]


_latest: WeakKeyDictionary[Recording, _History] = WeakKeyDictionary()


class _CheckedChat(ChatRequest):
    """Has in `messages` only what follows the history that an earlier request sent."""

    def template_messages(self) -> list[dict[str, Any]]:
        checked: list[dict[str, Any]] = vars(self)["checked"]
        return checked


def work_for(request: Request, episode_id: str) -> Awaitable[Response] | None:
    """Return the work that answers `request`, or None if the route must word its refusal."""
    try:
        recording: Recording = request.app.state.recording_of(request, episode_id)
        # Unlike orjson, this parser keeps a long integer exact.
        fields = from_json(request.scope[BODY], cache_strings="keys")
        if not isinstance(fields, dict) or not isinstance(sent := fields.get("messages"), list):
            return None
        earlier = _latest.get(recording, _History([], []))
        if len(sent) <= (known := len(earlier.sent)) or sent[:known] != earlier.sent:
            known = 0
        if too_deep(encoded(new := fields | {"messages": sent[known:]})):
            return None
        body = _CheckedChat.model_validate(new)
    except (ValueError, GymError):
        return None
    if len(sent) > MAX_ITEMS:
        return None
    checked = [*earlier.checked[:known], *(message.for_template() for message in body.messages)]
    # The earlier strings take the place of their copies, and are already encoded as UTF-8.
    fields["messages"] = [*earlier.sent[:known], *sent[known:]]
    _latest[recording] = _History(fields["messages"], checked)
    vars(body)["checked"] = checked
    asked = agent_recording.identify(request, fields)
    return agent_recording.answer(
        request, recording, asked, lambda call: complete_chat(request, body, call)
    )
