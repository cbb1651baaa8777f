"""What every route needs: the service, and a quick way to reply."""

from typing import Any

import orjson
from fastapi import Request, Response

from forkgym_servers.service import Service


class JsonReply(Response):
    """Skips FastAPI's generic encoder, which costs more than a small environment's step."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return orjson.dumps(content)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
