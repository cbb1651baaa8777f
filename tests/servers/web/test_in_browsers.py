"""The page, used as a person would use it."""

import asyncio
import contextlib
import json
import re

from playwright.async_api import expect
from tests.agents.test_parallel_threads import block, splitting
from tests.servers.web.browser import IN_BROWSERS, button, fact, link
from tests.servers.web.serving import site
from tests.storage.damaging import change_group, sql
from tests.support import ENVS, TALLY, served

from forkgym.engines.scripted import byte_tokenizer

pytestmark = IN_BROWSERS

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script><b>&amp;</b>"


def digit(prompt, sampling):
    return f"{sampling.seed % 10}\n```python\nprint('hi')  # no\n```"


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
        widths = "(root) => [root.scrollWidth, root.clientWidth]"
        whole, visible = await page.locator("html").evaluate(widths)
        assert whole == visible <= 375


async def test_threads_stand_side_by_side(page, tmp_path):
    async with site(tmp_path, [ENVS / "walk.py"], splitting(block("1. a", "2. b"))) as web:
        run, _ = await web.finished("walk", limit=1, sampler="threads", max_turns=1)
        await page.goto(f"{web.url}/#tree?run={run}&number=0")
        threads = page.locator(".threads .text")
        await expect(threads).to_contain_text(["part 1", "part 2"])
        left, right = [await thread.bounding_box() for thread in await threads.all()]
        assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]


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
        await expect(page.locator(".badge")).to_have_text("file")  # It has been loaded.
        await check(1)
        await link(page, str(file)).click()
        await expect(page.locator(".shares")).to_have_count(3)  # Stop reasons, failures, tasks.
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
