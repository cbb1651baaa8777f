"""Compaction, through `forkgym.rollout` and through runs."""

from dataclasses import replace

import pytest
from tests.agents.teams import TEAM, call, check_each_call_is_trained_once
from tests.formats.families import FAMILIES, TOOLS
from tests.formats.models import family_tokenizer
from tests.support import ENVS
from tests.tokens.chat_templates import user

import forkgym
from forkgym import GymError, ScriptedEngine
from forkgym.engines.scripted import byte_tokenizer
from forkgym.episode import State
from forkgym.runtimes.return_value_checks import answer

REQUEST = "Write a summary"
ROOM = {"max_turns": 12, "max_tokens": 100}
WINDOW = 4000


def is_summary(prompt):
    return REQUEST in prompt.rpartition("<|im_end|>\n<|im_start|>user")[2]


class Logged(ScriptedEngine):
    said = ()

    async def generate(self, prompt_ids, sampling, *, session):
        generation = await super().generate(prompt_ids, sampling, session=session)
        self.said += ((prompt_ids, generation.token_ids),)
        return generation


class Endless:
    """An episode that answers every call at length, and needs no service."""

    tools = TOOLS
    state = State(episode_id="e", turn=0, observation=[user("Go.")], reward=0, rewards={})

    async def step(self, action):
        return replace(self.state, observation=answer(action, "~" * 400))

    async def close(self):
        return self.state


def looking(padding, summary="<think>Hm.</think>I looked."):
    def reply(prompt, sampling):
        return (
            summary
            if is_summary(prompt)
            else "<think>Again.</think>" + call("look", padding=padding)
        )

    return reply


@pytest.fixture
def play(scripted):
    async def play(replies, env=f"{TEAM}:Team", images=False, window=WINDOW, **settings):
        engine = Logged(replies, max_model_len=window, images=images)
        async with scripted(["."], env) as client:
            name = env.rpartition(":")[2].lower()
            episode = await client.reset(name, {"team": "sum", "camera": "room"}[name])
            rollout = await forkgym.rollout(episode, engine, **ROOM | settings)
        assert not rollout["failure"]
        check_each_call_is_trained_once([rollout], engine)
        return rollout, [engine.tokenizer.decode(prompt) for prompt, _ in engine.said]

    return play


async def test_without_compaction_a_full_context_ends_the_episode(play):
    rollout, _ = await play(looking(300), window=10**6, max_context_tokens=WINDOW)
    assert rollout["stop_reason"] == "context_length"
    assert len(rollout["sequences"][0]["token_ids"]) <= WINDOW


async def test_the_policy_goes_on_from_its_summary_and_its_last_turn(play):
    rollout, prompts = await play(looking(300), compaction="summarize")
    count = rollout["incidents"]["compaction"]
    assert rollout["stop_reason"] == "max_turns" and len(rollout["sequences"]) == count + 1 > 2
    at = next(at for at, prompt in enumerate(prompts) if is_summary(prompt))
    assert prompts[at].count('<tool_call>{"name": "look') == prompts[at].count("<tool_response>")
    after = prompts[at + 1]
    assert "Goal main." in after and "I looked." in after and "<think>" not in after
    assert after.count("~" * 300) == 1
    # The environment never gets a summary, so the conversation can still be replayed.
    assert len(rollout["messages"]) == 1 + 2 * 12 and "I looked" not in str(rollout["messages"])
    earlier = rollout["agents"][0]["earlier_conversations"]
    assert [conversation[-1]["content"] for conversation in earlier] == ["I looked."] * count


async def test_the_oldest_observations_are_dropped_first(play):
    rollout, prompts = await play(looking(400), compaction="drop", max_turns=30)
    assert rollout["stop_reason"] == "max_turns" and len(prompts) == 30
    assert rollout["incidents"]["compaction"] <= 15
    first = next(prompt for prompt in prompts if "[Removed" in prompt)
    assert first.rindex("[Removed") < first.index("~") and "earliest turns" not in first
    assert "earliest turns" in prompts[-1] and all("~" * 400 in p for p in prompts[1:])


@pytest.mark.parametrize("summary", ["", "<think>" + "hm " * 999, call("add", n=5)])
async def test_without_a_summary_observations_are_dropped(play, summary):
    rollout, prompts = await play(looking(300, summary), compaction="summarize")
    assert (rollout["stop_reason"], rollout["reward"]) == ("max_turns", 0)
    assert rollout["incidents"]["no_summary"] and "own summary" not in "".join(prompts)


@pytest.mark.parametrize("compaction", ["summarize", "drop"])
async def test_an_observation_larger_than_the_context_is_cut(play, compaction):
    rollout, prompts = await play(
        looking(50_000), compaction=compaction, max_response_tokens=40_000
    )
    assert (
        rollout["stop_reason"] == "max_turns"
        and rollout["messages"][2]["content"].count("~") == 50_000
    )
    assert "The total is 0.~" in prompts[-1] and "characters cut" in prompts[-1]


@pytest.mark.parametrize("name", FAMILIES)
async def test_every_family_is_asked_for_a_summary_and_shown_it(name):
    def reply(prompt, sampling):
        return "Saw it." if REQUEST in prompt else FAMILIES[name].reply

    engine = ScriptedEngine(reply, tokenizer=family_tokenizer(name), max_model_len=5000)
    settings = {"compaction": "summarize", "max_turns": 8, "max_tokens": 500}
    rollout = await forkgym.rollout(Endless(), engine, **settings)
    assert (rollout["stop_reason"], rollout["failure"]) == ("max_turns", None)
    last = engine.tokenizer.decode(rollout["sequences"][-1]["token_ids"])
    assert "that work:\n\nSaw it." in last and "~" * 400 in last


async def test_a_long_tool_call_is_cut_as_text(play):
    def reply(prompt, sampling):
        return "j" * 3000 * ("jj" not in prompt) + call("look", padding=5000)

    rollout, prompts = await play(
        reply, compaction="drop", window=6000, max_tokens=4000, max_turns=2
    )
    assert rollout["stop_reason"] == "max_turns" and "<tool_response>" not in prompts[1]
    assert prompts[1].count("characters cut") == 2


@pytest.mark.parametrize("budget", range(1400, 2400, 260))
async def test_summaries_count_toward_the_rollouts_tokens(play, budget):
    rollout, prompts = await play(looking(300), compaction="summarize", max_response_tokens=budget)
    assert rollout["stop_reason"] in ("max_tokens", "done")  # A call that is cut off ends Team.
    assert all(len(s["token_ids"]) <= len(prompts[0]) + budget for s in rollout["sequences"])


@pytest.mark.parametrize("compaction", ["summarize", "drop"])
async def test_images_leave_with_their_observations(play, compaction):
    def reply(prompt, sampling):
        return "It is red." if is_summary(prompt) else call("look")

    rollout, _ = await play(reply, f"{ENVS / 'camera.py'}:Camera", True, compaction=compaction)
    assert rollout["stop_reason"] == "max_turns" and len(rollout["sequences"]) > 1
    tokenizer = byte_tokenizer(images=True)
    (pad,) = tokenizer.encode("<|image_pad|>", control_tokens=True)
    for sequence in rollout["sequences"]:
        places = [at for image in sequence["images"] for at in range(image["start"], image["end"])]
        pads = [at for at, token in enumerate(sequence["token_ids"]) if token == pad]
        assert pads and set(pads) <= set(places) and len(sequence["images"]) < 6


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"sampler": "threads", "compaction": "drop"}, "cannot use compaction"),
        ({"sampler": "linear", "max_summary_tokens": 9}, "unless compaction is summarize"),
    ],
)
async def test_settings_that_cannot_work_are_refused(searching, settings, advice):
    async with searching(["."]) as gym:
        with pytest.raises(GymError, match=advice):
            await gym.start(**settings)
