"""Playing, forking and replaying episodes on the page."""

import asyncio

import pytest
from playwright.async_api import expect
from tests.agents.test_hosted_model import KEY, provider, says  # noqa: F401
from tests.servers.web.browser import button, fact, link
from tests.servers.web.serving import site
from tests.support import COUNTER, ENVS, PROBES, TALLY

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]


async def act(page, text):
    await page.get_by_label("Action").fill(text)
    await button(page, "Step").click()
    await expect(page.locator("fieldset:disabled")).to_have_count(0)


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
