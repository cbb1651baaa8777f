"""Tests how a format is found, checked, overridden and supplied by a user."""

import pickle
from importlib.metadata import EntryPoint

import pytest
from tests.formats.families import CALLS, CHANNELS, FAMILIES, TOOLS, each_argument, template
from tests.formats.models import (
    assistant_message,
    calls_of,
    family_tokenizer,
    load,
    read,
    write_model,
)
from tests.support import COUNTER
from tests.test_docs import example
from tests.tokens.chat_templates import user

import forkgym
from forkgym import GymError, ScriptedEngine, Tokenizer
from forkgym.formats import registry
from forkgym.formats.thoughts_as_text import format_that_wrote, split_thought
from forkgym.tokens.tokenizer import format_of, require_readable
from forkgym.trainers.from_trainer_types import load_tokenizer
from forkgym_servers.cluster.tokenizer_files import TokenizerFiles

LINES = template(
    "<call>{{ c.name }}" + each_argument("{{ '\\n' }}{{ k }}={{ v }}") + "</call>",
    thought=("<ponder>", "</ponder>"),
)
MARKERS = ["<|turn|>", "<|stop|>", "<|yield|>", "<ponder>", "</ponder>", "<call>", "</call>"]
REPLY = '<ponder>Hm.</ponder><call>say\ntext=12\ncount=3\ntags=["é", "4"]</call><call>wait</call>'


@pytest.fixture
def own(tmp_path):
    """The model's folder, and the manual's example of a format for it."""
    (file := tmp_path / "lines_format.py").write_text(
        example("docs/reference/formats.md", "python")
    )
    return write_model(tmp_path / "model", LINES, markers=MARKERS), f"{file}:Lines"


def assert_reads_lines(tokenizer):
    require_readable(tokenizer, tools=True)
    token_ids = tokenizer.encode(REPLY + "<call>say\nbroken</call><|yield|>", control_tokens=True)
    message, _, unreadable = read(tokenizer, token_ids, size=1, call_prefix="c", tools=TOOLS)
    assert (message["reasoning_content"], calls_of(message), unreadable) == ("Hm.", CALLS, 1)
    assert message["content"] == "<call>say\nbroken</call>"


def test_a_users_format_is_found_in_a_file_a_module_or_an_entry_point(own, monkeypatch, tmp_path):
    folder, reference = own
    with pytest.raises(GymError, match="cannot read the calls"):
        require_readable(Tokenizer.load(folder), tools=True)
    assert_reads_lines(load_tokenizer(str(folder), reference))

    monkeypatch.syspath_prepend(tmp_path)
    point = EntryPoint("lines", "lines_format:Lines", registry.ENTRY_POINT_GROUP)
    monkeypatch.setattr(registry, "_installed", lambda: {"lines": point})
    for choice in (point.value, point.load(), "lines", None):
        assert_reads_lines(Tokenizer.load(folder, model_format=choice))
    found = format_that_wrote([{"reasoning_content": "Hm.", "content": "Yes."}], REPLY)
    assert found.write_thought("Hm.", "Yes.") == "<ponder>Hm.</ponder>Yes."


def test_a_worker_needs_neither_the_models_files_nor_the_formats(own, tmp_path):
    sent = pickle.dumps(TokenizerFiles.read(*own))
    (tmp_path / "lines_format.py").unlink()
    assert_reads_lines(pickle.loads(sent).load())


async def test_rollout_reads_with_the_format_of_the_engines_tokenizer(own, scripted):
    folder, reference = own
    engine = ScriptedEngine(
        ["<ponder>1</ponder>10"], tokenizer=Tokenizer.load(folder, model_format=reference)
    )
    async with scripted(["unused"], env=COUNTER) as client:
        rollout = await forkgym.rollout(await client.reset("counter", "ten"), engine)
    assert (rollout["reward"], rollout["messages"][1]["reasoning_content"]) == (1, "1")


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("gpt-oss", "Did you mean 'gpt_oss'"),
        ("absent.py:Lines", "cannot be loaded: FileNotFoundError"),
        ("json:JSONDecoder", "subclass of forkgym.ModelFormat"),
        (type("Bad", (forkgym.ModelFormat,), {"thought": "<t>"}), "Set thought"),
    ],
)
def test_a_bad_choice_says_what_is_wrong(choice, message):
    with pytest.raises(GymError, match=message):
        load(LINES, model_format=choice)


def test_a_chosen_format_that_does_not_fit_is_refused_too():
    with pytest.raises(GymError, match="The format glm does not fit"):
        require_readable(load(FAMILIES["hermes"].template, model_format="glm"), tools=True)


def test_a_template_is_judged_by_what_it_writes_and_not_by_what_it_mentions():
    misleading = "{# <arg_key> [TOOL_CALLS] #}" + FAMILIES["hermes"].template
    assert format_of(load(misleading)).name == "hermes"


@pytest.mark.parametrize(
    "source",
    [
        LINES,
        "{% for m in messages %}{{ m.content.split('</seed:think>')[-1] }}<|stop|>{% endfor %}",
    ],
    ids=["shown", "mentioned"],
)
def test_the_markers_of_a_thought_are_taken_from_an_unknown_template(source):
    tag = "ponder" if source == LINES else "seed:think"
    message = assistant_message(f"<{tag}>Hm.</{tag}>4", load(source))
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "4")


def test_a_thought_that_cannot_be_told_from_the_answer_refuses_every_run(caplog):
    source = template("", thought=("Thinking: ", " Answer: "))
    with pytest.raises(GymError, match="cannot tell the thought from the answer"):
        require_readable(load(source), tools=False)
    require_readable(load(source, model_format="hermes"), tools=False)
    assert "Thinking may be taken for an answer" in caplog.text


def test_prompted_changes_the_calls_and_keeps_the_familys_thought():
    tokenizer = load(CHANNELS, model_format="prompted")
    require_readable(tokenizer, tools=True)
    reply = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>"
    message = assistant_message(
        reply + '<tool_call>{"name": "wait"}</tool_call>', tokenizer, call_prefix="c"
    )
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "")
    assert calls_of(message) == CALLS[1:]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_format_reads_the_calls_that_it_writes(name):
    tokenizer = family_tokenizer(name)
    calls = [*CALLS, ("say", {"text": " a\n", "more": {"b": [1.5, None], "c": True}})]
    written = format_of(tokenizer).write_calls(calls)
    assert calls_of(assistant_message(written, tokenizer, call_prefix="c", tools=TOOLS)) == calls


@pytest.mark.parametrize("name", ["hermes", "gpt_oss", "gemma4", "minimax_m3", "mistral"])
def test_a_hosted_reply_is_split_by_any_familys_markers(name):
    text = FAMILIES[name].reply.partition("On it.")[0] + "4"
    assert split_thought(text, None) == {
        "role": "assistant",
        "content": "4",
        "reasoning_content": "Hm.",
    }
    assert split_thought(f"Write {text}", None) is None


def test_a_template_stays_in_its_sandbox_however_often_it_renders():
    tokenizer = load(
        "{{ messages[-1].content }}{{ messages.append(1) if tools }}{{ messages.count(1) }}"
    )
    for _ in range(2):
        with pytest.raises(GymError, match="unsafe"):
            tokenizer._template.render([user("a")], TOOLS, {})


def test_a_system_message_that_the_template_would_skip_is_moved_or_refused():
    source = "{% for m in messages if m.role != 'system' %}{{ m.content }}<|stop|>{% endfor %}"
    tokenizer, system = load(source), {"role": "system", "content": "Be brief."}
    assert (
        tokenizer.decode(tokenizer.prompt([system, user("Go.")]).token_ids)
        == "Be brief.\n\nGo.<|stop|>"
    )
    with pytest.raises(GymError, match="cannot show a 'system' message"):
        tokenizer.prompt([user("Go."), system])


@pytest.mark.parametrize("markers", [None, ["<|turn|>", "<|stop|>"]], ids=["tokens", "text"])
def test_a_template_may_write_the_first_words_of_a_thought(markers):
    source = FAMILIES["hermes"].template
    edited = source.replace(
        "assistant:{% endif %}", "assistant:{{ '<think>\\nOkay, ' }}{% endif %}"
    )
    assert load(edited, markers=markers).prompt([user("Go.")]).thinking
    assert not load(source, markers=markers).prompt([user("Say <think>")]).thinking


def test_a_template_that_writes_bare_json_calls_is_llamas_whatever_its_tokens():
    source = template('{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}')
    assert format_of(load(source)).name == "llama3"
