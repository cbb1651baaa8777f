"""A run's view, checked against the run's groups."""

import json
from statistics import fmean

import httpx
import pytest
from playwright.async_api import expect
from tests.sampling.credit import NIM
from tests.servers.web.browser import IN_BROWSERS, button, card, fact, link
from tests.servers.web.serving import site, viewing
from tests.support import COUNTER, TALLY, paused, status_when

from forkgym.records import is_solved

pytestmark = IN_BROWSERS

IN_STEP = {"groups_per_version": 3, "max_staleness": 0}


def digit(prompt, sampling):
    return "9" if sampling.seed % 3 else "0"


def cells(within, first):
    return within.locator("tr", has_text=first).locator("td")


def mean(values):
    return f"{fmean(values):.3g}"


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    """The file of Tally's prompts. A task whose prompt is `broken` always fails."""
    monkeypatch.setenv("TALLY_TASKS", str(file := tmp_path / "tasks"))
    monkeypatch.setattr("forkgym.sampling.retries.RETRY_DELAYS", (0.001, 0.001))
    return file


async def test_two_versions_have_a_mean_reward_keys_and_a_shaped_reward(page, tmp_path):
    async with site(tmp_path, [TALLY], digit) as web:
        settings = {"limit": 6, "group_size": 4, "length_penalty": 0.05, **IN_STEP}
        await paused(run := await web.gym.start_run("tally", **settings))
        rollouts = []
        async for group in run.groups():
            rollouts += group["rollouts"]
            if len(rollouts) == 12:
                web.update()
        success = [rollout["rewards"]["reward/success"] for rollout in rollouts]
        own = [rollout["env_reward"] for rollout in rollouts]
        await page.goto(f"{web.url}/#run?run={run.id}")
        for name, value in {
            "Played by": "built-in loop",
            "Mean reward on tally": mean(own),
            "At version 1": mean(own[12:]),
            "Shaped": mean(rollout["reward"] for rollout in rollouts),
            "Solved": mean(100 * (value == 1) for value in success) + "%",
        }.items():
            await expect(fact(page, name)).to_have_text(value)
        await expect(cells(page, "reward/success")).to_have_text(
            ["reward/success", mean(success), mean(success[:12]), "", mean(success[12:])]
        )
        await expect(page.locator(".legend span")).to_have_text(["● tally", "● tally, shaped"])


async def test_gym_view_shows_evaluations_and_a_curriculum(page, tmp_path):
    async with site(tmp_path, [TALLY], digit) as web:
        settings = {"limit": 6, "group_size": 2, "curriculum": True, **IN_STEP}
        run = await web.gym.start_run("tally", eval_every=1, eval_split="train", **settings)
        groups = []
        async for group in run.groups():
            groups.append(group)
            if len(groups) == 3:
                await run.evaluations(wait=True)
                web.update()
        evaluations = await run.evaluations(wait=True)
    assert list(evaluations) == [0, 1]
    mixed = [sum(map(is_solved, group["rollouts"])) == 1 for group in groups]
    async with viewing(tmp_path) as url:
        await page.goto(url)
        await expect(page.locator("td.name")).to_have_text([run.id])
        await link(page, run.id).click()
        await expect(fact(page, "Mixed groups")).to_have_text(mean(100 * m for m in mixed) + "%")
        shown = card(page, "Evaluations")
        await expect(shown.locator("td.strong")).to_have_text(
            [mean([evaluations[version]["summaries"][0]["reward"]]) for version in (1, 0)]
        )
        await expect(shown.locator("path.range")).to_have_count(2)
        await link(shown, "1").click()
        await expect(page.locator("h1")).to_contain_text(evaluations[1]["run_id"])
        await expect(link(page, f"An evaluation of {run.id}")).to_be_visible()


async def test_each_role_has_its_reward(page, tmp_path):
    async with site(tmp_path, [NIM], ["1", "I resign."]) as web:
        run, groups = await web.finished("nim", limit=1)
        await page.goto(f"{web.url}/#run?run={run}")
        agents = groups[0]["rollouts"][0]["agents"]
        await expect(card(page, "Players").locator("td")).to_have_text(
            [text for agent in agents for text in (agent["role"], "1", mean([agent["reward"]]))]
        )


async def test_every_failed_attempt_is_counted(page, tmp_path, tasks):
    tasks.write_text("broken\nfine")
    async with site(tmp_path, [TALLY], digit) as web:
        for drops, fate in [(False, "stored as failed"), (True, "in dropped groups")]:
            settings = {"group_size": 2, "drop_zero_variance": drops, "max_failure_rate": 1}
            run = await web.gym.start_run("tally", **settings)
            await status_when(run, lambda status: status["status"] != "running")
            async with httpx.AsyncClient(trust_env=False) as http:
                attempts = (await http.get(f"{web.url}/v1/runs/{run.id}/attempts")).json()
            failed = sum(bool(attempt["failure"]) for attempt in attempts["attempts"])
            await page.goto(f"{web.url}/#run?run={run.id}")
            await expect(fact(page, "Failures")).to_contain_text(f"2 {fate}")
            await expect(fact(page, "Failures")).to_contain_text(f"{failed} (")


async def test_resume_is_offered_only_where_it_works(page, tmp_path, tasks):
    async def refused(run, why):
        await page.goto(f"{web.url}/#run?run={run.id}")
        await expect(page.locator(".notice", has_text="cannot be resumed")).to_contain_text(why)
        await expect(button(page, "Resume")).to_have_count(0)

    tasks.write_text("broken\nb\nc\nd")
    async with site(tmp_path, [TALLY], digit) as web:
        over = await web.gym.start_run("tally", limit=1)
        await status_when(over, lambda status: status["status"] == "failed")
        await refused(over, "has sampled all its groups")
        settings = {"task_ids": ["t1", "t2"], "max_unacked": 1}
        await paused(run := await web.gym.start_run("tally", **settings))
        await run.cancel()
        await page.goto(f"{web.url}/#run?run={run.id}")
        await button(page, "Resume").click()
        await expect(page.locator(".heading .badge")).to_have_text("paused")
        await expect(button(page, "Resume")).to_have_count(0)
        await run.cancel()
    tasks.write_text("a\nother\nc\nd")
    for env, why in [(TALLY, "have changed"), (COUNTER, "needs tally")]:
        async with site(tmp_path, [env], digit) as web:
            await refused(run, why)


async def test_a_file_keeps_starts_from_the_middle_apart(page, tmp_path):
    def line(task, version, rewards, **fields):
        sequence = {"token_ids": [1, 2], "loss_mask": [0, 1], "logprobs": [0, -1]}
        sequence["policy_versions"] = [{"version": version, "start": 1, "end": 2}]
        rollout = {"messages": [], "sequences": [sequence], "stop_reason": "done", "failure": None}
        rollouts = [rollout | {"reward": r, "rewards": {"reward/success": r}} for r in rewards]
        return json.dumps(
            {"env": "e", "split": "s", "task_id": task, "rollouts": rollouts} | fields
        )

    lines = [
        line("hard", 0, [1, 1], prefix_turns=4),
        line("hard", 1, [1, 0], prefix_turns=2),
        line("hard", 2, [0, 0]),
        line("easy", 2, [1, 0]),
    ]
    (file := tmp_path / "groups.jsonl").write_text("\n".join(lines))
    async with viewing(file) as url:
        await page.goto(f"{url}/#run?run={file}")
        for name, value in {
            "Mean reward on e": "0.25",
            "Solved": "25%",
            "Reward from the middle on e": "0.75",
            "Given turns": "3",
            "Mixed groups": "50%",
        }.items():
            await expect(fact(page, name)).to_have_text(value)
        await expect(cells(page, "reward/success")).to_have_text(["reward/success", "0.25"])
        await expect(cells(card(page, "Most played"), "hard")).to_have_text(
            ["hard", "e", "3", "0%"]
        )
        await expect(card(page, "Started from the middle").locator("circle")).to_have_count(4)
        await link(page, "Read them").click()
        await expect(page.locator("td:nth-child(12)")).to_have_text(["2", "2", "4", "4"])


async def test_two_splits_of_one_environment_are_kept_apart(page, tmp_path):
    (file := tmp_path / "parted.py").write_text(
        "from forkgym import Environment, Step, Task\n"
        "class Parted(Environment):\n"
        "    splits = ('easy', 'hard')\n"
        "    def tasks(self, split): return [Task('t', {'worth': float(split == 'easy')})]\n"
        "    def reset(self, task, seed): self.worth = task.data['worth']; return 'Go.'\n"
        "    def step(self, action): return Step('', done=True)\n"
        "    def reward(self): return {'reward/success': self.worth}\n"
    )
    async with site(tmp_path / "state", [file], digit) as web:
        mix = [{"env": "parted", "split": split} for split in ("easy", "hard")]
        run, _ = await web.finished(None, mix=mix, group_size=2, curriculum=True)
        await page.goto(f"{web.url}/#run?run={run}")
        for split, reward in [("easy", "1"), ("hard", "0")]:
            name = f"parted · {split}"
            await expect(fact(page, f"Mean reward on {name}")).to_have_text(reward)
            await expect(cells(card(page, "Reward keys"), name)).to_have_text(
                [name, "reward/success", reward]
            )
        await expect(fact(page, "Solved")).to_have_text(["100%", "0%"])
        played = cells(card(page, "Most played"), "hard")
        await expect(played).to_have_text(["t", "parted · hard", "1", "0%"])
        await link(played, "t").click()
        await expect(page.locator("td.strong")).to_have_text(["0", "0"])
        await page.get_by_label("Task is").fill("")
        await page.get_by_label("Split").select_option("any")
        await expect(page.locator("td.strong")).to_have_count(4)
        await link(cells(page, "parted · easy"), "Only this task").click()
        await expect(page.locator("td.strong")).to_have_text(["1", "1"])


async def test_the_share_of_masked_rollouts_is_shown(page, tmp_path):
    def reply(prompt, sampling):
        return "9" if sampling.seed % 3 else "9" * 20

    async with site(tmp_path, [TALLY], reply) as web:
        settings = {"limit": 4, "group_size": 3, "max_tokens": 8, "mask_truncated": True}
        run, groups = await web.finished("tally", **settings)
        masked = [r.get("masked", False) for group in groups.values() for r in group["rollouts"]]
        assert 0 < sum(masked) < len(masked)
        await page.goto(f"{web.url}/#run?run={run}")
        await expect(fact(page, "Masked")).to_have_text(mean(100 * m for m in masked) + "%")


async def test_a_group_that_lost_one_rollout_is_not_called_scored(page, tmp_path, tasks):
    tasks.write_text("fine")
    replies = iter(["9"])
    async with site(tmp_path, [TALLY], lambda *_: next(replies, "no digit")) as web:
        run, _ = await web.finished("tally", group_size=2, start_from="reference")
        await page.goto(f"{web.url}/#run?run={run}")
        await expect(fact(page, "Failures")).to_have_text("1 (1 stored as failed)")
        await expect(card(page, "Latest failed").locator(".badge")).to_have_text("partly failed")
