"""Datasets and options, from the command line and the config to a served environment."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pytest
from tests.support import COUNTER, read_groups, refusal, run_gym, served

from forkgym import Environment, GymError
from forkgym.client import Client
from forkgym.runtimes.option_flag_parsing import options_for
from forkgym_servers.settings_loading import load_settings
from forkgym_servers.setup_from_settings import load_environments

QUIZ = """
from forkgym import Environment, Step

class Quiz(Environment):
    isolation = "sandbox"

    def reset(self, task, seed):
        self.reply = None
        return f"{task.data['prompt']} {dict(task.private)}"

    def step(self, action):
        self.reply = action.text
        return Step("", done=True)

    def evidence(self):
        return self.reply

    def grade(self, task, evidence):
        return {"reward/success": evidence == task.private["answer"]}
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, answer in (("a.csv", 11), ("b.csv", 22), ("split=c.csv", 33)):
        (tmp_path / name).write_text(f"id,answer,other\n{name[-5]},{answer},{answer + 1}\n")
    return tmp_path


async def answers(config="", **flags):
    """Each split's answers, as `gym serve game` would have them."""
    Path("gym.yaml").write_text(config)
    settings = load_settings(flags | {"cache_dir": "cache"}, Path("gym.yaml"))
    env = load_environments(["game"], settings)["game"]
    await env.start()
    listed = {split: (await env.tasks(split)).values() for split in env.splits}
    return {split: [task.private["answer"] for task in tasks] for split, tasks in listed.items()}


async def test_files_become_splits(folder):
    assert await answers(data=["a.csv", "split=c.csv"]) == {"train": ["11", "33"]}
    assert await answers("data: b.csv") == {"train": ["22"]}
    config = "envs: {game: {data: {dev: a.csv, test: [b.csv, a.csv]}, answer_column: other}}"
    assert await answers(config) == {"dev": ["12"], "test": ["23", "12"]}


async def test_flags_beat_variables_which_beat_the_file(folder, monkeypatch):
    config = "data: a.csv\nenvs: {game: {data: b.csv, options: {dials: 9}}}"
    assert await answers(config) == {"train": ["22"]}
    assert await answers(config, data=["test=a.csv"]) == {"test": ["11"]}
    monkeypatch.setenv("GYM_OPTION", "dials=2")
    config = "envs: {game: {options: {dials: 9}}}"
    assert len((await answers(config, option=["tries=1"]))["test"][0]) == 2
    assert len((await answers(config, option=["game.dials=3", "other.dials=5"]))["test"][0]) == 3
    monkeypatch.setenv("GYM_DATA", "b.csv")
    assert await answers("data: a.csv") == {"train": ["22"]}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"data": ["openai/gsm8k"]}, "no file openai/gsm8k.*hf:OWNER/NAME"),
        ({"data": ["hf:"]}, "must have the form"),
        ({"data": ["a.csv", "test=bad.csv"]}, "bad.csv, line 3: The answer must be a combination"),
        ({"answer_column": "gold"}, "Give --data"),
        ({"prompt_template": "{q}"}, "Give --data"),
        ({"data": ["a.csv"], "prompt_template": "{{id}}"}, "names no column"),
        ({"data": ["a.csv"], "prompt_template": "{id}", "prompt_column": "id"}, "not both"),
        ({"data": ["a.csv"], "answer_kind": "text"}, "--answer-kind would do nothing"),
        ({"option": ["dials"]}, "NAME=VALUE"),
        ({"option": ["dial=3"]}, "Did you mean 'dials'"),
        ({"option": ["dials=many"]}, "dials: .*integer"),
    ],
)
async def test_mistakes_are_named_at_the_start(folder, flags, message):
    (folder / "bad.csv").write_text("answer\n12\n10\n")
    with pytest.raises(GymError, match=message):
        await load_environments(["game"], load_settings(flags))["game"].start()


def test_a_split_that_the_data_lacks_is_not_taken_from_the_environment(folder):
    env = load_environments(["game"], load_settings({"data": ["a.csv"]}))["game"]
    with pytest.raises(GymError, match=r"Its splits: train\. Give it as --data test=FILE"):
        env.start("test")


def test_an_option_is_json_unless_text_is_wanted():
    class Tuned(Environment):
        @dataclass
        class Options:
            label: str = ""
            pattern: str | None = "x"
            mode: Literal["1", "2"] = "1"
            level: Literal[1, 2] = 1
            tool: bool = False
            sizes: list[int] = field(default_factory=list)

    given = ["label=025", "pattern=[1]", "mode=2", "level=2", "tool=true", "sizes=[1, 2]"]
    options = options_for(given, "tuned", Tuned)
    assert list(options.values()) == ["025", "[1]", "2", 2, True, [1, 2]]
    assert options_for(["pattern=null"], "tuned", Tuned) == {"pattern": None}


def test_rollout_takes_data_and_options_and_refuses_a_bad_row(folder):
    flags = ("--data", "a.csv", "--policy", "reference", "--option", "tries=1")
    done = run_gym("rollout", "game", *flags, "--answer-column", "Other", "--out", "o", cwd=folder)
    assert "the answer in 'other'" in done.stderr
    ((task_id, rollouts),) = [(g["task_id"], g["rollouts"]) for g in read_groups(folder / "o")]
    moves = [m["content"] for m in rollouts[0]["messages"] if m["role"] == "assistant"]
    assert (task_id, moves, rollouts[0]["reward"]) == ("a", ["1", "2"], 1)
    (folder / "a.csv").write_text("answer,id\n1,2,3\n")
    assert "a.csv, line 2" in refusal("rollout", "game", *flags, cwd=folder)


def test_served_environments_have_their_own_data_and_a_sandbox_gets_no_answer(folder):
    (folder / "quiz.py").write_text(QUIZ)
    (folder / "q.jsonl").write_text('{"id": 1, "Question": "Five squared?", "Answer": "025"}')
    (folder / "t.jsonl").write_text('{"id": "three", "target": 3}')
    envs = {"quiz": {"data": f"{folder}/q.jsonl"}, "counter": {"data": f"{folder}/t.jsonl"}}
    (folder / "gym.yaml").write_text(json.dumps({"envs": envs}))
    flags = ("--no-model", "--config", folder / "gym.yaml")
    with served(folder / "quiz.py", COUNTER, *flags) as service, Client(service.url) as client:
        quiz = client.reset("quiz", "1")
        assert quiz.state.text == "Five squared? {}"
        assert quiz.step("025").reward == 1
        assert client.reset("counter", "three").step("3").reward == 1


async def test_the_settings_for_reading_apply_to_one_environment_or_to_all(folder):
    (folder / "bad.csv").write_text("story,q,answer\nS,Q,12\nS,R,10\n")

    async def prompts(config, **flags):
        Path("gym.yaml").write_text(f"data: bad.csv\n{config}")
        settings = load_settings(flags | {"cache_dir": "cache"}, Path("gym.yaml"))
        env = load_environments([str(COUNTER)], settings)["counter"]
        await env.start()
        return [task.data["prompt"] for task in (await env.tasks("train")).values()]

    config = "prompt_column: q\nenvs: {counter: {prompt_template: '{story} {q}'}}"
    assert await prompts(config) == ["S Q", "S R"]
    assert await prompts(config, prompt_template="{q}!") == ["Q!", "R!"]
    assert await prompts(config, prompt_column="q") == ["Q", "R"]
    config = "data: bad.csv\nskip_bad_rows: %s\nenvs: {game: {skip_bad_rows: %s}}"
    assert await answers(config % ("false", "true")) == {"train": ["12"]}
    with pytest.raises(GymError, match="1 of 2 rows"):
        await answers(config % ("true", "false"))


def test_skipped_rows_are_counted_in_every_report(folder):
    (folder / "a.csv").write_text("answer\n12\n10\n0\n")
    flags = ("--data", "a.csv", "--policy", "reference", "--state-dir", "state", "--out", "o")
    done = run_gym("rollout", "game", *flags, "--skip-bad-rows", cwd=folder)
    assert "Left out 2 of 3 rows" in done.stderr
    assert "2 left out of the data" in done.stdout
    for source in ("o", read_groups(folder / "o")[0]["run_id"]):
        report = run_gym("report", source, "--state-dir", "state", "--json", cwd=folder)
        assert json.loads(report.stdout)["summaries"][0]["skipped_rows"] == 2
