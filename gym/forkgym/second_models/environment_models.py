"""Answers one environment's calls of `ask_model`, and decides who is to blame for an error."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from typing import Any

from forkgym import metrics
from forkgym.engines.provider_fields import without_thoughts
from forkgym.environment import Environment
from forkgym.errors import GymError, ModelError, suggest
from forkgym.runtimes.protocol import EnvironmentFailure
from forkgym.runtimes.service_calls.handler import Handler, ServiceCall
from forkgym.second_models.pool import LocalModelPool, ModelPool
from forkgym.second_models.sandbox_requests import check_sandbox_request
from forkgym.second_models.settings import SecondModelSettings, declared_names, settings_for
from forkgym.tools.json_schema import ToolError

CONTROL = {"messages": [{"role": "user", "content": "Say hello."}]}
RESERVED = ("model", "stream", "n")


class EnvironmentModels:
    """Holds the second models that an environment declares."""

    def __init__(
        self, env_name: str, sample: Environment, configured: Mapping[str, SecondModelSettings]
    ) -> None:
        self._env_name, self._sample, self._configured = env_name, sample, configured
        self._for_episodes, for_grader = declared_names(sample)
        self.names = [*dict.fromkeys(self._for_episodes + for_grader)]
        self.pool: ModelPool = LocalModelPool()
        """A service replaces this with one pool for all its environments."""
        self._settings: dict[str, SecondModelSettings] | None = None

    def settings(self) -> dict[str, SecondModelSettings]:
        """Return each model's settings. Raise `BadRequest` if one is missing or wrong."""
        if self._settings is None:
            self._settings = settings_for(self._env_name, self._sample, self._configured)
        return self._settings

    def adopt(self, settings: dict[str, SecondModelSettings], pool: ModelPool) -> None:
        """Use the settings and the pool of a service in another process, which holds the keys."""
        self._settings, self.pool = settings, pool

    def handler(self, split: str, task_id: str, seed: int) -> Handler:
        """Return the handler of one episode. A group's members have the same three arguments."""
        return functools.partial(self._answer, (self._env_name, split, task_id, seed))

    async def _answer(self, group: Hashable, call: ServiceCall) -> dict[str, Any]:
        name, body, may_fail = self._checked(call)
        try:
            opening = (group, call.identity) if call.command == "reset" else None
            reply = await self._complete(name, body, opening)
        except ModelError as error:
            if error.fault == "unreachable":
                raise
            if not may_fail:
                if call.trusted or error.fault != "rejected":
                    raise
                # The policy's code could avoid a zero by sending what the server must reject.
                await self._complete(name, CONTROL, None)
            return {"error": [str(error), error.fault, error.timeout]}
        if call.trusted:
            return reply
        # The policy's code can read whatever reaches its sandbox.
        return reply | {"provider_fields": without_thoughts(reply["provider_fields"])}

    async def _complete(self, name: str, body: dict[str, Any], opening: Hashable) -> dict[str, Any]:
        settings = self.settings()[name]
        fields = {"model": settings.model} | body | settings.request
        sent = {field: value for field, value in fields.items() if value is not None}
        sent["messages"] = body["messages"]
        completion = await self.pool.complete(name, settings, sent, opening)
        for kind, count in zip(("prompt", "sampled"), completion["tokens"], strict=True):
            metrics.SECOND_MODEL_TOKENS.labels(name, kind).inc(count)
        return completion

    def _checked(self, call: ServiceCall) -> tuple[str, dict[str, Any], bool]:
        """Return the parts of a request. A sandbox's mistake must not make its episode fail."""
        mistake: type[GymError] = EnvironmentFailure if call.trusted else ToolError
        match call.request:
            case [str(name), {"messages": [_, *_] as messages} as body, bool(may_fail)] if all(
                isinstance(message, dict) for message in messages
            ):
                pass
            case _:
                raise mistake("ask_model takes a model's name and a list of messages, as dicts.")
        if name not in self.names:
            advice = suggest(name, self.names)
            raise mistake(f"{self._env_name} declares no second model {name!r:.60}. {advice}")
        if call.command != "grade" and name not in self._for_episodes:
            raise mistake(f"Only grade() may ask {name!r}, since it is in grader_models.")
        if reserved := [field for field in RESERVED if field in body]:
            raise mistake(f"ask_model does not take {reserved[0]!r}. Leave it out.")
        if not call.trusted:
            check_sandbox_request(body)
        return name, body, may_fail
