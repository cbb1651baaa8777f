"""What the page shows of one rollout."""

import re

import pytest
from playwright.async_api import expect
from tests.sampling.credit import NIM
from tests.servers.web.browser import fact
from tests.servers.web.serving import site

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]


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
