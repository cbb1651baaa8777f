"""A W&B server with just the calls that a run needs. It keeps all that it is sent."""

import contextlib
import gzip
import http.server
import json
import threading
from collections import defaultdict


class WandbServer(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.received, self.history, self.runs = [], defaultdict(dict), {}

    def rows(self, run):
        return [json.loads(line) for _, line in sorted(self.history[run].items())]

    def graphql(self, query, variables):
        if "RunResumeStatus" in query:
            if (name := variables["name"]) not in self.runs:
                return {"model": {"bucket": None}}
            lines = [line for _, line in sorted(self.history[name].items())]
            counts = {"historyLineCount": len(lines), "eventsLineCount": 0, "logLineCount": 0}
            tails = {"historyTail": json.dumps(lines[-1:]), "eventsTail": "[]"}
            own = json.loads(config := self.runs[name]["config"])["_wandb"]["value"]
            stored = {"summaryMetrics": "{}", "config": config, "wandbConfig": json.dumps(own)}
            return {"model": {"bucket": {"id": name, "name": name} | counts | tails | stored}}
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"]
            self.runs.setdefault(name, {}).update((k, v) for k, v in variables.items() if v)
            project = {"id": "p", "name": "sums", "entity": {"id": "e", "name": "team"}}
            bucket = {"id": name, "name": name, "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if "createRunFiles" in query:
            files = [{"name": f, "uploadUrl": f"{self.url}/upload/{f}"} for f in variables["files"]]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "u", "entity": "team"}} if "viewer" in query else {}

    def stream(self, run, files):
        if history := files.get("wandb-history.jsonl"):
            self.history[run].update(enumerate(history["content"], history["offset"]))
        return {"exitcode": None, "limits": {}}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body, reply = self.rfile.read(int(self.headers.get("Content-Length", 0))), {}
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        self.server.received.append((self.path, body.decode(errors="replace")))
        if self.path == "/graphql":
            asked = json.loads(body)
            reply = {"data": self.server.graphql(asked["query"], asked.get("variables"))}
        elif self.path.endswith("/file_stream"):
            reply = self.server.stream(self.path.split("/")[-2], json.loads(body).get("files", {}))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data := json.dumps(reply).encode())))
        self.end_headers()
        self.wfile.write(data)

    do_PUT = do_GET = do_POST

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def wandb_server():
    with WandbServer() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
