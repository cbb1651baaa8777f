"""The parts of tau2 that need no tau2-bench. test_real_package.py compares the rest with it."""

import sys

import pytest

from forkgym import Action, GymError, ModelError, ModelReply, ToolCall
from forkgym_envs.tau2.checkout import DATA_FILES, TASK_FILES
from forkgym_envs.tau2.conversation import Conversation, Limits, ToolsBroke
from forkgym_envs.tau2.environment import Tau2
from forkgym_envs.tau2.judging import read_verdict
from forkgym_servers.settings_loading import load_settings
from forkgym_servers.setup_from_settings import load_environments


class Echoes:
    def call(self, role, name, arguments):
        if name == "breaks":
            raise ToolsBroke
        return f"{role} ran {name}", name == "errs"

    def sync(self):
        pass


def calling(*names, arguments="{}"):
    return tuple(ToolCall(name, arguments, name) for name in names)


def opened(user, steps=200, errors=10):
    """`user` gets the last message that the simulated user has seen."""

    def ask(messages, may_fail):
        conversation.asked = messages
        return ModelReply("Hi.") if len(messages) == 2 else user(messages[-1]["content"])

    conversation = Conversation(Echoes(), "A secret.", ask, Limits(steps, errors))
    assert conversation.open("Hello.") == "Hi."
    return conversation


def test_each_side_sees_only_its_own_calls():
    replies = {"Restart it.": ModelReply("", calling("restart")), "Bye.": ModelReply("###STOP###")}
    conversation = opened(lambda last: replies.get(last, ModelReply("Done.")))
    (result,) = conversation.play(Action("Unseen.", calling("look")))
    assert result == {"role": "tool", "content": "assistant ran look", "tool_call_id": "look"}
    assert (conversation.play(Action("Restart it.")), conversation.ending) == ("Done.", None)
    seen = ["A secret.", "Hello.", "Hi.", "Restart it.", "", "user ran restart", "Done."]
    assert [message["content"] for message in conversation.asked] == seen
    assert (conversation.play(Action("Bye.")), conversation.ending) == ("###STOP###", "user_stop")


@pytest.mark.parametrize(
    ("action", "limits", "ending"),
    [
        (Action("Bye."), {"steps": 4}, "user_stop"),
        (Action("Bye."), {"steps": 3}, "max_steps"),
        (Action("", calling("errs", "look")), {"errors": 2}, None),
        (Action("", calling("errs", "errs")), {"errors": 2}, "too_many_errors"),
        (Action("", calling("look", arguments="[]")), {"errors": 1}, "too_many_errors"),
        (Action("", calling("look", arguments="[" * 99_999)), {"errors": 1}, "too_many_errors"),
        (Action("", calling("breaks")), {}, "agent_error"),
        (Action(" "), {}, "agent_error"),
    ],
)
def test_a_conversation_ends_by_the_packages_rules(action, limits, ending):
    conversation = opened(lambda _: ModelReply("###TRANSFER###"), **limits)
    conversation.play(action)
    assert conversation.ending == ending


def test_only_the_policys_own_words_turn_a_rejection_into_an_ending():
    def rejects(longest):
        def user(last):
            if len(last) > longest:
                raise ModelError("Too long.", "rejected", 1)
            return ModelReply("Yes.")

        return user

    (conversation := opened(rejects(100))).play(Action("word " * 100))
    assert conversation.ending == "rejected_by_user_model"
    with pytest.raises(ModelError):
        opened(rejects(0)).play(Action("Hello?"))


def test_a_user_that_says_nothing_or_leaves_at_once_is_a_failure():
    with pytest.raises(GymError, match="said nothing"):
        opened(lambda _: ModelReply(" ")).play(Action("Hello?"))
    with pytest.raises(GymError, match="before the policy's first turn"):
        Conversation(Echoes(), "", lambda *_: ModelReply("###STOP###"), Limits(9, 9)).open("Hi.")


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ('```json\n{"results": [{"metExpectation": true}, {"metExpectation": true}]}\n```', True),
        ('{"results": [{"metExpectation": true}, {"metExpectation": false}]}', False),
        ('{"results": [{"metExpectation": true}]}', None),
        ('{"results": [{"metExpectation": "false"}, {"metExpectation": true}]}', None),
        ("{}", None),
        ("Both are met.", None),
    ],
)
def test_a_verdict_needs_a_result_for_every_statement(reply, verdict):
    assert read_verdict(reply, 2) is verdict


def test_the_report_has_each_domains_pass_k_and_version():
    won, lost = {"reward/success": 1.0}, {"reward/success": 0.0}
    rewards = {"retail-1": [won, won, lost], "retail-2": [won, None, won], "airline-1": [lost]}
    labels = {"retail-1": {"version": "new"}, "retail-2": {"version": "old"}}
    assert Tau2.summarize("base", rewards, labels) == {
        "airline tasks": "unknown",
        "airline pass^1": 0,
        "retail tasks": "new; old",
        "retail pass^1": pytest.approx((2 / 3 + 1) / 2),
        "retail pass^2": pytest.approx((1 / 3 + 1) / 2),
        "retail pass^3 (1 of 2 tasks)": 0,
    }


@pytest.fixture
def clone(tmp_path):
    """An empty shell of a clone, which has only the files of retail."""
    (tmp_path / "pyproject.toml").write_text('[project]\nversion = "1.0.1"')
    (tmp_path / "src/tau2/evaluator").mkdir(parents=True)
    (data := tmp_path / "data/tau2/domains/retail").mkdir(parents=True)
    for name in (*TASK_FILES, *DATA_FILES["retail"]):
        (data / name).touch()
    return tmp_path


async def started_and_stopped(env):
    try:
        await env.start()
    finally:
        await env.stop()


async def test_what_is_missing_is_named_at_the_start(clone):
    async def refusal(*options, models=()):
        named = {name: {"url": "http://127.0.0.1:1"} for name in models}
        flags = {"option": list(options), "second_models": named, "cache_dir": clone / "cache"}
        with pytest.raises(GymError) as caught:
            await started_and_stopped(load_environments(["tau2"], load_settings(flags))["tau2"])
        return str(caught.value)

    assert "called tau2 on PyPI is something else" in await refusal()
    assert "no clone of" in await refusal(f"checkout={clone / 'src'}")
    assert "There is no Python at" in await refusal(f"checkout={clone}")
    options = f"checkout={clone}", f"python={sys.executable}"
    assert "leave airline out" in await refusal(*options)
    options += ('domains=["retail"]',)
    assert "'user' of tau2 has no url" in await refusal(*options)
    assert "'judge' of tau2 has no url" in await refusal(*options, models=["user"])
    assert "cannot import tau2-bench" in await refusal(*options, "judge=false", models=["user"])
    (clone / "pyproject.toml").write_text('[project]\nversion = "0.2.0"')
    assert "Check out its commit" in await refusal(*options)
