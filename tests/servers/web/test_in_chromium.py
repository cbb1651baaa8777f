"""The page, used as a person would use it."""

import asyncio
import contextlib
import json
import re

import pytest
from playwright.async_api import expect
from tests.agents.test_hosted_model import KEY, provider, says  # noqa: F401
from tests.agents.test_parallel_threads import block, splitting
from tests.sampling.credit import NIM
from tests.servers.web.browser import chromium
from tests.servers.web.serving import site
from tests.storage.damaging import change_group, sql
from tests.support import COUNTER, ENVS, PROBES, TALLY, served

from forkgym.engines.scripted import byte_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script><b>&amp;</b>"


@pytest.fixture
async def page():
    async with chromium() as page:
        yield page


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True).first


def fact(within, name):
    return within.locator(f"dt:text-is('{name}') + dd")


def digit(prompt, sampling):
    return f"{sampling.seed % 10}\n```python\nprint('hi')  # no\n```"


async def act(page, text):
    await page.get_by_label("Action").fill(text)
    await button(page, "Step").click()
    await expect(page.locator("fieldset:disabled")).to_have_count(0)


async def test_a_run_is_started_watched_and_cancelled_with_a_key(page, tmp_path):
    async with site(tmp_path, [TALLY], digit, api_key="sesame") as web:
        await page.goto(web.url)
        for key in ("wrong", "sesame"):
            await page.get_by_label("API key").fill(key)
            await button(page, "Open").click()
            await expect(
                page.get_by_text(re.compile("key was refused|no runs yet"))
            ).to_be_visible()
        await page.get_by_label("Group size").fill("2")
        others = page.get_by_label("Other settings")
        for typed, said in [("{epochs", "not valid JSON"), ('{"epoch": 0}', "Did you mean")]:
            await others.fill(typed)
            await button(page, "Start").click()
            await expect(page.get_by_role("alert")).to_contain_text(said)
        await others.fill('{"epochs": 0, "groups_per_version": 3, "max_staleness": 0}')
        await button(page, "Start").click()
        await expect(page.get_by_text("Version 0 has its groups")).to_be_visible()
        await expect(fact(page, "Mean reward on tally")).to_have_text(re.compile(r"0\.\d+"))
        web.update()
        await expect(fact(page, "Rollouts")).to_have_text("12")
        points = page.locator(".card", has_text="Reward by policy").locator("circle")
        await expect(points).to_have_count(2)
        await expect(page.locator(".shares a")).to_have_text(["done12100%"])
        page.once("dialog", lambda dialog: dialog.accept())
        await button(page, "Cancel").click()
        await expect(page.locator(".heading .badge")).to_have_text("cancelled")
        await points.last.click()
        await expect(page.locator("tbody td:nth-child(10)")).to_have_text(["1"] * 6)
        assert "sesame" not in page.url + await page.content()


async def test_rollouts_are_filtered_read_and_compared_down_to_their_tokens(page, tmp_path):
    async with site(tmp_path, [TALLY], digit) as web:
        _, groups = await web.finished("tally", group_size=5)
        await page.goto(web.url)
        await link(page, "Rollouts").click()
        await page.locator("tbody tr").last.click()
        await button(page, "Tokens").wait_for()
        await page.go_back()
        await expect(button(page, "Next")).to_be_in_viewport()
        await button(page, "Next").click()
        await expect(page.locator(".pager span")).to_have_text("51\u201360 of 60")
        rollouts = groups[7]["rollouts"]
        best = max(range(5), key=lambda member: rollouts[member]["reward"])
        await page.get_by_label("Task contains").fill("t7")
        await page.get_by_label("Reward from").fill(str(rollouts[best]["reward"]))
        await page.get_by_label("Stop reason").select_option("done")
        await expect(page.locator("tbody tr")).to_have_count(1)
        await link(page, "t7").click()
        await expect(fact(page, "reward/success")).to_have_text(f"{rollouts[best]['reward']:.6g}")
        await expect(fact(page, "model")).to_have_text(re.compile(r"\d m?s"))
        await expect(page.locator(".message .string")).to_have_text(["'hi'"] * 2)
        said = [message["content"] for message in rollouts[best]["messages"]]
        assert await page.locator(".message .text").all_text_contents() == said

        other = (best + 1) % 5
        await page.get_by_label(f"Compare member {other}").check()
        await expect(page.get_by_text("They share their first message")).to_be_visible()
        await button(page, "Tokens").click()
        await expect(page.locator(".sequence")).to_have_count(2)
        await page.reload()  # The address holds all of that.
        shown = page.locator(".card", has=page.locator("h2", has_text=f"Member {other}"))
        (sequence,) = rollouts[other]["sequences"]
        trained = [at for at, flag in enumerate(sequence["loss_mask"]) if flag]
        texts = [byte_tokenizer().decode([sequence["token_ids"][at]]) for at in trained]
        tokens = shown.locator(".tokens .token")
        await expect(tokens).to_have_count(len(trained))
        assert [text.replace("↵", "") for text in await tokens.all_text_contents()] == texts
        edges = (-0.05, -0.3, -1, -2, -4)
        shades = [sum(sequence["logprobs"][at] < edge for edge in edges) for at in trained]
        await expect(tokens).to_have_class([f"token shade{shade}" for shade in shades])
        await tokens.first.hover()
        assert f"at position {trained[0]}\n" in await tokens.first.get_attribute("title")


async def test_a_click_on_a_node_shows_its_path(page, tmp_path):
    async with site(tmp_path, [TALLY], digit) as web:
        _, groups = await web.finished("tally", limit=1, sampler="mcts", width=3)
        nodes, rollouts = groups[0]["tree"]["nodes"], groups[0]["rollouts"]
        await page.goto(f"{web.url}/#trees")
        await link(page, "t0").click()
        await expect(page.locator(".node .visits")).to_have_text(
            [f"\u00d7{node['visits']}" for node in nodes]
        )
        values = await page.locator(".node rect + text").all_text_contents()
        assert [*map(float, values)] == [round(node["value"], 2) for node in nodes]
        for number, node in enumerate(nodes):
            if node["rollout"] is not None:
                await page.locator(".node").nth(number).click()
                said = [message["content"] for message in rollouts[node["rollout"]]["messages"]]
                assert await page.locator(".message .text").all_text_contents() == said
                await expect(page.locator(".node.chosen")).to_have_count(3)


async def test_a_large_tree_unfolds_along_the_chosen_path(page, tmp_path):
    async with site(tmp_path, [TALLY], lambda _, sampling: f"1 {sampling.seed}") as web:
        run, groups = await web.finished("tally", limit=1, sampler="mcts", width=8)
        nodes, last = groups[0]["tree"]["nodes"], len(groups[0]["rollouts"]) - 1
        assert len(nodes) == 1 + 8 + 64
        await page.goto(f"{web.url}/#tree?run={run}&number=0&node=0")
        await expect(page.locator(".folded")).to_have_text(["+8"] * 8)
        for turn in [n for n, node in enumerate(nodes) if node["parent"] == 0][-2:]:
            await page.get_by_label(f"Node {turn} (").press("Enter")
            await expect(page.locator(".node:focus")).to_have_class(re.compile("chosen"))
            shown = [n for n, node in enumerate(nodes) if node["parent"] in (None, 0, turn)]
            titles = [re.compile(f"^Node {n} ") for n in shown]
            await expect(page.locator(".node title")).to_have_text(titles)
        await page.goto(f"{web.url}/#group?run={run}&number=0&members={last}")
        await expect(link(page, f"Member {last}")).to_be_in_viewport()
        await page.set_viewport_size({"width": 375, "height": 700})
        assert await page.evaluate("document.documentElement.scrollWidth") == 375


async def test_threads_stand_side_by_side(page, tmp_path):
    async with site(tmp_path, [ENVS / "walk.py"], splitting(block("1. a", "2. b"))) as web:
        run, _ = await web.finished("walk", limit=1, sampler="threads", max_turns=1)
        await page.goto(f"{web.url}/#tree?run={run}&number=0")
        threads = page.locator(".threads .text")
        await expect(threads).to_contain_text(["part 1", "part 2"])
        left, right = [await thread.bounding_box() for thread in await threads.all()]
        assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]


async def test_play_forks_the_live_world_at_any_turn_and_leaves_nothing(page, tmp_path):
    async with site(tmp_path, [PROBES["plain"]], ["self.x + 1"]) as web:
        await page.goto(f"{web.url}/#play")
        await button(page, "Reset").click()
        last = page.locator(".message .text").last
        await act(page, "self.x = int.from_bytes(os.urandom(6)); self.x")  # No replay gives this.
        secret = int(await last.text_content())
        await act(page, "self.rewards = {'reward/success': 1.0}; Step('won', done=True)")
        await expect(fact(page, "reward")).to_have_text("1")
        await button(page, "Fork at turn 1").click()
        await button(page, "Let the model act").click()
        await expect(last).to_have_text(str(secret + 1))
        await button(page, "Score now").click()
        branches = ["Branch 1 · reward 1", "Branch 2 · from 1 at turn 1 · reward 0"]
        await expect(page.locator(".branches button")).to_have_text(branches)

        await web.service.pool.discard(list(web.service.pool._leased))  # As when they expire.
        await act(page, "typed with care")
        await expect(page.get_by_role("alert")).to_contain_text("Reset a new one")
        await expect(page.get_by_label("Action")).to_have_value("typed with care")
        await button(page, "Fork at turn 1").click()
        await expect(page.locator(".notice")).to_contain_text("not the one that it had before")
        assert len(web.service.pool) == 2
        await page.goto("about:blank")
        async with asyncio.timeout(10):
            while len(web.service.pool):
                await asyncio.sleep(0.05)


async def test_each_player_and_each_turns_reward_is_shown(page, tmp_path):
    async with site(tmp_path, [NIM], ["1", "I resign."]) as web:
        run, _ = await web.finished("nim", limit=1)
        await page.goto(f"{web.url}/#group?run={run}&number=0")
        await page.get_by_text("turn rewards").click()
        await expect(fact(page, "turn 2, by second")).to_have_text(re.compile(r"0\.5"))
        await page.get_by_text("second (second)").click()
        second = page.locator("details.agent").last
        await expect(second.locator("[data-role=assistant] .text")).to_have_text("I resign.")
        await expect(fact(second, "reward")).to_have_text("0")


async def test_play_forks_a_container_at_an_earlier_turn(page, tmp_path):
    env = f"{ENVS / 'bash_session.py'}:Bash"
    async with site(tmp_path, [env], ["echo $x; ls /file"], cache_dir=tmp_path) as web:
        await page.goto(f"{web.url}/#play")
        await button(page, "Reset").click()
        last = page.locator(".message .text").last
        await act(page, "x=$(date +%N); touch /file; echo $x")
        secret = (await last.text_content()).strip()
        await act(page, "x=0; rm /file; echo removed")
        await button(page, "Fork at turn 1").click()
        await button(page, "Let the model act").click()
        await expect(last).to_have_text(f"{secret}\n/file")


async def test_play_calls_tools_and_replays_a_rollout(page, tmp_path):
    buy = '<tool_call>{"name": "buy", "arguments": {"item": "tea"}}</tool_call>'
    async with site(tmp_path, [COUNTER, f"{ENVS / 'shop.py'}:Shop"], [buy]) as web:
        run, _ = await web.finished("shop", max_turns=1)
        await page.goto(f"{web.url}/#group?run={run}&number=0")
        await link(page, "Replay in Play").click()
        await button(page, "Let the model act").click()
        await expect(page.locator("[data-role=tool]")).to_have_count(2)
        await page.get_by_label("Send as").select_option("buy")
        await act(page, '{"item": "jam"}')
        assert await page.locator("[data-role=tool] .text").last.text_content() in (
            '["tea", "tea", "jam"]',
            '["tea","tea","jam"]',
        )
        await expect(page.locator(".notice")).to_have_count(0)
        await expect(page.get_by_label("Send as")).to_have_value("buy")


async def test_play_sends_a_hosted_model_what_a_run_would(page, provider, tmp_path):  # noqa: F811
    provider.replies = [
        says("7", reasoning="Hm.", tool_calls=[], annotations=[], extra_content={"a": 1})
    ]
    model = {"engine": "openai", "model_url": provider.url, "model": "big", "model_api_key": KEY}
    async with site(tmp_path, [TALLY], **model) as web:
        await web.finished("tally", limit=1)
        await page.goto(f"{web.url}/#play")
        for name in ("Reset", "Let the model act", "Let the model act"):
            await button(page, name).click()
        await expect(page.locator(".thought")).to_have_text(["Hm."] * 2)
        _, in_a_run, _, in_play = provider.bodies
        assert in_play == in_a_run


async def test_appworld_is_played_in_the_browser(page, appworld_service):
    await page.goto(f"{appworld_service.url}/#play")
    await button(page, "Reset").click()
    for code in ("x = 6", "x = 0"):
        await act(page, f"```python\n{code}\n```")
    await button(page, "Fork at turn 1").click()
    await act(page, "```python\nprint(x * 7)\n```")
    await expect(page.locator(".message .text").last).to_contain_text("42")
    await expect(button(page, "Let the model act")).to_have_count(0)


async def test_gym_view_shows_every_text_of_a_file_as_text(page, tmp_path):
    image = {"type": "image_url", "image_url": {"url": "http://192.0.2.1/a.png"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": MARKUP}, image]},
        {"role": "assistant", "content": f"```python\n'{MARKUP}'\n```", "reasoning": MARKUP},
        {"role": "assistant", "tool_calls": [{"function": {"name": MARKUP, "arguments": MARKUP}}]},
        {"role": "user", "content": "x" * 300_000 + MARKUP + "\nline" * 50 + "\nKeyError"},
    ]
    scored = {"messages": messages, "reward": 0.9999999, "rewards": {MARKUP: 1234567}}
    scored |= {"failure": None, "stop_reason": MARKUP, "info": {MARKUP: MARKUP}}
    ids, mask = list(range(9000)), [0, *[1] * 8999]
    scored["sequences"] = [{"token_ids": ids, "loss_mask": mask, "logprobs": [-1] * 9000}]
    failed = scored | {"failure": {"kind": MARKUP, "message": MARKUP}, "sequences": []}
    group = {"env": MARKUP, "split": MARKUP, "task_id": MARKUP, "rollouts": [scored, failed]}
    (file := tmp_path / "<b>#1?&.jsonl").write_text(json.dumps(group))

    async def check(times):
        await expect(page.locator("main")).to_contain_text(MARKUP)
        assert (await page.locator("main").text_content()).count(MARKUP) >= times
        await expect(page.locator("main :is(img, script, b)")).to_have_count(0)

    with contextlib.ExitStack() as stack:
        viewer = await asyncio.to_thread(
            stack.enter_context, served(file, command="view", wait="/")
        )
        await page.goto(viewer.url)
        await expect(page.locator("nav a")).to_have_text(["Runs", "Rollouts", "Trees"])
        await check(1)
        await link(page, str(file)).click()
        await expect(page.locator(".shares")).to_have_count(2)
        await check(4)
        await link(page, "Read its rollouts").click()
        await expect(page.locator("td.strong")).to_have_text(["0.9999999", "\u2013"])
        await check(7)
        await link(page, MARKUP).click()
        await expect(page.locator(".message .text").last).to_contain_text("line KeyError")
        await expect(page.locator(".outcome dd").nth(1)).to_have_text("1234567")
        await page.get_by_role("button", name="more characters").click()
        await page.get_by_text("x" + MARKUP).wait_for()
        await page.get_by_label("Compare member 1").check()
        await check(15)
        await button(page, "Tokens").click()
        await expect(page.locator(".tokens")).to_have_text(" ".join(map(str, ids)))


async def test_damage_in_the_store_is_named(page, tmp_path):
    async with site(tmp_path, [TALLY], digit) as service:
        run_id, groups = await service.finished("tally", limit=3)
        change_group(tmp_path / "runs.sqlite", run_id, groups[1]["seq"])
        sql(tmp_path / "runs.sqlite", "UPDATE summaries SET reward = 9 WHERE number = 2")
        assert len([group async for group in service.gym.run(run_id).groups()]) == 2
        await page.goto(f"{service.url}/#run?run={run_id}")
        await expect(page.get_by_text(f"Run {run_id} has a damaged group")).to_be_visible()
        await expect(page.get_by_text("Some summaries of this run")).to_be_visible()
        await link(page, "Read its rollouts").click()
        await expect(page.locator("tbody tr")).to_have_count(2)
        await expect(page.get_by_text("Some summaries of this run")).to_be_visible()
        await link(page, "t1").click()
        await expect(page.get_by_text(f"of run {run_id} is damaged in")).to_be_visible()
