"""A teacher on loopback whose every logprob is a checksum of the token and all before it."""

import json

import tokenizers
from aiohttp import web
from tests.runs.tagging_engine import logprob_after
from tests.servers.model.fake_vllm import FakeVllm, save_model

from forkgym.engines.scripted import TAGS


def save_teacher(folder, swapped=""):
    """Save the scripted model's vocabulary, with the ids of two `swapped` letters exchanged."""
    file = save_model(folder) / "tokenizer.json"
    (folder / "chat_template.jinja").unlink()
    tokenizer = tokenizers.Tokenizer.from_file(str(file))
    tokenizer.add_tokens([f"<{slash}{tag}>" for tag in TAGS for slash in ("", "/")])
    spec = json.loads(tokenizer.to_str())
    ids = spec["model"]["vocab"]
    ids |= dict(zip(swapped, [ids[letter] for letter in swapped[::-1]], strict=True))
    file.write_text(json.dumps(spec))
    return folder


def expected_logprobs(sequence):
    tokens = list(map(int, sequence["token_ids"]))
    mask = enumerate(sequence["loss_mask"])
    return [logprob_after(tokens[: at + 1]) if trained else 0.0 for at, trained in mask]


def check_taught(group):
    sequences = [each for rollout in group["rollouts"] for each in rollout["sequences"]]
    assert any(any(each["loss_mask"]) for each in sequences)
    for sequence in sequences:
        assert list(sequence["teacher_logprobs"]) == expected_logprobs(sequence)


class TeacherServer(FakeVllm):
    """Speaks as vLLM and as SGLang. `alter` may change or delay the rows of a prompt's logprobs."""

    def __init__(self, root, context=4096):
        super().__init__(root)
        self.context, self.prompts = context, []
        self.tokenizer = tokenizers.Tokenizer.from_file(f"{root}/tokenizer.json")

    async def alter(self, prompt, rows):
        return rows

    def _get(self, request):
        entry = {"id": "large", "root": self.root, "max_model_len": self.context}
        return web.json_response({"data": [entry]})

    async def _handle(self, request):
        if request.path == "/detokenize":
            return web.json_response(
                {"prompt": self.tokenizer.decode((await request.json())["tokens"])}
            )
        if request.path == "/generate":
            prompt = (await request.json())["input_ids"]
            given = [[logprob_after(prompt[: at + 1]), t, None] for at, t in enumerate(prompt)]
            meta = {"finish_reason": {"type": "length"}, "completion_tokens": 1}
            meta |= {"input_token_logprobs": given, "output_token_logprobs": [[-1.0, 1, None]]}
            return web.json_response({"meta_info": meta})
        return await super()._handle(request)

    async def _complete(self, request, body):
        self.prompts.append(prompt := body["prompt"])
        assert (body["temperature"], body["top_p"], body["top_k"]) == (1, 1, -1)
        if len(prompt) + body["max_tokens"] > self.context:
            message = f"This model's maximum context length is {self.context} tokens."
            return web.json_response({"error": {"message": message}}, status=400)
        rows = [{t: {"logprob": logprob_after(prompt[: at + 1])}} for at, t in enumerate(prompt)]
        choice = {"token_ids": [1], "logprobs": {"token_logprobs": [-1.0]}}
        choice |= {"prompt_logprobs": await self.alter(prompt, [None, *rows[1:]])}
        return web.json_response({"choices": [choice | {"finish_reason": "length"}]})
