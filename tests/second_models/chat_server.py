"""A scripted second model on loopback. Like a real one, it ignores seeds."""

import asyncio
import contextlib
import itertools

from aiohttp import web


class ChatServer:
    """Numbers its replies, so no two are alike. Set `script` to answer a request's body yourself.

    A last message that is a status, such as "503", gets that status, and "slow" waits a second.
    """

    def __init__(self):
        self.requests, self.keys, self.script = [], set(), None
        self.in_flight = self.most_in_flight = 0
        self._numbers = itertools.count(1)

    @contextlib.asynccontextmanager
    async def running(self):
        app = web.Application(client_max_size=1 << 26)
        app.router.add_post("/v1/chat/completions", self._complete)
        await (runner := web.AppRunner(app, handler_cancellation=True)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _complete(self, request):
        self.requests.append(body := await request.json())
        self.keys.add(request.headers.get("Authorization"))
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            reply = (self.script or self.usual)(body)
            reply = await reply if asyncio.iscoroutine(reply) else reply
        finally:
            self.in_flight -= 1
        if isinstance(reply, web.StreamResponse):
            return reply
        message = reply if isinstance(reply, dict) else {"content": reply}
        usage = {"prompt_tokens": 7, "completion_tokens": 3}
        return web.json_response({"choices": [{"message": message}], "usage": usage})

    async def usual(self, body):
        last = str(body["messages"][-1]["content"])
        if last.isdecimal():
            return web.Response(status=int(last))
        await asyncio.sleep(1 if last == "slow" else 0)
        return f"reply {next(self._numbers)}"
