"""A stand-in for SGLang's /generate, which remembers what it sampled after what."""

import base64
import contextlib
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy

LAYERS, TOP_K = 3, 2


def routes(count):
    """Some ids need two bytes."""
    return numpy.arange(count * LAYERS * TOP_K, dtype="<i4").reshape(count, LAYERS, TOP_K) % 300


class Sglang:
    """It spells `say(prompt)` a character a token, as no tokenizer would. `spoil` edits a reply."""

    def __init__(self, tokenizer):
        self.tokenizer, self.requests, self.sampled = tokenizer, [], []
        self.say, self.spoil = (lambda prompt: "try 5"), (lambda meta: None)

    def generate(self, body, headers):
        prompt, limit = body["input_ids"], body["sampling_params"]["max_new_tokens"]
        text = self.say(self.tokenizer.decode(prompt))
        whole = [token for letter in text for token in self.tokenizer.encode(letter)]
        whole += self.tokenizer.encode("<|im_end|>", control_tokens=True)
        token_ids = whole[:limit]
        logprobs = [-(1 + (len(prompt) + at) % 7) / 8 for at in range(len(token_ids))]
        self.requests.append(body | {"headers": headers})
        self.sampled.append((prompt, token_ids, logprobs))
        meta = {
            "finish_reason": {"type": "stop" if len(whole) <= limit else "length"},
            "prompt_tokens": len(prompt),
            "completion_tokens": len(token_ids),
            "output_token_logprobs": [[*p, None] for p in zip(logprobs, token_ids, strict=True)],
            "weight_version": "7",
        }
        if body.get("return_routed_experts"):
            rows = routes(len(prompt) + len(token_ids) - 1)
            meta["routed_experts"] = base64.b64encode(rows.tobytes()).decode()
        return self.spoil(meta) or 200, {"text": text, "meta_info": meta}

    def turns_in(self, token_ids, mask, logprobs):
        """How many turns are trained on, each of which must be a whole reply, in its context."""
        assert len(token_ids) == len(mask) == len(logprobs)
        turns = start = 0
        for trained, run in itertools.groupby(mask):
            end = start + len(list(run))
            if trained:
                assert (
                    token_ids[:start],
                    token_ids[start:end],
                    logprobs[start:end],
                ) in self.sampled
            else:
                assert not any(logprobs[start:end])
            turns, start = turns + trained, end
        return turns


@contextlib.contextmanager
def serving(tokenizer):
    sglang = Sglang(tokenizer)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, {})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.answer(*sglang.generate(body, dict(self.headers)))

        def answer(self, status, reply):
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        sglang.port = server.server_port
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield sglang
        finally:
            server.shutdown()
