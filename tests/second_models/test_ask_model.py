"""`ask_model` in every runtime, against a scripted model that never repeats a reply."""

import asyncio
import contextlib

import pytest
from aiohttp import web
from tests.second_models.chat_server import ChatServer
from tests.support import ROOT

from forkgym import Action, GymError, ScriptedEngine
from forkgym.episode import TimeLimits
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.episodes.registry import EpisodeRegistry
from forkgym.sampling.sampler import Assignment, Sampler
from forkgym.sampling.sampler_settings import SamplerSettings
from forkgym.second_models import client
from forkgym_servers.settings_loading import load_settings
from forkgym_servers.setup_from_settings import load_environments

FILE = ROOT / "tests/sample_envs/asking.py"
RUNTIMES = ["Asks", "InProcess", "Sandboxed", "Contained"]
KEY = "sk-made-up-77ab"


@pytest.fixture
async def model():
    async with ChatServer().running() as server:
        yield server


@pytest.fixture
async def serve(model, tmp_path, monkeypatch):
    """Starts one of the environments. `user` holds settings of the second model."""
    monkeypatch.setattr(client, "FIRST_DELAY", 0)
    monkeypatch.setenv("GYM_USER_API_KEY", KEY)
    async with contextlib.AsyncExitStack() as stack:

        async def serve(name, user=(), **flags):
            named = {"user": {"url": model.url} | dict(user), "judge": {"url": model.url}}
            settings = load_settings({"cache_dir": tmp_path, "second_models": named} | flags)
            (env,) = load_environments([f"{FILE}:{name}"], settings).values()
            stack.push_async_callback(env.stop)
            await env.start()
            return env

        yield serve


async def reset(env, task="one", seed=0):
    episode = LiveEpisode(env, lambda _: None)
    await episode.reset(*await env.task(task, None), seed)
    return episode


async def fork(episode):
    await episode.branch([twin := LiveEpisode(episode.env, lambda _: None)])
    return twin


async def run(episode, code, seconds=None):
    return await episode.step(Action(code), limits=seconds and TimeLimits(seconds, 3600))


@pytest.mark.parametrize("name", RUNTIMES)
async def test_a_model_is_asked_from_blocking_code_threads_and_coroutines(serve, model, name):
    episode = await reset(await serve(name))
    assert (await run(episode, "ask('Hi.')")).text == "reply 1 | reply 2"
    together = asyncio.Barrier(3)

    async def once_all_have_come(body):
        await together.wait()
        return body["messages"][0]["content"]

    model.script = once_all_have_come
    assert (await run(episode, "self.in_threads(3)")).text.endswith("t0 | t1 | t2")
    assert (await run(episode, "asyncio.run(self.at_once(3))")).text.endswith("a0 | a1 | a2")
    assert model.keys == {f"Bearer {KEY}"}

    hangs, left = asyncio.Event(), asyncio.Event()

    async def hang(body):
        if (text := body["messages"][0]["content"]) == "hang":
            hangs.set()
            try:
                await asyncio.Event().wait()
            finally:
                left.set()
        await (hangs if text == "once it hangs" else left).wait()
        return "cancelled"

    model.script = hang
    assert (await run(episode, "asyncio.run(self.impatiently())")).text.endswith("cancelled")


async def test_an_async_method_awaits_the_model_and_may_not_block(serve):
    episode = await reset(await serve("Async"))
    assert (await run(episode, "Hi.")).text == "reply 1 | reply 2"
    assert "Await ask_model_async" in (await run(episode, "block")).failure["message"]


@pytest.mark.parametrize("name", RUNTIMES)
async def test_an_outage_is_a_failure_even_if_it_is_swallowed(serve, model, name):
    env = await serve(name)
    for code in ("ask('503')", "self.swallow('503')", "self.swallow('401', may_fail=True)"):
        state = await run(await reset(env), code)
        assert (state.failure["kind"], state.scored) == ("second_model_error", False), code
    model.script = lambda _: web.Response(status=503)
    assert (await reset(env, seed=1)).state.failure["kind"] == "second_model_error"
    model.script = None
    assert not (await reset(env, seed=1)).state.failure


async def test_only_may_fail_leaves_an_error_of_one_request_to_the_environment(serve):
    env = await serve("Asks", {"retries": 0})
    episode = await reset(env)
    state = await run(episode, "[self.swallow(s, may_fail=True) for s in ('400', '500')]")
    assert (state.text, state.failure) == ("reply 1 | rejected | server_error", None)
    assert "answered 400" in (await run(episode, "self.swallow('400')")).failure["message"]
    for mistake in ("'Hi.', 'usr'", "'Hi.', stream=True"):
        state = await run(await reset(env), f"self.swallow({mistake})")
        assert state.failure["kind"] == "environment_error"


@pytest.mark.slow
@pytest.mark.parametrize("name", [*RUNTIMES, "Async"])
async def test_waiting_is_not_the_policys_time(serve, name):
    episode = await reset(await serve(name, code_timeout=0.5))
    state = await run(episode, "slow" if name == "Async" else "ask('slow')", seconds=0.5)
    assert (state.text, state.done, state.incidents) == ("reply 1 | reply 2", False, {})


@pytest.mark.slow
async def test_waiting_does_not_count_against_env_timeout(serve, model):
    episode = await reset(await serve("Asks", env_timeout=3))
    model.script = lambda _: asyncio.sleep(3.5, "late")
    assert (await run(episode, "ask('Hi.')")).text == "reply 1 | late"


@pytest.mark.parametrize("name", ["Async", "Sandboxed"])
async def test_a_groups_members_share_their_opening_and_nothing_else(serve, model, name):
    env = await serve(name)
    members = [*await asyncio.gather(*(reset(env) for _ in range(3))), await reset(env)]
    assert {member.state.text for member in members} == {"reply 1"}
    assert (await reset(env, seed=1)).state.text == "reply 2"
    assert (await reset(env, "two")).state.text == "reply 3"
    assert len({(await run(member, "ask('Hi.')")).text for member in members}) == 4


@pytest.mark.parametrize("name", ["Replayed", "ReplayedInProcess", "ReplayedContained"])
async def test_a_fork_by_replay_gets_the_recorded_replies(serve, model, name):
    parent = await reset(await serve(name))
    await run(parent, "ask('Hi.'), ask('Hi.'), ask(f'It is {time.time_ns()}.')")
    before = (await run(parent, "asyncio.run(self.at_once(3))")).text
    twin = await fork(parent)
    assert (await run(twin, "ask('Hi.')")).text == f"{before} | reply 8"
    assert (await run(parent, "ask('Hi.')")).text == f"{before} | reply 9"
    assert (await run(await fork(twin), "")).text == f"{before} | reply 8"
    assert len(model.requests) == 9


async def test_a_step_that_timed_out_is_undone_with_the_recorded_replies(serve, model):
    episode = await reset(await serve("Asks"))
    await run(episode, "ask('Hi.')")
    state = await run(episode, "ask('Hi.'), time.sleep(1)", seconds=0.1)
    assert (state.stop_reason, state.reward, state.scored) == ("timeout", 0.2, True)
    assert len(model.requests) == 3


async def test_a_crashed_sandbox_is_restored_with_the_recorded_replies(serve, model):
    episode = await reset(await serve("Sandboxed"))
    await run(episode, "ask('Hi.')")
    assert (await run(episode, "ask('Hi.'), os._exit(1)")).info == {"lost": "crash"}
    assert (await run(episode, "ask('Hi.')")).text == "reply 1 | reply 2 | reply 4"
    await run(episode, "os._exit(1)")
    assert (await run(await fork(episode), "")).text == "reply 1 | reply 2 | reply 4"
    assert len(model.requests) == 4


async def test_a_search_replays_the_recorded_replies_and_trains_on_none(serve, model):
    env = await serve("Asks")
    numbers = iter(range(999))
    engine = ScriptedEngine(lambda *_: f"ask('Q{next(numbers)}')")
    settings = SamplerSettings(sampler="mcts", max_forks=3, max_turns=3, width=2)
    sampler = Sampler(settings, EpisodeRegistry(load_settings({}).runtime), engine)
    sample = await sampler.sample(Assignment(env, *await env.task("one", None)), 0, 0)
    assert len(sample.rollouts) > 1
    assert not any(node["lost"] for node in sample.tree["nodes"])
    questions = [request["messages"][0]["content"] for request in model.requests]
    assert len(questions) == len(set(questions))
    for rollout in sample.rollouts:
        (sequence,) = rollout["sequences"]
        pairs = zip(sequence["token_ids"], sequence["loss_mask"], strict=True)
        trained = engine.tokenizer.decode([token for token, mask in pairs if mask])
        assert (rollout["failure"], trained.count("ask("), "reply" in trained) == (None, 3, False)
        assert "reply 1 | reply" in engine.tokenizer.decode(sequence["token_ids"])


@pytest.mark.parametrize("name", ["Judged", "JudgedInProcess", "Graded", "GradedSandbox"])
async def test_a_judge_scores_a_state_once_and_its_outage_is_a_failure(serve, model, name):
    episode = await reset(await serve(name))
    assert (await episode.reward()).reward == 0.02
    await run(episode, "")
    assert (await (await fork(episode)).close()).reward == (await episode.reward()).reward == 0.02
    await run(episode, "self.heard.append('503')")
    assert (await episode.close()).failure["kind"] == "second_model_error"


async def test_a_sandbox_has_no_key_no_judge_and_no_way_to_fail_its_episode(serve, model):
    episode = await reset(await serve("GradedSandbox"))
    picture = [{"type": "image_url", "image_url": {"url": f"{model.url}/picture"}}]
    for arguments, result in [
        ("'Hi.', 'judge'", "Only grade() may ask 'judge'"),
        ("'Hi.', 'nobody'", "declares no second model"),
        ("'Hi.', model='dearer'", "does not take 'model'"),
        ("'Hi.', web_search_options={}", "may not set 'web_search_options'"),
        ("'Hi.', tools=[{'type': 'web_search'}]", "only tools of the type function"),
        (repr(picture), "images as data URLs"),
        ("'x' * (5 << 20)", "larger than 4 MB"),
        ("'Hi.', stop=" + "[" * 150 + "]" * 150, "levels deep"),
        ("'400'", "rejected"),
    ]:
        state = await run(episode, f"self.heard.clear(), self.swallow({arguments})")
        assert (state.failure, result in state.text) == (None, True), state.text
    assert len(model.requests) == 3  # These are the opening, the rejected request and its control.
    assert KEY not in (await run(episode, "self.heard.append(repr(os.environ))")).text
    model.script = lambda _: web.Response(status=400, text="The config's request is wrong.")
    assert (await run(episode, "self.swallow('Hi.')")).failure["kind"] == "second_model_error"


async def test_a_sandbox_has_only_so_many_calls(serve, model):
    episode, full = await reset(await serve("Sandboxed")), asyncio.Barrier(64)

    async def once_full(_):
        await full.wait()
        return "answered"

    model.script = once_full
    heard = (await run(episode, "asyncio.run(self.at_once(66))")).text.split(" | ")
    assert heard[1:] == ["answered"] * 64 + ["refused"] * 2
    flood = "[self.swallow('Hi.', 'nobody') for _ in range(1001)]"
    *_, last, beyond = (await run(episode, flood)).text.split(" | ")
    assert ("no second model" in last, "may make 1000 calls" in beyond) == (True, True)


async def test_trouble_that_passes_is_retried(serve, model):
    env = await serve("Asks", {"retries": 3})
    trouble = [web.Response(status=429), web.Response(status=500), web.Response(text="<html>")]
    model.script = lambda _: trouble.pop() if trouble else f"<think>A secret.</think> My {KEY}"
    assert (await reset(env)).state.text == "My [key]"
    model.script = None
    await run(await reset(env), "ask('502')")
    assert len(model.requests) == 4 + 4


async def test_the_limits_cover_all_episodes(serve, model):
    env = await serve("Async", {"concurrency": 2, "request_rate": 50})
    loop, arrivals, pair = asyncio.get_running_loop(), [], asyncio.Barrier(2)

    async def in_pairs(_):
        arrivals.append(loop.time())
        await pair.wait()
        return await asyncio.sleep(0.01, "Hi.")

    model.script, began = in_pairs, loop.time()
    await asyncio.gather(*(reset(env, seed=seed) for seed in range(8)))
    assert model.most_in_flight == 2
    assert arrivals[-1] - began >= 7 / 50 - 0.01  # A slow machine only adds to this.


async def test_the_config_has_the_last_word_on_a_request(serve, model):
    user = {"model": "big", "request": {"max_tokens": 9, "seed": None}}
    episode = await reset(await serve("Asks", user))
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    model.script = lambda _: {"content": None, "tool_calls": [call]}
    ask = "self.ask_model('user', said('\\ud800'), max_tokens=5, seed=1, top_p=0.5)"
    state = await run(episode, f"self.heard.append(repr({ask}.message))")
    assert state.text.endswith(repr({"role": "assistant", "content": "", "tool_calls": [call]}))
    messages = [{"role": "user", "content": "?"}]
    assert model.requests[1] == {
        "model": "big",
        "max_tokens": 9,
        "top_p": 0.5,
        "messages": messages,
    }


@pytest.mark.parametrize("name", ["Asks", "Sandboxed"])
async def test_a_reply_goes_back_as_it_came_and_a_sandbox_gets_no_thoughts(serve, model, name):
    episode = await reset(await serve(name))
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    answer = {"content": "So.", "tool_calls": [call | {"extra_content": {"signature": "c2ln"}}]}
    thoughts = {"reasoning_content": "Hm.", "reasoning_details": [{"text": "Hm."}]}
    model.script = lambda _: answer | thoughts | {"annotations": []}
    await run(episode, "self.ask_model('user', [self.ask_model('user', said('Hi.')).message])")
    sent = {"role": "assistant"} | answer | (thoughts if name == "Asks" else {})
    assert model.requests[-1] == {"messages": [sent]}


@pytest.mark.parametrize(
    ("user", "message"),
    [
        ({"url": None}, "The second model 'user' of .* has no url. Set second_models.user.url"),
        ({"url": "127.0.0.1:8001"}, "Must be a URL"),
        ({"url": "http://me:secret@127.0.0.1"}, "set GYM_USER_API_KEY"),
        ({"api_key": "secret"}, "Unknown key"),
        ({"api_key_variable": "sk-secret"}, "not the key itself"),
        ({"api_key_variable": "FORKGYM_UNSET"}, "from FORKGYM_UNSET. Set that."),
        ({"concurrency": 0}, "concurrency"),
    ],
)
async def test_a_missing_or_wrong_model_is_refused_at_start(serve, user, message):
    with pytest.raises(GymError, match=message) as caught:
        await serve("Asks", user)
    assert "secret" not in str(caught.value)
