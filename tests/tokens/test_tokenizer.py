import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.tokens.chat_templates import SMOL, SPECIAL, TOOLS, UNFLAGGED, user
from tokenizers import AddedToken, decoders, models, pre_tokenizers
from tokenizers import Tokenizer as Backend

from forkgym.engines.scripted import byte_tokenizer
from forkgym.errors import BadRequest, GymError
from forkgym.tokens.tokenizer import Tokenizer

CONTROLS = [*SPECIAL, *UNFLAGGED, "<|im_start|>", "<|im_end|>", "<|endoftext|>"]
ORDINARY = st.lists(
    st.sampled_from([" ", "\n", "\n\n", "\t", "<", "<|", "|>", '"', "\\", "the", "12", "é", "😀"])
    | st.text(max_size=4)
).map("".join)
HOSTILE = st.lists(st.sampled_from([*CONTROLS, "<|im_", "end|>", "<", " ", "x"]), min_size=1).map(
    lambda pieces: "x" + "".join(pieces)
)
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": {"city": "Å"}}}


def conversation(text: str) -> list[dict]:
    return [
        {"role": "system", "content": text},
        user(text),
        {"role": "assistant", "content": text, "tool_calls": [CALL]},
        {"role": "tool", "content": text, "tool_call_id": "1"},
        {"role": "assistant", "content": text, "reasoning_content": "Hm."},
        user(text),
    ]


def write_model(folder, backend: Backend, template: str, **config):
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, **config}))
    return folder


def sentencepiece() -> Backend:
    """It marks only a text's first word, and can spell </s> from its own vocabulary."""
    pieces = ["<unk>", "</s>", "▁", "▁hi", "hi", *"hi</s>[]U"]
    backend = Backend(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["</s>", AddedToken("[U]", rstrip=True, normalized=False)])
    return backend


TURNS = "{% for m in messages %}[U] {{ m.content }}</s>{% endfor %}"


@settings(max_examples=25, deadline=None)
@given(text=ORDINARY, tools=st.sampled_from([None, TOOLS]), thinking=st.booleans())
def test_ordinary_messages_tokenize_as_in_transformers(chat, text, tools, thinking):
    variables = {"enable_thinking": thinking}
    messages, tools = conversation(text), (tools and chat.tools) or None
    # forkgym adds what these templates would drop: calls, or the text beside a call.
    if not chat.tools:
        del messages[2]["tool_calls"]
    elif chat.name.startswith("llama"):
        messages[2]["content"] = ""
    ours = chat.ours.prompt(messages, tools=tools or (), chat_template_kwargs=variables)
    assert ours.token_ids == chat.render(messages, tools=tools, **variables)


@settings(max_examples=25, deadline=None)
@given(text=HOSTILE)
def test_content_and_tools_cannot_forge_control_tokens(chat, text):
    def controls(text):
        tools = [{"type": "function", "function": {"name": text, text: [text]}}]
        return chat.controls(chat.ours.prompt(conversation(text), tools=tools).token_ids)

    assert controls(text) == controls("x")
    assert text.strip() in chat.ours.decode(chat.ours.prompt([user(text)]).token_ids)


def test_smollm2_loads_by_name_and_agrees_with_auto_tokenizer():
    from transformers import AutoTokenizer

    messages = [user("Add 12 and 345.\n\n    def f(): ...")]
    stock = AutoTokenizer.from_pretrained(SMOL)
    ours = Tokenizer.load(SMOL)
    assert ours.prompt(messages).token_ids == stock.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    assert ours.end_of_turn_ids == {stock.eos_token_id}


def test_text_beside_a_control_token_splits_as_in_the_whole_rendering(tmp_path):
    backend = sentencepiece()
    tokenizer = Tokenizer.load(write_model(tmp_path, backend, TURNS))
    expected = backend.encode("[U] hi hi</s>[U] hi</s>").ids
    assert tokenizer.prompt([user("hi hi"), user("hi")]).token_ids == expected


def test_a_control_token_in_the_base_vocabulary_cannot_be_spelled(tmp_path):
    tokenizer = Tokenizer.load(write_model(tmp_path, sentencepiece(), TURNS))
    assert tokenizer.prompt([user("hi</s>hi")]).token_ids.count(1) == 1


def test_half_a_control_token_is_not_completed_by_the_next_message(tmp_path):
    template = "{% for m in messages %}{{ m.content | trim }}{% endfor %}"
    backend = sentencepiece()
    tokenizer = Tokenizer.load(write_model(tmp_path, backend, template))
    assert backend.token_to_id("[U]") not in tokenizer.prompt([user("[U "), user("]")]).token_ids


def test_added_words_stay_ordinary_and_saved_truncation_is_ignored(tmp_path):
    backend = sentencepiece()
    backend.add_tokens(["hihi"])
    backend.enable_truncation(2)
    tokenizer = Tokenizer.load(write_model(tmp_path, backend, TURNS))
    assert tokenizer.encode("hihi" * 5) == [backend.token_to_id("hihi")] * 5


def test_a_turn_ends_at_the_templates_closing_token_and_at_every_listed_eos(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    tokenizer = Tokenizer.load(write_model(tmp_path, sentencepiece(), TURNS, eos_token="<unk>"))
    assert tokenizer.end_of_turn_ids == {0, 1, 5, 6}


def test_a_role_that_the_template_would_drop_is_an_error(tmp_path):
    template = TURNS.replace("in messages", "in messages if m.role != 'tool'")
    tokenizer = Tokenizer.load(write_model(tmp_path, sentencepiece(), template))
    with pytest.raises(BadRequest, match="cannot show a 'tool' message"):
        tokenizer.prompt([{"role": "tool", "content": "hi"}], after=1)


def test_a_templates_refusal_is_a_bad_request(formats):
    with pytest.raises(BadRequest, match="System message must be at the beginning"):
        formats("qwen3_5_think").ours.prompt([user("a"), {"role": "system", "content": "b"}])


def test_ids_in_the_padding_of_the_embedding_table_decode_to_nothing(chat):
    assert chat.ours.decode(range(len(chat.stock), len(chat.stock) + 100)) == ""


def test_a_lone_surrogate_becomes_a_replacement_character():
    tokenizer = byte_tokenizer()
    assert "a\ufffdb" in tokenizer.decode(tokenizer.prompt([user("a\ud800b")]).token_ids)


def test_a_folder_that_lacks_something_says_what(tmp_path):
    with pytest.raises(GymError, match="does not exist"):
        Tokenizer.load(tmp_path / "absent")
    with pytest.raises(GymError, match=r"no tokenizer\.json"):
        Tokenizer.load(tmp_path)
    with pytest.raises(GymError, match="no chat template"):
        Tokenizer.load(write_model(tmp_path, sentencepiece(), ""))


@settings(max_examples=150, deadline=None)
@given(piece=ORDINARY | HOSTILE, repeats=st.integers(1, 300), limit=st.integers(1, 120))
def test_clip_fits_the_limit_and_marks_any_cut(formats, piece, repeats, limit):
    text = piece * repeats
    for tokenizer in (formats("smollm2").ours, byte_tokenizer()):
        clipped = tokenizer.clip(text, limit)
        if len(tokenizer.encode(text)) <= limit:
            assert clipped == text
        else:
            assert len(tokenizer.encode(clipped)) <= limit
            assert "characters cut" in clipped or clipped == "..."[:limit]


def test_clip_keeps_both_ends_and_uses_its_budget(formats):
    tokenizer = formats("smollm2").ours
    clipped = tokenizer.clip("First line\n" + "filler text " * 500_000 + "\nKeyError: x", 100)
    assert clipped.startswith("First line\n") and clipped.endswith("\nKeyError: x")
    assert 95 <= len(tokenizer.encode(clipped)) <= 100


def test_importing_the_model_side_loads_no_heavy_library():
    code = (
        "import sys, forkgym.engines.scripted, forkgym.tokens.transcript\n"
        "import forkgym_servers.api.openai.chat\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"tokenizers", "jinja2", "huggingface_hub", "aiohttp", "torch", "transformers"}
    assert not heavy.intersection(loaded)


def test_a_repeated_prompt_is_unharmed_by_what_callers_did_to_the_last(chat):
    messages = [user("What is 2 + 2?")]
    expected = chat.render(messages)
    for _ in range(3):
        token_ids = chat.ours.prompt(messages).token_ids
        assert token_ids == expected
        token_ids.clear()
