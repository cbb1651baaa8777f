"""Playing, forking and replaying episodes on the page."""

import asyncio

import pytest_asyncio
from playwright.async_api import expect
from tests.agents.teams import TEAM, ask, call, following
from tests.agents.test_hosted_model import KEY, providing, says
from tests.sampling.credit import NIM
from tests.servers.web.browser import IN_BROWSERS, button, fact, link
from tests.servers.web.serving import site
from tests.support import COUNTER, ENVS, PROBES, TALLY

pytestmark = IN_BROWSERS


FEW_SHOT = ENVS / "few_shot.py"
# The request reaches the service, and its reply never reaches the page.
LOSE_REPLIES = """([path, count]) => {
  window.realFetch ??= window.fetch.bind(window);
  window.fetch = async (url, options) => {
    const reply = await realFetch(url, options);
    if (!url.includes(path) || count-- <= 0) return reply;
    await reply.text();
    throw new TypeError("lost");
  };
}"""


@pytest_asyncio.fixture(loop_scope="session")
async def provider():
    async with providing() as provider:
        yield provider


def tabs(page):
    return page.locator(".branches [aria-pressed]")


def replies(page):
    return page.locator("[data-role=assistant] > .text")


def answering(page, *, accept):
    """Answer the next question that the page asks, and return a future of its kind."""
    asked = asyncio.get_running_loop().create_future()

    async def answer(dialog):
        await (dialog.accept() if accept else dialog.dismiss())
        asked.set_result(dialog.type)

    page.once("dialog", answer)
    return asyncio.wait_for(asked, 30)


async def until_live(web, count):
    async with asyncio.timeout(30):
        while len(web.service.pool) != count:
            await asyncio.sleep(0.05)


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
        await expect(tabs(page)).to_have_text(branches)

        await web.service.pool.discard(list(web.service.pool._leased))  # As when they expire.
        await act(page, "typed with care")
        await expect(page.get_by_role("alert")).to_contain_text("Reset a new one")
        await expect(page.get_by_label("Action")).to_have_value("typed with care")
        await button(page, "Fork at turn 1").click()
        await expect(page.locator(".notice")).to_contain_text("not the one that it had before")
        assert len(web.service.pool) == 2
        await page.goto("about:blank")
        await until_live(web, 0)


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


async def test_play_sends_a_hosted_model_what_a_run_would(page, provider, tmp_path):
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


async def test_only_closing_a_branch_or_leaving_drops_it_and_both_ask(page, tmp_path):
    async with site(tmp_path, [TALLY], ["9"]) as web:
        run, _ = await web.finished("tally", limit=1)
        await page.goto(f"{web.url}/#play")
        for _ in range(2):  # An episode that was never played is replaced.
            await button(page, "Reset").click()
        await act(page, "3")
        await button(page, "Fork at turn 1").click()
        await page.get_by_label("Action").fill("typed with care")
        await page.get_by_label("Task", exact=True).fill("t11x")
        await button(page, "Reset").click()
        await expect(page.get_by_role("alert")).to_contain_text("t11x")
        await expect(tabs(page)).to_have_text(["Branch 1", "Branch 2 · from 1 at turn 1"])
        await expect(page.get_by_label("Action")).to_have_value("typed with care")

        for member in ("1", "x", "-1", "length"):
            await page.goto(f"{web.url}/#play?run={run}&number=0&member={member}")
            await expect(page.get_by_role("alert")).to_contain_text(f"has no member {member}.")
        await page.goto(f"{web.url}/#play?run={run}&number=0&member=0")
        await expect(tabs(page)).to_have_count(3)
        await button(page, "Close branch 3").click()  # It is stored, so nothing is asked.
        await until_live(web, 3)  # Two branches, and the fork of turn 0 that they share.

        for accept, left in [(False, 2), (True, 1)]:
            asked = answering(page, accept=accept)
            await button(page, "Close branch 1").click()
            assert await asked == "confirm"
            await expect(tabs(page)).to_have_count(left)
        await until_live(web, 2)
        asked = answering(page, accept=False)
        await page.evaluate("void setTimeout(() => location.reload())")
        assert await asked == "beforeunload"
        await act(page, "6")
        await expect(tabs(page)).to_have_text(["Branch 2 · from 1 at turn 1 · reward 0.5"])


async def test_an_empty_action_is_sent_only_on_purpose(page, tmp_path):
    async with site(tmp_path, [COUNTER], ["1"]) as web:
        await page.goto(f"{web.url}/#play")
        await button(page, "Reset").click()
        await (draft := page.get_by_label("Action")).fill("1")
        for _ in range(2):
            await page.keyboard.press("Control+Enter")
        await expect(draft).to_have_value("")
        await draft.press("Control+Enter")
        for accept in (False, True):
            asked = answering(page, accept=accept)
            await button(page, "Step").click()
            await asked
        await expect(page.locator("[data-role=assistant] > :last-child")).to_have_text(
            ["1", "(empty)"]
        )


async def test_a_lost_reply_hides_no_turn_and_repeats_nothing(page, tmp_path):
    async with site(tmp_path, [PROBES["plain"]], ["1"]) as web:
        await page.goto(f"{web.url}/#play")
        await page.evaluate(LOSE_REPLIES, ["/reset", 1])
        await button(page, "Reset").click()
        await page.get_by_label("Action").wait_for()
        await page.evaluate(LOSE_REPLIES, ["/fork", 1])
        await act(page, "self.x = 0")
        assert len(web.service.pool) == 2
        await page.evaluate(LOSE_REPLIES, ["/step", 3])
        await act(page, "self.x += 1")
        await expect(page.locator(".notice")).to_contain_text("it may have run")
        await expect(button(page, "Step")).to_have_count(0)

        last = page.locator(".message .text").last
        await button(page, "Fork at turn 1").click()  # This is the state before the lost step.
        await act(page, "self.x")
        await expect(last).to_have_text("0")
        await button(page, "Branch 1").click()
        await button(page, "Ask again").click()
        await act(page, "self.x")
        await expect(replies(page)).to_have_text(["self.x = 0", "self.x += 1", "self.x"])
        await expect(last).to_have_text("1")


async def test_a_replay_plays_only_the_actions_and_what_sub_agents_did(page, tmp_path):
    team = following(
        main=[ask("a"), call("look"), call("submit")], a=[call("add", n=5), "I added."]
    )

    def reply(prompt, sampling):
        return team(prompt, sampling) if "Goal" in prompt else "78"["4 + 4" in prompt]

    async with site(tmp_path, [FEW_SHOT, f"{TEAM}:Team"], reply) as web:
        run, _ = await web.finished("few_shot")
        await page.goto(f"{web.url}/#play?run={run}&number=0&member=0")
        await expect(tabs(page)).to_have_text(["Branch 1 · reward 1"])
        await expect(page.locator("[data-role=assistant] h3")).to_contain_text(
            ["part of the prompt", "reward 0.25", "reward 0.5"]
        )
        await expect(page.locator(".notice")).to_have_count(0)

        run, _ = await web.finished("team")
        await page.goto(f"{web.url}/#play?run={run}&number=0&member=0")
        await expect(tabs(page).last).to_have_text("Branch 2 · sum · reward 5")
        await page.get_by_text("Sub-agent main.1").click()
        await expect(replies(page)).to_have_text(["I added."])
        await web.service.pool.discard(list(web.service.pool._leased))  # As when they expire.
        await button(page, "Fork at turn 1").click()
        await button(page, "Let the model act").click()
        await expect(page.locator("[data-role=tool] > .text").last).to_have_text("The total is 5.")
        await expect(page.locator(".notice")).to_have_count(0)


async def test_a_replay_that_differs_says_so_and_goes_on(page, tmp_path):
    action = "x = int.from_bytes(os.urandom(6)); self.rewards = {'reward/success': x}; x"
    async with site(tmp_path, [PROBES["plain"]], [action]) as web:
        run, groups = await web.finished("plain", limit=1, max_turns=2)
        await page.goto(f"{web.url}/#play?run={run}&number=0")
        stored = groups[0]["rollouts"][0]
        await expect(page.locator(".notice")).to_contain_text(
            [
                "not the one that it had",
                "not the one that it had",
                f"success {stored['reward']:.0f}",
            ]
        )
        await expect(page.locator(".aside .text").last).to_have_text(
            stored["messages"][-1]["content"]
        )


async def test_the_model_sees_only_the_conversation_of_the_player_to_move(page, tmp_path):
    prompts = []
    async with site(tmp_path, [NIM], lambda prompt, _: prompts.append(prompt) or "1") as web:
        run, _ = await web.finished("nim", limit=1)
        await page.goto(f"{web.url}/#play?run={run}&number=0")
        await expect(page.locator("[data-role=assistant] h3")).to_contain_text(
            ["first", "second", "first", "second", "first"]
        )
        await button(page, "Fork at turn 2").click()
        for count in (3, 4):
            await button(page, "Let the model act").click()
            await expect(replies(page)).to_have_count(count)
        assert prompts[5:] == prompts[2:4]
