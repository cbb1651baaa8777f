"""A run's view diagnoses the groups that drop_zero_variance dropped."""

from playwright.async_api import expect
from tests.analysis.diagnosis.setups import ORDERS
from tests.servers.web.browser import IN_BROWSERS, card
from tests.servers.web.serving import site
from tests.servers.web.test_diagnosis import lost

pytestmark = IN_BROWSERS


async def test_a_run_that_dropped_every_group_shows_their_causes(page, tmp_path):
    async with site(tmp_path, [ORDERS], lost) as web:
        run = await web.gym.start_run("orders", limit=1, group_size=2, drop_zero_variance=True)
        await page.goto(f"{web.url}/#run?run={run.id}")
        zeros = card(page, "Why rewards are zero")
        await expect(zeros).to_contain_text("2 of 2 scored rollouts earned nothing.")
        await expect(zeros.locator("tr", has_text="There is no order")).to_contain_text("member 0")
        await expect(zeros).to_contain_text(f"gym view {run.id}@dropped")
