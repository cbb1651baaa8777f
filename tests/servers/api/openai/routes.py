"""Serves the model's routes on loopback, over a scripted engine."""

import asyncio
import contextlib
import itertools
import socket
from dataclasses import replace
from types import SimpleNamespace

import httpx
import openai
import pytest
import uvicorn
from fastapi import FastAPI

from forkgym.engines.scripted import ScriptedEngine
from forkgym_servers.api import errors
from forkgym_servers.api.anthropic import messages
from forkgym_servers.api.openai import chat, completions, responses, tokenize

MARKS = [
    pytest.mark.timeout(60),
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.filterwarnings("ignore:deprecated"),  # What OpenAI calls its completions.
]
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = '<think>Sum.</think><tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


class Puppet(ScriptedEngine):
    """Says `reply`, and notes its `calls`. A stream awaits `before_piece(n)` before piece n."""

    def __init__(self):
        super().__init__(self._script, max_model_len=400)
        self.reply, self.calls, self.altered = "Hi é", [], {}

    async def before_piece(self, number):
        pass

    async def _script(self, prompt, sampling):
        self.calls.append((prompt, sampling))
        return await self.reply() if callable(self.reply) else self.reply

    async def generate(self, *arguments, session):
        return replace(await super().generate(*arguments, session=session), **self.altered)

    async def stream(self, *arguments, session):
        numbers = itertools.count()
        async for piece in super().stream(*arguments, session=session):
            await self.before_piece(next(numbers))
            yield piece


@contextlib.asynccontextmanager
async def serving_routes():
    """Gives the `app`, OpenAI's `client`, a plain `http` one, and `use` to set the `engine`."""

    async def engine():
        return api.engine

    def use(puppet):
        api.engine = puppet
        app.state.model = SimpleNamespace(
            name="scripted", status="ready", engine=engine, hosted=None
        )

    def create(**options):
        return client.chat.completions.create(**{"model": "any", "messages": HELLO} | options)

    app = FastAPI()
    for routes in (chat, completions, responses, messages, tokenize):
        app.include_router(routes.router)
    errors.install(app)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        async with (
            httpx.AsyncClient(base_url=url, trust_env=False) as http,
            openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
        ):
            api = SimpleNamespace(app=app, client=client, http=http, use=use, create=create)
            yield api
        server.should_exit = True
        await serving
