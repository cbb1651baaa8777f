import asyncio
import contextlib
import re
import sys
import threading
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest
from tests.conftest import ScriptedModel

from forkgym.client import Client
from forkgym.engines.protocol import EngineError
from forkgym.engines.scripted import ScriptedEngine
from forkgym_servers.http_server import serving
from forkgym_servers.service import Service
from forkgym_servers.settings import Settings

CASES = Path(__file__).with_name("cases.py")
ASK = """
import http.client
_, _, host, path = "{base_url}/chat/completions".split("/", 3)
headers = {"x-api-key": "{api_key}", "content-type": "application/json"}
server = http.client.HTTPConnection(host)
server.request("POST", "/" + path, '{"messages": [{"role": "user", "content": "4"}]}', headers)
server.getresponse().read()
"""


async def repeat(prompt, sampling):
    """Repeats the last message, unless that is a word with a meaning here."""
    last = re.findall(r"user\n(.*?)<\|im_end\|>", prompt, re.DOTALL)[-1]
    if last == "outage":
        raise EngineError("The engine is down.")
    if last.startswith("stall"):
        for file in last.split()[1:]:
            Path(file).touch()
        await asyncio.Event().wait()
    if last == "seed":
        return f"{sampling.seed} at {sampling.temperature}"
    return str(1 + sampling.seed % 5) if last == "plain" else last


def shell(script, **settings):
    """A command that calls the model once, and then runs the script."""
    return {"command": ["sh", "-c", f'"$0" -ISc "$1"; {script}', sys.executable, ASK], **settings}


@contextlib.contextmanager
def in_a_thread(folder, env=CASES, **settings):
    started = Future()

    async def serve():
        folders = {"state_dir": folder / "state", "cache_dir": folder / "cache"}
        service = Service([str(env)], Settings(port=0, no_model=True, **folders, **settings))
        service.model = ScriptedModel(ScriptedEngine(repeat))
        async with serving(service) as url:
            started.set_result((service, url, asyncio.get_running_loop(), stop := asyncio.Event()))
            await stop.wait()

    def main():
        try:
            asyncio.run(serve())
        except Exception as error:
            started.set_exception(error)

    (thread := threading.Thread(target=main)).start()
    service, url, loop, stop = started.result()
    try:
        with Client(url) as client:
            yield service, client, url
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()


@pytest.fixture(scope="module")
def gym(tmp_path_factory):
    """A service whose default agent is `cases.play`. Failures are not tried again."""
    folder = tmp_path_factory.mktemp("agents")
    (notes := folder / "notes").mkdir()
    agents = {
        "cases": {"function": f"{CASES}:play", "env": {"NOTES": str(notes)}},
        "harness": {
            "command": [sys.executable, str(CASES), "{prompt}"],
            "stdin": "prompt",
            "files": {"in/config": "{kept} {base_url} {folder}"},
        },
        "printer": shell("echo noise >&2; echo 10; exit 3", answer="stdout", exit_codes=[3]),
        "offline": {"command": "echo Error: no connection", "answer": "stdout"},
        "crasher": shell("echo 10; echo 'no such option' >&2; exit 2", answer="stdout"),
        "spawner": shell(
            f"setsid sleep 600 & echo $! > {notes}/sh.pid; pwd > {notes}/folder; echo 10",
            answer="stdout",
        ),
        "async": {"function": f"{CASES}:play_async"},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GYM_MODEL_API_KEY", "secret")
        patch.setattr("forkgym.sampling.retries.RETRY_DELAYS", ())
        with in_a_thread(folder, agent="cases", agents=agents, max_body_size=1) as (
            service,
            client,
            url,
        ):

            def start(task, **settings):
                return client.start_run("cases", task_ids=[task], max_failure_rate=1, **settings)

            def rollouts(task, **settings):
                return next(start(task, **settings).groups())["rollouts"]

            yield SimpleNamespace(
                service=service, url=url, notes=notes, start=start, rollouts=rollouts
            )
