"""Serves a route that reads no body, with only those steps of FastAPI's handler that it needs.

Most calls go to such a route. FastAPI would also open two exit stacks, look for headers, cookies
and background tasks, and build a response with headers for the route and for each dependency.
"""

from __future__ import annotations

import inspect
import json
from typing import Any

import fastapi.routing
from fastapi._compat import _normalize_errors  # type: ignore[attr-defined]
from fastapi.dependencies.utils import request_params_to_args
from fastapi.exceptions import RequestValidationError
from fastapi.security import SecurityScopes
from fastapi_login import LoginManager
from starlette.responses import JSONResponse, Response

from forkgym_envs.appworld.api_messages import Reply

SERIALIZATION_OPTIONS = (
    *("include", "exclude", "by_alias"),
    *("exclude_unset", "exclude_defaults", "exclude_none"),
)

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def fits(route: Any) -> bool:
    """Return whether a route takes only its path, its query and the user who is logged in."""
    needs = route.dependant
    return (
        {name for name, value in vars(needs).items() if value and "param" in name}
        <= {"path_params", "query_params"}
        and [isinstance(each.call, LoginManager) for each in needs.dependencies] in ([], [True])
        and not inspect.iscoroutinefunction(needs.call)
        and route.status_code is None
        and getattr(route.response_class, "value", None) is JSONResponse
    )


class BodilessRoute:
    def __init__(self, route: Any) -> None:
        self._needs, self._field = route.dependant, route.secure_cloned_response_field
        self._options = {
            name: getattr(route, f"response_model_{name}") for name in SERIALIZATION_OPTIONS
        }

    async def answer(self, request: Any) -> Reply:
        needs, user = self._needs, {}
        for login in needs.dependencies:
            user[login.name] = await login.call(request, SecurityScopes(login.security_scopes))
        in_path, path_errors = request_params_to_args(needs.path_params, request.path_params)
        in_query, query_errors = request_params_to_args(needs.query_params, request.query_params)
        if errors := path_errors + query_errors:
            raise RequestValidationError(_normalize_errors(errors))
        result = needs.call(**user | in_path | in_query)
        if isinstance(result, Response):
            return Reply(result.status_code, bytes(result.body).decode())
        content = await fastapi.routing.serialize_response(
            field=self._field, response_content=result, is_coroutine=False, **self._options
        )
        # A lone surrogate must raise here, as it does when Starlette encodes a response.
        return Reply(200, _encode(content).encode().decode())
