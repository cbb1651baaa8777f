"""Describe the routes: their requests from /openapi.json, and their replies by calling each one."""

import json
import re
import shutil

from tests.release.harness import HERE, get, json_lines, serving, status_when
from tests.release.stand_in import StandIn, write_weights
from websockets.sync.client import connect

TYPES = {bool: "boolean", int: "number", float: "number", str: "string"}
TYPES |= {list: "array", dict: "object"}
ANY_TYPE = ["array", "boolean", "integer", "null", "number", "object", "string"]
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Hello."}]}
RESPONSE = {"model": "tiny", "input": "Hello."}
MCP_CALLS = {
    "initialize": {"protocolVersion": "2025-06-18"},
    "ping": {},
    "tools/list": {},
    "tools/call": {"name": "add", "arguments": {"number": 1}},
    "unknown": {},
}


def describe(folder):
    write_weights(folder, 0)
    shutil.copy(HERE / "sums.py", folder)
    envs = ("sums.py:Sums", "sums.py:Tools")
    with StandIn() as engine, serving(folder, "serve", *envs, GYM_MODEL_URL=engine.url) as http:
        tour = Tour(http)
        for part in (episodes, model, agents, runs, mcp, openenv, nemo, operations):
            part(tour)
        weights(tour, write_weights(folder, 1))
        return {
            "requests": requests(get(http, "/openapi.json")),
            "replies": tour.replies,
            "run settings": {name: {"$default": v} for name, v in tour.run_settings.items()},
        }


def requests(openapi):
    found = {}
    for path, methods in openapi["paths"].items():
        for method, operation in methods.items():
            given = [p for p in operation.get("parameters", []) if p["in"] != "path"]
            facts = {p["name"].lower(): accepted(p["schema"], openapi) for p in given}
            facts["$required"] = [p["name"] for p in given if p.get("required")]
            if body := operation.get("requestBody"):
                facts["body"] = accepted(body["content"]["application/json"]["schema"], openapi)
                facts["$required"] += ["body"] * body.get("required", False)
            found[f"{method.upper()} {re.sub('{[^}]*}', '{}', path)}"] = facts
    return found


def accepted(schema, openapi, inside=()):
    """Describe what a JSON schema accepts, without the names of the classes behind it."""
    options = list(_alternatives(schema, openapi, inside))
    types = {kind for option, _ in options for kind in _types(option)}
    facts = {"$has": sorted(types | ({"integer"} if "number" in types else set()))}
    if "default" in schema:
        facts["$default"] = schema["default"]
    closed = [o.get("enum") or [o["const"]] for o, _ in options if {"enum", "const"} & o.keys()]
    if closed and len(closed) == sum(option.get("type") != "null" for option, _ in options):
        facts["$choices"] = [value for values in closed for value in values]
    objects = [(option, seen) for option, seen in options if "properties" in option]
    if objects:
        needs = [set(option.get("required", ())) for option, _ in objects]
        facts["$required"] = sorted(set.intersection(*needs))
    children = {}
    for option, seen in options:
        items = {"[]": option["items"]} if option.get("items") else {}
        for name, child in (option.get("properties", {}) | items).items():
            children.setdefault(name, []).append((child, seen))
    for name, forms in children.items():
        child = forms[0][0] if len(forms) == 1 else {"anyOf": [form for form, _ in forms]}
        facts[name] = accepted(child, openapi, forms[0][1])
        if defaults := [form["default"] for form, _ in forms if "default" in form]:
            facts[name]["$default"] = defaults[0]
    return facts


def _alternatives(schema, openapi, inside):
    if reference := schema.get("$ref"):
        target = openapi["components"]["schemas"][reference.rpartition("/")[2]]
        target = {"type": "object"} if reference in inside else target
        yield from _alternatives(target, openapi, (*inside, reference))
    elif parts := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        for part in parts:
            yield from _alternatives(part, openapi, inside)
    else:
        yield schema, inside


def _types(schema):
    kinds = schema.get("type", ANY_TYPE)
    return [kinds] if isinstance(kinds, str) else kinds


def shape(values):
    """Describe the fields and the types that occur in some JSON values."""
    children = {}
    for value in values:
        items = [("[]", item) for item in value] if isinstance(value, list) else []
        for name, child in value.items() if isinstance(value, dict) else items:
            children.setdefault(name.replace("$", "\\$"), []).append(child)
    kinds = sorted({TYPES[type(value)] for value in values if value is not None})
    return {"$has": kinds} | {name: shape(each) for name, each in children.items()}


class Tour:
    """Calls routes, and keeps the shape of each reply."""

    def __init__(self, http):
        self.http, self.replies, self.run_settings = http, {}, {}

    def __call__(self, route, *names, body=None, case="", **query):
        method, path = route.split()
        reply = self.http.request(method, path.format(*names), json=body, params=query)
        assert reply.is_success or case.startswith("error"), f"{route}: {reply.text}"
        kind = reply.headers.get("content-type", "").partition(";")[0]
        facts, value = {"$status": reply.status_code, "$type": kind}, reply.text
        if kind == "application/json":
            facts |= shape([value := reply.json()])
            if reply.is_error and "code" in value["error"]:
                facts["$code"] = value["error"]["code"]
        elif kind in ("application/x-ndjson", "text/event-stream"):
            lines = json_lines("\n".join(re.findall(r"^(?:data: )?(\{.*)$", value, re.MULTILINE)))
            for name in dict.fromkeys(line.get("type", "line") for line in lines):
                facts[name] = shape([line for line in lines if line.get("type", "line") == name])
            facts.pop("heartbeat", None)
        self.replies[f"{route} {case}".strip()] = facts
        return value

    def reset(self, env="sums"):
        return self("POST /v1/envs/{}/reset", env, body={"task_id": "train-5"})["episode_id"]


def episodes(tour):
    tour("GET /v1/envs")
    tour("GET /v1/envs/{}/tasks", "sums", limit=1)
    episode = tour.reset()
    tour("POST /v1/episodes/{}/step", episode, body={"action": "1", "turn": 0})
    tour("POST /v1/episodes/{}/step", episode, body={"action": "2", "turn": 0}, case="error")
    tour("GET /v1/episodes/{}/reward", episode)
    tour("POST /v1/episodes/{}/fork", episode, body={"count": 2})
    tour("DELETE /v1/episodes/{}", episode)
    tour("GET /v1/episodes/{}/reward", "unknown", case="error")
    tour("GET /v1/envs/{}/tasks", "unknown", case="error")
    tour("GET /v1/envs/{}/tasks", "sums", split="unknown", case="error of split")
    tour("POST /v1/envs/{}/reset", "sums", body={"task_id": "unknown"}, case="error")
    tour("POST /v1/envs/{}/reset", "sums", body={}, case="error of body")


def model(tour):
    tour("GET /v1/models")
    logprobs = {"logprobs": True, "top_logprobs": 1, "return_token_ids": True}
    prompt = {"model": "tiny", "prompt": "Hello.", "logprobs": 1, "return_token_ids": True}
    prompt["seed"] = 3  # The sampled tokens are keys of top_logprobs, so they must not vary.
    usage = {"stream_options": {"include_usage": True}}
    for route, body, streaming in (
        ("POST /v1/chat/completions", CHAT | logprobs, usage),
        ("POST /chat/completions", CHAT, usage),
        ("POST /v1/completions", prompt, usage),
        ("POST /v1/responses", RESPONSE, {}),
    ):
        tour(route, body=body)
        tour(route, body=body | streaming | {"stream": True}, case="streamed")
    tour("POST /v1/completions", body=prompt | {"prompt": "a" * 5000}, case="error")
    tour("POST /tokenize", body={"prompt": "Hello.", "return_token_strs": True})
    tour("POST /detokenize", body={"tokens": [72]})
    tour("GET /tokenizer_info")


def agents(tour):
    episode = tour.reset()
    base = tour("POST /v1/episodes/{}/record", episode, body={})["base_url"]
    base = base.removeprefix(str(tour.http.base_url).rstrip("/")).replace(episode, "{}")
    tour(f"GET {base}/models", episode)
    tour(f"POST {base}/chat/completions", episode, body=CHAT)
    tour(f"POST {base}/responses", episode, body=RESPONSE)
    tour("POST /v1/episodes/{}/rollout", episode)


def runs(tour):
    for case, settings in {
        "": {},
        "with failures": {"split": "faulty", "routed_experts": True},
        "with a tree": {"sampler": "tree", "group_size": 4, "advantage": "tree_rl"},
        "with threads": {"sampler": "threads", "env": "tools"},
    }.items():
        run = tour("POST /v1/runs", body={"env": "sums"} | settings)["run_id"]
        tour("GET /v1/runs/{}/stream", run, consumer="trainer", case=case)
        status_when(tour.http, run, status="done")
        status = tour("GET /v1/runs/{}", run, case=case)
        tour("GET /v1/runs/{}/attempts", run, case=case)
        tour.run_settings = tour.run_settings or status["settings"]
    tour("GET /v1/runs")
    tour("GET /v1/runs/{}/attempts", run, limit=1, case="paged")
    tour("GET /v1/runs/{}/stream", run, format="binary", case="binary")
    tour("POST /v1/runs/{}/ack", run, body={"consumer": "trainer", "seq": 2})
    tour("POST /v1/runs/{}/rewind", run, body={"consumer": "trainer", "seq": 1})
    tour("POST /v1/runs/{}/prune", run, body={"seq": 1})
    tour("GET /v1/runs/{}/stream", run, after=0, case="error")
    tour("DELETE /v1/runs/{}/consumers/{}", run, "trainer")
    tour("DELETE /v1/runs/{}", run)
    tour("GET /v1/runs/{}", run, case="error")
    run = tour("POST /v1/runs", body={"env": "sums", "epochs": 0, "max_unacked": 1})["run_id"]
    status_when(tour.http, run, status="paused", groups_done=1)
    tour("DELETE /v1/runs/{}", run, case="error")
    tour("POST /v1/runs/{}/cancel", run)
    tour("POST /v1/runs/{}/resume", run)


def _rpc(method):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": MCP_CALLS.get(method, {})}


def mcp(tour):
    episode = tour.reset("tools")
    url = tour("GET /v1/episodes/{}/mcp", episode)["url"]
    path = url.removeprefix(str(tour.http.base_url).rstrip("/")).replace(episode, "{}")
    for method in MCP_CALLS:
        tour(f"POST {path}", episode, body=_rpc(method), case=method)
    tour(f"POST {path}", episode, body={"method": "notifications/initialized"}, case="notice")


def openenv(tour):
    for name in ("health", "metadata", "schema"):
        tour(f"GET /openenv/{{}}/{name}", "tools")
    schemas = tour.replies["GET /openenv/{}/schema"]
    for name in ("action", "observation", "state"):  # The rest is how pydantic writes a schema.
        fields = schemas[name]["properties"]
        schemas[name] = {"properties": {field: {} for field in fields if field[0] != "$"}}
    for method in ("openenv/session/create", "tools/list", "openenv/session/close"):
        tour("POST /openenv/{}/mcp", "tools", body=_rpc(method), case=method)
    reset = {"task_id": "train-5", "split": "train", "seed": 1, "max_turns": 9}
    call = {"type": "call_tool", "tool_name": "add", "arguments": {"number": 1}}
    with connect(f"ws://127.0.0.1:{tour.http.base_url.port}/openenv/tools/ws", proxy=None) as ws:
        for case, (kind, data) in {
            "reset": ("reset", reset),
            "list_tools": ("step", {"type": "list_tools"}),
            "call_tool": ("step", call),
            "mcp": ("mcp", _rpc("tools/call")),
            "state": ("state", {}),
            "step": ("step", {"text": "3"}),
            "error": ("unknown", {}),
        }.items():
            ws.send(json.dumps({"type": kind, "data": data}))
            reply = json.loads(ws.recv())
            facts = {"$type": reply["type"], "$code": reply["data"].get("code")}
            tour.replies[f"WebSocket /openenv/{{}}/ws {case}"] = facts | shape([reply])
        ws.send(json.dumps({"type": "close"}))


def nemo(tour):
    row = json_lines(tour("GET /nemo/{}/rows", "tools", prompts=True))[0]
    text = {"type": "output_text", "text": "1", "annotations": []}
    said = {"response": {"output": [{"type": "message", "role": "assistant", "content": [text]}]}}
    result = tour("POST /run", body=row)
    tour("POST /aggregate_metrics", body={"verify_responses": [result]})
    tour("POST /reset", body=row)
    tour("POST /step", body=said)
    tour("POST /close")
    tour("POST /seed_session", body=row)
    tour("POST /add", body={"number": 1}, case="a tool")
    tour("POST /verify", body=row | said)
    tour.http.cookies.clear()


def operations(tour):
    for path in ("/healthz", "/readyz", "/", "/docs"):
        tour(f"GET {path}")
    text = tour("GET /metrics")
    metrics = tour.replies["GET /metrics"]
    for name, kind in re.findall(r"^# TYPE (forkgym_\w+) (\w+)", text, re.MULTILINE):
        samples = "".join(re.findall(rf"^{name}(?:_bucket)?(\{{.*\}})", text, re.MULTILINE))
        if not name.endswith("_created"):
            metrics[name] = {"$type": kind, "$has": sorted({*re.findall(r'(\w+)="', samples)})}


def weights(tour, path):
    tour("POST /v1/weights", body={"version": 1, "path": path})
    tour("POST /v1/weights", body={"version": 0, "path": path}, case="error of version")
    tour("POST /v1/weights", body={"version": 2, "path": f"{path}0"}, case="error of path")
    tour("GET /v1/weights")
    for name in ("is_paused", "is_sleeping", "get_world_size"):
        tour(f"GET /{name}")
    for name in (
        *("sleep", "wake_up", "reset_prefix_cache", "init_weight_transfer_engine", "pause"),
        *("start_weight_update", "update_weights", "finish_weight_update"),
    ):
        tour(f"POST /{name}", body={})
    tour("POST /v1/weights", body={"version": 2}, case="without a path")
    tour("POST /resume")
