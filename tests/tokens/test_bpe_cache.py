"""The BPE cache must give exactly the ids of the stock tokenizer."""

import json
import random
from pydoc_data.topics import topics

import pytest
from tokenizers import Tokenizer

from forkgym.tokens import bpe_cache
from forkgym.tokens.injection_safe_encoding import Vocabulary

BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
# As in the tokenizer.json of Qwen 2 and 3.
QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
RULES = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)


def split(regex):
    first = {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [first, BYTES | {"use_regex": False}]}


KNOWN = {
    "smollm": {},
    "gpt2": {"pre_tokenizer": BYTES},
    "qwen": {"pre_tokenizer": split(QWEN), "normalizer": {"type": "NFC"}},
    "llama3": {"pre_tokenizer": split(QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))},
}
UNKNOWN = {
    "another pattern": {"pre_tokenizer": split(r"\w+ \w+|\W")},
    "a prefix space": {"pre_tokenizer": BYTES | {"add_prefix_space": True}},
    "a normalizer": {"normalizer": {"type": "Strip", "strip_left": True, "strip_right": True}},
}
BITS = [*map(chr, range(128)), *"      \n\n\r\t''", "<|im_end|>", "<|im_", "two words", "  "]
BITS += ["'s", "'LL", "'re", "the", "The", "1234", "..."]
BITS += [*"\xe9\u0301\xa0\x85\u2003\u2028\u017f\u212a\u0663\xb2\u4e2d\u2019\U0001f600"]


def texts():
    chance = random.Random(0)
    for _ in range(3000):  # Few kinds in one text, so that they meet in every order.
        kinds = [" ", *chance.sample(BITS, chance.randint(1, 6))]
        yield "".join(chance.choices(kinds, k=chance.randint(0, 14)))
    yield from list(topics.values())[:12]


@pytest.fixture(scope="module")
def spec(smol_folder):
    spec = json.loads((smol_folder / "tokenizer.json").read_text())
    spec["added_tokens"].append({"id": len(spec["model"]["vocab"]), "content": "two words"} | RULES)
    return spec


@pytest.mark.parametrize("kind", [*KNOWN, *UNKNOWN])
def test_the_ids_are_the_stock_ones(spec, kind, monkeypatch, caplog):
    monkeypatch.setattr(bpe_cache, "MAX_CHARACTERS", 2000)
    spec = spec | (KNOWN | UNKNOWN)[kind]
    ours, stock = Vocabulary(spec), Tokenizer.from_str(json.dumps(spec))
    for text in texts():
        assert ours.encode_markup(text) == stock.encode(text, add_special_tokens=False).ids, text
    assert "BPE cache is off" not in caplog.text


TEXT = {"Sequence": {"id": "A", "type_id": 0}}
# Each passes for a known kind, but the cache gives it other ids than the stock tokenizer does.
MISLEADING = {
    "it repeats the text": {
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [TEXT, TEXT],
            "pair": [TEXT, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {},
        }
    },
    "it ignores its pattern": {
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [
                split(QWEN)["pretokenizers"][0] | {"type": "Punctuation"},
                BYTES | {"use_regex": False},
            ],
        }
    },
}


@pytest.mark.parametrize("kind", MISLEADING)
def test_a_cache_that_would_be_wrong_steps_aside(spec, kind, monkeypatch, caplog):
    spec = spec | MISLEADING[kind]
    stock = Tokenizer.from_str(json.dumps(spec))
    expected = {text: stock.encode(text, add_special_tokens=False).ids for text in texts()}
    ours = Vocabulary(spec)
    assert caplog.text.count("The BPE cache is off") == 1
    assert all(ours.encode_markup(text) == ids for text, ids in expected.items())

    monkeypatch.setattr(bpe_cache, "_check_texts", lambda aliases: ())
    unchecked = Vocabulary(spec)
    assert any(unchecked.encode_markup(text) != ids for text, ids in expected.items())


@pytest.mark.parametrize("kind", KNOWN)
def test_the_cuts_are_the_stock_ones(spec, kind):
    """One vocabulary lacks the merges that would show every wrong cut in its ids."""
    spec, seen = spec | KNOWN[kind] | {"added_tokens": []}, {}
    cut = Tokenizer.from_str(json.dumps(spec)).pre_tokenizer.pre_tokenize_str

    def numbered(text):
        return [seen.setdefault(word, len(seen)) for word, _ in cut(text)]

    encode = bpe_cache.with_cache(numbered, spec, ())
    assert encode is not numbered
    for text in texts():
        assert encode(text) == numbered(text), text


@pytest.mark.parametrize("rule", ["single_word", "lstrip", "rstrip"])
def test_a_token_that_looks_at_its_neighbours_turns_the_cache_off(spec, rule):
    token = {"id": 0, "content": "<x>"} | RULES | {"special": True, rule: True}
    assert bpe_cache.with_cache(print, spec | {"added_tokens": [token]}, ()) is print


def test_any_ids_decode_to_the_stock_text(spec):
    ours, stock, chance = Vocabulary(spec), Tokenizer.from_str(json.dumps(spec)), random.Random(0)
    for _ in range(3000):  # The low ids are single bytes, and the highest are not tokens at all.
        ids = chance.choices(range(chance.choice([300, ours.size + 50])), k=chance.randint(0, 6))
        assert ours.decode(ids) == stock.decode(ids, skip_special_tokens=False), ids
    for text in texts():
        assert ours.decode(stock.encode(text).ids) == stock.decode(stock.encode(text).ids, False)
