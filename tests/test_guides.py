"""Run the commands and scripts of the quick start and the guides, as they are written.

Every `bash` block is run here, with a scripted model. An `sh` block needs a real model, a trainer
or a cluster, so it is compared with the slow or integration test that runs the real thing.
"""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from aiohttp import web
from tests.agents import teams
from tests.runs.tagging_engine import END
from tests.second_models.teacher_server import TeacherServer, check_taught, expected_logprobs
from tests.servers.model.fake_vllm import FakeVllm, save_model, save_weights
from tests.support import GYM, ROOT, clean_environment, listed, read_groups, refusal, served
from tests.test_docs import blocks

from forkgym import Action, ToolCall
from forkgym.client import Client
from forkgym.engines.scripted import byte_tokenizer
from forkgym_servers.http_server import serving
from forkgym_servers.service import Service
from forkgym_servers.settings import Settings

SERVICE_URL, CUSTOMER_URL = "http://127.0.0.1:8000", "http://127.0.0.1:8001"
RECIPES = {"database": "database", "shell": "shell"}


class SometimesRight(FakeVllm):
    """A model that gives the answer of the first starter problem for every second seed."""

    async def _complete(self, request, body):
        answer = read_groups(ROOT / "environments/forkgym_envs/math/starter.jsonl")[0]["answer"]
        text = f"\\boxed{{{answer if (body['seed'] or 0) % 2 else 'no'}}}"
        said = [*byte_tokenizer().encode(text), END][: body["max_tokens"]]
        logprob = 0.0 if body["top_k"] == 1 else -1.0
        choice = {"token_ids": said, "logprobs": {"token_logprobs": [logprob] * len(said)}}
        finish = "stop" if said[-1] == END else "length"
        return web.json_response({"choices": [choice | {"finish_reason": finish}]})


@pytest.fixture
async def model(tmp_path):
    engine = await SometimesRight(save_model(tmp_path / "model")).start()
    yield {"GYM_MODEL_URL": engine.url}
    await engine.stop()


@pytest.fixture
async def customer():
    """A scripted user model, which tells its wishes when asked for the day, and counts turns."""

    async def reply(request):
        messages = (await request.json())["messages"]
        if "outage" in messages[-1]["content"]:
            return web.json_response({}, status=401)
        wishes = re.search(r"on \w+ for \d+ people", messages[0]["content"])[0]
        text = wishes if "day" in messages[-1]["content"] else f"Pardon? ({len(messages)})"
        return web.json_response({"choices": [{"message": {"content": text}}]})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", reply)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    await runner.cleanup()


@pytest.fixture(scope="module")
def service():
    with served(
        "game", ROOT / "examples/database.py", ROOT / "examples/shell.py", "--no-model"
    ) as it:
        yield it


async def follow(page, folder, env=None, urls=None):
    """Run a page's `bash` blocks in one shell, and return what they print."""
    script = "".join(blocks(f"docs/{page}.md", "bash"))
    for written, real in (urls or {}).items():
        script = script.replace(written, real)
    (folder / "examples").symlink_to(ROOT / "examples")
    env = clean_environment(env)
    env["PATH"] = f"{GYM.parent}:{env['PATH']}"
    done = await asyncio.to_thread(
        subprocess.run, ["bash", "-ec", script], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def sizes(path):
    return [len(group["rollouts"]) for group in read_groups(path)]


async def test_the_quick_start_collects_rollouts_forks_and_reads_a_run(tmp_path, model, service):
    await follow("quickstart", tmp_path, model)
    assert sizes(tmp_path / "rollouts.jsonl") == [4, 4]
    script = "".join(blocks("docs/quickstart.md", "python")).replace(SERVICE_URL, service.url)
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert re.findall(r"^(\d) -> \w", printed, re.M) == ["2", "5", "8"]
    assert printed.count("[1.0, 1.0]") == 2


async def test_a_dataset_is_audited_and_sampled(tmp_path, model):
    assert "Played 2 of 2 rows" in await follow("guides/own-dataset", tmp_path, model)
    assert sizes(tmp_path / "math.jsonl") == [4, 4]


async def test_searches_give_trees_and_pairs(tmp_path, model):
    await follow("guides/tree-search", tmp_path, model)
    assert sizes(tmp_path / "trees.jsonl") == [8]
    assert read_groups(tmp_path / "pairs.jsonl")


@pytest.mark.slow
async def test_subagents_read_the_ledgers_and_a_game_is_compacted(tmp_path, model, scripted):
    await follow("guides/subagents", tmp_path, model)
    assert sizes(tmp_path / "ledgers.jsonl") == [4] and sizes(tmp_path / "game.jsonl") == [1]
    source = (example := ROOT / "examples/subagents.py").read_text()
    assert len(source.splitlines()) < 40
    assert {*blocks("docs/guides/subagents.md", "python")[0].splitlines()} <= {*source.splitlines()}

    def reply(prompt, sampling):
        if "<tool_response>" in prompt:
            found = prompt.rpartition("<tool_response>")[2]
            return str(sum(map(int, re.findall(r"(?<![.\d])\d+", found))))
        if ledger := re.search(r"Sum (\w+)", prompt):
            return teams.call("read", ledger=ledger[1])
        return teams.call("delegate", questions=["Sum rent", "Sum food", "Sum fuel"])

    async with scripted(reply, example) as client:
        (group,) = await listed(await client.start_run("subagents"))
    assert [(r["reward"], len(r["sequences"])) for r in group["rollouts"]] == [(1, 4)]


async def test_a_run_is_shaped_and_rescored_with_another_penalty(tmp_path, model):
    await follow("guides/shaping", tmp_path, model)
    for file, penalty in (("shaped", 0.001), ("milder", 0.0001)):
        rollout = read_groups(tmp_path / f"{file}.jsonl")[0]["rollouts"][0]
        tokens = sum(span["end"] - span["start"] for t in rollout["turns"] for span in t["spans"])
        earned = rollout["env_reward"] + rollout["rewards"]["reward/progress"] / 2
        assert rollout["reward"] == pytest.approx(earned - penalty * tokens) and tokens


async def test_a_teachers_logprobs_become_advantages(tmp_path, model):
    teacher = await TeacherServer(tmp_path / "model").start()
    await follow("guides/distillation", tmp_path, model, {CUSTOMER_URL: teacher.url})
    check_taught(*read_groups(tmp_path / "taught.jsonl"))
    exec(*blocks("docs/guides/distillation.md", "python"), names := {})

    def train():
        config = ("--config", tmp_path / "gym.yaml")
        with served("game", *config, env=model) as service, Client(service.url) as gym:
            run = gym.start_run("game", teacher="large", limit=1, max_turns=2)
            return next(run.batches(1))

    batch = await asyncio.to_thread(train)
    (advantages,) = names["distillation_advantages"](batch)
    await teacher.stop()
    (sequence,) = batch.groups[0]["rollouts"][0]["sequences"]
    assert advantages.tolist() == (expected_logprobs(sequence) - sequence["logprobs"]).tolist()


@pytest.mark.slow
async def test_runs_and_versions_are_evaluated_and_compared(tmp_path, model, capsys):
    names = {"train": lambda batch, version: save_weights(tmp_path / str(version))}
    folders = {"state_dir": tmp_path / "runs", "cache_dir": tmp_path / "cache"}
    engine = await SometimesRight(tmp_path / "model").start()
    settings = Settings(port=0, model_url=engine.url, max_turns=1, **folders)
    async with serving(Service(["game"], settings)) as url:
        (script,) = blocks("docs/guides/evaluate.md", "python")
        await asyncio.to_thread(exec, script.replace(SERVICE_URL, url), names)
        assert re.findall(r"^(\d) 0\.", capsys.readouterr().out, re.M) == ["0", "2", "3"]
        variables = model | {"RUN": names["run"].id}
        printed = await follow("guides/evaluate", tmp_path, variables, {SERVICE_URL: url})
    await engine.stop()
    assert re.findall(r"^(\d) +game +test +4 ", printed, re.M) == ["0", "2", "3"]
    assert "pass@4" in printed and "baseline" in printed.lower()


@pytest.mark.slow
async def test_hard_tasks_start_from_the_middle_and_mixed_ones_are_favored(tmp_path, model):
    await follow("guides/hard-tasks", tmp_path, model)
    for name, count in [("middle", 4), ("from-successes", 2)]:
        assert sizes(tmp_path / f"{name}.jsonl") == [4] * count
        assert all(group["prefix_turns"] >= 3 for group in read_groups(tmp_path / f"{name}.jsonl"))
    assert sizes(tmp_path / "favored.jsonl") == [8] * 8
    unused = ("rollout", "game", "--success-files", tmp_path / "solved.jsonl")
    assert "--start-from successes" in await asyncio.to_thread(refusal, *unused)


async def test_cut_off_replies_are_diagnosed(tmp_path, model):
    printed = " ".join((await follow("guides/diagnose", tmp_path, model)).split())
    assert "8 of 8 scored rollouts cut_off 8 had a reply cut off" in printed
    assert re.search(r"The engines stood idle \d+% of the time", printed)


async def test_rollouts_are_exported(tmp_path):
    await follow("guides/export", tmp_path)
    assert pyarrow.parquet.read_table(tmp_path / "rollouts.parquet").num_rows == 4
    assert [row["reward"] for row in read_groups(tmp_path / "sft.jsonl")] == [1.0] * 4


@pytest.mark.parametrize("trainer", ["slime", "areal"])
async def test_a_trainers_dataset_is_written(tmp_path, service, trainer):
    await follow(f"guides/{trainer}", tmp_path, urls={SERVICE_URL: service.url})
    first = pyarrow.parquet.read_table(tmp_path / "game.parquet").to_pylist()[0]
    assert first["extra_info"]["task_id"] == "train-0"


async def test_the_training_loop_reads_batches_and_updates_the_weights(tmp_path):
    engine = await FakeVllm(save_model(tmp_path / "model")).start()
    masks = []
    names = {
        "forward": lambda ids, attended: np.full_like(ids[:, 1:], -1.0, np.float32),
        "step": lambda logprobs, advantages, mask: masks.append(mask),
        "save": lambda version: save_weights(tmp_path / str(version)),
    }

    def train():
        short = {"GYM_MAX_TURNS": 1, "GYM_MAX_TOKENS": 3}
        with served("game", "--model-url", engine.url, env=short) as service:
            exec(
                blocks("docs/guides/own-loop.md", "python")[0].replace(SERVICE_URL, service.url),
                names,
            )
            with names["gym"] as gym:
                return gym.policy_version(), names["run"].status()["consumers"]

    assert await asyncio.to_thread(train) == (3, {"trainer": 12})
    await engine.stop()
    assert [mask.sum(axis=1).tolist() for mask in masks] == [[3] * 16] * 3


@pytest.mark.parametrize("guide", RECIPES)
async def test_a_recipe_passes_its_checks_and_is_quoted_exactly(tmp_path, guide):
    printed = await follow(f"guides/{guide}", tmp_path)
    passed = 16 if guide == "shell" else 15  # Each task in a container is also audited.
    assert printed.endswith(f"{passed} passed, 1 skipped.\n")  # None has anything in Task.private.
    source = (ROOT / f"examples/{RECIPES[guide]}.py").read_text()
    assert all(block in source for block in blocks(f"docs/guides/{guide}.md", "python"))


@pytest.mark.integration
@pytest.mark.timeout(1800)
async def test_a_terminal_task_is_written_checked_and_sampled(tmp_path, model):
    assert "Played 1 of 1 rows: 1 passed" in await follow("guides/terminal", tmp_path, model)
    assert sizes(tmp_path / "terminal.jsonl") == [4]


async def test_the_backend_example_passes_its_checks_and_is_quoted_exactly(tmp_path):
    assert (await follow("guides/backend", tmp_path)).endswith("16 passed.\n")
    source = (ROOT / "examples/bank.py").read_text()
    assert all(block in source for block in blocks("docs/guides/backend.md", "python"))


def call(tool, **arguments):
    return Action(tool_calls=(ToolCall(tool, json.dumps(arguments)),))


def test_a_forked_database_is_independent_and_restricted(service, tmp_path):
    cancel = "UPDATE orders SET status = 'cancelled' WHERE customer = 'Ada' AND status = 'open'"
    with Client(service.url) as gym, gym.reset("database", "ada") as parent:
        parent.step(call("sql", statement=cancel))
        spoiled, kept = parent.fork(2)
        spoiled.step(call("sql", statement="DELETE FROM orders"))
        for statement in (
            f"ATTACH '{tmp_path}/other.db' AS other",
            f"VACUUM INTO '{tmp_path}/other.db'",
            "DROP TABLE orders",
            "BEGIN",
            "SELECT random()",
            f"SELECT count(*) FROM {', '.join(['orders'] * 12)}",
        ):
            assert kept.step(call("sql", statement=statement)).text.startswith("Error: ")
        assert [each.reward().reward for each in (parent, spoiled, kept)] == [1.0, 0.0, 1.0]
    assert not list(tmp_path.iterdir())


def test_a_forked_shell_has_its_own_files(service):
    def bash(episode, command):
        return episode.step(f"```bash\n{command}\n```").text

    with Client(service.url) as gym, gym.reset("shell", "error") as parent:
        bash(parent, "level=ERROR; grep -c $level app.log > count.txt")
        (fork,) = parent.fork()
        assert fork.reward().reward == 1.0
        said = bash(fork, "rm count.txt; mkdir count.txt; echo $level; exit 3")
        assert said == "Exit status 3.\nERROR\n"
        assert (parent.reward().reward, fork.close().reward) == (1.0, 0.0)


async def test_a_simulated_user_is_forked_and_its_outage_is_a_failure(tmp_path, customer):
    printed = await follow("guides/simulated-user", tmp_path, urls={CUSTOMER_URL: customer})
    assert re.search(r"\n\d+ passed, \d+ skipped.\n$", printed), printed
    source = (ROOT / "examples/simulated_user.py").read_text()
    (quoted,) = blocks("docs/guides/simulated-user.md", "python")
    assert source.endswith(quoted)

    def play():
        file = ROOT / "examples/simulated_user.py"
        named = json.dumps({"user": {"url": customer}})
        with (
            served(file, "--no-model", "--second-models", named) as service,
            Client(service.url) as gym,
        ):
            parent = gym.reset("simulated_user", "sunday")
            assert parent.step("Hello.").text == "Pardon? (4)"
            fork, broken = parent.fork(2)
            assert fork.step("Which day?").text == "on Sunday for 6 people"
            assert parent.step("Hello?").text == "Pardon? (6)"
            assert fork.step(call("book", day="Sunday", people=6)).reward == 1.0
            assert broken.step("An outage.").failure

    await asyncio.to_thread(play)


# For each guide whose main command cannot run here: the test that runs it, and what they share.
RUN_ELSEWHERE = {
    "write-an-environment": ("episodes/test_own_environment.py", ()),
    "outside-agent": ("agents/test_recording.py", ()),
    "appworld-leaderboard": ("environments/appworld/test_leaderboard.py", ()),
    "trackers": ("servers/trackers/side/with_real_trackers.py", ()),
    "trl": ("trainers/test_trl.py", ()),
    "images": ("images/test_real_model.py", ()),
    "openenv": ("servers/compat/test_openenv_real.py", ()),
    "own-loop": (
        "examples/test_train_grpo.py",
        ("reasoning_gym", "--config", "examples/sums.yaml", "examples/train_grpo.py"),
    ),
    "finetuning": (
        "examples/test_reinforced_finetune.py",
        ("examples/reinforced_finetune.sh", "ENVIRONMENT", "CONFIG", "OUT", "--rounds"),
    ),
    "verl": (
        "trainers/test_verl.py",
        ("appworld_grpo_40k.sh", "--split train --repeats 10 --out data/appworld/train.parquet"),
    ),
    "slime": ("trainers/test_slime_script.py", ("configs/slime/grpo.sh",)),
    "areal": (
        "trainers/side/with_areal.py",
        ('"forkgym.trainers.areal.Workflow"', '"gconfig"', '"tokenizer"', '"url"', '"max_turns"'),
    ),
    "nemo": (
        "servers/compat/side/with_nemo_gym.py",
        ("policy_model", "http://127.0.0.1:18110", "/nemo/appworld/rows", "--no-serve"),
    ),
    "harnesses": ("harnesses/test_recipes.py", ()),
    "cluster": ("servers/cluster/side/on_nodes.py", ("appworld", "--ray")),
    "deploy": ("deploy/test_image.py", ("slim", "GYM_API_KEY")),
}


@pytest.mark.parametrize("guide", RUN_ELSEWHERE)
def test_a_guide_agrees_with_the_test_that_runs_its_command(guide):
    file, shared = RUN_ELSEWHERE[guide]
    test = (ROOT / "tests" / file).read_text()
    code = "".join(blocks(f"docs/guides/{guide}.md", "(?:sh|python)"))
    if not shared:  # That test reads the guide's own code block.
        assert f"guides/{guide}" in test
    assert [text for text in shared if text not in code or text not in test] == []
    for path in re.findall(r"\b(?:configs|deploy|examples)/[\w/.-]+", code):
        assert (ROOT / path).exists() or f"AReaL/{path}" in code


def test_every_guide_is_tested():
    here = Path(__file__).read_text()
    guides = {page.stem for page in ROOT.glob("docs/guides/*.md")} - {*RECIPES, *RUN_ELSEWHERE}
    assert [guide for guide in guides if f'follow("guides/{guide}"' not in here] == []
