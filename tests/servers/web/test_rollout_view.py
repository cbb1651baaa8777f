"""What the page shows of one rollout."""

import re

import pytest
from playwright.async_api import expect
from tests.agents.teams import TEAM, ask, call, following
from tests.sampling.credit import NIM, by_turn
from tests.second_models.teacher_server import TeacherServer, save_teacher
from tests.servers.web.browser import IN_BROWSERS, button, fact, link
from tests.servers.web.serving import site
from tests.support import ENVS, PROBES, TALLY

pytestmark = IN_BROWSERS

FEW_SHOT = ENVS / "few_shot.py"


def labels(within):
    return within.locator("[data-role=assistant] > h3")


def column(within, number):
    return within.locator(f"td:nth-child({number})")


async def opened(page, web, env, view="", **settings):
    """Show the first group of a new run, and return that group."""
    run, groups = await web.finished(env, limit=1, **settings)
    await page.goto(f"{web.url}/#group?run={run}&number=0{view}")
    await expect(link(page, "Its run")).to_have_attribute("href", f"#run?run={run}")
    return groups[0]


async def test_an_address_with_a_bad_member_shows_the_others(page, tmp_path):
    async with site(tmp_path, [TALLY], ["1"]) as web:
        for members, absent, shown in [("x", "x", 0), ("1,2,-1", "2 or -1", 1), ("0.5", "0.5", 0)]:
            await opened(page, web, "tally", f"&members={members}&mode=y", group_size=2)
            await expect(page.locator(".notice")).to_contain_text(f"has no member {absent}.")
            await expect(page.locator(".columns h2")).to_contain_text([f"Member {shown}"])
            await expect(button(page, "Transcript")).to_have_attribute("aria-pressed", "true")


async def test_each_player_and_each_turns_reward_and_advantage_is_shown(page, tmp_path):
    moves = iter(["1", "I resign.", "2", "3"])
    async with site(tmp_path, [NIM], lambda *_: next(moves)) as web:
        settings = {"group_size": 2, "concurrency": 1, "advantage": "turn_returns"}
        group = await opened(page, web, "nim", **settings)
        first, second = (f"{value:.3g}" for value in by_turn(group["rollouts"][0]))
        assert first != second
        await expect(page.locator(".player h2")).to_have_text(["Player first", "Player second"])
        await expect(labels(page)).to_have_text(
            [f"assistantturn 1advantage {first}", f"assistantturn 2reward -0.5advantage {second}"]
        )
        await expect(column(page.locator(".agents"), 2)).to_have_text(["1", "0"])
        await page.get_by_text("Turn by turn").click()
        await expect(column(page.locator(".turns"), 4)).to_have_text([first, second])
        await button(page, "Tokens").click()
        await button(page, "advantage").click()
        signs = ["above" if float(value) > 0 else "below" for value in (first, second)]
        for sequence, sign in zip(await page.locator(".sequence").all(), signs, strict=True):
            assert sign in await sequence.locator(".token").first.get_attribute("class")


async def test_sub_agents_stand_in_their_turns_and_compacted_contexts_apart(page, tmp_path):
    team = following(
        main=[call("look"), ask("a", world="fork"), call("submit")],
        a=[ask("b"), "a is done."],
        b=[call("add", n=1), "b is done."],
    )
    script = [team]
    async with site(tmp_path, [f"{TEAM}:Team"], lambda *asked: script[0](*asked)) as web:
        await opened(page, web, "team")
        agent = page.locator(".message:has(> h3:has-text('turn 2')) + .agent")
        await expect(agent).to_contain_text("Sub-agent main.1finishedits fork was thrown away")
        for name in ("Sub-agent main.1", "Sub-agent main.1.1"):
            await agent.get_by_text(name, exact=True).click()
        steps = ["assistantstep 1"] * 2 + ["assistantanswer"] * 2
        await expect(labels(agent)).to_have_text(steps)

        script[0] = lambda *_: call("look", padding=700)
        room = {"max_context_tokens": 5000, "max_tokens": 100, "max_turns": 6}
        (rollout,) = (await opened(page, web, "team", compaction="drop", **room))["rollouts"]
        earlier = rollout["agents"][0]["earlier_conversations"]
        await expect(labels(page)).to_have_text([f"assistantturn {n}" for n in range(1, 7)])
        await page.get_by_text(f"before compaction 1 of {len(earlier)}").click()
        await expect(page.locator(".earlier .message")).to_have_count(len(earlier[0]))


async def test_an_outside_agents_calls_are_not_taken_for_turns(page, tmp_path):
    (file := tmp_path / "agent.py").write_text(
        "import json, urllib.request as web\n"
        "def play(episode, model):\n"
        "    for text in ('Plan.', 'Act.'):\n"
        "        body = {'model': 'm', 'messages': [{'role': 'user', 'content': text}]}\n"
        "        headers = {'Content-Type': 'application/json'}\n"
        "        headers['Authorization'] = 'Bearer ' + model['api_key']\n"
        "        url = model['base_url'] + '/chat/completions'\n"
        "        web.urlopen(web.Request(url, json.dumps(body).encode(), headers)).read()\n"
        "    episode.step('7')\n"
        "    episode.step('8')\n"
    )
    async with site(tmp_path / "state", [FEW_SHOT], ["Hm."], agent=f"{file}:play") as web:
        group = await opened(page, web, "few_shot")
        await expect(page.get_by_text("An outside agent played this rollout")).to_be_visible()
        await expect(labels(page)).to_have_text(["assistantreply 1"])
        await expect(page.locator(".turns").get_by_role("cell", name="0.25")).to_be_visible()
        await expect(link(page, "Replay in Play")).to_have_count(0)
        await page.goto(f"{web.url}/#play?run={group['run_id']}&number=0")
        await expect(page.get_by_role("alert")).to_contain_text("cannot be replayed")


async def test_terminal_output_is_shown_as_on_a_screen_and_as_it_was_read(page, tmp_path):
    output = "\x1b[1;31mno\x1b[0m <b>\n 10%\r100%\nlong\r\x1b[Kab\bc\x07\u202e\n"
    code = f"{output!r} + 'line\\n' * 5000 + '[Exit code 2.]'"
    async with site(tmp_path, [PROBES["plain"]], [code]) as web:
        await opened(page, web, "plain", max_turns=1)
        screen = page.locator(".terminal")
        assert (await screen.text_content()).startswith("no <b>\n100%\nac⟨BEL⟩⟨0x202e⟩\nline\n")
        await expect(screen.locator(".ansi1.bold")).to_have_text("no")
        await expect(screen.locator(".exit.bad")).to_have_text("[Exit code 2.]")
        assert (await screen.text_content()).count("line") < 50
        await screen.get_by_role("button").click()
        assert (await screen.text_content()).count("line") == 5000
        await button(page, "Show it as the model read it").click()
        exact = "⟨ESC⟩[1;31mno⟨ESC⟩[0m <b>\n 10%⟨CR⟩100%\n"
        assert (await screen.text_content()).startswith(exact)


async def test_shaped_rewards_and_masked_rollouts_are_told_from_the_others(page, tmp_path):
    async with site(tmp_path, [FEW_SHOT], lambda prompt, _: "78"["4 + 4" in prompt]) as web:
        await opened(page, web, "few_shot", length_penalty=0.125)
        await expect(labels(page)).to_contain_text(["part of the prompt", "turn 1", "turn 2"])
        await expect(page.locator(".columns")).to_contain_text("3 + 4?assistantturn 1")
        await expect(fact(page, "reward")).to_have_text("1")
        await expect(fact(page, "shaped reward")).to_have_text("0.5")  # Four tokens were sampled.
        await expect(page.get_by_text("loses 0.125 for each sampled token")).to_be_visible()
        await link(page, "Rollouts").click()
        await expect(column(page, 8)).to_have_text(["2"])  # The example answer is no turn.

        await opened(page, web, "few_shot", "&mode=tokens", mask_truncated=True, max_turns=1)
        await expect(page.locator(".notice")).to_contain_text("not trained on")
        await expect(page.locator(".tokens .masked")).to_have_text(["7", "<|im_end|>"])


async def test_a_prefix_is_marked_and_a_teachers_logprobs_are_shown(page, tmp_path):
    teacher = await TeacherServer(save_teacher(tmp_path / "teacher")).start()
    models = {"big": {"url": teacher.url}}
    try:
        async with site(tmp_path / "state", [FEW_SHOT], ["8"], second_models=models) as web:
            group = await opened(page, web, "few_shot", start_from="reference", teacher="big")
            kinds = ["part of the prompt", "given, not sampled", "reward 0.5"]
            await expect(labels(page)).to_contain_text(kinds)
            await expect(page.locator(".sampled + .message h3")).to_contain_text("turn 2")

            await button(page, "Tokens").click()
            await button(page, "teacher's logprob minus the policy's").click()
            (sequence,) = group["rollouts"][0]["sequences"]
            at = sequence["loss_mask"].index(1)
            own, taught = sequence["logprobs"][at], sequence["teacher_logprobs"][at]
            assert abs(taught - own) > 0.1
            token = page.locator(".tokens .token").first
            await expect(token).to_have_class(re.compile("above" if taught > own else "below"))
            await token.hover()
            shown = re.search(r"teacher's logprob (\S+),", await token.get_attribute("title"))
            assert float(shown[1]) == pytest.approx(taught, rel=0.01)

            await link(page, "Replay in Play").click()
            await expect(button(page, "Branch 1 · reward 1")).to_be_visible()
            await expect(labels(page)).to_contain_text(kinds)
            await link(page, "Rollouts").click()
            await expect(column(page, 8)).to_have_text(["1"])  # Only one turn was sampled.
    finally:
        await teacher.stop()
