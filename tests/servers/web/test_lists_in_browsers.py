"""The lists of runs, rollouts and trees, their addresses, and the form that starts a run."""

import re

import pytest
import pytest_asyncio
from playwright.async_api import expect
from tests.servers.web.browser import IN_BROWSERS, button, fact, link
from tests.servers.web.serving import site
from tests.support import COUNTER, TALLY, paused

pytestmark = IN_BROWSERS


def digit(prompt, sampling):
    return str(sampling.seed % 10)


@pytest_asyncio.fixture(loop_scope="session")
async def web(tmp_path):
    async with site(tmp_path, [TALLY, COUNTER], digit) as web:
        yield web


@pytest.mark.parametrize(("view", "sampler"), [("rollouts", "linear"), ("trees", "tree")])
async def test_an_address_names_its_run_and_one_task_can_be_chosen(page, web, view, sampler):
    tasks = {"task_ids": ["t1", "t10", "t11"], "sampler": sampler}
    run, _ = await web.finished("tally", **tasks)
    await page.goto(f"{web.url}/#{view}")
    names = page.locator("td.name")
    await expect(names).to_have_text(["t11", "t10", "t1"])
    copied = await page.evaluate("location.href")
    await web.finished("tally", limit=1, sampler=sampler)
    await page.goto("about:blank")
    await page.goto(copied)
    await expect(page.locator("select[name=run]")).to_have_value(run)
    await expect(link(page, "Trees")).to_have_attribute("href", f"#trees?run={run}")

    await page.get_by_role("link", name="Only this task").last.click()
    await expect(names).to_have_text(["t1"])
    await page.get_by_label("Task is").fill("t10")
    await button(page, "Filter").click()
    await expect(names).to_have_text(["t10"])


async def test_a_bad_address_shows_the_nearest_view_and_says_so(page, web):
    run, _ = await web.finished("tally", group_size=5)
    tree, _ = await web.finished("tally", limit=1, sampler="tree")
    for address, notice, shown in [
        (f"rollouts?run={run}&offset=999", "its last page", "51\u201360 of 60"),
        (f"rollouts?run={run}&offset=-1", "offset=-1", "1\u201350 of 60"),
        (f"rollouts?run={run}&offset=1.5", "offset=1.5", "1\u201350 of 60"),
        (f"rollouts?run={run}&offset=50&order=odd", "order=odd", "51\u201360 of 60"),
        (f"rollouts?run={run}&min_reward=1e999", "min_reward=1e999", "1\u201350 of 60"),
        (f"trees?run={tree}&offset=1", "its last page", "1\u20131 of 1"),
        (f"trees?run={tree}&offset=x", "offset=x", "1\u20131 of 1"),
        (f"tree?run={tree}&number=0&node=length", "no node length", "The path to node"),
    ]:
        await page.goto(f"{web.url}/#{address}")
        await expect(page.locator(".notice")).to_contain_text(notice)
        await expect(page.locator("main")).to_contain_text(shown)
    for address, said in [
        ("rollouts?run=gone", "no run 'gone'"),
        (f"tree?run={tree}&number=x", "number"),
        (f"tree?run={tree}&number=7", "Group 7 is not stored"),
    ]:
        await page.goto(f"{web.url}/#{address}")
        await expect(page.get_by_role("alert")).to_contain_text(said)


async def test_a_mix_is_started_once_though_the_first_reply_is_lost(page, web):
    await page.goto(web.url)
    await page.evaluate("""() => {
      const real = fetch;
      window.fetch = async (path, options) => {
        const reply = await real(path, options);
        if (path !== "v1/runs") return reply;
        window.fetch = real;
        throw new TypeError("The connection was reset.");
      };
    }""")
    for _ in range(2):
        await button(page, "Mix in another").click()
    await button(page, "Remove").last.click()
    for weight, value in zip(await page.get_by_label("Weight").all(), "31", strict=True):
        await weight.fill(value)
    await page.get_by_label("Max turns").fill("2")
    await page.get_by_label("Other settings").fill('{"max_groups": 4}')
    await button(page, "Start").click()
    await expect(page.get_by_role("alert")).to_contain_text("does not answer")
    await button(page, "Start").click()
    await expect(page.locator("main")).to_contain_text("tally, counter · ")
    (status,) = await web.gym.runs()
    assert [(part["env"], part["weight"]) for part in status["settings"]["mix"]] == [
        ("tally", 3),
        ("counter", 1),
    ]
    assert (status["settings"]["max_groups"], status["settings"]["max_turns"]) == (4, 2)

    await link(page, "Runs").click()
    await page.get_by_label("Other settings").fill('{"mix": [{"env": "tally", "limit": 1}]}')
    await button(page, "Start").click()
    await expect(fact(page, "Rollouts")).to_have_text("1")


async def test_a_poll_keeps_a_click_the_focus_and_a_selection(page, web):
    run = await web.gym.start_run("tally", epochs=0, groups_per_version=2, max_staleness=0)
    await paused(run)

    async def hold(focused, selected):
        await focused.focus()
        await selected.evaluate("node => getSelection().selectAllChildren(node)")

    await page.goto(web.url)
    await hold(link(page, run.id), page.get_by_role("cell", name="tally"))
    await web.finished("tally", limit=1)
    await expect(page.locator("tbody tr")).to_have_count(2)
    await expect(link(page, run.id)).to_be_focused()
    assert await page.evaluate("String(getSelection())") == "tally"
    await link(page, run.id).hover()
    await page.mouse.down()
    web.update()
    await expect(page.locator("tbody tr").last.locator(".number").first).to_have_text("4")
    await page.mouse.up()

    reason = page.locator(".shares a").first
    await hold(reason, page.get_by_role("cell", name="reward/turns"))
    web.update()
    await expect(reason).to_have_text(re.compile("^done6"))
    await expect(reason).to_be_focused()
    assert await page.evaluate("String(getSelection())") == "reward/turns"


async def test_the_form_chooses_who_plays_and_the_run_names_them(page, tmp_path):
    (file := tmp_path / "agents.py").write_text(
        "def ones(episode, model): episode.step('1'), episode.step('1')\n"
        "def twos(episode, model): episode.step('2'), episode.step('2')\n"
    )
    agents = {"agent": f"{file}:ones", "agents": {"other": {"function": f"{file}:twos"}}}
    choices = [
        ("model", "default", "agent ones", "0.111"),
        ("model", "other", "agent other", "0.222"),
        ("model", "builtin", "built-in loop", "0.333"),
        ("reference", "default", "reference solution", "1"),
    ]
    async with site(tmp_path / "state", [TALLY], ["3"], **agents) as web:
        await page.goto(web.url)
        for policy, agent, player, reward in choices:
            await page.locator("select[name=policy]").select_option(policy)
            await page.locator("select[name=agent]").select_option(agent)
            await page.get_by_label("Tasks").fill("1")
            await button(page, "Start").click()
            await expect(fact(page, "Played by")).to_have_text(player)
            await expect(fact(page, "Mean reward on tally")).to_have_text(reward)
            await link(page, "Runs").click()
        players = [player for _, _, player, _ in reversed(choices)]
        await expect(page.locator("td:nth-child(3)")).to_have_text(players)
