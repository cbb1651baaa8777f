"""Runs a command beside a scripted vLLM, and reports the engine's calls and the stray packets.

Start it in a new network namespace, in a folder that has `script.json`. That file maps a trigger to
replies. The last trigger that is in a prompt chooses the replies, which are given in turn.
"""

import asyncio
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from aiohttp import web
from tests.servers.model.fake_vllm import FakeVllm, save_model

from forkgym import Tokenizer
from forkgym.engines.protocol import Sampling
from forkgym.engines.scripted import ScriptedEngine

CONTEXT = 200_000


class ScriptedVllm(FakeVllm):
    def __init__(self, folder, script):
        super().__init__(folder)
        self.script, self.given, self.calls = script, Counter(), []
        self.tokenizer = Tokenizer.load(folder)

    def _get(self, request):
        if request.path != "/v1/models":
            return super()._get(request)
        entry = {"id": "policy", "root": self.root, "max_model_len": CONTEXT}
        return web.json_response({"data": [entry]})

    async def _complete(self, request, body):
        prompt = self.tokenizer.decode(body["prompt"])
        trigger = [trigger for trigger in self.script if trigger in prompt][-1:]
        replies = self.script[trigger[0]] if trigger else ["Hello."]
        # A constrained reply is sampled in stages, each of which continues the one before.
        begun = prompt.rpartition("<|im_start|>assistant\n")[2]
        rest = replies[self.given[*trigger,] % len(replies)].removeprefix(begun)
        stop = tuple(body.get("stop") or ())
        if body["max_tokens"] > len(rest) and not any(text in rest[:-1] for text in stop):
            self.given[*trigger,] += 1
        engine = ScriptedEngine([rest], tokenizer=self.tokenizer, max_model_len=CONTEXT)
        sampling = Sampling(max_tokens=body["max_tokens"], stop=stop)
        said = await engine.generate(body["prompt"], sampling, session="")
        logprobs = [0.0] * len(said.logprobs) if body["top_k"] == 1 else said.logprobs
        self.calls.append({"token_ids": body["prompt"] + said.token_ids, "logprobs": logprobs})
        choice = {"token_ids": said.token_ids, "logprobs": {"token_logprobs": logprobs}}
        reply = json.dumps({"choices": [choice | {"finish_reason": said.finish_reason}]})
        if body.get("stream"):
            return web.Response(text=f"data: {reply}\n\n", content_type="text/event-stream")
        return web.Response(text=reply, content_type="application/json")


def network_counters():
    """Return the kernel's counters for this namespace, by names such as `IpOutNoRoutes`."""
    lines = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()]
    counters = {
        names[0].rstrip(":") + name: int(value)
        for names, values in zip(lines[::2], lines[1::2], strict=True)
        for name, value in zip(names[1:], values[1:], strict=True)
    }
    ipv6 = Path("/proc/net/snmp6")
    pairs = map(str.split, ipv6.read_text().splitlines() if ipv6.exists() else ())
    return counters | {name: int(value) for name, value in pairs}


async def main(command):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    script = json.loads(Path("script.json").read_text())
    engine = await ScriptedVllm(save_model(Path("model").absolute()), script).start()
    env = os.environ | {"GYM_MODEL_URL": engine.url}
    code = await (await asyncio.create_subprocess_exec(*command, env=env)).wait()
    await engine.stop()
    report = {"calls": engine.calls, "network": network_counters()}
    Path("report.json").write_text(json.dumps(report))
    return code


sys.exit(asyncio.run(main(sys.argv[1:])))
