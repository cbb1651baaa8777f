"""A run's view says why rewards are zero and where the time goes."""

import httpx
import pytest
from playwright.async_api import expect
from tests.analysis.diagnosis.setups import ORDERS, call, turn_of
from tests.analysis.groups import group, rollout, save
from tests.servers.web.browser import card, fact
from tests.servers.web.serving import site, viewing

from forkgym_servers.web import diagnosis_route

MARKUP = "<img src=x onerror=alert(1)>"


def lost(prompt, sampling):
    replies = [call("cancel", order=10 + sampling.seed % 90), call(MARKUP), call("give_up")]
    return replies[turn_of(prompt) - 1]


async def test_the_route_reads_only_the_latest_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(diagnosis_route, "MAX_GROUPS", 2)
    async with site(tmp_path, [ORDERS], lost) as web, httpx.AsyncClient(trust_env=False) as http:
        run, _ = await web.finished("orders", task_ids=["quick"], epochs=5, group_size=2)
        found = (await http.get(f"{web.url}/page/diagnosis", params={"run": run})).json()
    zeros = found["summaries"][0]["zero_rewards"]
    assert (found["groups"], zeros["rollouts"], zeros["errors"][0]["rollouts"]) == (2, 4, 4)
    assert zeros["causes"][0]["example"] == {"group_id": 4, "task_id": "quick", "member": 0}


@pytest.mark.slow
@pytest.mark.timeout(180)
@pytest.mark.asyncio(loop_scope="session")
async def test_a_run_shows_its_causes_and_times_and_links_to_an_example(page, tmp_path):
    async with site(tmp_path, [ORDERS], lost) as web:
        run, _ = await web.finished("orders", task_ids=["quick"], epochs=2, group_size=3)
        await page.goto(f"{web.url}/#run?run={run}")
        zeros, times = card(page, "Why rewards are zero"), card(page, "Where the time goes")
        await expect(zeros).to_contain_text("6 of 6 scored rollouts earned nothing.")
        await expect(error := zeros.locator("tr", has_text="There is no order")).to_have_count(1)
        await expect(error.locator("td").first).to_have_text("6")
        await expect(zeros).to_contain_text(MARKUP)
        await expect(times.locator("tr", has_text="give_up with scoring")).to_have_count(1)
        await expect(fact(times, "Engines idle")).to_have_text("Not known")
        await expect(page.locator("main img")).to_have_count(0)
        await error.get_by_role("link").click()
        await expect(page.locator(".message", has_text="There is no order")).to_be_visible()


@pytest.mark.slow
@pytest.mark.timeout(180)
@pytest.mark.asyncio(loop_scope="session")
async def test_an_old_file_shows_its_times_as_not_known(page, tmp_path):
    file = save([group("a", [1, rollout(0, incidents={"cut_off": 1}), None])], tmp_path / "a.jsonl")
    async with viewing(file) as url:
        await page.goto(f"{url}/#run?run={file}")
        zeros, times = card(page, "Why rewards are zero"), card(page, "Where the time goes")
        await expect(zeros).to_contain_text("Raise max_tokens")
        await expect(zeros).to_contain_text("The engine is down.")
        await expect(times).to_contain_text("a file does not hold that")
        await expect(times).not_to_contain_text("%")
