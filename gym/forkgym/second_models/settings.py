"""Declares the settings of a second model, and finds those that an environment needs."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Mapping
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from forkgym.composed_settings import SettingsPart
from forkgym.environment import Environment
from forkgym.errors import BadRequest
from forkgym.user_input_validation import validated

log = logging.getLogger("forkgym")

NAME = re.compile(r"[a-z][a-z0-9_]*")
EXAMPLE = {"url": "http://HOST:PORT/v1", "model": "NAME"}


class SecondModelSettings(SettingsPart):
    """These settings say where a second model is, and how hard it may be used."""

    url: str | None = Field(
        default=None,
        description="Send requests to this base URL of a server with OpenAI's chat route. "
        "Redirects are not followed. A teacher's server must be vLLM or SGLang.",
    )
    model: str | None = Field(
        default=None,
        description="Ask for the model of this name. By default, no name is sent. "
        "For a teacher without a url, give a Hugging Face name or a folder, to be loaded.",
    )
    api_key_variable: str | None = Field(
        default=None,
        description="Read the key from this environment variable. For a model called user, the "
        "default is GYM_USER_API_KEY.",
    )
    request: dict[str, Any] = Field(
        default={},
        description="Add these fields to each request, in place of any that the environment "
        "gives. A null removes a field.",
    )
    concurrency: int = Field(default=256, ge=1, description="Send this many requests at once.")
    request_rate: float | None = Field(
        default=None, gt=0, description="Send at most this many requests a second."
    )
    timeout: float = Field(
        default=180, gt=0, description="Wait this many seconds for the reply to one request."
    )
    retries: int = Field(
        default=5,
        ge=0,
        description="Repeat a request this many times after a lost connection, a 408, a 429 or a "
        "5xx. The delay doubles from half a second, and follows Retry-After up to a minute. "
        "For a teacher, this counts only the repeats after a bad reply, since a run waits out its "
        "outages.",
    )
    engine: Literal["auto", "vllm", "transformers", "sglang"] = Field(
        default="auto",
        description="For a teacher, choose the engine that the service starts, or say that the "
        "server at url is SGLang.",
    )
    tokenizer: str | None = Field(
        default=None,
        description="For a teacher with a url, read its vocabulary from this Hugging Face name or "
        "folder. By default, that is the one from which its server loaded it.",
    )
    max_model_len: int | None = Field(
        default=None,
        ge=16,
        description="For a teacher, use a context of at most this many tokens.",
    )
    vllm_args: dict[str, Any] = Field(
        default={},
        description="For a teacher that the service starts in vLLM, pass these further arguments.",
    )

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is not None and not _is_http(url):
            raise ValueError("Must be a URL such as http://HOST:PORT/v1")
        return url

    @field_validator("api_key_variable")
    @classmethod
    def _check_variable(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch("[A-Z_][A-Z0-9_]*", name):
            raise ValueError("Must be the name of a variable in capitals, and not the key itself")
        return name

    def key(self) -> str:
        return os.environ.get(self.api_key_variable or "", "").strip()


def declared_names(environment: Environment) -> tuple[list[str], list[str]]:
    """Return the names in the environment's `second_models`, and those in its `grader_models`."""
    return [*_declared(environment, "second_models")], [*_declared(environment, "grader_models")]


def settings_for(
    env_name: str, environment: Environment, configured: Mapping[str, SecondModelSettings]
) -> dict[str, SecondModelSettings]:
    """Return the settings of each model that the environment declares, or refuse to serve it."""
    declared = _declared(environment, "second_models") | _declared(environment, "grader_models")
    return {
        name: _complete(env_name, name, defaults, configured) for name, defaults in declared.items()
    }


def _declared(environment: Environment, attribute: str) -> dict[str, Mapping[str, Any]]:
    """Return the default settings of each model that the attribute names."""
    given = getattr(environment, attribute)
    if isinstance(given, list | tuple) and all(isinstance(name, str) for name in given):
        given = {name: {} for name in given}
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and NAME.fullmatch(name) and isinstance(defaults, Mapping)
        for name, defaults in given.items()
    ):
        raise BadRequest(
            f"{type(environment).__name__}.{attribute} must be a list of lower-case names, such "
            'as ["user"], or a dict from such names to default settings.'
        )
    return dict(given)


def _complete(
    env_name: str,
    name: str,
    defaults: Mapping[str, Any],
    configured: Mapping[str, SecondModelSettings],
) -> SecondModelSettings:
    where = f"The second model {name!r} of {env_name}"
    own = validated(SecondModelSettings, defaults, where=where)
    given = (
        configured[name].model_dump(exclude_none=True, exclude_unset=True)
        if name in configured
        else {}
    )
    if own.url and given.get("url", own.url) != own.url:
        log.warning("%s uses the url in second_models, and not the environment's own.", where)
    request = own.request | (configured[name].request if name in configured else {})
    settings = own.model_copy(update=given | {"request": request})
    if not settings.url:
        raise BadRequest(
            f"{where} has no url. Set second_models.{name}.url in the config, or pass "
            f"--second-models '{json.dumps({name: EXAMPLE})}'."
        )
    return with_checked_key(name, settings, where)


def with_checked_key(name: str, settings: SecondModelSettings, where: str) -> SecondModelSettings:
    """Return the settings with the variable of their key. An error starts with `where`."""
    if settings.api_key_variable and not settings.key():
        raise BadRequest(f"{where} reads its key from {settings.api_key_variable}. Set that.")
    variable = settings.api_key_variable or f"GYM_{name.upper()}_API_KEY"
    settings = settings.model_copy(update={"api_key_variable": variable})
    if "@" in urlsplit(settings.url or "").netloc:
        raise BadRequest(f"{where} has a password in its url. Take it out, and set {variable}.")
    if not (settings.key().isascii() and settings.key().isprintable()):
        raise BadRequest(f"{variable} has characters that no key has. Set it again.")
    return settings


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
